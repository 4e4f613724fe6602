"""Launchers and tile sizes for the QKV kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..cards import Card, card_of, is_aligned
from ..plans import planned
from ..qkv import NONE, Epilogue, FlatEpilogue, OptionalTriple, Outputs, Triple
from .common import Tile, as_rows, launch, placeholder
from .qkv_kernels import project_kernel

# Each list gives the most tokens that a tile serves. Up to 64 tokens the op streams weights, so tiles are narrow
# (to occupy every processor) and deep (to keep many bytes in flight).
_STREAMING = [(16, Tile(16, 64, 256, 4, 4)), (64, Tile(64, 64, 128, 4, 6))]
HOPPER = [
    *_STREAMING,
    (128, Tile(64, 128, 128, 4, 4, "tma")),  # a 256-wide tile would leave most processors idle
    (256, Tile(128, 128, 64, 8, 5, "tma")),
    (256, Tile(64, 256, 64, 4, 4, "tma")),  # for heads of 256, which need a tile as wide as they are
    (math.inf, Tile(128, 256, 64, 8, 3, "tma")),  # the largest accumulator that the registers hold
    (math.inf, Tile(128, 128, 64, 8, 4)),  # for what TMA cannot load
]
ROOMY = [*_STREAMING, (math.inf, Tile(128, 128, 64, 8, 4))]
# The same shapes with half the depth, to fit in 99 KiB of shared memory.
COMPACT = [(16, Tile(16, 64, 128, 4, 5)), (64, Tile(64, 64, 64, 4, 6)), (math.inf, Tile(128, 128, 32, 8, 4))]
# Exact float32 products do not use the matrix units, and larger tiles of them spill.
FLOAT32 = [(16, Tile(16, 32, 64, 4, 3)), (math.inf, Tile(64, 64, 32, 8, 3))]
EPILOGUE = Tile(16, 128, 0, 4, 1, "projected")


def tiles_for(card: Card, dtype: torch.dtype) -> Sequence[tuple[float, Tile]]:
    if dtype == torch.float32:
        return FLOAT32
    return HOPPER if card.has_tma else ROOMY if card.is_roomy else COMPACT


def choose_tile(card: Card, x: Tensor, weights: Triple, head_dim: int) -> Tile:
    rows = x.numel() // x.shape[-1]
    return next(
        tile
        for most, tile in tiles_for(card, x.dtype)
        if rows <= most
        and (tile.load != "tma" or (tile.columns % head_dim == 0 and all(map(is_aligned, (x, *weights)))))
    )


@planned
def qkv_steer(
    x: Tensor, weights: Triple, biases: OptionalTriple, epilogue: Epilogue, out: Outputs, tile: Tile | None = None
) -> None:
    card = card_of(x.device)
    flat, *sources = (as_rows(tensor) for tensor in (x, *weights))
    tile = tile or choose_tile(card, flat, (sources[0], sources[1], sources[2]), epilogue.head_dim)
    operands: list[Any] = [flat, *sources]
    strides = [operand.stride(0) for operand in operands]
    if tile.load == "tma":
        heights = (tile.rows, tile.columns, tile.columns, tile.columns)
        operands = [TensorDescriptor.from_tensor(t, [h, tile.depth]) for t, h in zip(operands, heights, strict=True)]
    _launch(tile, card, [*operands, *strides], x.shape[-1], biases, epilogue, out)


@planned
def steer_and_rotate(projected: Triple, epilogue: Epilogue, out: Outputs) -> None:
    """The epilogue alone. ``out`` may be ``projected`` itself."""
    sources = [as_rows(tensor) for tensor in projected]
    operands = [None, *sources, 0, *(source.stride(0) for source in sources)]
    _launch(EPILOGUE, card_of(out.q.device), operands, 0, NONE, epilogue, out)


def _launch(
    tile: Tile, card: Card, operands: list[Any], hidden: int, biases: OptionalTriple, epilogue: Epilogue, out: Outputs
) -> None:
    batch, tokens, heads, head_dim = out.q.shape
    device, rows, pairs = out.q.device, batch * tokens, tile.columns // 2
    q_pairs, kv_pairs = heads * head_dim // 2, out.k.shape[-2] * head_dim // 2
    columns = -(-q_pairs // pairs) + 2 * -(-kv_pairs // pairs)
    programs = -(-rows // tile.rows) * columns
    flat = FlatEpilogue.of(epilogue, biases, out)
    present = sum(1 << bit for bit, term in enumerate((*flat.biases, *flat.offsets)) if term is not None)
    no_bias = placeholder(device, out.q.dtype) if present & 0b111 else None
    no_offset = placeholder(device, flat.offset_dtype)
    launch(
        project_kernel, (min(programs, card.processors) if tile.load == "tma" else programs,), device, *operands,
        *(no_bias if bias is None else bias for bias in flat.biases),
        *(no_offset if offset is None else offset for offset in flat.offsets), present, flat.slot_count,
        flat.slots, *flat.slot_strides, flat.cos, flat.sin, *flat.angle_strides, *out, rows, tokens,
        HIDDEN=hidden, HALF=head_dim // 2, Q_PAIRS=q_pairs, KV_PAIRS=kv_pairs, COLUMNS=columns,
        ROWS=tile.rows, PAIRS=pairs, DEPTH=tile.depth, LOAD=tile.load, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
