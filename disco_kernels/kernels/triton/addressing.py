"""Loads that attention and the cache's append share: rotated vectors, and pages."""

import triton
import triton.language as tl


@triton.jit
def load_rotated(
    rows: tl.tensor, step: tl.tensor, present: tl.tensor, position: tl.tensor, rotary: tl.tuple,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The vectors at the pointers ``rows`` in float32, rotated to ``position`` if there are tables."""
    column = tl.arange(0, BLOCK_D)
    x = tl.load(
        rows[:, None] + (column * step)[None, :], mask=present[:, None] & (column < HEAD_DIM)[None, :], other=0.0
    )
    x = x.to(tl.float32)
    if ROTARY_DIM:
        cos, sin, positions = rotary
        HALF: tl.constexpr = ROTARY_DIM // 2
        if INTERLEAVED:
            pair, partner, is_low = column // 2, column ^ 1, column % 2 == 0
        else:
            pair, partner, is_low = column % HALF, (column + HALF) % ROTARY_DIM, column < HALF
        turns = (column < ROTARY_DIM)[None, :]
        other = tl.load(rows[:, None] + (partner * step)[None, :], mask=present[:, None] & turns, other=0.0)
        angle = (tl.minimum(tl.maximum(position, 0), positions - 1) * HALF)[:, None] + pair[None, :]
        c = tl.load(cos + angle, mask=turns, other=1.0).to(tl.float32)
        s = tl.load(sin + angle, mask=turns, other=0.0).to(tl.float32)
        return x * c + (other.to(tl.float32) * tl.where(is_low, -1.0, 1.0)[None, :]) * s
    else:
        return x


@triton.jit
def page_of(pages: tl.tuple, key: tl.tensor, present: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    table, count = pages
    return tl.minimum(tl.maximum(tl.load(table + key // PAGE, mask=present, other=0), 0), count - 1)
