"""The definition of steered attention: it brings any layout to a padded batch, and applies the offsets."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import is_functional
from ..attention import Attention, HeadOffsets, Layout, Rotary
from . import dense_attention
from .qkv import rotate, rotation

_KEY_ELEMENTS_AT_ONCE = 2**21  # a gathered group stays in a CPU's cache


class Group(NamedTuple):
    """Sequences of like size, as a padded batch."""

    sequences: Tensor
    sources: Tensor  # [sequences, queries]: rows of the flattened q
    targets: Tensor  # the same, but padding goes to a spare row
    keys: tuple[Tensor, Tensor]  # the two leading indices into k and v
    layout: Layout


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention, groups: list[Group] | None = None) -> Tensor:
    """``groups`` is the ``plan`` of a ragged layout, for a caller that uses it more than once."""
    if not call.layout.is_ragged:
        return _attend_padded(q, k, v, call)
    if q.numel() == 0 or k.numel() == 0:
        return q * 0
    flat_q = q.flatten(0, 1)
    out = flat_q.new_zeros(flat_q.shape[0] + 1, *flat_q.shape[1:])
    for group in plan(q, k, call) if groups is None else groups:
        padded = Attention(call.scoring, group.layout)
        if call.is_steered:
            offsets = HeadOffsets._make(of_sequences(tensor, group.sequences) for tensor in call.offsets)
            rotary = call.rotary._replace(position=of_sequences(call.rotary.position, group.sequences))
            padded = padded._replace(offsets=offsets, rotary=rotary)
        out[group.targets] = _attend_padded(
            flat_q[group.sources], _gather(k, group.keys), _gather(v, group.keys), padded
        )
    return out[:-1].view(q.shape)


def plan(q: Tensor, k: Tensor, call: Attention) -> list[Group]:
    layout = call.layout
    query_ends, query_counts, key_counts = spans(q, k, layout)
    skipped = torch.zeros_like(key_counts)
    # Keys that have left every query's window are not gathered, unless something goes by a key's position.
    if call.scoring.left >= 0 and layout.first_key is None and layout.key_mask is None and call.rotary.cos is None:
        skipped = (key_counts - query_counts - min(call.scoring.left, 2**30)).clamp(min=0)
        key_counts = key_counts - skipped
    groups = []
    for chosen, queries, keys, even in _of_like_size(q, k, layout, query_counts, key_counts):
        # Queries are padded on the left, since the last one lines up with the last key.
        back = torch.arange(-queries, 0, device=q.device)
        rows = query_ends[chosen, None] + back
        padding = back < -query_counts[chosen, None]
        first_key, mask, counts = (
            of_sequences(layout.first_key, chosen),
            of_sequences(layout.key_mask, chosen),
            key_counts[chosen],
        )
        # Padding repeats a sequence's own tokens, so garbage elsewhere cannot reach it.
        sources = torch.where(padding, rows[:, -1:], rows).clamp(min=0)
        key = torch.minimum(torch.arange(keys, device=q.device), counts[:, None] - 1).clamp(min=0)
        if first_key is not None:
            key = torch.maximum(key, first_key[:, :1]).clamp(max=keys - 1)
        empty = counts <= (0 if first_key is None else first_key[:, 0])
        targets = rows.masked_fill(padding | empty[:, None], q.shape[0] * q.shape[1])
        padded = Layout(None if even else counts, first_key, None if mask is None else mask[:, :keys])
        groups.append(Group(chosen, sources, targets, locate(k, layout, chosen, key + skipped[chosen, None]), padded))
    return groups


def spans(q: Tensor, k: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """For each sequence: where its queries end in the flattened ``q``, how many they are, and how many keys it uses."""
    sequences, queries, keys = layout.sizes(q, k)
    starts = layout.cu_seqlens_q
    if starts is None:
        starts = torch.arange(sequences + 1, device=q.device) * queries
    if layout.context_lens is not None:
        key_counts = layout.context_lens.expand(sequences)
    elif layout.cu_seqlens_k is not None:
        key_counts = layout.cu_seqlens_k.diff()
    else:
        key_counts = torch.full((sequences,), keys, device=q.device)
    return starts[1:].long(), starts.diff(), key_counts.clamp(0, keys)


def locate(k: Tensor, layout: Layout, sequences: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The two leading indices into ``k`` of ``key [sequences, keys]``."""
    if layout.block_table is not None:
        page = layout.block_table[sequences[:, None], key // k.shape[1]]
        return page.clamp(0, k.shape[0] - 1).long(), key % k.shape[1]
    if layout.cu_seqlens_k is not None:
        return torch.zeros_like(key), (layout.cu_seqlens_k[sequences, None] + key).clamp(max=k.shape[1] - 1)
    rows = sequences if layout.cache_rows is None else layout.cache_rows[sequences]
    return rows[:, None].long(), key


def _gather(cache: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
    if not cache.is_contiguous():
        return cache[at]
    rows = at[0] * cache.shape[1] + at[1]  # whole rows copy several times faster
    return cache.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _of_like_size(
    q: Tensor, k: Tensor, layout: Layout, query_counts: Tensor, key_counts: Tensor
) -> Iterator[tuple[Tensor, int, int, bool]]:
    """Sequences of like size, the most queries and keys among them, and whether all have that many keys."""
    sequences, queries, keys = layout.sizes(q, k)
    traced = torch.compiler.is_compiling() or type(key_counts) is not Tensor or is_functional(key_counts)
    if traced or (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # the lengths cannot be read
        yield torch.arange(sequences, device=q.device), queries, keys, False
        return
    sizes = zip(query_counts.tolist(), key_counts.tolist(), range(sequences), strict=True)
    waiting = sorted(size for size in sizes if size[0] and size[1])
    budget = _KEY_ELEMENTS_AT_ONCE * (1 if q.is_cpu else 64) // (k.shape[2] * k.shape[3])
    while waiting:
        queries, keys, first = waiting.pop()
        chosen, even = [first], True
        while waiting and 2 * waiting[-1][0] > queries and (len(chosen) + 1) * max(keys, waiting[-1][1]) <= budget:
            _, count, index = waiting.pop()
            keys, even = max(keys, count), even and count == keys
            chosen.append(index)
        yield torch.tensor(chosen, device=q.device), queries, keys, even


def of_sequences(tensor: Tensor | None, sequences: Tensor) -> Tensor | None:
    return tensor if tensor is None or tensor.shape[0] == 1 else tensor[sequences]


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    return _steered_padded(_attend_dense, q, k, v, call) if call.is_steered else _attend_dense(q, k, v, call)


def _attend_dense(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    return dense_attention.attend(q, k, v, call.scoring, call.layout)


def _steered_padded(
    attend_unsteered: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, call: Attention
) -> Tensor:
    keys = k.shape[1] if call.layout.context_lens is None else call.layout.context_lens[:, None]
    own_key = torch.arange(-q.shape[1], 0, device=q.device)[None] + keys
    return steer_outputs(attend_unsteered(steer_queries(q, call, own_key), k, v, call), call, own_key, keys)


def steered(attend_unsteered: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    """Applies the offsets around an implementation that knows none."""
    if not call.is_steered or not q.numel():
        return attend_unsteered(q, k, v, call)
    if not call.layout.is_ragged:
        return _steered_padded(attend_unsteered, q, k, v, call)
    query_ends, query_counts, key_counts = spans(q, k, call.layout)
    # Each query becomes a batch row of its own, which serves padded and packed queries alike.
    row = torch.arange(q.shape[0] * q.shape[1], device=q.device)
    sequence = torch.searchsorted(query_ends, row, right=True).clamp(max=len(query_counts) - 1)
    keys = key_counts[sequence, None]
    own_key = keys + (row - query_ends[sequence])[:, None]
    by_query = Attention(
        call.scoring,
        call.layout._replace(first_key=of_sequences(call.layout.first_key, sequence)),
        HeadOffsets._make(of_sequences(tensor, sequence) for tensor in call.offsets),
        call.rotary._replace(position=of_sequences(call.rotary.position, sequence)),
    )
    steered = steer_queries(q.reshape(-1, 1, *q.shape[2:]), by_query, own_key)
    out = attend_unsteered(steered.view(q.shape), k, v, call)
    return steer_outputs(out.reshape(steered.shape), by_query, own_key, keys).view(q.shape)


def steer_queries(q: Tensor, call: Attention, own_key: Tensor) -> Tensor:
    """``own_key [batch, queries]`` is the key that each query lines up with, and so its position."""
    if call.offsets.q is None:
        return q
    offset = _masked(call.offsets.q, call.offsets.q_mask, q.dtype)
    position = own_key if call.rotary.position is None else call.rotary.position[:, None]
    return (q + turned(offset, call.rotary, position)).to(q.dtype)


def steer_outputs(out: Tensor, call: Attention, own_key: Tensor, context_lens: Tensor | int) -> Tensor:
    """A query's weights sum to 1, so an offset on every value is that offset on its output, if it sees a key."""
    if call.offsets.v is None:
        return out
    assert call.layout.key_mask is None
    scoring, first_key = call.scoring, call.layout.first_key
    offset = _masked(call.offsets.v, call.offsets.v_mask, out.dtype)
    offset = offset.repeat_interleave(out.shape[2] // offset.shape[2], dim=2)
    if first_key is None and isinstance(context_lens, int) and context_lens >= out.shape[1]:  # each sees its own key
        return (out + offset).to(out.dtype) if torch.is_grad_enabled() else out.add_(offset)
    low = torch.zeros_like(own_key) if scoring.left < 0 else (own_key - scoring.left).clamp(min=0)
    low = low if first_key is None else torch.maximum(low, first_key)
    sees = (low < context_lens) & ((low <= own_key + scoring.right) | (scoring.right < 0))
    return torch.where(sees[..., None, None], out + offset, out).to(out.dtype)


def _masked(offset: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    offset = offset.to(torch.promote_types(dtype, torch.float32))
    return (offset if mask is None else torch.where(mask[..., None], offset, 0.0)).unsqueeze(1)


def turned(x: Tensor, rotary: Rotary, position: Tensor) -> Tensor:
    """``x [batch, tokens, heads, head_dim]`` rotated to ``position [batch, tokens]``, in at least float32."""
    if rotary.cos is None or rotary.sin is None:
        return x
    position = position.clamp(0, rotary.cos.shape[0] - 1)
    factors = rotation(rotary.cos[position], rotary.sin[position], torch.promote_types(x.dtype, torch.float32))
    width = 2 * rotary.cos.shape[1]
    moving, still = x[..., :width], x[..., width:]
    if rotary.interleaved:
        moving = rotate(moving.unflatten(-1, (-1, 2)).mT.flatten(-2), *factors).unflatten(-1, (2, -1)).mT.flatten(-2)
    else:
        moving = rotate(moving, *factors)
    return torch.cat((moving, still.expand(*moving.shape[:-1], -1)), dim=-1)


def append(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, layout: Layout, rotary: Rotary) -> Tensor:
    """Writes ``k`` and ``v`` after the ``layout.context_lens`` keys of each sequence, and returns ``q``.

    With rotary tables, ``q`` and ``k`` are first turned to their positions.
    """
    assert layout.context_lens is not None
    counts = layout.context_lens.expand(len(k)).long()[:, None]
    key = counts + torch.arange(k.shape[1], device=k.device)
    at = locate(k_cache, layout, torch.arange(len(k), device=k.device), key)
    k_cache[at], v_cache[at] = turned(k, rotary, key).to(k.dtype), v
    position = counts + (torch.arange(q.shape[1], device=q.device) if rotary.position is None else 0)
    return turned(q, rotary, position).to(q.dtype)
