import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model

import disco_kernels as dk
from disco_kernels.ops import backends, calibration, choice
from tests.support import ALL_FAMILIES, DEVICE, assert_same, hooked, random_steering, tiny_model, tokens

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="is about the CPU's kernels")


def warnings_of_the_main_job(model):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with dk.steer(model, random_steering(model), v=1.0), torch.no_grad():
                model(tokens(1, 3))
                model.generate(tokens(1, 3), max_new_tokens=3)
                dk.generate(model, tokens(1, 3), max_new_tokens=3)
                dk.answer_log_probabilities(model, tokens(2, 4), [1, 1])
    return [str(each.message) for each in caught if each.category is dk.SlowPathWarning]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_stock_model_has_every_fast_path(capsys, family, dtype):
    model = tiny_model(family, head_dim=8).to(dtype)
    assert dk.explain(model).obstacles == [] and not hasattr(model.model, "disco_state")
    printed = capsys.readouterr().out
    assert "the accelerated loop" in printed and "Every fast path is on." in printed
    assert warnings_of_the_main_job(model) == []


def with_a_hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("change", "cause", "remedy"),
    [
        (with_a_hook, "'model.layers.1.mlp' has hooks", "Remove them"),
        (lambda model: get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).eval(), "peft", "merge_and_unload"),
        pytest.param(lambda model: model.half(), "torch.float16", "bfloat16", marks=on_cpu),
    ],
)
def test_one_warning_gives_the_cause_and_the_remedy(change, cause, remedy):
    model = change(tiny_model())
    (obstacle,), (warning,) = dk.explain(model).obstacles, warnings_of_the_main_job(model)
    assert cause in obstacle.cause and remedy in obstacle.remedy and str(obstacle) in warning


def test_a_backend_that_was_asked_for_is_explained_without_a_warning():
    model = dk.patch(tiny_model(), "torch")
    assert "backend='torch'" in dk.explain(model).obstacles[0].cause and warnings_of_the_main_job(model) == []


@on_cpu
def test_a_machine_without_the_kernels_gives_the_right_logits_and_one_warning(monkeypatch, no_grad):
    caches = backends.obstacle, calibration.calibration, choice.target_of, choice.remembered
    monkeypatch.setattr(backends, "_numba_failure", lambda: "there is no thread pool")
    try:
        for cache in caches:
            cache.cache_clear()
        model, ids = tiny_model(), tokens(2, 9)
        (warning,) = warnings_of_the_main_job(model)
        assert "no thread pool" in warning and dk.explain(model).routes["Attention"] == "PyTorch"
        with hooked(model, steering := random_steering(model), v=1.0):
            truth = model(ids).logits
        with dk.steer(model, steering, v=1.0):
            assert_same(model(ids).logits, truth)
    finally:
        for cache in caches:
            cache.cache_clear()


def test_the_command(run):
    assert "Every fast path is on." in run("check --model model")
    assert run("check --model model --json")["obstacles"] == []
