"""Finds the decoder, a model's stack of layers, inside whatever the user holds."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.models.llama.modeling_llama import LlamaAttention

from ..compat import children_of, device_hook
from .families import described_family

# Transformers renamed this argument within the supported range.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaAttention.forward).parameters else "past_key_values"
_STACKS = ("layers", "h", "blocks", "layer", "encoder.layer", "encoder.layers")


# An adapter or a compiled wrapper is no PreTrainedModel, but it passes every attribute on, and so stands for one.
type Model = PreTrainedModel


class Decoder(nn.Module):
    """The attributes that we use of a Transformers model with no head. It is a type only, and is never built."""

    config: Any
    gradient_checkpointing: bool
    disco_state: Any  # while it is patched
    # Only the fused families are sure to have these.
    layers: Any
    embed_tokens: nn.Module
    rotary_emb: Any
    norm: nn.Module


def outer_modules(model: nn.Module) -> list[nn.Module]:
    """A model's modules, without the hundreds inside its lists of layers."""
    found = [model]
    for module in found:
        if not isinstance(module, nn.ModuleList) and described_family(module) is None:
            found += [child for child in module.children() if child not in found]
    return found


def find_decoder(model: nn.Module) -> Decoder:
    """The decoder of a language model, under any head, adapter or ``torch.compile`` wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a Transformers model, not {type(model).__name__}")
    found = [module for module in outer_modules(model) if _is_decoder(module)]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no list of decoder layers under a usual name; dk.describe can name one"
        )
    if len(found) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} language models; pass the one to steer")
    return cast(Decoder, found[0])


def _is_decoder(module: nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel) or layers_of(module) is None:
        return False
    return described_family(module) is not None or _reads_tokens(type(module).forward)


@functools.cache
def _reads_tokens(forward: Callable[..., Any]) -> bool:
    """Whether a ``forward`` takes token ids, which a vision or audio tower's does not."""
    return "input_ids" in inspect.signature(forward).parameters


def layers_of(decoder: nn.Module) -> Any:
    """A decoder's list of layers, and None for any other module."""
    for path in user_names(decoder).get("layers", _STACKS):
        if isinstance(found := submodule(decoder, path), nn.ModuleList) and len(found):
            return found
    return None


def user_names(decoder: nn.Module) -> Mapping[str, tuple[str, ...]]:
    """The module paths that the user gave to ``describe``, by part."""
    return cast(Mapping[str, tuple[str, ...]], vars(decoder).get("disco_names", {}))


def submodule(module: Any, path: str) -> Any:
    """The module at a dotted path, or None. The empty path is the module itself."""
    for name in filter(None, path.split(".")):
        module = None if module is None else children_of(module).get(name)
    return module


def find_causal_lm(model: nn.Module) -> Any:
    """The innermost module that holds both the decoder and the unembedding."""
    decoder = find_decoder(model)
    holders = [each for each in outer_modules(model) if isinstance(each, PreTrainedModel)]
    for each in reversed(holders):
        if decoder in outer_modules(each) and each.get_output_embeddings() is not None:
            return each
    raise ValueError(f"this {type(model).__name__} has no unembedding; load it with AutoModelForCausalLM")


def attentions_of(decoder: Decoder) -> list[Any]:
    """Each layer's attention module, in a decoder of a fused family."""
    return [children_of(layer)["self_attn"] for layer in decoder.layers]


def home_of(decoder: Decoder) -> tuple[torch.device, torch.dtype]:
    """The first layer's device and dtype, read from a norm or an embedding, since those are never quantised."""
    module = submodule(decoder, "layers.0.post_attention_layernorm")
    if (weight := getattr(module, "weight", None)) is None:
        module = next(each for each in decoder.modules() if isinstance(each, nn.Embedding | nn.Linear))
        weight = module.weight
    device = weight.device
    if device.type == "meta":  # offloaded by accelerate, or not loaded yet
        device = torch.device(getattr(device_hook(module), "execution_device", "cpu"))
    return device, weight.dtype


def context_of(config: Any) -> int:
    """The most tokens in a sequence. Recurrent models and those with ALiBi state no limit."""
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else sys.maxsize


def is_causal(config: Any) -> bool:
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    return getattr(config, "is_causal", None) is not False and not both_ways


def cached_length(cache: Any) -> Any:
    """How many tokens a cache holds, perhaps as a tensor. A hybrid model's recurrent layers may not count them."""
    first = next((index for index, layer in enumerate(cache.layers) if isinstance(layer, CacheLayerMixin)), 0)
    return cache.get_seq_length(first)


def cache_in(arguments: Mapping[str, Any]) -> Any:
    cache = arguments.get(CACHE_ARGUMENT)
    return arguments.get("past_key_values") if cache is None else cache
