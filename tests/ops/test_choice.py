"""What "auto" means, as a table. No kernel runs here."""

import time

import pytest
import torch

from disco_kernels.kernels.cards import A100, H100
from disco_kernels.ops import BackendUnavailable, calibration, choice
from disco_kernels.ops.calibration import Calibration
from disco_kernels.ops.choice import OPS, Shape, Target, choose

GPU, CPU = frozenset({"triton", "cuda"}), frozenset({"numba", "onednn"})
TARGETS = {
    "H100": Target("cuda", torch.bfloat16, GPU, H100),
    "A100": Target("cuda", torch.bfloat16, GPU, A100),
    "A100, float32": Target("cuda", torch.float32, GPU, A100),
    "A100, no NVRTC": Target("cuda", torch.bfloat16, frozenset({"triton"}), A100),
    "T4": Target("cuda", torch.float16, frozenset()),
    "CPU": Target("cpu", torch.bfloat16, CPU, timed=Calibration(((1, "numba"), (256, "numba")), "numba")),
    "CPU, matrix unit": Target(
        "cpu", torch.bfloat16, CPU, timed=Calibration(((4, "numba"), (16, "onednn"), (64, "torch")))
    ),
    "CPU, no kernels": Target("cpu", torch.float32, frozenset({"onednn"}), timed=Calibration(((1, "onednn"),))),
    "Apple GPU": Target("mps", torch.float16, frozenset()),
}
PLAIN = {"causal_only": True, "fits_cudnn": True}
TABLE = [
    ("qkv", "H100", {}, {1: "cuda", 2: "cuda", 3: "triton", 256: "triton", 512: "unfused", 8192: "triton"}),
    ("qkv", "H100", {"packed": True}, {128: "triton", 129: "unfused", 1024: "unfused", 2048: "triton"}),
    ("qkv", "H100", {"head_dim": 96}, {128: "triton", 129: "unfused"}),
    ("qkv", "H100", {"strided": True}, {1: "unfused"}),
    ("qkv", "H100", {"observed": True}, {1: "unfused", 512: "unfused"}),
    ("qkv", "A100", {}, {2: "cuda", 128: "triton", 129: "unfused"}),
    ("qkv", "A100, float32", {}, {4: "cuda", 5: "unfused"}),
    ("qkv", "A100", {"refused": ("cuda",)}, {1: "triton"}),
    ("qkv", "A100", {"refused": ("cuda", "triton")}, {1: "unfused"}),
    ("qkv", "A100, no NVRTC", {}, {1: "triton"}),
    ("qkv", "CPU", {}, {1: "unfused", 512: "unfused"}),
    ("linear", "A100", {"graphed": True}, {1: "cuda", 2: "torch"}),
    ("linear", "A100", {}, {1: "torch"}),
    ("gated", "A100", {"graphed": True}, {1: "cuda", 2: "torch"}),
    ("gate", "A100", {}, {128: "torch", 129: "triton"}),
    ("gate", "A100", {"graphed": True}, {2: "triton"}),
    ("linear", "CPU", {}, {1: "numba", 5000: "numba"}),
    ("linear", "CPU", {"strided": True}, {1: "torch"}),
    ("linear", "CPU, matrix unit", {}, {8: "numba", 9: "onednn", 32: "onednn", 33: "torch", 5000: "torch"}),
    ("linear", "CPU, no kernels", {}, {1: "onednn"}),
    ("norm", "CPU, no kernels", {}, {1: "torch"}),
    ("norm", "CPU", {}, {1: "numba"}),
    ("norm", "CPU", {"width": 2**17}, {1: "torch"}),
    ("norm", "A100", {}, {1: "triton"}),
    ("norm", "A100", {"observed": True}, {1: "torch"}),
    ("epilogue", "A100", {"observed": True}, {1: "triton"}),
    ("attention", "H100", PLAIN, {1: "triton", 255: "triton", 256: "cudnn"}),
    ("attention", "H100", {"causal_only": True}, {4096: "triton"}),
    ("attention", "A100", PLAIN, {1: "triton", 2: "torch"}),
    ("attention", "A100", {}, {4096: "triton"}),
    ("attention", "A100", {"head_dim": 512}, {1: "torch"}),
    ("attention", "A100", {"observed": True}, {1: "torch"}),
    ("attention", "A100, float32", {}, {1: "triton", 2: "torch"}),
    ("attention", "A100, float32", {"ragged": True}, {2: "triton"}),
    ("paged_attention", "A100, float32", {}, {512: "triton"}),
    ("attention", "CPU", {}, {1: "numba", 4096: "numba"}),
    ("attention", "CPU", {"key_bits": 25}, {1: "torch"}),
    ("attention", "CPU, matrix unit", {}, {255: "numba", 256: "torch"}),
    ("summary", "A100", {"top_k": 32}, {1: "triton"}),
    ("summary", "A100", {"top_k": 33}, {1: "torch"}),
    ("summary", "A100, float32", {}, {1: "torch"}),
    ("loss", "A100, float32", {}, {1: "triton"}),
    ("summary", "CPU", {}, {1: "torch"}),
]


