"""Transformers' padding masks, caches and packed positions as a ``Layout``, with no tokens-by-tokens mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.attention import Layout
from ..ops.backends import BackendUnavailable
from .recording import ensure, is_recording


class Keys(NamedTuple):
    """The keys that a cache returns: how many of them to keep (None is all), and their layout."""

    keep: int | None
    layout: Layout
    device: torch.device | None = None  # where the layout is, if that is known


def keys_by_layer(
    cache: Any, layers: Sequence[int], tokens: int, real: Tensor | None, device: torch.device, backend: str
) -> list[Keys]:
    """The ``Keys`` of each of ``layers``. Call it before the cache is updated. ``real`` is false for padding."""
    # One wait for the GPU is worth a faster prefill, but not worth stalling a decode step.
    if real is not None and not is_recording(device) and (tokens > 1 or real.is_cpu) and real.all():
        real = None
    sliding = [] if cache is None else cache.is_sliding
    kinds = [layer < len(sliding) and sliding[layer] for layer in layers]
    by_kind = {kind: _keys(cache, layers[kinds.index(kind)], tokens, real, device, backend) for kind in set(kinds)}
    return [by_kind[kind] for kind in kinds]


def _keys(cache: Any, layer: int, tokens: int, real: Tensor | None, device: torch.device, backend: str) -> Keys:
    length, dropped, past = tokens, 0, 0
    if cache is not None:
        (length, dropped), past = cache.get_mask_sizes(tokens, layer), cache.get_seq_length(layer)
    used: Any = past + tokens - dropped
    count = used.to(device).view(1) if isinstance(used, Tensor) else None
    # Compiled code does not compare the two, which would cost a compilation on the step that fills the cache.
    keep = None if count is not None or (not torch.compiler.is_compiling() and used == length) else used
    if real is None:
        return Keys(keep, Layout(count), device)
    stop = dropped + (length if keep is None else keep)
    mask = F.pad(real, (0, stop - real.shape[1]))[:, dropped:]
    # Where the padding ends and where it resumes, so that kernels skip it and mask only the blocks that need it.
    begun = mask.cumsum(1) > 0
    resumed = (begun & ~mask).cumsum(1) > 0
    first_key, first_gap = (~begun).sum(1, keepdim=True), (~resumed).sum(1)
    if backend != "flash-attn":
        return Keys(keep, Layout(count, first_key, mask, first_gap), device)
    # Padding on the right needs no mask: causal attention hides it from every real token.
    after_gap = mask & resumed & (torch.arange(mask.shape[1], device=device) < used)
    ensure(~after_gap.any(), "the 'flash-attn' backend cannot mask padding between real tokens; pad on the left")
    return Keys(keep, Layout(count, first_key))


def text_starts(positions: Tensor) -> Tensor | None:
    """For each token, where its text begins, if restarting positions say that several are packed into a row."""
    restarts = F.pad(positions.diff(dim=1) != 1, (1, 0))
    if not is_recording(positions.device) and not restarts.any():
        return None
    return (restarts * torch.arange(positions.shape[1], device=positions.device)).cummax(1).values


def packed_keys(starts: Tensor, layers: int, backend: str) -> list[Keys]:
    if backend == "flash-attn":
        raise BackendUnavailable("the 'flash-attn' backend does not take packed position_ids; use backend='auto'")
    return [Keys(None, Layout(first_key=starts))] * layers
