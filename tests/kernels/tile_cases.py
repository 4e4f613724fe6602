"""The cards that have tiles, the tiles in their tables, and the models that they were chosen for."""

from typing import NamedTuple

import pytest

from disco_kernels.kernels import cards, tiles
from tests.support import DEVICE

CARDS = {
    card.capability: card for card in (cards.A100, cards.A6000, cards.RTX_4090, cards.H100, cards.B200, cards.RTX_5090)
}


class Model(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    softcap: float
    vocabulary: int


MODELS = {"llama": Model(4096, 32, 8, 128, 0.0, 128_256), "gemma": Model(3584, 16, 8, 256, 50.0, 256_000)}


def rules_of(card, kernel):
    """Each tile in a card's tables, with its rule's conditions."""
    rules = (rule for name in (card.kind, "common") for rule in tiles.built_in(name).get(kernel, ()))
    return [(tiles.Tile(**rule["use"]), rule["when"]) for rule in rules]


def skip_unless_it_runs(card):
    if DEVICE.type == "cuda" and cards.card_of(DEVICE).shared_memory < card.shared_memory:
        pytest.skip("this card has too little shared memory")