def shape(**fields):
    return Shape(**{"width": 4096, "head_dim": 128, "outputs": 6144} | fields)


@pytest.mark.parametrize(("op", "target", "fields", "expected"), TABLE)
def test_auto(op, target, fields, expected):
    assert {rows: choose(op, TARGETS[target], shape(rows=rows, **fields)) for rows in expected} == expected


@pytest.mark.parametrize(
    ("target", "fields", "backend"),
    [("T4", {}, "auto"), ("Apple GPU", {}, "auto"), ("CPU", {"observed": True}, "auto"), ("H100", {}, "torch")],
)
def test_where_everything_runs_on_pytorch(target, fields, backend):
    assert {choose(op, TARGETS[target], shape(**fields), backend) for op in OPS} == {"torch"}


def test_a_named_backend_runs_its_ops_or_raises_and_leaves_the_rest_to_auto():
    h100, many = TARGETS["H100"], shape(rows=2048, **PLAIN)
    assert [choose(op, h100, many, "cuda") for op in ("qkv", "attention")] == ["cuda", "cudnn"]
    assert [choose(op, h100, many, "flash-attn") for op in ("qkv", "attention")] == ["triton", "flash-attn"]
    assert choose("linear", TARGETS["CPU, matrix unit"], many, "numba") == "numba"
    with pytest.raises(BackendUnavailable, match="up to 256 wide"):
        choose("attention", h100, shape(head_dim=320), "triton")


def test_a_shape_is_decided_once(monkeypatch):
    decided, x = [], torch.empty(1)
    monkeypatch.setattr(choice, "choose", lambda *arguments: decided.append(arguments) or choose(*arguments))
    choice.remembered.cache_clear()
    for rows in 1, 2, 1, 2, 1:
        choice.route("linear", "auto", x, rows=rows)
    assert len(decided) == 2


def test_a_slower_contender_is_never_picked(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def fastest(**seconds):
        return calibration._fastest({n: lambda s=s: clock.append(clock.pop() + s) for n, s in seconds.items()})

    assert fastest(numba=1.2, torch=1.0, onednn=0.99) == "torch"
    assert fastest(numba=1.02, torch=1.0) == "numba" and fastest(numba=3.0, torch=2.0, onednn=1.0) == "onednn"


def test_timing_a_machine_is_done_once_and_draws_no_random_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("DISCO_CACHE", str(tmp_path))
    state, measure = torch.get_rng_state(), calibration.calibration.__wrapped__
    first = measure(torch.float32)
    monkeypatch.setattr(calibration, "_measure", lambda *_: Calibration())
    assert measure(torch.float32) == first != Calibration() and torch.equal(torch.get_rng_state(), state)
    calibration.forget()
    assert measure(torch.float32) == Calibration()
