"""Attention that forms its scores in PyTorch, for the FlashAttention options that no kernel of ours has.

It works through the queries in chunks, so memory is linear in the length unless the weights are returned. Its
backward pass is only matrix products, which makes it deterministic.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .attention import Attention, HeadOffsets, Layout
from .reference import attention as reference
from .reference.dense_attention import visible

_SCORES_AT_ONCE = 2**24
_BLOCK = 128  # FlashAttention pads the weights that it returns to a multiple of this


class Extras(NamedTuple):
    dropout_p: float = 0.0
    alibi_slopes: Tensor | None = None  # [1 or sequences, heads]
    returns_weights: bool = False


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention, extras: Extras) -> tuple[Tensor, Tensor, Tensor]:
    """The output; each query's log-sum-exp, ``[batch, heads, queries]``; and the weights, or an empty tensor.

    Weights are ``[sequences, heads, queries, keys]``, as they were before dropout, and negative where dropped.
    """
    flat_q, width = q.flatten(0, 1), _padded(call.layout.sizes(q, k)[2]) * extras.returns_weights
    rows, heads = flat_q.shape[0] + 1, q.shape[2]  # padding goes to a spare row
    out, weights = F.pad(flat_q * 0, (0, 0, 0, 0, 0, 1)), q.new_zeros(rows, heads, width)
    lse = q.new_full((rows, heads), torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    # Planned with no window, so that every key keeps its place.
    unwindowed = call._replace(scoring=call.scoring._replace(left=-1))
    for group in reference.plan(q, k, unwindowed) if q.numel() and k.numel() else ():
        *offsets, position, slopes = (
            reference.of_sequences(tensor, group.sequences)
            for tensor in (*call.offsets, call.rotary.position, extras.alibi_slopes)
        )
        padded = Attention(call.scoring, group.layout, HeadOffsets(*offsets), call.rotary._replace(position=position))
        inputs = flat_q[group.sources], _gather(k, group.keys), _gather(v, group.keys)
        *results, matrix = _attend_padded(*inputs, padded, extras._replace(alibi_slopes=slopes))
        out[group.targets], lse[group.targets] = results
        weights[group.targets] = F.pad(matrix, (0, width - matrix.shape[-1]))
    by_sequence = _by_sequence(weights, q, k, call.layout) if extras.returns_weights else q.new_empty(0)
    return out[:-1].view(q.shape), lse[:-1].view(q.shape[:3]).transpose(1, 2).contiguous(), by_sequence


def _gather(cache: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
    """``cache[at]``, with a deterministic gradient: that takes indexing on a GPU, and ``index_select`` on a CPU."""
    if not cache.is_cpu:
        return cache[at]
    rows = at[0] * cache.shape[1] + at[1]
    return cache.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, *cache.shape[2:])


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, call: Attention, extras: Extras) -> list[Tensor]:
    batch, queries, heads, _ = q.shape
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    keys = k.shape[1] if call.layout.context_lens is None else call.layout.context_lens[:, None]
    own_key = torch.arange(-queries, 0, device=q.device)[None] + keys
    q, size = reference.steer_queries(q, call, own_key), max(1, _SCORES_AT_ONCE // (batch * heads * k.shape[1]))
    chunks = []
    for start in range(0, queries, size):
        arguments = q, k, v, own_key, call, extras, start, min(start + size, queries)
        recompute = torch.is_grad_enabled() and size < queries
        chunks.append(checkpoint(_chunk, *arguments, use_reentrant=False) if recompute else _chunk(*arguments))
    out, mass, lse, weights = (torch.cat(parts, dim=1) for parts in zip(*chunks, strict=True))
    # After dropout a query's weights no longer sum to 1, so the values' offset is scaled by what they do sum to.
    out = out + mass[..., None] * reference.steer_outputs(torch.zeros_like(out), call, own_key, keys)
    return [out.to(dtype), lse, weights.to(dtype)]


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, own_key: Tensor, call: Attention, extras: Extras, start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, total weight, log-sum-exp and weights of some queries, each ``[batch, queries, heads, ...]``."""
    scoring, keys, grouped = call.scoring, k.shape[1], (k.shape[2], q.shape[2] // k.shape[2])
    scores = torch.einsum("bqhgd,bkhd->bqhgk", q[:, start:stop].unflatten(2, grouped), k).flatten(2, 3) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    if extras.alibi_slopes is not None:
        distance = (own_key[:, start:stop, None, None] - torch.arange(keys, device=q.device)).abs()
        scores = scores - extras.alibi_slopes[:, None, :, None].to(scores.dtype) * distance
    seen = visible(scoring, call.layout, q.shape[1], keys, q.device, (start, stop))
    seen = scores.new_ones(1, dtype=torch.bool) if seen is None else seen.transpose(1, 2)
    scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
    lse = scores.logsumexp(-1).masked_fill(~seen.any(-1), torch.inf)  # FlashAttention's mark for a query with no key
    weights = signed = scores.softmax(-1) * seen
    if extras.dropout_p:
        kept = torch.rand_like(weights) >= extras.dropout_p
        weights, signed = weights * kept / (1 - extras.dropout_p), torch.where(kept, weights, -weights)
    out = torch.einsum("bqhgk,bkhd->bqhgd", weights.unflatten(2, grouped), v).flatten(2, 3)
    return out, weights.sum(-1), lse, signed.detach()[..., : keys * extras.returns_weights].clone()


def _by_sequence(weights: Tensor, q: Tensor, k: Tensor, layout: Layout) -> Tensor:
    ends, counts, _ = reference.spans(q, k, layout)
    query = torch.arange(_padded(layout.sizes(q, k)[1]), device=q.device)
    rows = ((ends - counts)[:, None] + query).clamp(max=len(weights) - 1)
    return weights[rows].masked_fill((query >= counts[:, None])[..., None, None], 0).transpose(1, 2).contiguous()


def _padded(length: int) -> int:
    return -(-length // _BLOCK) * _BLOCK
