"""Steered generation on a CPU, against hooks, vLLM and llama.cpp, in both dtypes and three sizes of SmolLM2."""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.engines import llama_cpp, vllm
from benchmarks.headline import CASES, hooks, load, ours
from benchmarks.hooks import random_steering
from benchmarks.peers import ON_GPU
from benchmarks.steps import Step

pytestmark = pytest.mark.skipif(ON_GPU, reason="test_generate.py has a GPU's figures")
RUNS = [(size, dtype, case) for dtype in ("bfloat16", "float32") for size in CASES for case in CASES[size]]
# The fewest rounds, and the seconds that a case fills with more.
EFFORT = {"135M": (3, 15), "360M": (2, 8), "1.7B": (2, 10)}


@pytest.fixture(scope="module")
def started():
    """Gives a model and its contenders, and keeps them until another is asked for."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(size, dtype):
            stack.close()
            start.cache_clear()
            model, contenders = load(size, dtype), {}
            steering = random_steering(model)
            for engine in (ours, hooks, vllm, llama_cpp) if size == "135M" else (ours, hooks):
                contenders |= stack.enter_context(engine(model, steering))
            return model, contenders

        yield start


def products(model, case):
    weights = [each.weight for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)]
    tokens = case.rows * (1 if case.steps else case.prompt)
    inputs = {width: torch.randn(tokens, width, dtype=model.dtype) for width in {each.shape[1] for each in weights}}

    def run():
        for weight in weights:
            F.linear(inputs[weight.shape[1]], weight)
        F.linear(inputs[model.config.hidden_size][: case.rows], model.lm_head.weight)

    return run


@pytest.mark.parametrize(("size", "dtype", "case"), RUNS, ids=str)
def test_speed(race, started, size, dtype, case):
    (model, engines), (rounds, seconds), ids = started(size, dtype), EFFORT[size], case.ids()
    contenders = {
        name: Step(functools.partial(generate, ids), case.steps) if case.steps else functools.partial(generate, ids, 1)
        for name, generate in engines.items()
    }
    race(contenders | {"F.linear alone": products(model, case)}, rounds, beside=("drop-in", "F."), seconds=seconds)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("size", "dtype"), [("135M", "bfloat16"), ("1.7B", "bfloat16"), ("135M", "float32")])
def test_memory(report, size, dtype):
    """The peak resident memory of a new process that holds the model and runs each case."""
    peaks = {}
    for engine, role in ("ours", "ours"), ("hooks", "peer"):
        command = [sys.executable, "-m", "benchmarks.headline", engine, size, dtype]
        peaks[engine] = peak = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()[-1])
        report(engine, 0, note=f"{peak / 1e9:.2f} GB", role=role, ratio=(peak / peaks["ours"], 0))
