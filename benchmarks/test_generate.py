"""``dk.generate``, against ``model.generate`` with hooks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import disco_kernels as dk
from benchmarks.hooks import exactly, random_steering, twin, with_hooks
from benchmarks.peers import DEVICE, DTYPE, MODELS, ON_GPU, load, prompts


def ours(model, arguments, steering=None, **strengths):
    def run():
        if steering is None:
            return dk.generate(model, **arguments)
        with dk.steer(model, steering, **strengths):
            return dk.generate(model, **arguments)

    return run


def decode(race, name, batch, peer, rounds, **peer_options):
    """A whole call, divided by its new tokens."""
    model, new = load(name), 256 if ON_GPU else 16
    steering, arguments = random_steering(model), exactly(new, prompts(batch, 64 if ON_GPU else 16))
    patched, hooked = dk.patch(twin(model)), with_hooks(model, steering)
    contenders = {
        "steered": ours(patched, arguments, steering, q=1.0, v=1.0),
        peer: lambda: hooked.generate(**arguments, **peer_options),
    }
    weights = sum(p.nbytes for p in model.model.layers.parameters()) + model.lm_head.weight.nbytes
    race(contenders, rounds, new, False, note=lambda s: f"{batch / s:,.0f} tokens/s, {weights / s / 1e9:,.0f} GB/s")


@pytest.mark.parametrize("batch", [1, 100 if ON_GPU else 7])
@pytest.mark.parametrize("name", MODELS)
def test_decode(race, name, batch):
    decode(race, name, batch, "hooks", 5)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize("name", MODELS)
def test_compiled_decode(race, name, batch):
    """Given a static cache on a GPU, Transformers compiles its step. Where it cannot, it carries on uncompiled."""
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    decode(race, name, batch, "hooks, static, compiled", 3, cache_implementation="static")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > compiled, "the peer was not compiled"


@pytest.mark.parametrize("name", MODELS)
def test_first_token(race, name):
    model, arguments = load(name), exactly(1, prompts(1, 4096 if ON_GPU else 333))
    steering = random_steering(model)
    hooked = with_hooks(model, steering)
    steered = ours(dk.patch(twin(model)), arguments, steering, q=1.0, v=1.0)
    race({"steered": steered, "hooks": lambda: hooked.generate(**arguments)}, 7, graphs=False)


@pytest.mark.parametrize("name", MODELS)
def test_sweep(race, name):
    model, (settings, count, width, new) = load(name), (10, 100, 64, 128) if ON_GPU else (4, 4, 16, 16)
    steering, ids, strength = random_steering(model), prompts(count, width).repeat(settings, 1), [None]
    strengths, hooked = torch.linspace(-1, 1, settings).repeat_interleave(count), with_hooks(model, steering, strength)

    def hooks(rows):
        for part, values in zip(ids.split(rows), strengths.split(rows), strict=True):
            strength[0] = values.to(DEVICE, DTYPE).view(-1, 1, 1)
            hooked.generate(**exactly(new, part))

    contenders = {"steered": ours(dk.patch(twin(model)), exactly(new, ids), steering, q=strengths, v=strengths)}
    for rows in (count, len(ids) // 2, len(ids)) if ON_GPU else (len(ids),):
        try:
            hooks(rows)
        except torch.OutOfMemoryError:
            break
        contenders[f"hooks, {rows} rows a batch"] = lambda rows=rows: hooks(rows)
    race(contenders, 3, graphs=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_256_steerings(race, name):
    model, arguments = load(name), exactly(256, prompts(256, 64))
    many, one, plain = (dk.patch(twin(model)) for _ in range(3))
    steerings = [random_steering(model) for _ in range(256)]
    with dk.steer(many, steerings, q=1.0, v=1.0), dk.steer(one, steerings[0], q=1.0, v=1.0):
        models = {"unsteered": plain, "one steering": one, "256 steerings": many}
        race({label: ours(each, arguments) for label, each in models.items()}, 9, graphs=False, beside=models)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_first_call(report, name, tmp_path):
    """In a new process, from the call until two tokens are out, which includes capturing a graph."""
    load.cache_clear()
    torch.cuda.empty_cache()
    environment = os.environ | dict.fromkeys(["TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "DISCO_CACHE"], str(tmp_path))
    for caches in ("cold kernel caches", "warm kernel caches"):
        printed = subprocess.check_output(
            [sys.executable, "-m", __name__, name], env=environment, cwd=Path(__file__).parents[1]
        )
        report(caches, float(printed.split()[-1]))


if __name__ == "__main__":
    model, arguments = load(sys.argv[1]), exactly(2, prompts(1, 64))
    call = ours(model, arguments, random_steering(model), q=1.0, v=1.0)
    torch.cuda.synchronize()
    began = time.perf_counter()
    call().cpu()
    print(time.perf_counter() - began)
