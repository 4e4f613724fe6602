"""The recorded step of a CPU, and the ring of pages of a sliding window."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import disco_kernels as dk
from disco_kernels.kernels.cpu import native
from disco_kernels.kernels.reference import dense_attention
from disco_kernels.runtime import admission, scheduler
from disco_kernels.runtime.packed_decoder import PackedDecoder
from tests.support import (
    ALL_FAMILIES,
    DEVICE,
    assert_as_accurate,
    assert_same,
    hooked,
    padded,
    random_steering,
    tiny_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")
on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="is about the CPU's kernels")
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@on_cpu
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_replayed_steps_equal_hooks_in_every_space(monkeypatch, threads, family):
    replays, replay = [], native.Graph.replay
    monkeypatch.setattr(native.Graph, "replay", lambda self: replays.append(replay(self)))
    model, inputs, strengths = tiny_model(family), padded([9, 2, 5]), dict.fromkeys(dk.SPACES, (0.3, 0.0, -0.2))
    steering = random_steering(model, spaces=dk.SPACES)
    with hooked(model, steering, **strengths):
        truth = model.generate(**inputs, max_new_tokens=7, **WITH_LOGITS)
    with dk.steer(dk.patch(model, "numba"), steering, **strengths):
        assert_same(dk.generate(model, **inputs, max_new_tokens=7, **WITH_LOGITS).logits, truth.logits)
    assert len(replays) == 5


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_bfloat16_is_as_accurate_as_hooks(threads, family):
    model, strengths = tiny_model(family).bfloat16(), {"q": 1.0, "v": 0.5, "residual": 0.2}
    steering, exact = random_steering(model, spaces=strengths), tiny_model(family).bfloat16().float()
    with dk.steer(model, steering, **strengths):
        ours = dk.generate(model, tokens(8, 20), max_new_tokens=6, **WITH_LOGITS)
        forward = model(ours.sequences).logits
    with hooked(model, steering, **strengths), hooked(exact, steering, **strengths):
        plain, truth = (each(ours.sequences).logits for each in (model, exact))
    assert_as_accurate(forward, plain, truth)
    assert_as_accurate(torch.stack(ours.logits, 1), plain[:, 19:-1], truth[:, 19:-1])


@on_cpu
def test_what_watches_pytorchs_operations_sees_them_all():
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.linear)
            return function(*args, **kwargs or {})

    model = dk.patch(tiny_model())
    with Products() as products:
        dk.generate(model, tokens(1, 3), max_new_tokens=4)
    assert products.count == 4 * (2 * 7 + 1)
    weights = torch.randn(3, 64, 48)
    q, _, _ = torch.vmap(lambda x: dk.ops.qkv_steer(x, *weights, head_dim=16))(x := torch.randn(2, 5, 48))
    assert_same(q.flatten(2), x @ weights[0].T)


@pytest.mark.parametrize("backend", ["auto", "torch"] if DEVICE.type == "cpu" else ["auto"])
@given(
    family=st.sampled_from(["mistral", "gemma2"]),
    window=st.sampled_from([2, 63, 64, 65, 66]),
    lengths=st.lists(st.sampled_from([1, 131, 255, 256]), min_size=1, max_size=3),
    chunk=st.sampled_from([20, 64, 65]),
)
def test_a_ring_of_pages_holds_the_whole_window(monkeypatch, backend, family, window, lengths, chunk):
    for module in admission, scheduler:
        monkeypatch.setattr(module, "tokens_at_once", lambda device: chunk)
    model, inputs = (
        tiny_model(family, sliding_window=window),
        padded(lengths),
    )
    truth = model.generate(**inputs, max_new_tokens=3, **WITH_LOGITS)
    assert_same(dk.generate(dk.patch(model, backend), **inputs, max_new_tokens=3, **WITH_LOGITS).logits, truth.logits)


@pytest.mark.parametrize("backend", ["auto", "torch"] if DEVICE.type == "cpu" else ["auto"])
def test_a_sliding_layer_keeps_and_reads_only_its_window(monkeypatch, backend):
    model, ids, pages, read = tiny_model("gemma2", sliding_window=20), tokens(2, 5), [], []
    truth = model.generate(ids, max_new_tokens=200, **WITH_LOGITS)
    new_cache, attend = PackedDecoder.new_cache, dense_attention.attend

    def counted(*arguments):
        cache = new_cache(*arguments)
        pages[:] = [len(keys) for keys, _ in cache]
        return cache

    monkeypatch.setattr(PackedDecoder, "new_cache", counted)
    monkeypatch.setattr(
        dense_attention, "attend", lambda *a: read.append(a[1].shape[1] * (a[3].left >= 0)) or attend(*a)
    )
    ours = dk.generate(dk.patch(model, backend), ids, max_new_tokens=200, **WITH_LOGITS)
    assert_same(ours.logits, truth.logits)
    assert max(read, default=20) == 20 and (pages == [1 + 2 * 2, 1 + 2 * 4] or DEVICE.type == "cuda")
    for our_layer, their_layer in zip(ours[-1].layers, truth[-1].layers, strict=True):
        assert_same(our_layer.keys, their_layer.keys)
