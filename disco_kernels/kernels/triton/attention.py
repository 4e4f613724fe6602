"""Launchers and tile sizes for the attention kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..attention import MAX_SPLITS, Attention, Layout, Rotary, count_stride, unit_stride
from ..cards import Card, card_of, is_aligned
from ..plans import empty, planned
from ..qkv import broadcast_strides
from .append_kernel import append_kernel
from .attention_kernels import attention_kernel, combine_kernel
from .common import launch


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    tma: bool = False


# By the head's width, rounded up to a power of two. A thread holds rows * width / (32 * warps) float32 sums, and 128
# is the most that leaves room for the scores; the keys and stages are then as many as shared memory takes.
PREFILL = {
    "hopper": {64: Tile(128, 64, 8, 3, True), 128: Tile(128, 128, 8, 3, True), 256: Tile(128, 64, 8, 2, True)},
    "roomy": {64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 4, 3)},
    "compact": {64: Tile(128, 64, 8, 3), 128: Tile(128, 32, 8, 3), 256: Tile(64, 16, 4, 3)},
}
# Decode streams the cache: 32 KB of keys and values a stage, two stages in flight, and two or three programs resident.
DECODE = {64: Tile(16, 64, 4, 3), 128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3)}
FLOAT32 = Tile(16, 16, 4, 2)  # exact products run on the plain cores, and larger tiles spill
_MOST_PACKED_ROWS = 64  # queries times the group's heads; beyond it a prefill tile is the better fit
_BOUNDED_CAP = 60.0  # e^60 leaves twelve orders of magnitude for the sum over keys and for the values
_UNLIMITED = 2**30


def choose_tile(card: Card, dtype: torch.dtype, head_dim: int, decoding: bool) -> Tile:
    width = max(64, triton.next_power_of_2(head_dim))
    if dtype == torch.float32:
        return FLOAT32
    if decoding:
        return DECODE[width]
    return PREFILL["hopper" if card.has_tma else "roomy" if card.is_roomy else "compact"][width]


@planned
def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention, card: Card | None = None) -> Tensor:
    """``card`` forces another card's tiles."""
    scoring, layout, offsets, rotary = call
    card = card or card_of(q.device)
    heads, head_dim = q.shape[2:]
    group, width = heads // k.shape[2], max(16, triton.next_power_of_2(head_dim))
    sequences, queries, keys = layout.sizes(q, k)
    packed = layout.query_starts is not None
    out = empty(q, q.shape)
    if out.numel() == 0 or k.numel() == 0 or sequences * queries == 0:
        return out.zero_()

    decoding = queries == 1 or queries * group <= _MOST_PACKED_ROWS
    tile = choose_tile(card, q.dtype, head_dim, decoding)
    page = 0 if layout.block_table is None else k.shape[1]
    if tile.tma and page == 64:  # a descriptor's block cannot span pages
        tile = tile._replace(keys=64)
    k_tiles = v_tiles = None
    if tile.tma and page % tile.keys == 0 and layout.addresses is None and is_aligned(k) and is_aligned(v):
        k_tiles, v_tiles = (TensorDescriptor.from_tensor(t.transpose(1, 2), [1, 1, tile.keys, width]) for t in (k, v))
    elif tile.tma:
        tile = PREFILL["roomy"][max(64, width)]
    pack = group if decoding else 1
    row_tiles = triton.cdiv(queries * pack, tile.rows)
    programs = sequences * row_tiles * (heads // pack)
    reach = keys if scoring.left < 0 else min(keys, scoring.left + queries)
    splits = 1 if packed else layout.splits or (_splits(card, programs, reach) if decoding else 1)
    target, log_totals = out, None
    if splits > 1:
        target = empty(q, (*q.shape[:3], splits, head_dim), torch.float32)
        log_totals = empty(q, target.shape[:4], torch.float32)

    cap = "none" if not scoring.softcap else "capped"
    if 0 < scoring.softcap <= _BOUNDED_CAP and q.dtype != torch.float16:  # float16 weights would overflow
        cap = "bounded"
    key_mask = None if layout.key_mask is None else unit_stride(layout.key_mask).view(torch.uint8)
    value_offset = _offset_arguments(offsets.v, offsets.v_mask)
    shape = {"HEADS": heads, "GROUP": group, "DIM": head_dim}
    launch(
        attention_kernel, (programs * splits,), q.device,
        q, k, v, q.stride(), k.stride(), v.stride(), k_tiles, v_tiles, layout.addresses, target, log_totals,
        q.shape[1], layout.capacity(k), row_tiles, splits, scoring.scale, scoring.softcap,
        *(_UNLIMITED if side < 0 else min(side, _UNLIMITED) for side in (scoring.left, scoring.right)),
        layout.key_count, count_stride(layout), layout.first_key, *broadcast_strides(layout.first_key),
        key_mask, broadcast_strides(key_mask)[0],
        *map(unit_stride, (layout.first_gap, layout.query_starts, layout.key_starts)),
        *_cache_arguments(k, layout), *_offset_arguments(offsets.q, offsets.q_mask), *value_offset,
        *_rotary_arguments(rotary), unit_stride(rotary.position),
        **shape, **_rotary_constants(rotary), PACK=pack, WIDTH=width, PAGE=page, CAP=cap,
        ROWS=tile.rows, KEYS=tile.keys,
        EDGES_ONLY=decoding or (key_mask is not None and layout.first_gap is None), RAGGED=layout.is_ragged,
        # Triton shares the stages between the page lookup and the load that depends on it.
        num_warps=tile.warps, num_stages=2 * tile.stages - 1 if page else tile.stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            combine_kernel, (out.numel() // head_dim, triton.cdiv(head_dim, 64)), q.device,
            target, log_totals, out, queries, splits, *value_offset,
            **shape, SPLITS=32 if splits <= 32 else MAX_SPLITS, COLUMNS=64,
        )  # fmt: skip
    return out


def _splits(card: Card, programs: int, keys: int) -> int:
    """Enough for two programs on every processor, each with at least 128 keys. The lengths are not read."""
    return max(1, min(2 * card.processors // programs, keys // 128, MAX_SPLITS))


def append(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, layout: Layout, rotary: Rotary) -> Tensor:
    """As the reference's ``append``. A key that does not fit in the cache is dropped."""
    batch, queries, heads, head_dim = q.shape
    turns = rotary.cos is not None
    q_out = q.new_empty(q.shape) if turns else q
    grid = batch * max(queries, k.shape[1]), triton.cdiv(heads if turns else k.shape[2], 8)
    if grid[0]:
        launch(
            append_kernel, grid, q.device, q, k, v, q.stride(), k.stride(), v.stride(),
            q_out, k_cache, v_cache, k_cache.stride(), v_cache.stride(), queries, k.shape[1], layout.capacity(k_cache),
            layout.key_count, count_stride(layout), *_cache_arguments(k_cache, layout), *_rotary_arguments(rotary),
            HEADS=heads, KV_HEADS=k.shape[2], DIM=head_dim, WIDTH=triton.next_power_of_2(head_dim),
            PAGE=0 if layout.block_table is None else k_cache.shape[1], FIXED_POSITION=rotary.position is not None,
            ROWS=8, **_rotary_constants(rotary),
        )  # fmt: skip
    return q_out


def _cache_arguments(k: Tensor, layout: Layout) -> tuple[Any, ...]:
    table = unit_stride(layout.block_table)
    return table, broadcast_strides(table)[0], unit_stride(layout.cache_rows), k.shape[0]


def _offset_arguments(offset: Tensor | None, mask: Tensor | None) -> tuple[Any, ...]:
    offset = None if offset is None else offset.contiguous()
    mask = None if mask is None or offset is None else mask.contiguous().view(torch.uint8)
    return offset, broadcast_strides(offset)[0], mask, broadcast_strides(mask)[0]


def _rotary_arguments(rotary: Rotary) -> tuple[Any, ...]:
    if rotary.cos is None or rotary.sin is None:
        return None, None, 0
    return rotary.cos.contiguous(), rotary.sin.contiguous(), len(rotary.cos)


def _rotary_constants(rotary: Rotary) -> dict[str, Any]:
    dim = 0 if rotary.cos is None else 2 * rotary.cos.shape[1]
    return {"ROTARY_DIM": dim, "INTERLEAVED": bool(dim) and rotary.interleaved}
