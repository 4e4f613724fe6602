import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig, StaticCache

import disco_kernels as dk
from tests.support import BACKENDS, FAMILIES, TRITON, assert_same, hooked, padded, random_steering, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("patched_first", "backend"), [(False, "auto"), (True, "auto"), pytest.param(True, "triton", marks=TRITON.marks)]
)
def test_steering_switched_on_after_warming_up(family, patched_first, backend):
    model, truth_model, inputs = tiny_model(family), tiny_model(family), padded([6, 4], "right")
    steering = random_steering(model)
    compiled = torch.compile(dk.patch(model, backend) if patched_first else model, fullgraph=True, backend="aot_eager")
    unsteered = compiled(**inputs).logits
    with dk.steer(compiled, steering, q=1.0, v=[1.0, 2.0]), hooked(truth_model, steering, q=1.0, v=[1.0, 2.0]):
        assert_same(compiled(**inputs).logits, truth_model(**inputs).logits)
    assert_same(compiled(**inputs).logits, unsteered)


def test_lengths_strengths_and_blocks_do_not_recompile():
    model, truth_model, counter = dk.patch(tiny_model()), tiny_model(), CompileCounterWithBackend("eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for seed in range(2):
        steering = random_steering(model, seed)
        with dk.steer(model, steering, q=1.0) as live:
            for step, length in enumerate(range(1, 201, 10)):
                strengths = {"q": step / 10, "v": [0.0, step / 7, -1.0] if step > 5 else 0.0}
                live.set(**strengths)
                with hooked(truth_model, steering, **strengths):
                    assert_same(compiled(tokens(3, length)).logits, truth_model(tokens(3, length)).logits)
    assert counter.frame_count <= 2  # one token, and any other number


def test_rows_that_come_to_differ_do_not_recompile():
    model, truth_model, counter = dk.patch(tiny_model()), tiny_model(), CompileCounterWithBackend("eager")
    compiled, steering, ids = (
        torch.compile(model, fullgraph=True, backend=counter),
        random_steering(model),
        tokens(5, 4),
    )
    with dk.steer(model, steering, v=[1.0] * 5) as live:
        for v in ([1.0] * 5, [1.0, 2.0, 1.0, 2.0, 1.0], [0.0, 1.0, 2.0, 3.0, -1.0], [2.0, 2.0, 1.0, 1.0, 0.0]):
            live.set(v=v)
            with hooked(truth_model, steering, v=v):
                assert_same(compiled(ids).logits, truth_model(ids).logits)
    assert counter.frame_count == 1


def test_one_graph_serves_each_task_and_thread_its_own_block():
    model, counter, ids = dk.patch(tiny_model().cpu()), CompileCounterWithBackend("eager"), tokens(1, 4).cpu()
    compiled, steering, truths = torch.compile(model, fullgraph=True, backend=counter), random_steering(model), []
    for strength in range(3):
        with hooked(model, steering, v=strength):
            truths.append(model(ids).logits)
    run = torch.no_grad()(lambda: compiled(ids).logits)

    async def request(strength, together, pool):
        with dk.steer(model, steering, v=strength):
            await together.wait()
            found = run(), await asyncio.to_thread(run)
            assert counter.frame_count == 1
            await together.wait()
            assert "several threads" in str(pool.submit(run).exception())
            await together.wait()
        return found

    async def serve(together, pool):
        return await asyncio.gather(*(request(strength, together, pool) for strength in range(3)))

    with ThreadPoolExecutor(1) as pool:
        assert_same(asyncio.run(serve(asyncio.Barrier(3), pool)), [(truth, truth) for truth in truths])


def test_a_compiled_model_still_refuses_a_stale_cache_and_a_wrong_batch():
    model = dk.patch(tiny_model().cpu())  # on a GPU the failed assertion would end the process's CUDA context
    compiled, ids = torch.compile(model, fullgraph=True, backend="eager"), tokens(2, 4).cpu()
    cache = model(ids).past_key_values
    with dk.steer(model, random_steering(model), v=1.0) as live:
        with pytest.raises(RuntimeError, match="KV cache"):
            compiled(ids, past_key_values=cache)
        live.set(v=[1.0, 2.0, 3.0])
        with pytest.raises(RuntimeError, match="one row for each prompt"):
            compiled(ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_compiled_generation_on_a_static_cache(family):
    changes = {"sliding_window": 64} if family == "gemma2" else {}
    model, inputs, counter = tiny_model(family, **changes), padded([6, 3]), CompileCounterWithBackend("aot_eager")
    config = CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True
    steering, counts = random_steering(model), []
    truth_model = tiny_model(family, **changes)
    for strength in (1.0, [-1.0, 2.0], 0.5):
        with hooked(truth_model, steering, v=strength):
            truth = truth_model.generate(**inputs, max_new_tokens=6)
        with dk.steer(model, steering, v=strength, accelerate=False):
            result = model.generate(**inputs, max_new_tokens=6, cache_implementation="static", compile_config=config)
        assert torch.equal(result, truth)
        counts.append(counter.frame_count)
    assert 1 <= counts[0] == counts[-1] <= 2


def test_inductor():
    model, ids = tiny_model(num_hidden_layers=1), tokens(2, 5)
    steering = random_steering(model)
    with hooked(model, steering, q=1.0, v=[1.0, -1.0]):
        truth = model(ids).logits
    with dk.steer(model, steering, q=1.0, v=[1.0, -1.0]):
        assert_same(torch.compile(model, fullgraph=True)(ids).logits, truth)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_captured_forward_pass_follows_live_set(backend):
    model, ids = dk.patch(tiny_model("gemma2"), backend), tokens(2, 5)
    with dk.steer(model, random_steering(model), q=[1.0, 1.0]) as live:
        model(ids, use_cache=False)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(ids, use_cache=False).logits
        live.set(q=-1.0, v=[0.0, 2.0])
        graph.replay()
        assert_same(logits, model(ids).logits)
        with pytest.raises(ValueError, match="cannot grow"):
            live.set(v=[1.0] * 3)


@pytest.mark.gpu
def test_a_captured_forward_pass_lets_equal_rows_come_to_differ():
    model, ids = dk.patch(tiny_model()), tokens(100, 2)
    with dk.steer(model, random_steering(model), v=[1.0] * 100) as live:
        model(ids, use_cache=False)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(ids, use_cache=False).logits
        live.set(v=torch.linspace(-1, 1, 100))
        graph.replay()
        assert_same(logits, model(ids).logits)


@pytest.mark.gpu
def test_static_caches_outlive_the_cuda_graphs_of_generate():
    model, ids = dk.patch(tiny_model()), tokens(1, 4)
    steering, caches = random_steering(model), [StaticCache(model.config, max_cache_len=32) for _ in range(2)]
    with dk.steer(model, steering, v=1.0, accelerate=False):
        truth = model.generate(ids, max_new_tokens=12)
        begun = [model.generate(ids, max_new_tokens=6, past_key_values=cache) for cache in caches]
    with dk.steer(model, steering, v=1.0):
        assert torch.equal(model.generate(begun[0], max_new_tokens=6, past_key_values=caches[0]), truth)
