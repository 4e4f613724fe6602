"""The CUDA sources without a GPU: run on the host through their real launchers, and compiled for each card."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("cuda.core")

from disco_kernels.kernels.cuda import linear, nvrtc, qkv
from tests.kernels.offline import resources
from tests.ops.qkv_cases import assert_right, kernel_arguments, make_case
from tests.support import DTYPES, assert_as_accurate


@pytest.fixture
def on_the_host(monkeypatch, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    def launch(name, macros, grid, device, arguments):
        kernel = (nvrtc.SOURCES / f"{name}.cu").read_text().replace('extern "C" ', "")
        entry = f'extern "C" int run(int x, int y, long long* v, int n) {{ return run_grid({name}, x, y, v, n); }}'
        library = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
        flags = [f"-D{macro}={value}" for macro, value in macros.items()]
        flags += [f"-I{Path(__file__).parent / 'host'}", f"-I{nvrtc.SOURCES}", "-fno-strict-aliasing", "-std=c++17"]
        command = ["g++", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=kernel + entry, text=True, check=True)
        values = nvrtc.as_integers(arguments)
        assert ctypes.CDLL(str(library)).run(*grid, (ctypes.c_longlong * len(values))(*values), len(values)) == 0

    monkeypatch.setattr(nvrtc, "launch", launch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        {"batch": 1, "tokens": 1, "hidden": 1024, "head_dim": 128, "heads": 2, "kv_heads": 1},
        {"batch": 2, "tokens": 1, "hidden": 576, "head_dim": 96, "slots": "row", "biases": "qkv", "offsets": "qkv"},
        {"batch": 3, "tokens": 3, "hidden": 131, "heads": 3, "kv_heads": 3, "slots": "token", "biases": "v"},
        {"batch": 1, "tokens": 3, "hidden": 8, "head_dim": 2, "heads": 3, "kv_heads": 1, "rope": False, "offsets": ""},
    ],
    ids=["aligned", "ragged", "unaligned", "bare"],
)
def test_qkv_on_the_host(on_the_host, shape, dtype):
    case = make_case(**shape, dtype=dtype, device="cpu")
    *arguments, out = kernel_arguments(case)
    qkv.qkv_steer(*arguments, out)
    assert_right(out[:3], case)


def test_weights_off_a_16_byte_boundary(on_the_host):
    case = make_case(dtype=torch.bfloat16, slots="token", device="cpu")
    case["k_weight"] = torch.nn.functional.pad(case["k_weight"], (1, 7))[:, 1:-7]
    case["slots"] = case["slots"].long()
    *arguments, out = kernel_arguments(case)
    qkv.qkv_steer(*arguments, out)
    assert_right(out[:3], case)


def test_qkv_finds_its_offsets_and_cache_by_address(on_the_host):
    case = make_case(1, 3, slots="token", device="cpu")
    x, weights, biases, epilogue, out = kernel_arguments(case)
    cache, rows = torch.zeros(2, 1, 8, 2, 32), torch.tensor([5, 0, 2], dtype=torch.int32)
    addresses = torch.tensor([0 if t is None else t.data_ptr() for t in (*epilogue.offsets, *cache)])
    qkv.qkv_steer(
        x, weights, biases, epilogue._replace(offsets=(None,) * 3), out._replace(slot_mapping=rows, addresses=addresses)
    )
    assert_right([out.q, *cache[:, :, rows]], case)
    assert out.k.isnan().all() and cache.any(-1).sum() == 2 * 3 * 2


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "host":
        request.getfixturevalue("on_the_host")
    return "cpu" if request.param == "host" else "cuda"


@pytest.mark.parametrize("activation", [None, "SILU", "GELU_TANH"])
@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "width"), [(torch.bfloat16, 1, 1096, 37), (torch.float32, 3, 50, 8)]
)
def test_linear_and_gated(device, activation, dtype, tokens, hidden, width):
    x, (gate, up), bias = (
        torch.randn(1, tokens, hidden),
        torch.randn(2, width, hidden) * hidden**-0.5,
        torch.randn(width),
    )
    x, gate, up, bias = (tensor.to(device, dtype) for tensor in (x, gate, up, bias))

    def formula(x, gate, up, bias):
        y = F.linear(x, gate, bias)
        return (
            y
            if not activation
            else (F.silu(y) if activation == "SILU" else F.gelu(y, approximate="tanh")) * F.linear(x, up)
        )

    out = linear.gated(x, (gate, bias), (up, None), activation) if activation else linear.linear(x, gate, bias)
    assert_as_accurate(out, formula(x, gate, up, bias), formula(*(t.double() for t in (x, gate, up, bias))))


@pytest.fixture(params=[80, 86, 90])
def compiled(request, monkeypatch):
    """A launch compiles its kernel into this list."""
    cubins = []
    monkeypatch.setattr(
        nvrtc,
        "launch",
        lambda name, macros, *_: cubins.append(nvrtc.compile_source(name, tuple(macros.items()), request.param)),
    )
    return cubins


@pytest.mark.parametrize("dtype", DTYPES)
def test_sources_compile_without_spills(compiled, dtype):
    for tokens, hidden in [(1, 4096), (1, 3584), (2, 4096), (4, 4096), (1, 131)]:
        qkv.qkv_steer(*kernel_arguments(make_case(1, tokens, hidden, dtype=dtype, device="cpu")))
    for hidden in (3584, 14336):
        x, weight = torch.empty(2, 1, hidden, dtype=dtype)
        linear.linear(x, weight, None)
        linear.gated(x, (weight, None), (weight, None), "SILU" if hidden > 4096 else "GELU_TANH")
    assert [resources(cubin.code)[1] for cubin in compiled] == [0] * 9
