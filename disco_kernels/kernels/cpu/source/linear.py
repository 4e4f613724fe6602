"""``x @ weight.T + bias`` for up to three weights that share their input."""

from ..sizes import BLOCK_N, PANEL
from .simd import LANES, advance, fma, function, get, load, prefetch, put_one, store, total, vector
from .tile import TILE_LANES, TILE_ROWS, copy_words, dot_pairs, is_paired, lanes_for, multiply, turn, whole_vectors

_AHEAD = 6144  # bytes; the hardware stops prefetching at the end of each page
_DEPTH = 1024  # words of a row that are copied to scratch at once


def pack(program: int, scratch: int, x: int, rows: int, depth: int, packed: int) -> None:
    """Transposes ``x`` into panels ``[words, lanes]``. A program takes ``PANEL`` rows."""
    paired = is_paired(x, depth)
    words = depth // 2 if paired else depth
    for first in range(program * PANEL, min((program + 1) * PANEL, rows), TILE_LANES):
        lanes = lanes_for(rows - first)
        for start in range(0, words, _DEPTH):
            count = min(words - start, _DEPTH)
            for lane in range(lanes):  # spare lanes repeat the last row
                at = min(first + lane, rows - 1) * depth + start * (depth // words)
                copy_words(scratch + 4 * lane * count, advance(x, at), count, paired)
            turn(packed + 4 * (first * whole_vectors(words) + start * lanes), lanes, scratch, count, lanes, count)


@function
def _stream(x: int, rows: int, depth: int, weight: int, pitch: int, count: int, sums: int) -> None:
    """For a few rows, where memory sets the pace: lanes run along the weights."""
    paired = is_paired(x, depth)
    for n in range(count):
        w = advance(weight, n * pitch)
        for row in range(rows):
            given, even, odd = advance(x, row * depth), vector(0), vector(0)
            if paired:
                for i in range(0, depth // 2, LANES):
                    prefetch(w + 4 * i + _AHEAD)
                    even, odd = odd, dot_pairs(get(w - 1, i), get(given - 1, i), even)
            else:
                for i in range(0, depth, LANES):
                    prefetch(advance(w, i) + _AHEAD)
                    even, odd = odd, fma(load(w, i, depth), load(given, i, depth), even)
            put_one(sums, row * BLOCK_N + n, total(even + odd))


@function
def _tiles(panel: int, lanes: int, depth: int, weight: int, pitch: int, count: int, sums: int, scratch: int) -> None:
    """For one panel of packed rows, where arithmetic sets the pace."""
    paired, copies = is_paired(weight, depth), scratch + 4 * BLOCK_N * TILE_LANES
    packing = 2 if paired else 1
    words, in_place = depth // packing, 0
    if (paired or weight & 1 == 0) and pitch % packing == 0:
        in_place = count // TILE_ROWS * TILE_ROWS
        multiply(scratch, weight & -2, in_place, pitch // packing, 1, panel, words, lanes, paired, False)
    for n in range(in_place, count, TILE_ROWS):  # weights that must be widened, or that do not fill a tile
        for start in range(0, words, _DEPTH):
            some = min(words - start, _DEPTH)
            for i in range(TILE_ROWS):
                source = advance(weight, min(n + i, count - 1) * pitch + start * packing)
                copy_words(copies + 4 * i * some, source, some, paired)
            part = panel + 4 * start * lanes
            multiply(scratch + 4 * n * lanes, copies, TILE_ROWS, some, 1, part, some, lanes, paired, start > 0)
    turn(sums, BLOCK_N, scratch, lanes, count, lanes)


@function
def _finish(out: int, width: int, sums: int, rows: int, count: int, bias: int) -> None:
    for row in range(rows):
        for n in range(0, count, LANES):
            y = get(sums, row * BLOCK_N + n)
            store(advance(out, row * width), n, count, y + load(bias, n, count) if bias else y)


def linear(
    program: int, scratch: int, x: int, rows: int, depth: int, packed: int, span: int,
    weight_0: int, pitch_0: int, width_0: int, bias_0: int, out_0: int,
    weight_1: int, pitch_1: int, width_1: int, bias_1: int, out_1: int,
    weight_2: int, pitch_2: int, width_2: int, bias_2: int, out_2: int,
) -> None:  # fmt: skip
    """A program takes ``span`` rows of the weights, end to end. ``packed`` is what ``pack`` made, if it has run."""
    start, sums, spare = program * span, scratch, scratch + 4 * BLOCK_N * TILE_LANES
    words = whole_vectors(depth // 2 if is_paired(x, depth) else depth)
    for weight, pitch, width, bias, out in (
        (weight_0, pitch_0, width_0, bias_0, out_0),
        (weight_1, pitch_1, width_1, bias_1, out_1),
        (weight_2, pitch_2, width_2, bias_2, out_2),
    ):
        stop = min(start + span, width)
        for n in range(max(start, 0), stop, BLOCK_N):
            count, block = min(stop - n, BLOCK_N), advance(weight, n * pitch)
            for first in range(0, rows, TILE_LANES):
                if packed:
                    _tiles(packed + 4 * first * words, lanes_for(rows - first), depth, block, pitch, count, sums, spare)
                else:
                    _stream(x, rows, depth, block, pitch, count, sums)
                at, some = advance(out, first * width + n), min(rows - first, TILE_LANES)
                _finish(at, width, sums, some, count, advance(bias, n) if bias else 0)
        start -= width
