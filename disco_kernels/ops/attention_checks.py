"""Turns the arguments of the FlashAttention-style functions into valid kernel arguments, or says what is wrong."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.attention import HeadOffsets, Layout, Rotary, Scoring
from ..kernels.explicit_attention import Extras
from ..kernels.reference.attention import spans
from .checks import as_int, can_read_values, check_alike, check_index, check_shape

MAX_TOKENS = 2**29  # kernels number tokens in 32 bits; addresses are 64


def unstacked(name: str, stacked: Tensor, *leading: str) -> tuple[Tensor, ...]:
    """Views of the parts of "qkv" or "kv"."""
    check_alike({name: stacked}, dtype=True)
    if stacked.ndim != len(leading) + 3 or stacked.shape[-3] != len(name):
        layout = f"[{', '.join(leading)}, {len(name)}, heads, head_dim]"
        raise ValueError(f"{name} must be {layout}, not {list(stacked.shape)}")
    return stacked.unbind(-3)


def check_tensors(q: Tensor, k: Tensor, v: Tensor, q_dims: int, kv_dims: int, names: Sequence[str] = "qkv") -> None:
    check_alike(dict(zip(names, (q, k, v), strict=True)), dtype=True)
    for name, tensor, dims in zip(names, (q, k, v), (q_dims, kv_dims, kv_dims), strict=True):
        if tensor.ndim != dims or tensor.shape[-1] == 0 or tensor.shape[-2] == 0:
            layout = "[batch, tokens, heads, head_dim]" if dims == 4 else "[tokens, heads, head_dim]"
            raise ValueError(f"{name} must be {layout}, not {list(tensor.shape)}")
        if tensor.shape[-3] > MAX_TOKENS:
            raise ValueError(f"{name} has more than the {MAX_TOKENS:,} tokens that one call takes")
    check_shape(names[2], v, k.shape, meaning=f"the shape of {names[1]}")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has heads of width {q.shape[-1]}, but {names[1]} has {k.shape[-1]}")
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's {q.shape[-2]} heads are not a multiple of {names[1]}'s {k.shape[-2]}")


def as_scoring(q: Tensor, scale: float | None, causal: bool, window: Sequence[int], softcap: float | None) -> Scoring:
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    if not 0 < scale < math.inf:
        raise ValueError(f"softmax_scale must be positive and finite, not {scale}")
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be 0 for none, or positive and finite, not {softcap}")
    window = window.tolist() if hasattr(window, "tolist") else window  # FlashAttention's callers may pass a tensor
    if not isinstance(window, (tuple, list)) or len(window) != 2 or min(window) < -1:
        raise ValueError(f"window_size must be (left, right), with -1 for no limit, not {window!r}")
    return Scoring(float(scale), float(softcap or 0.0), as_int(window[0]), 0 if causal else as_int(window[1]))


def as_extras(q: Tensor, sequences: int, dropout_p: float, slopes: Tensor | None, return_attn_probs: bool) -> Extras:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}")
    if slopes is not None:
        heads = q.shape[-2]
        check_alike({"q": q, "alibi_slopes": slopes}, dtype=False)
        check_shape("alibi_slopes", slopes, (heads,), (sequences, heads), meaning="one for all rows or for each")
        slopes = slopes.reshape(-1, heads)
    return Extras(float(dropout_p), slopes, bool(return_attn_probs and dropout_p))


def as_offsets(q: Tensor, k: Tensor, sequences: int, given: HeadOffsets) -> HeadOffsets:
    names = ("q_offset", "v_offset", "q_mask", "v_mask")
    check_alike({"q": q, **dict(zip(names, given, strict=True))}, dtype=False)
    heads, kv_heads, head_dim = q.shape[-2], k.shape[-2], q.shape[-1]
    shapes = (heads, head_dim), (kv_heads, head_dim), (heads,), (kv_heads,)
    batched: list[Tensor | None] = []
    for index, (name, tensor, shape) in enumerate(zip(names, given, shapes, strict=True)):
        if tensor is not None:
            check_shape(name, tensor, shape, (1, *shape), (sequences, *shape), meaning="one for all rows or for each")
            if index < 2 and not tensor.is_floating_point():
                raise TypeError(f"{name} must hold floating-point numbers, not {tensor.dtype}")
            if index >= 2 and tensor.dtype != torch.bool:
                raise TypeError(f"{name} must be bool, not {tensor.dtype}")
            if index >= 2 and given[index - 2] is None:
                raise ValueError(f"{name} was given without {names[index - 2]}")
            tensor = tensor if tensor.ndim > len(shape) else tensor.unsqueeze(0)
        batched.append(tensor)
    return HeadOffsets(*batched)


def as_rotary(q: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool, keys: int, used: bool) -> Rotary:
    if cos is None and sin is None:
        return Rotary()
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if not used:
        raise ValueError("the rotary tables would turn nothing: they apply to q_offset, and to new keys for a cache")
    check_alike({"q": q, "rotary_cos": cos}, dtype=False)
    check_alike({"rotary_cos": cos, "rotary_sin": sin}, dtype=True)
    if cos.ndim != 2 or not 0 < 2 * cos.shape[1] <= q.shape[-1] or cos.shape[0] < max(keys, 1):
        raise ValueError(
            f"rotary_cos has the shape {list(cos.shape)}; expected [at least {keys} positions, "
            f"at most head_dim / 2 = {q.shape[-1] // 2}]"
        )
    check_shape("rotary_sin", sin, cos.shape, meaning="the shape of rotary_cos")
    return Rotary(cos, sin, bool(interleaved))


def check_per_sequence(q: Tensor, count: int, **indices: Tensor | None) -> None:
    """Checks that each is an index tensor on q's device whose first size is ``count``. A block table has a second."""
    check_alike({"q": q, **indices}, dtype=False)
    for name, tensor in indices.items():
        if tensor is not None:
            check_index(name, tensor)
            pages = [tensor.shape[-1] if tensor.ndim == 2 else 1] if name == "block_table" else []
            check_shape(name, tensor, (count, *pages), meaning="an entry for each sequence")


def check_starts(name: str, starts: Tensor, total: int | None, longest: int) -> None:
    if not can_read_values(starts):
        return
    lengths = starts.diff()
    if starts[0] != 0 or (lengths < 0).any() or (total is not None and starts[-1] > total):
        raise ValueError(f"cu_seqlens_{name} must rise from 0 to at most the number of tokens, but is {starts}")
    if len(lengths) and lengths.max() > longest:
        raise ValueError(f"max_seqlen_{name} is {longest}, but a sequence has {int(lengths.max())} tokens")


def check_cache_use(q: Tensor, cache: Tensor, layout: Layout) -> None:
    """Checks lengths and indices against the cache. On a GPU that would stall, so the kernels clamp them instead."""
    if not can_read_values(q):
        return
    capacity = layout.capacity(cache)
    counts = layout.context_lens if layout.cu_seqlens_k is None else layout.cu_seqlens_k.diff()
    if counts is not None and ((counts < 0) | (counts > capacity)).any():
        raise ValueError(f"the cache holds {capacity} keys a sequence, but the lengths with any new keys are {counts}")
    name, rows = "cache_batch_idx", layout.cache_rows
    if layout.block_table is not None:
        starts = torch.arange(layout.block_table.shape[1]) * cache.shape[1]
        name, rows = "block_table", layout.block_table[starts < spans(q, cache, layout)[2][:, None]]
    if rows is not None and ((rows < 0) | (rows >= len(cache))).any():
        raise ValueError(f"{name} points outside the cache, whose first size is {len(cache)}")
