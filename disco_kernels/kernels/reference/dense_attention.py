"""Unsteered attention over a padded batch. It works through the queries in chunks, so memory is linear in them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention import Layout, Scoring

_SCORES_AT_ONCE = 2**24


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, layout: Layout) -> Tensor:
    """Keys past ``context_lens`` must be finite; padding need not be. A query that sees no key gives zeros."""
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    if q.numel() == 0 or keys == 0:
        return q * 0
    if is_plain_causal(q, k, scoring, layout):
        return _sdpa(q, k, v, scoring.scale, causal=True)
    k, v = _without_padding(k, v, layout)
    # Short chunks also skip most of what a causal mask hides.
    size = max(1, min(256, _SCORES_AT_ONCE // (batch * heads * keys)))
    if queries <= size:
        return _attend_chunk(q, k, v, scoring, layout, 0, queries)
    recompute = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    chunks = []
    for start in range(0, queries, size):
        arguments = q, k, v, scoring, layout, start, min(start + size, queries)
        chunks.append(
            checkpoint(_attend_chunk, *arguments, use_reentrant=False) if recompute else _attend_chunk(*arguments)
        )
    return torch.cat(chunks, dim=1)


def is_plain_causal(q: Tensor, k: Tensor, scoring: Scoring, layout: Layout) -> bool:
    """Whether SDPA's ``is_causal``, which aligns top-left and has no cap, means the same."""
    unwindowed = scoring.left < 0 or scoring.left >= k.shape[1] - 1
    square = q.shape[1] == k.shape[1]
    whole = not layout.is_ragged and layout.first_key is None and layout.key_mask is None
    return square and unwindowed and whole and scoring.right == 0 and not scoring.softcap


def _without_padding(k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Puts zeros in the padding. It may hold NaN, which a weight of 0 would not hide."""
    if layout.first_key is None and layout.key_mask is None:
        return k, v
    first_key = None if layout.first_key is None else layout.first_key.amin(1, keepdim=True)
    real = visible(Scoring(1.0), layout._replace(first_key=first_key), 1, k.shape[1], k.device)
    assert real is not None
    real = real.permute(0, 3, 1, 2)
    return torch.where(real, k, 0.0), torch.where(real, v, 0.0)


def _attend_chunk(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, layout: Layout, start: int, stop: int) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    low, high = 0, keys
    if layout.context_lens is None:
        if scoring.left >= 0:
            low = min(max(start + keys - queries - scoring.left, 0), keys - 1)
        if scoring.right >= 0:
            high = min(max(stop + keys - queries + scoring.right, low + 1), keys)
    mask = visible(scoring, layout, queries, keys, q.device, (start, stop), (low, high))
    if stop - start < queries:
        q = q[:, start:stop]
    if high - low < keys:
        k, v = k[:, low:high], v[:, low:high]
    return attend_masked(q, k, v, scoring, mask)


def visible(
    scoring: Scoring,
    layout: Layout,
    queries: int,
    keys: int,
    device: torch.device,
    query_span: tuple[int, int] | None = None,
    key_span: tuple[int, int] | None = None,
) -> Tensor | None:
    """Which keys of a span each query of a span sees, as ``[batch, 1, queries, keys]``; None if it is all of them."""
    (start, stop), (low, high) = query_span or (0, queries), key_span or (0, keys)
    ragged = layout.context_lens is not None
    limit_left = scoring.left >= 0 and (ragged or low < stop - 1 + keys - queries - scoring.left)
    limit_right = scoring.right >= 0 and (ragged or high - 1 > start + keys - queries + scoring.right)
    conditions = [] if layout.key_mask is None else [layout.key_mask[:, None, None, low:high]]
    if ragged or limit_left or limit_right or layout.first_key is not None:
        key = torch.arange(low, high, device=device).view(1, 1, 1, -1)
        count = keys if layout.context_lens is None else layout.context_lens.view(-1, 1, 1, 1)
        own_key = torch.arange(start - queries, stop - queries, device=device).view(1, 1, -1, 1) + count
        if ragged and scoring.right != 0:
            conditions.append(key < count)
        if limit_left:
            conditions.append(key >= own_key - scoring.left)
        if limit_right:
            conditions.append(key <= own_key + scoring.right)
        if (first := layout.first_key) is not None:
            conditions.append(key >= (first if first.shape[1] == 1 else first[:, start:stop])[:, None, :, None])
    mask = None
    for condition in conditions:
        mask = condition if mask is None else mask & condition
    return mask


def attend_masked(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, mask: Tensor | None) -> Tensor:
    """Attention under a 4-D mask, which is true where a key is seen, or else is added to the scores."""
    if scoring.softcap:
        return weigh(weights(q, k, scoring, mask), v)
    out = _sdpa(q, k, v, scoring.scale, mask)
    if mask is not None and mask.dtype == torch.bool and not q.is_cpu:
        # What a query with no key gets depends on which GPU kernel SDPA picks.
        out = out.masked_fill(~mask.any(-1, keepdim=True).transpose(1, 2), 0.0)
    return out


def weights(q: Tensor, k: Tensor, scoring: Scoring, mask: Tensor | None) -> Tensor:
    """The attention matrix ``[batch, heads, queries, keys]``, in at least float32."""
    batch, queries, heads, head_dim = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    grouped = q.transpose(1, 2).reshape(batch, k.shape[2], -1, head_dim).to(wide)
    grouped = grouped * (scoring.scale / (scoring.softcap or 1.0))
    scores = (grouped @ k.permute(0, 2, 3, 1).to(wide)).view(batch, heads, queries, -1)
    if scoring.softcap:
        scores = scores.tanh_() * scoring.softcap
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype != torch.bool:
        return (scores + mask).softmax(-1)
    return scores.masked_fill_(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask.any(-1, keepdim=True)


def weigh(matrix: Tensor, v: Tensor) -> Tensor:
    batch, heads, queries, keys = matrix.shape
    out = matrix.view(batch, v.shape[2], -1, keys) @ v.transpose(1, 2).to(matrix.dtype)
    return out.view(batch, heads, queries, -1).transpose(1, 2).to(v.dtype)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    batch, queries, heads, head_dim = q.shape
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        mask = mask.to(q.dtype).clamp(min=torch.finfo(q.dtype).min)
    if queries == 1 and not causal and (mask is None or mask.shape[1] == 1):
        # A group's heads as the queries of one head: its keys are then read once.
        grouped = q.reshape(batch, k.shape[1], -1, head_dim)
        return F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale).reshape(q.shape)
    if q.is_cuda and (mask is not None or q.dtype == torch.float32) and k.shape[1] != heads:
        # Here enable_gqa would select the kernel that holds every score.
        k, v = (t.repeat_interleave(heads // k.shape[1], dim=1) for t in (k, v))
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=causal, scale=scale, enable_gqa=bool(k.shape[1] != heads)
    )
    return out.transpose(1, 2)
