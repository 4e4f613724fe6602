"""A decode step that cannot be captured, or whose kernels are not proven, runs without its graph."""

import contextlib
import gc
import types
from unittest import mock

import pytest
import torch

import disco_kernels as dk
from disco_kernels.kernels import capture
from disco_kernels.runtime import graphs
from tests.card import restart, slow_path_warnings
from tests.support import DEVICE, assert_same, hooked, random_steering, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("card", "no_grad")
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}


@pytest.fixture
def captures(monkeypatch):
    """For each capture, whether the collector was on. With no GPU, a replay runs the step again."""
    seen, record = [], capture._record
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graphs, "uses_graphs", lambda device: True)
        for name in "device", "stream", "graph":
            monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
        for name in "Stream", "current_stream", "graph_pool_handle", "CUDAGraph":
            monkeypatch.setattr(torch.cuda, name, mock.Mock())
        monkeypatch.setattr(capture, "stop_allocating_to", mock.Mock())

    def recording(run, pool, stream):
        if pool is None:  # the empty capture that follows a failed one
            return None if DEVICE.type == "cpu" else record(run, pool, stream)
        graph = record(lambda: (seen.append(gc.isenabled()), DEVICE.type == "cpu" or run()), pool, stream)
        return types.SimpleNamespace(replay=run) if DEVICE.type == "cpu" else graph

    monkeypatch.setattr(capture, "_record", recording)
    return seen


def small_model():
    return tiny_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=64)


def warnings_of_right_logits(model, calls=1):
    strengths, ids = {"v": 0.5, "residual": 0.2}, tokens(1, 3)
    with hooked(model, steering := random_steering(model, spaces=strengths), **strengths):
        truth = model.generate(ids, **WITH_LOGITS).logits
    with slow_path_warnings() as caught, dk.steer(model, steering, **strengths):
        for _ in range(calls):
            assert_same(dk.generate(model, ids, **WITH_LOGITS).logits, truth)
    return caught


def test_proven_kernels_are_captured_once_with_the_collector_off(captures, card):
    assert warnings_of_right_logits(small_model(), calls=2) == [] and captures == [False] and gc.isenabled()
    assert {path.suffix for path in card.glob("proofs/*/*")} == {".proven"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"side_effect": RuntimeError("operation not permitted")}, "could not be captured (RuntimeError: operation"),
        ({"return_value": mock.Mock()}, "gave another result when it was replayed"),
    ],
    ids=["raises", "replays nothing"],
)
def test_a_failed_capture_is_remembered(monkeypatch, captures, fault, reason):
    monkeypatch.setattr(capture, "_record", record := mock.Mock(**fault))
    (warning,) = warnings_of_right_logits(small_model(), calls=2)
    restart()
    record.reset_mock()
    assert reason in warning and warnings_of_right_logits(model := small_model()) == [warning] and not record.called
    assert reason in dk.explain(model).obstacles[0].cause and not dk.explain(tiny_model("qwen2")).obstacles


def test_a_capture_that_runs_out_of_memory_is_tried_again(monkeypatch, captures):
    model = small_model()
    with monkeypatch.context() as short:
        short.setattr(capture, "_record", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
        assert warnings_of_right_logits(model) == []
    assert warnings_of_right_logits(model) == [] and captures == [False]


def test_a_kernel_that_ignores_its_addresses_costs_the_graph(monkeypatch, captures):
    from disco_kernels.kernels.triton import attention

    def attend(q, k, v, call, real=attention.attend, **options):
        return real(q, k, v, call._replace(layout=call.layout._replace(addresses=None)), **options)

    monkeypatch.setattr(attention, "attend", attend)
    (warning,) = warnings_of_right_logits(small_model())
    assert "no Triton attention kernel" in warning and not captures
