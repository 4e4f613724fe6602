"""A patched, steered model under Transformers' own calls, against hooks."""

import functools

import pytest
import torch

import disco_kernels as dk
from benchmarks.hooks import random_steering, twin, with_hooks
from benchmarks.peers import DEVICE, MODELS, ON_GPU, UNTUNED, load, prompts

ROUNDS, SECONDS = (9, 10) if ON_GPU else (5, 3)


def compare(race, model, call):
    steering, steered = random_steering(model), dk.patch(twin(model))
    with dk.steer(steered, steering, q=1.0, v=1.0):
        models = {"steered": steered, "hooks": with_hooks(model, steering)}
        race({label: lambda m=m: call(m) for label, m in models.items()}, ROUNDS, graphs=False, seconds=SECONDS)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 4096), (16, 448)] if ON_GPU else [(1, 13), (1, 333), (7, 45)])
@pytest.mark.parametrize("name", MODELS)
def test_prefill(race, name, batch, tokens):
    ids = prompts(batch, tokens)
    mask = torch.ones_like(ids)
    mask[1::2, : tokens // 4] = 0
    compare(race, load(name), lambda model: model(ids, attention_mask=mask, logits_to_keep=1))


@pytest.mark.parametrize("batch", [1, 100 if ON_GPU else 7])
@pytest.mark.parametrize("name", MODELS)
def test_decode_step(race, name, batch):
    """Each contender's cache grows from 64 tokens by one a round."""
    prompt, token, caches = prompts(batch, 64), prompts(batch, 1), {}

    def step(model):
        caches[model] = model(token if model in caches else prompt, None, None, caches.get(model))[1]

    compare(race, load(name), step)


@pytest.mark.parametrize("name", UNTUNED)
def test_untuned_layers(race, name):
    """Three prompts of 11 tokens, through one layer on a CPU and four on a GPU."""
    ids = prompts(3, 11)
    compare(race, load(name, 4 if ON_GPU else 1), lambda model: model.model(ids))


@pytest.mark.parametrize("name", MODELS)
def test_compiled(race, name):
    """Both under torch.compile. A CPU runs four of SmolLM2's layers."""
    model, ids, compiled = load(name, None if ON_GPU else 4), prompts(3, 45), functools.cache(torch.compile)
    compare(race, model, lambda each: compiled(each.model)(ids, use_cache=False))


@pytest.mark.parametrize("name", MODELS)
def test_libraries(race, name):
    """CAA, which all three can do: entering the steering, one forward pass, and leaving it."""
    pyvene, steering_vectors = pytest.importorskip("pyvene"), pytest.importorskip("steering_vectors")
    model, ids = load(name), prompts(1, 13)
    vectors = 0.1 * torch.randn(
        model.config.num_hidden_layers, model.config.hidden_size, device=DEVICE, dtype=model.dtype
    )
    steering, patched = dk.Steering({"residual": vectors[:, None]}), dk.patch(twin(model))
    theirs = steering_vectors.SteeringVector(dict(enumerate(vectors)))
    site = {"component": "block_output", "intervention_type": pyvene.AdditionIntervention}
    sites = [site | {"layer": layer, "source_representation": vector} for layer, vector in enumerate(vectors)]
    intervenable = pyvene.IntervenableModel(pyvene.IntervenableConfig(sites), twin(model))

    def inside(block, model):
        with block:
            return model(ids)

    contenders = {
        "steered": lambda: inside(dk.steer(patched, steering, residual=1.0), patched),
        "steering-vectors": lambda: inside(theirs.apply(model), model),
        "pyvene": lambda: intervenable({"input_ids": ids}, unit_locations={"base": list(range(ids.shape[1]))}),
    }
    race(contenders, ROUNDS, graphs=False, seconds=SECONDS)
