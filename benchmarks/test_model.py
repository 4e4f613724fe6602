"""A patched, steered model under Transformers' own calls, against hooks."""

import pytest
import torch

import disco_kernels as dk
from benchmarks.peers import DEVICE, MODELS, load, prompts, random_steering, twin, with_hooks

ON_GPU = DEVICE.type == "cuda"


def compare(race, name, call, rounds):
    model = load(name)
    steering = random_steering(model)
    steered, unsteered, hooked = dk.patch(twin(model)), dk.patch(twin(model)), with_hooks(model, steering)
    with dk.steer(steered, steering, q=1.0, v=1.0):
        models = {"steered": steered, "patched, unsteered": unsteered, "hooks": hooked}
        race({label: lambda m=m: call(m) for label, m in models.items()}, rounds, graphs=False)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 4096), (16, 448)] if ON_GPU else [(1, 16), (1, 512), (8, 64)])
@pytest.mark.parametrize("name", MODELS)
def test_prefill(race, name, batch, tokens):
    ids = prompts(batch, tokens)
    mask = torch.ones_like(ids)
    mask[1::2, : tokens // 4] = 0
    compare(
        race, name, lambda model: model(ids, attention_mask=mask, logits_to_keep=1), rounds=60 if tokens < 64 else 12
    )


@pytest.mark.parametrize("batch", [1, 100 if ON_GPU else 8])
@pytest.mark.parametrize("name", MODELS)
def test_decode_step(race, name, batch):
    """Each contender's cache grows from 64 tokens by one a round."""
    prompt, token, caches = prompts(batch, 64), prompts(batch, 1), {}

    def step(model):
        caches[model] = model(token if model in caches else prompt, None, None, caches.get(model))[1]

    compare(race, name, step, rounds=60)
