"""The innermost product, which linear layers and attention share.

Rows of activations lie across the lanes of a vector, and each weight is broadcast from where it is. So only the
activations are rearranged, and the weights need no packed copy. A *word* is one float32 or, where the processor
multiplies bfloat16 and ``paired`` is set, two neighbouring bfloat16 values.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .simd import (
    F32,
    FLOATS,
    HAS_BFLOAT16_DOT,
    I64,
    LANES,
    REGISTERS,
    WORDS,
    Vector,
    call,
    fetch_ahead,
    function,
    get,
    instruction,
    load,
    multiply_add,
    pointer,
    put,
    splat,
    transpose,
)

# A tile's sums take three quarters of the registers.
TILE_ROWS = REGISTERS // 4
TILE_LANES = 3 * LANES
_RUN = 192  # words that are summed before they join the total, so that rounding errors grow slowly


def _add_products(builder: Any, paired: bool, a: Any, b: Any, sums: Any) -> Any:
    if not (paired and HAS_BFLOAT16_DOT):
        return multiply_add(builder, a, b, sums)
    operands = builder.bitcast(a, WORDS), builder.bitcast(b, WORDS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *operands)


@instruction
def dot_pairs(builder: Any, a: Vector, b: Vector, sums: Vector) -> Vector:
    """``fma`` for paired words: each lane gains the products of both its pairs."""
    return _add_products(builder, True, a, b, sums)


def _tile(builder: Any, vectors: int, paired: bool, arguments: tuple[Any, ...]) -> None:
    c, a, a_pitch, a_step, b, depth, accumulate, ahead = arguments
    places = [pointer(builder, c, I64(i * LANES), F32, FLOATS) for i in range(TILE_ROWS * vectors)]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in places]
    rows = [pointer(builder, a, builder.mul(a_pitch, I64(i)), F32) for i in range(TILE_ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        first, along = builder.mul(loop.index, I64(vectors * LANES)), builder.mul(loop.index, a_step)
        starts = (builder.add(first, I64(j * LANES)) for j in range(vectors))
        columns = [builder.load(pointer(builder, b, start, F32, FLOATS), align=4) for start in starts]
        fetch_ahead(builder, builder.add(ahead, builder.mul(loop.index, I64(4 * TILE_ROWS))))
        for i, row in enumerate(rows):
            word = splat(builder, builder.load(builder.gep(row, [along]), align=2))
            for column, each in zip(columns, sums[i * vectors :], strict=False):
                builder.store(_add_products(builder, paired, word, column, builder.load(each)), each)
    with builder.if_then(accumulate):
        for place, each in zip(places, sums, strict=True):
            builder.store(builder.fadd(builder.load(each), builder.load(place, align=4)), each)
    for place, each in zip(places, sums, strict=True):
        builder.store(builder.load(each), place, align=4)


@instruction
def _any_tile(
    builder: Any, lanes: int, paired: bool,
    c: int, a: int, a_pitch: int, a_step: int, b: int, depth: int, accumulate: bool, ahead: int,
) -> None:  # fmt: skip
    for vectors in 1, 2, 3:
        for pairs in (False, True) if HAS_BFLOAT16_DOT else (False,):
            same_lanes = builder.icmp_signed("==", lanes, I64(vectors * LANES))
            with builder.if_then(builder.and_(same_lanes, builder.icmp_unsigned("==", paired, ir.IntType(1)(pairs)))):
                _tile(builder, vectors, pairs, (c, a, a_pitch, a_step, b, depth, accumulate, ahead))


@function
def multiply(
    c: int, a: int, rows: int, a_pitch: int, a_step: int, b: int, depth: int, lanes: int, paired: bool, accumulate: bool
) -> None:
    """``c[i, :]`` becomes, or gains, the sum over ``k`` of ``a[i * a_pitch + k * a_step] * b[k, :]``.

    ``b`` and ``c`` are ``lanes`` words wide. ``rows`` is rounded up to whole tiles.
    """
    for row in range(0, rows, TILE_ROWS):
        for k in range(0, depth, _RUN):
            ahead = a + 4 * ((row + TILE_ROWS) * a_pitch + k * TILE_ROWS)  # the next tile's rows, from end to end
            _any_tile(
                lanes, paired, c + 4 * row * lanes, a + 4 * (row * a_pitch + k * a_step), a_pitch, a_step,
                b + 4 * k * lanes, min(depth - k, _RUN), accumulate or k > 0, ahead,
            )  # fmt: skip


@function
def copy_words(target: int, buffer: int, words: int, paired: bool) -> None:
    """A row of a tensor as the words that ``multiply`` takes, with zeros to the end of the last vector."""
    for i in range(0, words, LANES):
        put(target, i, get(buffer - 1, i) if paired else load(buffer, i, words))


@function
def turn(target: int, target_pitch: int, source: int, source_pitch: int, rows: int, columns: int) -> None:
    """Transposes ``source [rows, columns]``, in whole squares."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            at = source + 4 * (row * source_pitch + column)
            transpose(at, source_pitch, target + 4 * (column * target_pitch + row), target_pitch)


@function
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@function
def lanes_for(rows: int) -> int:
    return min(whole_vectors(rows), TILE_LANES)


@function
def is_paired(buffer: int, width: int) -> bool:
    return HAS_BFLOAT16_DOT and buffer & 1 == 1 and width % (2 * LANES) == 0
