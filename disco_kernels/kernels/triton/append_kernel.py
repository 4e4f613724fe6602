"""The kernel that writes new keys and values to a cache."""

import triton
import triton.language as tl

from .addressing import load_rotated, page_of
from .common import as_mask, narrow


@triton.jit(
    do_not_specialize=["queries", "new_keys", "keys", "count_stride", "table_stride", "page_count", "positions"]
)
def append_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    q_out: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, k_cache_strides: tl.tuple, v_cache_strides: tl.tuple,
    queries: tl.tensor, new_keys: tl.tensor, keys: tl.tensor, context_lens: tl.tensor, count_stride: tl.tensor,
    block_table: tl.tensor, table_stride: tl.tensor, cache_rows: tl.tensor, page_count: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, positions: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
    ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, FIXED_POSITION: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Turns ``BLOCK_M`` heads of one token's query and key, and writes its key and value to the cache."""
    tokens = tl.maximum(queries, new_keys)
    sequence, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    head, column = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64), tl.arange(0, BLOCK_D)
    count = tl.load(context_lens + sequence * count_stride)
    key, rotary, in_head = count + token, (cos, sin, positions), (column < HEAD_DIM)[None, :]
    position = key + tl.zeros((1,), tl.int64)

    if ROTARY_DIM:
        present = as_mask((head < HEADS) & (token < queries))
        rows = q + sequence * q_strides[0] + token * q_strides[1] + head * q_strides[2]
        q_position = position - token if FIXED_POSITION else position
        turned = load_rotated(
            rows, q_strides[3], present, q_position, rotary, HEAD_DIM, BLOCK_D, ROTARY_DIM, INTERLEAVED
        )
        target = q_out + (((sequence * queries + token) * HEADS + head) * HEAD_DIM)[:, None] + column[None, :]
        tl.store(target, narrow(turned, q_out.dtype.element_ty), mask=present[:, None] & in_head)

    fits = (token < new_keys) & (key >= 0) & (key < keys)
    present = as_mask((head < KV_HEADS) & fits)
    row, inner = sequence, key
    if PAGE:
        row, inner = (
            page_of((block_table + sequence * table_stride, page_count), key, fits, PAGE).to(tl.int64),
            key % PAGE,
        )
    if cache_rows is not None:
        row = tl.minimum(tl.maximum(tl.load(cache_rows + sequence), 0), page_count - 1).to(tl.int64)
    for part in tl.static_range(2):
        new, strides = (k, v)[part], (k_strides, v_strides)[part]
        cache, steps = (k_cache, v_cache)[part], (k_cache_strides, v_cache_strides)[part]
        rows = new + sequence * strides[0] + token * strides[1] + head * strides[2]
        turned = load_rotated(
            rows, strides[3], present, position, rotary, HEAD_DIM, BLOCK_D, ROTARY_DIM * (1 - part), INTERLEAVED
        )
        target = cache + (row * steps[0] + inner * steps[1] + head * steps[2])[:, None] + (column * steps[3])[None, :]
        tl.store(target, narrow(turned, cache.dtype.element_ty), mask=present[:, None] & in_head)
