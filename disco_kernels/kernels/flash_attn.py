"""Attention through the optional flash-attn package. It knows no offsets, so they are applied around it."""

from typing import Any

import torch

# By name, because flash-attn-4 alone also makes a package called flash_attn, which has none of them.
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from .attention import Attention
from .reference import attention as reference


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    return reference.steered(_attend, q, k, v, call)


def _attend(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    scoring, layout = call.scoring, call.layout
    sequences, queries, keys = layout.sizes(q, k)
    # A side that hides nothing is dropped: FlashAttention reads a group's keys once only where there is no window.
    left = -1 if scoring.left >= keys - 1 else scoring.left
    right = -1 if scoring.right >= queries - 1 else scoring.right
    if queries > keys and (right >= keys or right < 0 <= left):
        # FlashAttention cannot express this window: it measures the right side against the keys, not the queries.
        return reference.attend(q, k, v, Attention(scoring, layout))
    if queries == 1 and left >= 0 and layout.cu_seqlens_q is None and layout.block_table is None:
        start = (reference.spans(q, k, layout)[2][:, None] - 1 - left).clamp(min=0)  # one query's window is padding
        start = start if layout.first_key is None else torch.maximum(start, layout.first_key)
        layout, left = layout._replace(first_key=start), -1
    # By keyword, because FlashAttention's versions order their arguments differently.
    options = {
        "softmax_scale": scoring.scale,
        "causal": right == 0,
        "window_size": (left, right),
        "softcap": scoring.softcap,
    }
    out: Tensor
    if layout.cu_seqlens_q is not None:
        k, v = (k[0], v[0]) if layout.block_table is None else (k, v)
        out = flash_attn_varlen_func(
            q[0], k, v, cu_seqlens_q=_int32(layout.cu_seqlens_q), cu_seqlens_k=_int32(layout.cu_seqlens_k),
            max_seqlen_q=queries, max_seqlen_k=keys, block_table=_int32(layout.block_table), **options,
        )[None]  # fmt: skip
    elif layout.is_ragged or layout.first_key is not None:
        leftpad = None if layout.first_key is None else layout.first_key[:, 0].expand(sequences)
        out = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=_int32(reference.spans(q, k, layout)[2]), cache_batch_idx=_int32(layout.cache_rows),
            cache_leftpad=_int32(leftpad), block_table=_int32(layout.block_table), num_splits=layout.splits, **options,
        )  # fmt: skip
    else:
        out = flash_attn_func(q, k, v, **options)
    return out


def _int32(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.to(torch.int32).contiguous()
