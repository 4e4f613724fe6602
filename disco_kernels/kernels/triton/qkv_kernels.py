"""The QKV kernels.

A tile is some tokens by some rotary pairs of one projection. It holds both halves of each pair, so its epilogue can
add the offsets and rotate without seeing a whole head. Pairs are numbered across heads, which suits any head size.
"""

import triton
import triton.language as tl

from .common import KEY_CACHE, QKV_OFFSETS, VALUE_CACHE, as_mask, dot, halves, narrow, pointer_at

# Sizes and flags that change from call to call must not cause a compilation.
_RUN_TIME = ["rows", "tokens", "present", "slot_count", "slot_batch_stride", "slot_token_stride"]


@triton.jit
def _pick(part: tl.tensor, choices: tl.tuple) -> tl.tensor:
    if part == 0:
        chosen = choices[0]
    elif part == 1:
        chosen = choices[1]
    else:
        chosen = choices[2]
    return chosen


@triton.jit
def _locate(
    column: tl.tensor, Q_PAIRS: tl.constexpr, KV_PAIRS: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The projection (0, 1, 2 for q, k, v) that a column of tiles lies in, its first pair, and the pair count."""
    Q_TILES: tl.constexpr = (Q_PAIRS + PAIRS - 1) // PAIRS
    KV_TILES: tl.constexpr = (KV_PAIRS + PAIRS - 1) // PAIRS
    part = (column >= Q_TILES).to(tl.int32) + (column >= Q_TILES + KV_TILES).to(tl.int32)
    before = tl.where(part == 0, 0, Q_TILES + (part - 1) * KV_TILES)
    return part, (column - before) * PAIRS, tl.where(part == 0, Q_PAIRS, KV_PAIRS)


@triton.jit
def _walk(tile: tl.tensor, row_tiles: tl.tensor, NUM_PID_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Orders tiles in bands of 8 rows, so that those in flight share their inputs in L2."""
    first = tile // (8 * NUM_PID_N) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * NUM_PID_N)
    return first + within % height, within // height


@triton.jit
def _low_column(pair: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return pair // HALF * (2 * HALF) + pair % HALF


@triton.jit
def _slot_of(row: tl.tensor, rows: tl.tensor, tokens: tl.tensor, index: tl.tuple) -> tl.tensor:
    slots, batch_stride, token_stride = index
    if slots is None:
        return tl.zeros((1,), tl.int32)
    else:
        return tl.load(slots + row // tokens * batch_stride + row % tokens * token_stride, mask=row < rows, other=-1)


@triton.jit
def _targets(part: tl.tensor, terms: tl.tuple, outputs: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A projection's offset table, whether it has one, and its output."""
    offsets, present, destinations, addresses = terms[1], terms[2], outputs[0], outputs[2]
    table, has_table, out = _pick(part, offsets), (present >> (3 + part)) & 1 != 0, _pick(part, destinations)
    if addresses is not None:
        address = tl.load(addresses + QKV_OFFSETS + part)
        table, has_table = pointer_at(address, table), address != 0
        if part > 0:
            out = pointer_at(tl.load(addresses + tl.where(part == 1, KEY_CACHE, VALUE_CACHE)), out)
    return table, has_table, out


@triton.jit
def _finish(
    low: tl.tensor, high: tl.tensor, first_pair: tl.tensor, place: tl.tuple, terms: tl.tuple, angles: tl.tuple,
    targets: tl.tuple, slot_mapping: tl.tensor, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Adds bias and offset to float32 pairs, rotates them and stores them."""
    row, rows, tokens, slot, part, pair_count = place
    biases, present, slot_count = terms[0], terms[2], terms[3]
    cos, sin, angle_batch_stride, angle_token_stride = angles
    table, has_table, destination = targets
    pair = first_pair + tl.arange(0, low.shape[1])
    column = _low_column(pair, HALF)[None, :]
    in_part = (pair < pair_count)[None, :]
    inside = (row < rows)[:, None] & in_part

    if biases[0] is not None:
        bias = _pick(part, biases) + column
        biased = as_mask(in_part & ((present >> part) & 1 != 0))
        low += tl.load(bias, mask=biased, other=0.0).to(tl.float32)
        high += tl.load(bias + HALF, mask=biased, other=0.0).to(tl.float32)

    offset = table + (slot.to(tl.int64) * (2 * pair_count))[:, None] + column
    steered = as_mask(in_part & ((slot >= 0) & (slot < slot_count) & has_table)[:, None])
    low += tl.load(offset, mask=steered, other=0.0).to(tl.float32)
    high += tl.load(offset + HALF, mask=steered, other=0.0).to(tl.float32)

    if cos is not None:
        token = (row // tokens).to(tl.int64) * angle_batch_stride + (row % tokens).to(tl.int64) * angle_token_stride
        angle = token[:, None] + (pair % HALF)[None, :]
        rotates = as_mask(inside & (part < 2))
        c = tl.load(cos + angle, mask=rotates, other=1.0).to(tl.float32)
        s = tl.load(sin + angle, mask=rotates, other=0.0).to(tl.float32)
        # Explicit FMAs round alike in every variant, so a zero offset gives the unsteered bits.
        low, high = tl.fma(low, c, -(high * s)), tl.fma(high, c, low * s)

    target = row
    if slot_mapping is not None:
        target = tl.where(part > 0, tl.load(slot_mapping + row, mask=row < rows, other=0), row)
    out = destination + (target.to(tl.int64) * (2 * pair_count))[:, None] + column
    tl.store(out, narrow(low, out.dtype.element_ty), mask=inside)
    tl.store(out + HALF, narrow(high, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=_RUN_TIME, do_not_specialize_on_alignment=["addresses"])
def project_kernel(
    x: tl.tensor, q_source: tl.tensor, k_source: tl.tensor, v_source: tl.tensor,
    x_stride: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    q_bias: tl.tensor, k_bias: tl.tensor, v_bias: tl.tensor,
    q_offset: tl.tensor, k_offset: tl.tensor, v_offset: tl.tensor, present: tl.tensor, slot_count: tl.tensor,
    slots: tl.tensor, slot_batch_stride: tl.tensor, slot_token_stride: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, angle_batch_stride: tl.tensor, angle_token_stride: tl.tensor,
    q_out: tl.tensor, k_out: tl.tensor, v_out: tl.tensor, slot_mapping: tl.tensor, addresses: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor,
    HIDDEN: tl.constexpr, HALF: tl.constexpr, Q_PAIRS: tl.constexpr, KV_PAIRS: tl.constexpr, NUM_PID_N: tl.constexpr,
    BLOCK_M: tl.constexpr, PAIRS: tl.constexpr, BLOCK_K: tl.constexpr, LOAD: tl.constexpr,
) -> None:  # fmt: skip
    """One launch for q, k and v. ``LOAD`` says how a tile's products are found.

    "pointer" and "tma": the sources are weights, as pointers or as descriptors, and are multiplied with ``x``.
    "projected": the sources are finished projections, and only the epilogue runs.
    """
    sources = (q_source, k_source, v_source)
    strides = (q_stride, k_stride, v_stride)
    terms = ((q_bias, k_bias, v_bias), (q_offset, k_offset, v_offset), present, slot_count)
    index = (slots, slot_batch_stride, slot_token_stride)
    angles = (cos, sin, angle_batch_stride, angle_token_stride)
    outputs = ((q_out, k_out, v_out), slot_mapping, addresses)
    row_tiles = tl.cdiv(rows, BLOCK_M)

    if LOAD == "tma":
        # Persistent and flattened: the next tile's loads overlap this one's epilogue.
        for tile in tl.range(tl.program_id(0), row_tiles * NUM_PID_N, tl.num_programs(0), flatten=True):
            row_tile, column = _walk(tile, row_tiles, NUM_PID_N)
            part, first_pair, pair_count = _locate(column, Q_PAIRS, KV_PAIRS, PAIRS)
            weight = _pick(part, sources)
            total = tl.zeros((BLOCK_M, 2 * PAIRS), tl.float32)
            for step in range((HIDDEN + BLOCK_K - 1) // BLOCK_K):
                inputs = x.load([row_tile * BLOCK_M, step * BLOCK_K])
                total = dot(inputs, weight.load([2 * first_pair, step * BLOCK_K]).T, total)
            row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
            slot, targets = _slot_of(row, rows, tokens, index), _targets(part, terms, outputs)
            place = (row, rows, tokens, slot, part, pair_count)
            low, high = halves(total, HALF)
            # In two pieces, or the epilogue's operands would spill out of the registers.
            lows, highs = halves(low, PAIRS // 2), halves(high, PAIRS // 2)
            for i in tl.static_range(2):
                start = first_pair + i * (PAIRS // 2)
                _finish(lows[i], highs[i], start, place, terms, angles, targets, slot_mapping, HALF)
    else:
        row_tile, column = _walk(tl.program_id(0), row_tiles, NUM_PID_N)
        part, first_pair, pair_count = _locate(column, Q_PAIRS, KV_PAIRS, PAIRS)
        source, stride = _pick(part, sources), _pick(part, strides)
        row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        # Early, so that the products hide their latency.
        slot, targets = _slot_of(row, rows, tokens, index), _targets(part, terms, outputs)
        if LOAD == "pointer":
            # Past an edge the last row is read again, which keeps masks out of the loop.
            lane = tl.arange(0, 2 * PAIRS)
            weight_row = _low_column(tl.minimum(first_pair + lane % PAIRS, pair_count - 1), HALF) + lane // PAIRS * HALF
            depth = tl.arange(0, BLOCK_K)
            inputs = x + (tl.minimum(row, rows - 1).to(tl.int64) * x_stride)[:, None] + depth[None, :]
            weights = source + (weight_row.to(tl.int64) * stride)[None, :] + depth[:, None]
            total = tl.zeros((BLOCK_M, 2 * PAIRS), tl.float32)
            for start in range(0, HIDDEN, BLOCK_K):
                if HIDDEN % BLOCK_K == 0:
                    total = dot(tl.load(inputs + start), tl.load(weights + start), total)
                else:
                    left = depth < HIDDEN - start
                    a = tl.load(inputs + start, mask=left[None, :], other=0.0)
                    total = dot(a, tl.load(weights + start, mask=left[:, None], other=0.0), total)
            low, high = halves(total, PAIRS)
        else:
            pair = first_pair + tl.arange(0, PAIRS)
            at = source + (row.to(tl.int64) * stride)[:, None] + _low_column(pair, HALF)[None, :]
            inside = (row < rows)[:, None] & (pair < pair_count)[None, :]
            low, high = tl.load(at, mask=inside).to(tl.float32), tl.load(at + HALF, mask=inside).to(tl.float32)
        place = (row, rows, tokens, slot, part, pair_count)
        _finish(low, high, first_pair, place, terms, angles, targets, slot_mapping, HALF)
