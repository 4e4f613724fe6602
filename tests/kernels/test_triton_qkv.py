"""Every tile of every card, whichever card runs the test."""

import pytest
import torch

pytest.importorskip("triton")

from disco_kernels.kernels import cards
from disco_kernels.kernels.triton import qkv
from tests.ops.qkv_cases import assert_right, kernel_arguments, make_case
from tests.support import DEVICE

TILES = {
    (card.capability, tile): dtype
    for card in (cards.A6000, cards.A100, cards.H100)
    for dtype in (torch.bfloat16, torch.float32)
    for _, tile in qkv.tiles_for(card, dtype)
}


@pytest.mark.parametrize(("capability", "tile"), TILES, ids=str)
@pytest.mark.parametrize("head_dim", [32, 96, 256])
def test_tile(capability, tile, head_dim):
    if tile.load == "tma" and tile.columns % head_dim:
        head_dim = tile.columns // (1 if head_dim == 256 else 2)
    needs = {86: cards.A6000, 80: cards.A100, 90: cards.H100}[capability]
    if DEVICE.type == "cuda" and cards.card_of(DEVICE).shared_memory < needs.shared_memory:
        pytest.skip("this card has too little shared memory")
    case = make_case(3, tile.rows // 2 + 1, 328, 3, 1, head_dim, TILES[capability, tile], biases="qv", slots="token")
    *arguments, out = kernel_arguments(case)
    qkv.qkv_steer(*arguments, out, tile)
    assert_right(out[:3], case)


def test_a_persistent_program_walks_many_tiles_past_one_band(monkeypatch):
    monkeypatch.setattr(qkv, "card_of", lambda device: cards.H100._replace(processors=5))
    case = make_case(1, 64 * 9 + 3, 64, 3, 1, 64, torch.float16)
    *arguments, out = kernel_arguments(case)
    qkv.qkv_steer(*arguments, out, qkv.Tile(64, 128, 64, 4, 3, "tma"))
    assert_right(out[:3], case)


@pytest.mark.parametrize(
    ("tokens", "head_dim", "load"), [(16, 128, "pointer"), (4096, 256, "tma"), (4096, 96, "pointer")]
)
def test_hopper_uses_tma_where_it_can(tokens, head_dim, load):
    x, weights, *_ = kernel_arguments(make_case(1, tokens, head_dim=head_dim, dtype=torch.bfloat16))
    assert qkv.choose_tile(cards.H100, x, weights, head_dim).load == load
    assert qkv.choose_tile(cards.A100, x, weights, head_dim).load == "pointer"
