"""Whether a model's layers may be run by the packed decoder, in place of calling the model."""

import itertools
from typing import Any

import torch
from torch import nn

from ..ops import attention_routes
from ..ops.backends import KERNEL_DTYPES, obstacle
from . import decoder_hooks
from .families import attentions_of, find_decoder, is_causal
from .layer import STEERED_LAYERS
from .patching import home_of
from .plain import has_global_hooks, uncompiled


def packing_obstacle(model: nn.Module) -> str | None:
    """Why running a patched model's layers ourselves might not give what calling the model gives."""
    decoder, family = find_decoder(model)
    core = unwrapped(model)
    if type(core) is not family.causal_lm or type(decoder) is not family.decoder:
        return f"it is a {type(core).__name__}, not a {family.causal_lm.__name__}"
    if any(type(layer) is not STEERED_LAYERS[family.layer] for layer in decoder.layers):
        return "it has decoder layers of another class"
    if has_global_hooks() or any(map(_has_foreign_hooks, model.modules())):
        return "it has hooks"
    config, (device, dtype) = decoder.config, home_of(decoder)
    if device.type not in ("cpu", "cuda") or any(parameter.device != device for parameter in core.parameters()):
        return "it is not on one CPU or CUDA device"
    if dtype not in KERNEL_DTYPES or core.get_input_embeddings().weight.dtype != dtype:
        return "its dtypes are mixed or unusual"
    if torch.is_autocast_enabled(device.type) or any(
        a.training and a.attention_dropout for a in attentions_of(decoder)
    ):
        return "autocast or dropout is on"
    if feels_padding(decoder):
        return "it is not causal, or its RoPE changes with the longest sequence"
    if not decoder_hooks.replaces_attention(config):
        return "its attention is not one of the usual kinds"
    if decoder.disco_state.geometry.head_dim > attention_routes.MAX_HEAD_DIM:
        return "its heads are too wide"
    if config.num_hidden_layers != len(decoder.layers):
        return "its configuration has another number of layers"
    backend, block = decoder.disco_state.backend, decoder.disco_state.block
    if block is not None and block.table.device != device:
        return "it has moved since the steer block began"
    if backend == "flash-attn" or (device.type == "cuda" and (backend == "torch" or obstacle("triton", device, dtype))):
        return "its attention backend cannot read our paged cache without waiting for the GPU"
    return None


def feels_padding(decoder: Any) -> bool:
    """Whether tokens after a sequence's end change its results."""
    kinds = decoder.rotary_emb.rope_type
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds) or not is_causal(decoder.config)


def unwrapped(model: Any) -> Any:
    model = uncompiled(model)
    adapter = getattr(model, "active_peft_config", None)
    plain_lora = adapter and adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None)
    return model.get_base_model() if plain_lora else model


def _has_foreign_hooks(module: nn.Module) -> bool:
    if "forward" in module.__dict__ and "_orig_mod" not in module._modules:
        return True
    ours = (decoder_hooks.before_decoder, decoder_hooks.after_decoder)
    hooks = itertools.chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
    # Transformers leaves its recording hooks installed, and idle unless a call asks for hidden states.
    return any(hook not in ours and getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)
