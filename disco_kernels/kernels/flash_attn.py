"""Attention through the optional flash-attn package. It knows no offsets, so they are applied around it."""

from typing import Any

import flash_attn
import torch
from torch import Tensor

from .attention import Attention
from .reference import attention as reference


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    return reference.steered(_attend, q, k, v, call)


def _attend(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    scoring, layout = call.scoring, call.layout
    sequences, queries, keys = layout.sizes(q, k)
    # By keyword, because FlashAttention's versions order their arguments differently.
    options = {
        "softmax_scale": scoring.scale,
        "causal": scoring.right == 0,
        "window_size": (scoring.left, scoring.right),
        "softcap": scoring.softcap,
    }
    out: Tensor
    if layout.query_starts is not None:
        k, v = (k[0], v[0]) if layout.block_table is None else (k, v)
        out = flash_attn.flash_attn_varlen_func(
            q[0], k, v, cu_seqlens_q=_int32(layout.query_starts), cu_seqlens_k=_int32(layout.key_starts),
            max_seqlen_q=queries, max_seqlen_k=keys, block_table=_int32(layout.block_table), **options,
        )[None]  # fmt: skip
    elif layout.is_ragged or layout.first_key is not None:
        leftpad = None if layout.first_key is None else layout.first_key[:, 0].expand(sequences)
        out = flash_attn.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=_int32(reference.spans(q, k, layout)[2]), cache_batch_idx=_int32(layout.cache_rows),
            cache_leftpad=_int32(leftpad), block_table=_int32(layout.block_table), num_splits=layout.splits, **options,
        )  # fmt: skip
    else:
        out = flash_attn.flash_attn_func(q, k, v, **options)
    return out


def _int32(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.to(torch.int32).contiguous()
