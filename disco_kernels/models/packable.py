"""Whether a model's layers may be run by the packed decoder, in place of calling the model."""

from typing import Any

import torch
from torch import nn

from ..ops.backends import KERNEL_DTYPES, obstacle
from ..ops.choice import MAX_HEAD_DIM
from . import decoder_hooks
from .families import Family, attentions_of, find_decoder, home_of, is_causal
from .layer import STEERED_LAYERS
from .obstacles import Obstacle, machine_obstacles
from .plain import forward_of, has_global_hooks, is_original, uncompiled
from .probes import computes_stock, unembeds_as_stock
from .sharding import is_sharded
from .taps import ThreadHook
from .unembedding import final_softcap

_NO_REMEDY = "This kind of model always runs through its own forward."


def packing_obstacle(model: nn.Module) -> Obstacle | None:
    """Why running a patched model's layers ourselves might not give what calling the model gives."""
    decoder, family = find_decoder(model)
    found = _in_kind(model, decoder, family) or _in_placement(model, decoder) or _in_code(model, decoder, family)
    return found and Obstacle("accelerated generation or shared prefixes", *found)


def _in_kind(model: nn.Module, decoder: Any, family: Family) -> tuple[str, str] | None:
    core, config = unwrapped(model), decoder.config
    if type(core) is not family.causal_lm or type(decoder) is not family.decoder:
        stock = family.causal_lm.__name__
        return f"the model is a {type(core).__name__}, not a {stock}", f"Where you can, load it as a {stock}."
    if any(type(layer) is not STEERED_LAYERS[family.layer] for layer in decoder.layers):
        return "the model has decoder layers with other code than Transformers'", "Load it without that change."
    if feels_padding(decoder):
        return "the model is not causal, or its RoPE changes with the longest sequence", _NO_REMEDY
    if decoder.disco_state.geometry.head_dim > MAX_HEAD_DIM:
        return f"the model's heads are wider than {MAX_HEAD_DIM}", _NO_REMEDY
    if not decoder_hooks.replaces_attention(config):
        return f"the model's attention is {config._attn_implementation!r}", "Load it with attn_implementation='sdpa'."
    if config.num_hidden_layers != len(decoder.layers):
        return "the configuration has another number of layers than the model", "Set config.num_hidden_layers."
    if any(attention.training and attention.attention_dropout for attention in attentions_of(decoder)):
        return "attention dropout is on", "Call model.eval()."
    return None


def _in_placement(model: nn.Module, decoder: Any) -> tuple[str, str] | None:
    core, (device, dtype) = unwrapped(model), home_of(decoder)
    backend, block = decoder.disco_state.backend, decoder.disco_state.block
    spread = any(parameter.device != device or is_sharded(parameter) for parameter in core.parameters())
    if spread or device.type not in ("cpu", "cuda"):
        return "the model is not on one CPU or CUDA device", "Put it on one, if it fits."
    if dtype not in KERNEL_DTYPES or core.get_input_embeddings().weight.dtype != dtype:
        return "the model's dtypes are mixed or unusual", "Load it in bfloat16, float16 or float32."
    if torch.is_autocast_enabled(device.type):
        return "autocast is on", "Load the model in the lower dtype, and leave autocast."
    if block is not None and block.table.device != device:
        return "the model has moved since the steer block began", "Move it before the block."
    # On a GPU, only our Triton kernel reads the paged cache without making the host wait.
    if backend == "flash-attn":
        return "the model is patched with backend='flash-attn'", "Patch it with backend='auto'."
    if device.type == "cuda" and (backend == "torch" or obstacle("triton", device, dtype)):
        return next(machine_obstacles(backend, device, dtype))[1:]
    return None


def _in_code(model: nn.Module, decoder: Any, family: Family) -> tuple[str, str] | None:
    if has_global_hooks():
        return "there are hooks on all modules", "Remove them."
    core, home = unwrapped(model), home_of(decoder)
    for name, module in model.named_modules():
        place = repr(name) if name else "the model"
        if "disco_hooks" in module.__dict__:
            return f"another library has replaced the code of {place}", "Load the model without that change."
        if _has_foreign_hooks(module):
            return f"{place} has hooks", "Remove them for the call."
        if _is_replaced(module, family) and not (
            unembeds_as_stock(core, final_softcap(core.config, family), *home)
            if module is core
            else computes_stock(module, family, *home)
        ):
            return f"the forward of {place} has been replaced or wrapped", "Load the model without that change."
    return None


def _is_replaced(module: nn.Module, family: Family) -> bool:
    """A class that the packed decoder does not know is called in any case, so its own forward may be anything."""
    kind, forward = type(module), forward_of(module)
    if forward is not kind.forward:
        return "_orig_mod" not in module._modules  # torch.compile's wrapper
    if kind is STEERED_LAYERS[family.layer]:
        return not is_original(family.layer, family.layer.forward)
    return family.can_stand_in_for(module) and not is_original(kind, forward)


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
    return any(map(_is_foreign, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def _is_foreign(hook: Any) -> bool:
    if isinstance(hook, ThreadHook):  # such as a lens's, which may be another thread's business
        return hook.applies()
    ours = (decoder_hooks.before_decoder, decoder_hooks.after_decoder)
    # Transformers leaves its recording hooks installed, and idle unless a call asks for hidden states.
    return hook not in ours and getattr(hook, "__name__", "") != "output_capturing_hook"
