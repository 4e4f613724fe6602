"""The CPU kernels against float64, on one thread and on two, and compiled for lesser processors."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import disco_kernels as dk
from disco_kernels import files
from disco_kernels.kernels.attention import Attention, Layout, Scoring
from disco_kernels.kernels.cpu import attention, layer, linear, native, onednn, processor
from disco_kernels.kernels.layer import Norm
from tests.kernels.padding_cases import PADDINGS, check_padding
from tests.ops import attention_cases, qkv_cases
from tests.support import DEVICE, assert_as_accurate

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the cases are made on the GPU where there is one")
DTYPES = st.sampled_from(native.DTYPES)


def fenced(*shape, dtype, scale=1.0):
    """Random numbers with NaN before and after them, which a stray read would carry into the result."""
    count = torch.Size(shape).numel()
    memory = torch.full((count + 128,), torch.nan, dtype=dtype)
    return memory[63 : 63 + count].view(shape).copy_(scale * torch.randn(shape))


def check(result, formula, *tensors):
    wide = [None if tensor is None else tensor.double() for tensor in tensors]
    assert_as_accurate(result, formula(*tensors), formula(*wide))


@pytest.mark.parametrize("product", [linear.linear, onednn.linear], ids=["numba", "onednn"])
@given(
    rows=st.sampled_from([1, 2, 6, 7, 16, 17, 33, 48, 49, 130]),
    depth=st.sampled_from([1, 7, 32, 50, 64, 576, 1100, 2112]),
    widths=st.lists(st.sampled_from([1, 8, 13, 64, 97, 300]), min_size=1, max_size=3),
    pitch=st.sampled_from([0, 0, 1, 8]),
    biased=st.booleans(),
    dtype=DTYPES,
)
def test_linear(threads, product, rows, depth, widths, pitch, biased, dtype):
    if product is onednn.linear and not onednn.is_available(dtype):
        dtype = torch.float32
    x = fenced(rows, depth, dtype=dtype)
    weights = [F.pad(fenced(n, depth, dtype=dtype), (0, pitch), value=torch.nan)[:, :depth] for n in widths]
    biases = [fenced(n, dtype=dtype) if biased else None for n in widths]
    results = product(x, weights, biases)
    check(torch.cat(results, 1), F.linear, x, torch.cat(weights), torch.cat(biases) if biased else None)


def test_a_long_sum_is_as_accurate_as_pytorchs():
    x, weight = torch.randn(40, 14_336), torch.randn(64, 14_336)
    check(linear.linear(x, [weight], [None])[0], F.linear, x, weight)


@given(
    rows=st.sampled_from([1, 5, 200]),
    width=st.sampled_from([3, 48, 100, 576]),
    shift=st.sampled_from([0.0, 1.0]),
    post_norm=st.booleans(),
    dtype=DTYPES,
)
def test_add_norm(threads, rows, width, shift, post_norm, dtype):
    stream, update = fenced(rows, width, dtype=dtype), fenced(rows, width, dtype=dtype, scale=30)
    first, last = fenced(width, dtype=dtype), fenced(width, dtype=dtype)

    def normed(x, weight):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().mean(-1, keepdim=True) + 0.01).rsqrt()).to(x.dtype) * (weight + shift)

    before = stream.clone()
    out = layer.add_norm(stream, update, Norm(first, 0.01, shift) if post_norm else None, Norm(last, 0.01, shift))
    check(stream, lambda s, u, w: s + (normed(u, w) if post_norm else u), before, update, first)
    check(out, normed, stream, last)


@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("activation", ["SILU", "GELU_TANH"])
def test_gate(threads, dtype, activation):
    function = F.silu if activation == "SILU" else lambda x: F.gelu(x, approximate="tanh")
    for scale in 0.01, 3, 1e4:
        gates, up = fenced(131, 77, dtype=dtype, scale=scale), fenced(131, 77, dtype=dtype)
        check(layer.gate(gates, up, activation), lambda g, u: function(g) * u, gates, up)
    gates[3, 5] = torch.nan
    assert layer.gate(gates, up, activation).isnan().nonzero().tolist() == [[3, 5]]


def test_bfloat16_is_rounded_as_pytorch_rounds_it():
    table = torch.cat(
        [torch.randn(4090), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.inf, 1e-40, torch.nan])]
    )
    rounded = layer.add_offset(torch.zeros(1, 1, 4096, dtype=torch.bfloat16), table.view(1, 1, -1), None)
    torch.testing.assert_close(rounded[0, 0], table.bfloat16(), rtol=0, atol=0, equal_nan=True)


@given(
    tokens=st.sampled_from([3, 5, 90]),
    head_dim=st.sampled_from([6, 8, 40, 64]),
    slots=st.sampled_from([None, "token", "row"]),
    dtype=DTYPES,
)
def test_qkv(threads, **shape):
    case = qkv_cases.make_case(biases="qv", **shape)
    qkv_cases.assert_right(dk.ops.qkv_steer(**case, backend="numba"), case)


@given(
    lengths=st.lists(
        st.tuples(st.sampled_from([1, 3, 17, 70]), st.sampled_from([0, 1, 64, 131])), min_size=1, max_size=3
    ),
    heads=st.sampled_from([(1, 1), (6, 2), (50, 1)]),
    head_dim=st.sampled_from([6, 40, 64, 256]),
    page=st.sampled_from([1, 5, 64]),
    window=st.sampled_from([(-1, -1), (9, 0)]),
    softcap=st.sampled_from([0.0, 2.0]),
    dtype=DTYPES,
)
def test_packed_and_paged_attention(threads, lengths, heads, head_dim, page, window, softcap, dtype):
    sequences = [
        (fenced(n, heads[0], head_dim, dtype=dtype), *fenced(2, n + past, heads[1], head_dim, dtype=dtype))
        for n, past in lengths
    ]
    k, v, table = attention_cases.scattered_into_pages([each[1:] for each in sequences], page)
    starts = [attention_cases.indices([0, *(len(each[i]) for each in sequences)]).cumsum(0) for i in (0, 1)]
    options = {"causal": True, "window_size": window, "softcap": softcap}
    q = torch.cat([each[0] for each in sequences])
    longest = [int(each.diff().max()) for each in starts]
    out = dk.ops.flash_attn_varlen_func(q, k, v, *starts, *longest, block_table=table, backend="numba", **options)
    attention_cases.assert_right(out, sequences, options)


def test_masked_keys_are_never_read():
    q, k, v = torch.randn(3, 1, 80, 2, 16)
    real = torch.rand(1, 80) < 0.6
    k[~real], v[~real] = torch.nan, torch.nan
    out = attention.attend(q, k, v, Attention(Scoring(0.25), Layout(key_mask=real)))
    attention_cases.assert_right(out, [(q[0], k[real], v[real])], {})


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("kind", PADDINGS)
def test_nan_in_padding_reaches_no_query(kind, queries):
    check_padding(attention.attend, kind, queries, torch.bfloat16)


def test_a_graph_repeats_its_launches_on_new_values_in_little_memory(threads):
    x, weights = torch.randn(20, 64), [torch.randn(64, 64) / 8 for _ in range(40)]
    with (graph := native.Graph()).capture():
        y, places = x, set()
        for weight in weights:
            (y,) = linear.linear(y, [weight], [None])
            places.add(y.data_ptr())
    expected = x.normal_().double()
    for weight in weights:
        expected = expected @ weight.double().T
    del weights, weight
    graph.replay()
    torch.testing.assert_close(y, expected.float(), rtol=1e-4, atol=1e-4)
    assert len(places) <= 3


def test_callers_on_several_threads_do_not_disturb_each_other(threads):
    inputs, weight = torch.randn(8, 40, 256), torch.randn(300, 256)
    alone = [linear.linear(x, [weight], [None])[0] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: linear.linear(x, [weight], [None])[0], [*inputs] * 5))
    assert all(map(torch.equal, together, alone * 5))


@pytest.mark.skipif(platform.machine() != "x86_64" or "NUMBA_CPU_NAME" in os.environ, reason="names x86 processors")
@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl"),
        ("haswell", "+avx,+avx2,+fma"),
        ("x86-64", ""),
    ],
)
def test_lesser_processors(name, features):
    """Without bfloat16 products; with 8 lanes and 16 registers; and with 4 lanes, as on Arm."""
    if not set(features.split(",")) <= {"", *processor.FEATURES.split(",")}:
        pytest.skip("this processor cannot run that code")
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "OMP_NUM_THREADS": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-plugin-autoload",
        __file__,
        "-k",
        "not onednn",
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-3000:]


def test_the_cache_is_made_once_and_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("DISCO_CACHE", str(tmp_path / "cache"))
    made = iter([b"first", b"second", b"third"])
    assert [files.cached_bytes("name", lambda: next(made)) for _ in range(2)] == [b"first"] * 2
    (path := tmp_path / "cache" / "name").write_bytes(path.read_bytes()[:-1])
    assert files.cached_bytes("name", lambda: next(made)) == b"second"
    monkeypatch.setenv("DISCO_CACHE", str(path / "below a file"))
    with pytest.warns(UserWarning, match="DISCO_CACHE"):
        assert files.cached_bytes("name", lambda: next(made)) == b"third"
