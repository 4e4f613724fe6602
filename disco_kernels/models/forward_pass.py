"""What is worked out once for a forward pass and read by every layer: offsets, slots and the layout of the keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import create_masks_for_generate

from ..kernels.attention import Layout
from ..kernels.qkv import Epilogue
from .families import CACHE_ARGUMENT, cache_in
from .state import PatchState, is_recording

KEYWORD = "disco_pass"
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", CACHE_ARGUMENT, "inputs_embeds", "use_cache")


class Keys(NamedTuple):
    """The keys that a cache returns: how many of them to keep (None is all), and their layout."""

    keep: int | None
    layout: Layout


@dataclass(eq=False)
class ForwardPass:
    tables: dict[str, Tensor]
    slots: Tensor | None
    keys: list[Keys] | None  # for each layer; None where Transformers or the user made the mask

    def epilogue(self, layer: int, head_dim: int, cos: Tensor, sin: Tensor, device: torch.device) -> Epilogue:
        q, k, v = [self.tables[space][layer].to(device) if space in self.tables else None for space in "qkv"]
        slots = None if self.slots is None else self.slots.to(device)
        return Epilogue(head_dim, cos.narrow(-1, 0, head_dim // 2), sin.narrow(-1, 0, head_dim // 2), (q, k, v), slots)


def replaces_attention(config: Any) -> bool:
    """Whether the configured attention is one whose result ours reproduces, not a paged or user-registered one."""
    name = config._attn_implementation
    return name in (None, "eager", "sdpa", "flex_attention") or name.startswith("flash_attention_")


def before_decoder(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]] | None:
    """A forward pre-hook that hands a ``ForwardPass`` to the layers, and keeps Transformers from building a mask."""
    kwargs = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if inputs is None or inputs.ndim < 2:
        return None  # Transformers has the error for this
    state: PatchState = decoder.disco_state
    config, device = decoder.config, inputs.device
    batch, tokens = inputs.shape[:2]
    mask, positions, cache = kwargs.get("attention_mask"), kwargs.get("position_ids"), cache_in(kwargs)
    real = mask.to(device, torch.bool) if isinstance(mask, Tensor) and mask.ndim == 2 else None
    if real is not None and real.shape[0] != batch:
        raise ValueError(f"the attention mask has {real.shape[0]} rows, but the batch has {batch}")
    ordinary_cache = cache is None or isinstance(cache, Cache)  # continuous batching has its own kind
    cache = cache if ordinary_cache else None
    if state.block is not None and cache is not None:
        state.block.check_cache(cache, real, batch)
    current = steering_for(state, batch, tokens, device, real, positions, cache)

    causal = kwargs.get("is_causal", getattr(config, "is_causal", None)) in (None, True)
    if causal and ordinary_cache and replaces_attention(config) and (mask is None or real is not None):
        if real is None and positions is not None and cache is None and _honours_packing(decoder, kwargs):
            current.keys = [Keys(None, _packed(positions.to(device)))] * state.geometry.layers
        else:
            current.keys = _keys_by_layer(cache, state.geometry.layers, tokens, _unless_all_real(real, tokens), device)
        # Transformers passes any 4-D mask through untouched.
        kwargs["attention_mask"] = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device)
    kwargs[KEYWORD] = current
    return (), kwargs


def after_decoder(decoder: Any, args: tuple[Any, ...], output: Any) -> None:
    """A forward hook that records on the cache which steering filled it."""
    block = decoder.disco_state.block
    if block is not None:
        for value in output if isinstance(output, tuple) else output.values():
            if isinstance(value, Cache):
                block.stamp(value)


def steering_for(
    state: PatchState,
    batch: int,
    tokens: int,
    device: torch.device,
    real: Tensor | None,
    positions: Tensor | None,
    cache: Any,
    layer: int = 0,
) -> ForwardPass:
    block = state.block
    if block is None:
        return ForwardPass({}, None, None)
    numbers = None
    if block.start is not None:
        numbers = torch.arange(tokens, device=device) + (0 if cache is None else cache.get_seq_length(layer))
        if real is not None:
            numbers = real.cumsum(1)[:, numbers.clamp(max=real.shape[1] - 1)] - 1
        elif positions is not None:
            numbers = positions.to(device)
    return ForwardPass(*block.select(batch, numbers, state.generating > 0, device), None)


def keys_of_layer(cache: Any, layer: int, tokens: int, real: Tensor | None, device: torch.device) -> Keys:
    """Must be called before the layer's cache is updated."""
    length, dropped, past = tokens, 0, 0
    if cache is not None:
        (length, dropped), past = cache.get_mask_sizes(tokens, layer), cache.get_seq_length(layer)
    used: Any = past + tokens - dropped
    count = used.to(device).view(1) if isinstance(used, Tensor) else None
    # Compiled code does not compare the two, which would cost a compilation on the step that fills the cache.
    keep = None if count is not None or (not torch.compiler.is_compiling() and used == length) else used
    if real is None:
        return Keys(keep, Layout(count))
    stop = dropped + (length if keep is None else keep)
    return Keys(keep, Layout(count, key_mask=F.pad(real, (0, stop - real.shape[1]))[:, dropped:]))


def _keys_by_layer(cache: Any, layers: int, tokens: int, real: Tensor | None, device: torch.device) -> list[Keys]:
    sliding = [] if cache is None else list(cache.is_sliding)
    sliding += [False] * (layers - len(sliding))
    by_kind = {kind: keys_of_layer(cache, sliding.index(kind), tokens, real, device) for kind in set(sliding)}
    return [by_kind[kind] for kind in sliding]


def _unless_all_real(real: Tensor | None, tokens: int) -> Tensor | None:
    # One wait for the GPU is worth a faster prefill, but not worth stalling a decode step.
    if real is None or is_recording(real.device) or (tokens == 1 and not real.is_cpu):
        return real
    return None if real.all() else real


def _honours_packing(decoder: Any, kwargs: dict[str, Any]) -> bool:
    """Transformers reads restarting positions as packed sequences when it keeps no cache, or under FlashAttention."""
    use_cache = decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    checkpointing = decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled()
    return not use_cache or checkpointing or "flash" in (decoder.config._attn_implementation or "")


def _packed(positions: Tensor) -> Layout:
    restarts = F.pad(positions.diff(dim=1) != 1, (1, 0))
    if not is_recording(positions.device) and not restarts.any():
        return Layout()
    return Layout(first_key=(restarts * torch.arange(positions.shape[1], device=positions.device)).cummax(1).values)


def mask_for_generate(*, config: Any, attention_mask: Tensor | None, **arguments: Any) -> Any:
    """Stands in for the 4-D masks that ``generate`` builds for a static cache. Its shape is as fixed as theirs."""
    if not replaces_attention(config):
        return create_masks_for_generate(config=config, attention_mask=attention_mask, **arguments)
    if attention_mask is None:
        return None
    layers = cache_in(arguments).layers
    length = max(attention_mask.shape[1], *(layer.max_cache_len for layer in layers))
    return F.pad(attention_mask.bool(), (0, length - attention_mask.shape[1]), value=True)
