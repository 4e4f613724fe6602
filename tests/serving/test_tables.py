"""Slots, ranks and hooks, on modules that have the names of vLLM's and pass their input on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import disco_kernels as dk
from disco_kernels.serving.mix import mix_of
from disco_kernels.serving.sites import Shard
from disco_kernels.serving.tables import Tables
from tests.support import DEVICE, DTYPES, TRITON

GEOMETRY, TOKENS = dk.Geometry(layers=3, hidden=8, heads=4, kv_heads=2, head_dim=3), 16
OFFSETS = {
    name: {s: torch.randn(GEOMETRY.shape(s), generator=torch.Generator().manual_seed(ord(s))) for s in spaces}
    for name, spaces in {"a": "qv", "b": "kv"}.items()
}
WEIGHTS = st.dictionaries(st.sampled_from("ab"), st.sampled_from([1.0, -2.0, 0.5]))


def steered(offsets=OFFSETS, columns=24, rank=0, ranks=1):
    """The tables, and each layer's projection. The first layer is on another pipeline-parallel rank."""
    model, projections = nn.Module(), [nn.Identity(), nn.Identity()]
    layers = [nn.ModuleDict({"self_attn": nn.ModuleDict({"qkv_proj": each})}) for each in projections]
    model.model = nn.ModuleDict({"layers": nn.ModuleList([nn.Identity(), *layers])})
    for each in projections:
        each.output_size_per_partition = columns
    return Tables(model, offsets, Shard(GEOMETRY, rank, ranks), 3, TOKENS, DEVICE, graphs=True), projections


def select(tables, requests):
    """``requests`` are weights and numbers of tokens. As in vLLM, the buffer goes on past the last of them."""
    starts = torch.tensor([0, *(count for _, count in requests), 0, 0], device=DEVICE).cumsum(0).int()
    tables.select([mix_of(weights) for weights, _ in requests], starts)


def truth(requests, layer):
    rows = torch.zeros(TOKENS, 8, 3)
    for row, weights in zip(rows, (weights for weights, count in requests for _ in range(count)), strict=False):
        for name, weight in weights.items():
            for space, offsets in OFFSETS[name].items():
                row[{"q": slice(0, 4), "k": slice(4, 6), "v": slice(6, 8)}[space]] += weight * offsets[layer]
    return rows.flatten(1).to(DEVICE)


@given(st.lists(st.lists(st.tuples(WEIGHTS, st.integers(1, 5)), min_size=1, max_size=3), min_size=4, max_size=12))
def test_each_token_gets_its_requests_offsets_as_slots_are_reused(steps):
    (tables, projections), x = steered(), torch.randn(TOKENS, 24, device=DEVICE)
    for requests in steps:
        select(tables, requests)
        for layer, projection in enumerate(projections, 1):
            torch.testing.assert_close(projection(x.clone()), x + truth(requests, layer))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["torch", TRITON, pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(7, 24), (1, 7, 24)])
def test_the_sum_is_rounded_once_and_unsteered_tokens_keep_their_bits(backend, dtype, shape):
    (tables, (projection, _)), x = steered(), torch.randn(shape, device=DEVICE).to(dtype)
    tables.selection.backend = backend
    select(tables, requests := [({"a": 1}, 2), ({}, 3), ({"b": -2}, 1)])
    assert torch.equal(projection(x.clone()), (x + truth(requests, 1)[:7]).to(dtype))


def test_one_compiled_graph_serves_every_step():
    (tables, (projection, _)), graphs = steered(), []
    run = torch.compile(lambda x: projection(x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for requests in [({}, 4)], [({"a": 1}, 2), ({"b": 1}, 7)], [({"b": 0.5}, 5)], [({}, 3)]:
        select(tables, requests)
        torch._dynamo.mark_dynamic(x := torch.zeros(sum(count for _, count in requests), 24, device=DEVICE), 0)
        torch.testing.assert_close(run(x), truth(requests, 1)[: len(x)])
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_graph_recorded_while_idle_replays_with_steering():
    (tables, (projection, _)), x = steered(), torch.zeros(TOKENS, 24, device=DEVICE)
    projection(x.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = projection(x.clone())
    for requests in [({"a": 1}, 2), ({"b": 1}, 7)], [({}, 3)]:
        select(tables, requests)
        graph.replay()
        torch.testing.assert_close(out, truth(requests, 1))


@pytest.mark.parametrize(
    ("ranks", "rank", "heads"), [(2, 0, [0, 1, 4, 6]), (2, 1, [2, 3, 5, 7]), (4, 1, [1, 4, 6]), (4, 2, [2, 5, 7])]
)
def test_a_rank_takes_its_own_heads(ranks, rank, heads):
    tables, (projection, _) = steered(columns=3 * len(heads), rank=rank, ranks=ranks)
    select(tables, requests := [({"a": 1, "b": 1}, 1)])
    found = projection(torch.zeros(1, 3 * len(heads), device=DEVICE))
    torch.testing.assert_close(found.view(-1, 3), truth(requests, 1)[0].view(8, 3)[heads])


def test_only_steered_layers_are_hooked_and_the_layout_says_which():
    late = {"a": {"v": OFFSETS["a"]["v"] * torch.tensor([1, 0, 1])[:, None, None]}}
    tables, projections = steered(late)
    assert [bool(each._forward_hooks) for each in projections] == [False, True]
    assert tables.layout != steered()[0].layout


def test_a_projection_of_another_width_is_refused():
    with pytest.raises(ValueError, match="30 columns on this rank, and the steerings have 24"):
        steered(columns=30)
