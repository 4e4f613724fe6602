"""Launcher for the CPU's attention kernel."""

from torch import Tensor

from ..attention import Attention, count_stride, unit_stride
from ..qkv import broadcast_strides
from ..reference.attention import steered
from .native import bits, buffer, empty, launch
from .sizes import PANEL

_UNLIMITED = 2**30


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    return steered(_attend, q, k, v, call)


def _attend(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    scoring, layout = call.scoring, call.layout
    q, k, v, key_mask, block_table = map(unit_stride, (q, k, v, layout.key_mask, layout.block_table))
    cu_seqlens_q, cu_seqlens_k, cache_rows = map(
        unit_stride, (layout.cu_seqlens_q, layout.cu_seqlens_k, layout.cache_rows)
    )
    (sequences, queries, keys), (_, tokens, heads, head_dim), kv_heads = layout.sizes(q, k), q.shape, k.shape[2]
    out, group, counts = empty(q.shape, q), heads // kv_heads, layout.context_lens
    if not (out.numel() and k.numel() and sequences):
        return out.zero_()
    tiles = sequences * -(-queries * group // PANEL) if cu_seqlens_q is None else tokens * group // PANEL + sequences
    launch(
        "attention", tiles * kv_heads, tiles, sequences, tokens, kv_heads, group, head_dim,
        buffer(q), *q.stride()[:3], buffer(k), *k.stride()[:3], buffer(v), *v.stride()[:3], buffer(out),
        *k.shape[:2], keys, bits(scoring.scale), bits(scoring.softcap),
        min(scoring.left, _UNLIMITED), min(scoring.right, _UNLIMITED),
        buffer(counts), count_stride(layout),
        buffer(layout.first_key), *broadcast_strides(layout.first_key),
        buffer(key_mask), broadcast_strides(key_mask)[0], buffer(cu_seqlens_q), buffer(cu_seqlens_k),
        buffer(block_table), broadcast_strides(block_table)[0], buffer(cache_rows),
    )  # fmt: skip
    return out
