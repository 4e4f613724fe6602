"""Every card's attention tiles, whichever card runs the test."""

import inspect

import pytest
import torch

pytest.importorskip("triton")

from disco_kernels.kernels import cards
from disco_kernels.kernels.attention import Attention, Layout, Scoring
from disco_kernels.kernels.triton import attention
from tests.kernels.tile_cases import skip_unless_it_runs
from tests.ops.attention_cases import assert_right, indices, normal, scattered_into_pages
from tests.support import DEVICE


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
        layout = Layout(query_starts=indices([0, 150]), key_starts=indices([7, 427]), max_queries=150)
    elif storage == "paged":
        *stored, table = scattered_into_pages([(k, v)], 128)
        layout = Layout(key_count=indices([420]), block_table=table)
    out = attention.attend(q[None], *stored, Attention(Scoring(head_dim**-0.5, softcap, left, 0), layout))
    assert_right(out, [(q, k, v)], {"causal": True, "softcap": softcap, "window_size": (left, 0)})


@pytest.mark.parametrize("hinted", [False, True])
@pytest.mark.parametrize("queries", [1, 70])
def test_masked_keys_have_no_weight(card, hinted, queries):
    q, (k, v) = normal(1, queries, 1, 32).half(), normal(2, 1, 500, 1, 32).half()
    mask = torch.ones(1, 500, dtype=torch.bool, device=DEVICE)
    mask[0, :70] = mask[0, 300:303] = False
    layout = Layout(None, indices([[70]]), mask, indices([300])) if hinted else Layout(key_mask=mask)
    out = attention.attend(q, k, v, Attention(Scoring(32**-0.5, 0.0, -1, 0), layout))
    assert_right(out, [(q[0], k[mask], v[mask])], {"causal": True})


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
