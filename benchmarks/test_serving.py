"""What the plugin adds to the same vLLM without it. It needs DISCO_VLLM_PYTHON, with disco_kernels installed there."""

import contextlib
import random

import pytest
import torch

import disco_kernels as dk
from benchmarks.engines import VLLM_PYTHON, vllm_engine
from benchmarks.peers import MODELS, ON_GPU, SMOLLM, load, prompts
from disco_kernels.models.anatomy import geometry_of

pytestmark = pytest.mark.skipif(not VLLM_PYTHON, reason="needs DISCO_VLLM_PYTHON")
FILES = {"a": ("q", "v"), "b": ("k", "residual")}  # each steers every head of every layer


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("steerings"), load(MODELS[0])
    geometry, source, options = geometry_of(model.model), SMOLLM, {}
    for name, spaces in FILES.items():
        steering = dk.Steering({space: 0.01 * torch.randn(geometry.shape(space)) for space in spaces})
        steering.at(**dict.fromkeys(spaces, 1.0)).save(folder / f"{name}.safetensors")
    if ON_GPU:  # random weights, and three engines on one card
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(source := tmp_path_factory.mktemp("model"))
        options = {"load_format": "dummy", "gpu_memory_utilization": 0.31}
    del model
    load.cache_clear()
    torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(vllm_engine(source, {"DISCO_STEERINGS": str(f)}, **options)) for f in ("", "", folder)
        ]


@pytest.mark.parametrize(
    ("rows", "tokens", "new"),
    [(1, 5, 64), (64, 128, 128), (64, 512, 1)] if ON_GPU else [(1, 5, 16), (64, 4, 8), (2, 512, 1)],
)
def test_requests(race, engines, rows, tokens, new):
    (without, again, plugin), ids, draw = engines, prompts(rows, tokens), random.Random(0).random

    def steered():
        """Each row has weights that no earlier call had, so its table entry is always written anew."""
        return plugin(ids, new, [f"a={draw()},b={draw()}" for _ in range(rows)])

    contenders = {
        "no plugin": lambda: without(ids, new),
        "no plugin again": lambda: again(ids, new),
        "no request steered": lambda: plugin(ids, new),
        "a setting for each request": steered,
    }
    race(contenders, 10, graphs=False, beside=contenders, seconds=30 if ON_GPU else 70)
