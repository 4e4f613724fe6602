"""The attention kernels.

Prefill and decode are one kernel. A tile's rows are queries of one KV head: consecutive tokens of one query head in
prefill, and every head of the group for each token in decode and in packed prefill. Each row sees an interval of keys.
Blocks inside every row's interval are swept with no mask, the edges with one, and all others are skipped.
"""

import triton
import triton.language as tl

from .addressing import load_rotated, page_of
from .common import KEY_CACHE, LOG2_E, VALUE_CACHE, as_mask, dot, narrow, pointer_at, tanh


@triton.jit
def _offset_rows(
    offset: tl.tuple, sequence: tl.tensor, head: tl.tensor, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the heads' offsets, and whether each head is steered."""
    table, stride, mask, mask_stride = offset
    steered = head >= 0
    if mask is not None:
        steered = tl.load(mask + sequence * mask_stride + head) != 0
    return table + sequence.to(tl.int64) * stride + head * HEAD_DIM, steered


@triton.jit
def _load_columns(
    rows: tl.tensor,
    step: tl.tensor,
    filled: tl.tensor,
    PART: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    column, present = tl.arange(0, COLUMNS) + PART * COLUMNS, filled[:, None]
    if (PART + 1) * COLUMNS > HEAD_DIM:
        present = present & (column < HEAD_DIM)[None, :]
    return tl.load(rows[:, None] + (column * step)[None, :], mask=present, other=0.0)


@triton.jit
def _sweep(
    state: tl.tuple, q: tl.tensor, source: tl.tuple, bounds: tl.tuple, factors: tl.tuple,
    first: tl.tensor, count: tl.tensor, jump_at: tl.tensor, jump: tl.tensor,
    BLOCK_N: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, CAP: tl.constexpr, MASKED: tl.constexpr,
    TMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds ``count`` blocks of keys into the running softmax, skipping ``jump`` blocks after the first ``jump_at``.

    ``CAP`` is "none", "capped", or "bounded" where the cap is so low that no exponential can leave float32's range.
    Then there is no running maximum, and the accumulator is never rescaled.
    """
    weighted, total, top = state
    k, v, k_strides, v_strides, k_tiles, v_tiles, row, kv_head, key_start, pages = source
    low, high, tile_low, tile_high, key_mask = bounds
    inner, outer = factors
    BLOCK_D: tl.constexpr = q.shape[1]
    PARTS: tl.constexpr = len(weighted)
    for i in range(count):
        block = first + i
        if MASKED:
            block += tl.where(i >= jump_at, jump, 0)
        key = block * BLOCK_N + tl.arange(0, BLOCK_N)
        if MASKED:
            filled = (key >= tile_low) & (key < tile_high)
        else:
            filled = tl.full((BLOCK_N,), True, tl.int1)

        if PAGE:
            at = (page_of(pages, block * BLOCK_N, True, PAGE).to(tl.int32), kv_head, block * BLOCK_N % PAGE, 0)
        else:
            at = (row, kv_head, key_start + block * BLOCK_N, 0)
        if TMA:
            keys = k_tiles.load([at[0], at[1], at[2], at[3]]).reshape(BLOCK_N, BLOCK_D)
        else:
            if PAGE % BLOCK_N:  # the block spans pages
                outer_index, inner_index = page_of(pages, key, filled, PAGE).to(tl.int64), (key % PAGE).to(tl.int64)
                k_base, v_base = k, v
            else:
                # A scalar for the block and constants for its keys, which keeps address arithmetic out of the loop.
                k_base = k + (at[0].to(tl.int64) * k_strides[0] + at[2].to(tl.int64) * k_strides[1])
                v_base = v + (at[0].to(tl.int64) * v_strides[0] + at[2].to(tl.int64) * v_strides[1])
                outer_index, inner_index = 0, tl.arange(0, BLOCK_N).to(tl.int64)
            k_rows = k_base + (outer_index * k_strides[0] + inner_index * k_strides[1])
            keys = _load_columns(k_rows, k_strides[3], filled, 0, BLOCK_D, HEAD_DIM)

        scores = dot(q, keys.T, tl.zeros((q.shape[0], BLOCK_N), tl.float32))
        if CAP != "none":
            scores = tanh(scores * inner, q.dtype)
        if MASKED:
            seen = (key[None, :] >= low[:, None]) & (key[None, :] < high[:, None])
            if key_mask is not None:
                filled = tl.load(key_mask + key, mask=filled, other=0) != 0  # NaN at a weight of 0 would give NaN
                seen = seen & filled[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        if CAP == "bounded":
            weights = narrow(tl.exp2(scores * outer), q.dtype)
            total += tl.sum(weights.to(tl.float32), 1)  # of the rounded weights, or a lone key would not weigh 1
        else:
            new_top = tl.maximum(top, tl.max(scores, 1) * outer)
            base = new_top
            if MASKED:
                base = tl.where(new_top == float("-inf"), 0.0, new_top)
            exact, kept = tl.exp2(scores * outer - base[:, None]), tl.exp2(top - base)
            weights = narrow(exact, q.dtype)
            weighted = [part * kept[:, None] for part in weighted]
            total, top = total * kept + tl.sum(exact, 1), new_top

        sums = ()
        for part in tl.static_range(PARTS):
            if TMA:
                values = v_tiles.load([at[0], at[1], at[2], part * (BLOCK_D // PARTS)]).reshape(
                    BLOCK_N, BLOCK_D // PARTS
                )
            else:
                v_rows = v_base + (outer_index * v_strides[0] + inner_index * v_strides[1])
                values = _load_columns(v_rows, v_strides[3], filled, part, BLOCK_D // PARTS, HEAD_DIM)
            sums += (dot(weights, values, weighted[part]),)  # type: ignore[assignment]
        weighted = sums
    return weighted, total, top


@triton.jit
def _with_value_offset(
    result: tl.tensor, sees: tl.tensor, offset: tl.tuple, sequence: tl.tensor, kv_head: tl.tensor, column: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if offset[0] is not None:
        at, steered = _offset_rows(offset, sequence, kv_head, HEAD_DIM)
        vector = tl.load(at + column, mask=as_mask(steered & (column < HEAD_DIM)), other=0.0).to(tl.float32)
        result += tl.where(sees[:, None], vector[None, :], 0.0)
    return result


_RUN_TIME = [
    "queries", "keys", "row_tiles", "splits", "left", "right", "count_stride", "first_sequence_stride",
    "first_query_stride", "mask_stride", "table_stride", "page_count", "positions", "q_mask_stride", "v_mask_stride",
]  # fmt: skip


@triton.jit(do_not_specialize=_RUN_TIME, do_not_specialize_on_alignment=["key_mask", "addresses"])
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    k_tiles: tl.tensor, v_tiles: tl.tensor, addresses: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, row_tiles: tl.tensor, splits: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    context_lens: tl.tensor, count_stride: tl.tensor,
    first_key: tl.tensor, first_sequence_stride: tl.tensor, first_query_stride: tl.tensor,
    key_mask: tl.tensor, mask_stride: tl.tensor, first_gap: tl.tensor, cu_seqlens_q: tl.tensor, cu_seqlens_k: tl.tensor,
    tile_list: tl.tensor,
    block_table: tl.tensor, table_stride: tl.tensor, cache_rows: tl.tensor, page_count: tl.tensor,
    q_offset: tl.tensor, q_offset_stride: tl.tensor, q_mask: tl.tensor, q_mask_stride: tl.tensor,
    v_offset: tl.tensor, v_offset_stride: tl.tensor, v_mask: tl.tensor, v_mask_stride: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, positions: tl.tensor, fixed_position: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    PAGE: tl.constexpr, CAP: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PARTS: tl.constexpr, EDGES_ONLY: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """``queries`` and ``keys`` are the lengths of q's and k's rows; ``left`` and ``right`` are huge, not -1, for all.

    With ``log_totals``, ``splits`` programs share a tile's keys and ``out`` takes their float32 partial results.
    The output is summed in ``PARTS`` accumulators, side by side, because Triton gives each warp rows of its own only in
    a product that is no wider than it is tall.
    """
    # Heads vary fastest, so that they share keys in L2. The last rows, which see the most keys, go first.
    program = tl.program_id(0)
    first_head, program = program % (HEADS // PACK) * PACK, program // (HEADS // PACK)
    split, program = program % splits, program // splits
    if tile_list is None:
        row_tile, sequence = row_tiles - 1 - program % row_tiles, program // row_tiles
    else:
        sequence, row_tile = tl.load(tile_list + 2 * program), tl.load(tile_list + 2 * program + 1)
    kv_head = first_head // GROUP

    q_row, query_start, query_count = sequence, sequence * 0, queries
    if cu_seqlens_q is not None:
        q_row = sequence * 0
        query_start = tl.maximum(tl.load(cu_seqlens_q + sequence).to(tl.int32), 0)
        query_count = tl.minimum(tl.load(cu_seqlens_q + sequence + 1).to(tl.int32), queries) - query_start
        if row_tile * BLOCK_M >= query_count * PACK:
            return
    k_row, key_start, count = q_row, sequence * 0, keys
    if cu_seqlens_k is not None:
        begin, end = tl.load(cu_seqlens_k + sequence).to(tl.int32), tl.load(cu_seqlens_k + sequence + 1).to(tl.int32)
        count = end - begin
        if not PAGE:
            key_start = tl.maximum(begin, 0)
    if context_lens is not None:
        count = tl.load(context_lens + sequence * count_stride).to(tl.int32)
    count = tl.minimum(count, keys - key_start)
    if cache_rows is not None:
        k_row = tl.minimum(tl.maximum(tl.load(cache_rows + sequence).to(tl.int32), 0), page_count - 1)

    row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    real = row < query_count * PACK
    token = tl.minimum(row // PACK, query_count - 1)  # spare rows repeat the last query, and are not stored
    if PACK == 1:
        head = first_head + tl.zeros((1,), tl.int32)
    else:
        head = first_head + row % PACK
    own_key = token + (count - query_count)
    low, high = tl.maximum(own_key - left, 0), tl.minimum(own_key + right + 1, count)
    if first_key is not None:
        at = first_key + sequence.to(tl.int64) * first_sequence_stride + token * first_query_stride
        low = tl.maximum(low, tl.load(at).to(tl.int32))
    tile_low, tile_high = tl.min(low), tl.maximum(tl.max(high), 0)

    column = tl.arange(0, BLOCK_D)
    q_rows = q + q_row.to(tl.int64) * q_strides[0] + (query_start + token).to(tl.int64) * q_strides[1]
    q_rows += head.to(tl.int64) * q_strides[2]
    tile = tl.load(q_rows[:, None] + (column * q_strides[3])[None, :], mask=(column < HEAD_DIM)[None, :], other=0.0)
    if q_offset is not None:
        position = own_key
        if fixed_position is not None:
            position = tl.load(fixed_position + sequence).to(tl.int32) + tl.zeros((BLOCK_M,), tl.int32)
        vectors, steered = _offset_rows((q_offset, q_offset_stride, q_mask, q_mask_stride), sequence, head, HEAD_DIM)
        shift = load_rotated(
            vectors, 1, steered, position, (cos, sin, positions), HEAD_DIM, BLOCK_D, ROTARY_DIM, INTERLEAVED
        )
        tile = narrow(tile.to(tl.float32) + shift, q.dtype.element_ty)

    first, last = tile_low // BLOCK_N, tl.where(tile_high > tile_low, tl.cdiv(tile_high, BLOCK_N), tile_low // BLOCK_N)
    if log_totals is not None:
        share = tl.cdiv(last - first, splits)
        first = tl.minimum(first + split * share, last)
        last = tl.minimum(first + share, last)
    table, mask = block_table, key_mask
    if PAGE:
        table = block_table + sequence.to(tl.int64) * table_stride
    if key_mask is not None:
        mask = key_mask + sequence.to(tl.int64) * mask_stride
    if addresses is not None:
        k, v = pointer_at(tl.load(addresses + KEY_CACHE), k), pointer_at(tl.load(addresses + VALUE_CACHE), v)
        page_count = 2**30
    k_head, v_head = k + kv_head.to(tl.int64) * k_strides[2], v + kv_head.to(tl.int64) * v_strides[2]
    source = (k_head, v_head, k_strides, v_strides, k_tiles, v_tiles, k_row, kv_head, key_start, (table, page_count))
    bounds = (low, high, tile_low, tile_high, mask)
    if CAP == "none":
        factors = (scale, scale * LOG2_E)
    else:
        factors = (scale / softcap, softcap * LOG2_E)
    state = (
        (tl.zeros((BLOCK_M, BLOCK_D // PARTS), tl.float32),) * PARTS,
        tl.zeros((BLOCK_M,), tl.float32),
        tl.full((BLOCK_M,), float("-inf"), tl.float32),
    )

    TMA: tl.constexpr = k_tiles is not None
    inside, inner_count = last, last * 0
    if not EDGES_ONLY:
        solid = tl.min(high)
        if first_gap is not None:
            solid = tl.minimum(solid, tl.load(first_gap + sequence).to(tl.int32))
        inside = tl.minimum(tl.maximum(tl.cdiv(tl.max(low), BLOCK_N), first), last)
        inner_count = tl.maximum(tl.minimum(solid // BLOCK_N, last) - inside, 0)
        state = _sweep(
            state, tile, source, bounds, factors, inside, inner_count, 0, 0, BLOCK_N, HEAD_DIM, PAGE, CAP, False, TMA
        )
    # TMA cannot mask, and a garbage value would spoil the sum even at a weight of 0. Pointers take more registers,
    # so they load a TMA tile's edges in half blocks.
    CUTS: tl.constexpr = 2 if TMA and PADDED else 1
    weighted, total, top = _sweep(
        state, tile, source, bounds, factors, first * CUTS, (last - first - inner_count) * CUTS,
        (inside - first) * CUTS, inner_count * CUTS, BLOCK_N // CUTS, HEAD_DIM, PAGE, CAP, True, TMA and not PADDED,
    )  # fmt: skip

    sees = total != 0
    slot = ((q_row.to(tl.int64) * queries + query_start + token) * HEADS + head) * splits + split
    if log_totals is not None:
        log_total = tl.log2(tl.where(sees, total, 1.0))
        if CAP != "bounded":
            log_total += top
        tl.store(log_totals + slot, tl.where(sees, log_total, float("-inf")), mask=real)
    offset, inverse = (v_offset, v_offset_stride, v_mask, v_mask_stride), 1 / tl.where(sees, total, 1.0)
    for part in tl.static_range(PARTS):
        some = tl.arange(0, BLOCK_D // PARTS) + part * (BLOCK_D // PARTS)
        result = weighted[part] * inverse[:, None]
        if log_totals is None:
            result = narrow(
                _with_value_offset(result, sees, offset, sequence, kv_head, some, HEAD_DIM), q.dtype.element_ty
            )
        tl.store(
            out + (slot * HEAD_DIM)[:, None] + some[None, :], result, mask=real[:, None] & (some < HEAD_DIM)[None, :]
        )


@triton.jit(do_not_specialize=["queries", "splits", "v_mask_stride"])
def combine_kernel(
    partials: tl.tensor, log_totals: tl.tensor, out: tl.tensor, queries: tl.tensor, splits: tl.tensor,
    v_offset: tl.tensor, v_offset_stride: tl.tensor, v_mask: tl.tensor, v_mask_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Weighs the splits of one query and head by their totals."""
    slot = tl.program_id(0)
    split, column = tl.arange(0, SPLITS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = slot.to(tl.int64) * splits + split
    logs = tl.load(log_totals + at, mask=split < splits, other=float("-inf"))
    present = (split < splits)[:, None] & (column < HEAD_DIM)[None, :]
    parts = tl.load(partials + (at * HEAD_DIM)[:, None] + column[None, :], mask=present, other=0.0)
    top = tl.max(logs, keep_dims=True)
    weights = tl.exp2(logs - tl.where(top == float("-inf"), 0.0, top))
    total = tl.sum(weights, keep_dims=True)
    sees = total != 0
    result = tl.sum(parts * weights[:, None], 0, keep_dims=True) / tl.where(sees, total, 1.0)[:, None]
    offset = (v_offset, v_offset_stride, v_mask, v_mask_stride)
    result = _with_value_offset(result, sees, offset, slot // HEADS // queries, slot % HEADS // GROUP, column, HEAD_DIM)
    tl.store(
        out + slot.to(tl.int64) * HEAD_DIM + column[None, :],
        narrow(result, out.dtype.element_ty),
        mask=(column < HEAD_DIM)[None, :],
    )
