"""Every card's attention tiles, whichever card runs the test."""

import inspect

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from disco_kernels.kernels import cards
from disco_kernels.kernels.attention import Attention, Layout, Scoring
from disco_kernels.kernels.triton import attention
from disco_kernels.runtime import batches
from tests.kernels.padding_cases import PADDINGS, check_padding
from tests.kernels.tile_cases import skip_unless_it_runs
from tests.ops.attention_cases import assert_right, indices, normal, scattered_into_pages


@pytest.fixture(params=[cards.A6000, cards.A100, cards.H100], ids=["A6000", "A100", "H100"])
def card(request, monkeypatch):
    skip_unless_it_runs(request.param)
    monkeypatch.setattr(attention, "card_of", lambda device: request.param)
    monkeypatch.setattr(attention, "attend", inspect.unwrap(attention.attend))  # a plan would keep another card's tile
    return request.param


@pytest.mark.parametrize(("head_dim", "softcap", "left"), [(64, 0.0, -1), (96, 0.0, 290), (256, 50.0, 200)])
@pytest.mark.parametrize("storage", ["dense", "packed", "paged"])
def test_prefill(card, head_dim, softcap, left, storage):
    q, (k, v) = 4 * normal(150, 1, head_dim).bfloat16(), normal(2, 420, 1, head_dim).bfloat16()
    stored, layout = (k[None], v[None]), Layout()
    if storage == "packed":  # between two neighbours full of NaN
        stored = [torch.cat([t[:7] * torch.nan, t, t * torch.nan])[None] for t in (k, v)]
        layout = Layout(cu_seqlens_q=indices([0, 150]), cu_seqlens_k=indices([7, 427]), max_seqlen_q=150)
    elif storage == "paged":
        *stored, table = scattered_into_pages([(k, v)], 128)
        layout = Layout(context_lens=indices([420]), block_table=table)
    out = attention.attend(q[None], *stored, Attention(Scoring(head_dim**-0.5, softcap, left, 0), layout))
    assert_right(out, [(q, k, v)], {"causal": True, "softcap": softcap, "window_size": (left, 0)})


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("kind", PADDINGS)
def test_nan_in_padding_reaches_no_query(card, kind, queries):
    check_padding(attention.attend, kind, queries, torch.float16)


@pytest.mark.parametrize("lengths", [[70, 1, 33, 2], [25, 3, 1, 2, 9]], ids=["long", "short"])
@pytest.mark.parametrize(
    ("heads", "head_dim", "page", "left", "listed"),
    [(6, 64, 64, -1, "for this card"), (8, 256, 1, 40, "for this card"), (6, 32, 1, -1, "for another")],
)
def test_packed_prefill_from_a_list_of_tiles(card, lengths, heads, head_dim, page, left, listed, monkeypatch):
    monkeypatch.setattr(batches, "card_of", lambda device: card)
    counts = [length + 17 * number for number, length in enumerate(lengths)]
    sequences = [
        (normal(length, heads, head_dim).half(), *normal(2, count, 2, head_dim).half())
        for length, count in zip(lengths, counts, strict=True)
    ]
    k, v, table = scattered_into_pages([each[1:] for each in sequences], page)
    positions = np.concatenate(
        [np.arange(count - length, count) for length, count in zip(lengths, counts, strict=True)]
    )
    layout = batches.Chunk(*[positions] * 4, np.cumsum([0, *lengths]), table.cpu().numpy()).layout(heads, k, v)
    assert layout.tile_list is not None
    if listed == "for another":  # as where a model's layers lie on unlike cards
        layout = layout._replace(tile_list=layout.tile_list[:1], tile_rows=512)
    q = torch.cat([each[0] for each in sequences])[None]
    out = attention.attend(q, k, v, Attention(Scoring(head_dim**-0.5, 0.0, left, 0), layout))
    assert_right(out, sequences, {"causal": True, "window_size": (left, 0)})


def test_a_window_skips_the_blocks_outside_it(card):
    q, (k, v) = normal(1, 128, 1, 32).half(), normal(2, 1, 640, 1, 32).half()
    k[:, :384] = v[:, :384] = torch.nan
    out = attention.attend(q, k, v, Attention(Scoring(32**-0.5, 0.0, 100, 0)))
    assert_right(out, [(q[0], k[0, 384:], v[0, 384:])], {"causal": True, "window_size": (100, 0)})


@pytest.mark.parametrize("splits", [0, 40])
def test_a_long_decode_is_split(splits):
    q, (k, v) = normal(1, 1, 20, 96).bfloat16(), normal(2, 1, 700, 1, 96).bfloat16()
    out = attention.attend(q, k, v, Attention(Scoring(96**-0.5), Layout(indices([650]), splits=splits)))
    assert_right(out, [(q[0], k[0, :650], v[0, :650])], {})
