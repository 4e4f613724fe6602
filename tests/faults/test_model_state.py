"""Running out of memory, nesting, threads, long use and huge tensors. The model stays as it was."""

import gc
import itertools
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import disco_kernels as dk
from tests.lenses.test_tuned import SMALL, TEXT
from tests.support import DEVICE, TRITON, assert_same, hooked, random_steering, tiny_model, tiny_tokenizer, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
PAIRS = [dk.Pair(f"Q{i}", "Yes", "No") for i in range(4)]
TOKENIZER = tiny_tokenizer()


def condition(model):
    return [
        (type(m), m.training, set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]


def generated(model, steering):
    with dk.steer(model, steering):
        return dk.generate(model, tokens(3, 5), max_new_tokens=4).tolist()


JOBS = {
    "estimate": lambda m, s: dk.estimate(m, TOKENIZER, PAIRS, validation=PAIRS).vectors["v"].tolist(),
    "search": lambda m, s: dk.search(m, TOKENIZER, s, PAIRS, method="disco-v", quick=True, max_new_tokens=2).trials,
    "evaluate": lambda m, s: dk.evaluate(m, TOKENIZER, s, PAIRS, max_new_tokens=2),
    "generate": generated,
    "compare": lambda m, s: dk.LogitLens(m).compare(tokens(1, 4), s).divergence.tolist(),
    "train": lambda m, s: dk.TunedLens(m).train(TOKENIZER, TEXT, **SMALL).provenance,
}


@pytest.mark.parametrize("job", JOBS)
def test_out_of_memory_in_the_middle_of_a_batch(job, monkeypatch):
    model, calls = tiny_model().train(), itertools.count()
    steering = random_steering(model).at(v=1.0)
    steering.accuracy["v"] = torch.rand(2, 2)
    truth, before, forward = JOBS[job](model, steering), condition(model), torch.nn.Embedding.forward

    def failing(*arguments):
        if next(calls) == 1:
            raise torch.OutOfMemoryError("out of memory")
        return forward(*arguments)

    monkeypatch.setattr(torch.nn.Embedding, "forward", failing)
    with pytest.raises(torch.OutOfMemoryError):
        JOBS[job](model, steering)
    assert condition(model) == before and JOBS[job](model, steering) == truth


@pytest.mark.gpu
def test_really_running_out_of_gpu_memory():
    model = tiny_model(intermediate_size=2**16)
    steering = random_steering(model).at(v=1.0)
    truth = generated(model, steering)
    with pytest.raises(torch.OutOfMemoryError), dk.steer(model, steering):
        model(tokens(2**12, 512))  # 550 GB in the first MLP
    assert generated(model, steering) == truth


def test_nested_blocks_unwind_through_an_error():
    model, ids = tiny_model(), tokens(1, 5)
    steering, before, truths = random_steering(model), condition(model), {}
    for depth in range(4):
        with hooked(model, steering, v=float(depth)):
            truths[depth] = model(ids).logits

    def descend(depth):
        try:
            with dk.steer(model, steering, v=depth):
                assert_same(model(ids).logits, truths[depth])
                descend(depth + 1) if depth < 3 else 1 / 0
        finally:
            assert_same(model(ids).logits, truths[depth - 1])

    with pytest.raises(ZeroDivisionError):
        descend(1)
    assert condition(model) == before


def test_two_threads_get_their_own_steering_while_patching_comes_and_goes():
    model, ids, together = tiny_model(), tokens(1, 5), threading.Barrier(2)
    steering, before, truths = random_steering(model), condition(model), {}
    for strength in (1.0, -1.0):
        with hooked(model, steering, v=strength):
            truths[strength] = model(ids).logits

    def work(strength):
        together.wait()
        with dk.steer(model, steering, v=strength):
            return model(ids).logits

    with ThreadPoolExecutor(2) as pool:
        for _ in range(100):
            assert_same(list(pool.map(work, truths)), list(truths.values()))
    assert condition(model) == before


def test_a_thousand_cycles_do_not_grow():
    model, ids = tiny_model("gemma2", num_hidden_layers=1), tokens(1, 3)
    steering, truth, before = random_steering(model), model(ids).logits, condition(model)

    def after(cycles):
        for cycle in range(cycles):
            with dk.steer(dk.patch(model), steering, v=cycle / 100):
                model(ids)
            dk.unpatch(model)
        gc.collect()
        sys._clear_internal_caches()  # it keeps up to 4,096 attribute names
        on_gpu = torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0
        return torch.tensor([len(gc.get_objects()), tracemalloc.get_traced_memory()[0], on_gpu])

    tracemalloc.start()
    try:
        first = after(50)
        growth = after(1000) - first
    finally:
        tracemalloc.stop()
    assert (growth < torch.tensor([100, 32_000, 1])).all(), growth  # well under one object a cycle
    assert condition(model) == before and torch.equal(model(ids).logits, truth)


def far_apart(*shape):
    """Two rows, the second past element 2^31. The pages between them are never touched."""
    if DEVICE.type == "cpu" and psutil.virtual_memory().available < 6e9:
        pytest.skip("needs 6 GB of free memory")
    row = torch.randn(2, *shape).to(DEVICE, torch.float16)
    storage = row.new_empty(2**31 + row.numel())
    return storage.as_strided((3, *shape), (2**30, *row.stride()[1:]))[::2].copy_(row), storage


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_a_cache_past_two_billion_elements(backend):
    rows, storage = far_apart(64, 2, 32)
    pages, q = storage.view(-1, 64, 2, 32), torch.randn(1, 1, 4, 32).to(rows)
    table = torch.tensor([[2**31 // 4096]], dtype=torch.int32, device=DEVICE)
    found = dk.ops.flash_attn_with_kvcache(q, pages, pages, cache_seqlens=64, block_table=table, backend=backend)
    near = rows[1:].clone()
    torch.testing.assert_close(found, dk.ops.flash_attn_with_kvcache(q, near, near, backend=backend))


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_rows_past_two_billion_elements(backend):
    _, storage = far_apart(64)
    x, weight = storage.as_strided((3, 64), (2**30, 1)), torch.randn(32, 64).to(storage)
    x[1] = 1
    found = dk.ops.qkv_steer(x, weight, weight, weight, head_dim=32, backend=backend)[0]
    torch.testing.assert_close(found[:, 0], x.clone() @ weight.T, rtol=2e-3, atol=2e-3)
