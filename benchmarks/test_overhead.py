"""What steering adds to the same model unsteered. A second unsteered model shows the noise."""

import contextlib

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import disco_kernels as dk
from benchmarks.hooks import exactly, random_steering, twin, with_hooks
from benchmarks.peers import DEVICE, DTYPE, MODELS, ON_GPU, load, prompts

SECONDS = 5 if ON_GPU else 15


def model_for(name, tokens):
    """The longer the input, the fewer of SmolLM2's layers a CPU runs; at 32,768 tokens, one layer of three heads.

    Steering's share of the time is then no smaller than in the whole model.
    """
    if ON_GPU or tokens <= 4096:
        return load(name, None if ON_GPU or tokens < 64 else 4 if tokens <= 512 else 1)
    config = load(name, 1).config
    narrow = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 1}
    return AutoModelForCausalLM.from_config(type(config)(**config.to_dict() | narrow), dtype=DTYPE).eval()


def compare(race, model, call, hooks=True):
    steering = random_steering(model)
    one_head = dk.Steering(
        steering.vectors, {s: torch.arange(m.numel()).view_as(m) == 0 for s, m in steering.masks.items()}
    )
    models = {label: dk.patch(twin(model)) for label in ("unsteered", "unsteered again", "one head", "all heads")}
    if hooks:
        models |= {"no hooks": model, "hooks": with_hooks(model, steering)}
    with contextlib.ExitStack() as blocks:
        for label, each in ("one head", one_head), ("all heads", steering):
            blocks.enter_context(dk.steer(models[label], each, q=1.0, v=1.0))
        contenders = {label: lambda m=m: call(m) for label, m in models.items()}
        race(contenders, 5, graphs=False, beside=models, bases={"hooks": "no hooks"}, seconds=SECONDS)


@pytest.mark.parametrize("tokens", [1, 16, 512, 4096, 32768])
@pytest.mark.parametrize("name", MODELS)
def test_prefill(race, name, tokens):
    ids = prompts(1, tokens)
    # Eager attention, which Gemma's hooks need, holds every score.
    hooks = tokens <= 4096 or (ON_GPU and "gemma" not in name)
    compare(race, model_for(name, tokens), lambda model: model.model(ids, use_cache=False), hooks)


@pytest.mark.parametrize("context", [1, 512, 32768])
@pytest.mark.parametrize("name", MODELS)
def test_decode(race, name, context):
    """One step behind a cache, which is then put back: Gemma's grows to 11 GB, and there are six contenders."""
    model, token, caches = load(name, None if ON_GPU or context <= 512 else 4), prompts(1, 1), {}
    shape = 1, model.config.num_key_value_heads, context, model.config.head_dim
    keys = torch.randn(shape, device=DEVICE, dtype=DTYPE)

    def step(each):
        if each not in caches:  # the block must see it while it is empty, which the untimed first call does
            caches[each] = DynamicCache()
            step(each)
        each.model(token, None, None, caches[each])
        for layer in caches[each].layers:
            layer.keys = layer.values = keys

    compare(race, model, step)


@pytest.mark.parametrize("rows", [1, 100 if ON_GPU else 7])
@pytest.mark.parametrize("name", MODELS)
def test_generate(race, name, rows):
    arguments = exactly(64 if ON_GPU else 4, prompts(rows, 1))
    compare(race, load(name), lambda model: dk.generate(model, **arguments), hooks=False)
