"""Projection, steering and RoPE, against hooks."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import disco_kernels as dk
from benchmarks.peers import DEVICE, DTYPE, DTYPE_NAME, ON_GPU, SHAPES, UNTUNED
from disco_kernels.ops.selfcheck import qkv_inputs

LAYERS = 8


def hooks(x, q_weight, k_weight, v_weight, q_offset, v_offset, cos, sin, head_dim):
    def heads(y):
        return y.view(*x.shape[:2], -1, head_dim).transpose(1, 2)

    q, k = apply_rotary_pos_emb(heads(F.linear(x, q_weight) + q_offset), heads(F.linear(x, k_weight)), cos, sin)
    return q, k, heads(F.linear(x, v_weight) + v_offset)


def over(layers, function, **changes):
    return lambda: [function(**inputs | changes) for inputs in layers]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 4, 16, 64, 128, 256, 512, 2048, 8192])
@pytest.mark.parametrize("shape", ["llama-8b", "gemma-9b"])
def test_qkv(race, shape, tokens):
    layers = [qkv_inputs(SHAPES[shape], tokens, DEVICE, DTYPE) for _ in range(LAYERS)]
    flat = [each | {name: each[name].flatten().to(DTYPE) for name in ("q_offset", "v_offset")} for each in layers]
    packed = [{"input": each["x"], "weight": torch.cat([each[f"{p}_weight"] for p in "qkv"])} for each in layers]
    slots = torch.zeros(1, tokens, dtype=torch.int32, device=DEVICE)
    contenders = {
        "auto": over(layers, dk.ops.qkv_steer),
        "auto, unsteered": over(layers, dk.ops.qkv_steer, q_offset=None, v_offset=None),
        "auto, a slot a token": over(layers, dk.ops.qkv_steer, slots=slots),
        "hooks": over(flat, hooks),
        "compiled hooks": over(flat, torch.compile(hooks, dynamic=False)),
        "one bare product": over(packed, F.linear),
    }
    for backend in ["triton", "cublas"] + ["cuda"] * (tokens <= 16):
        contenders[backend] = over(layers, dk.ops.qkv_steer, backend=backend)
    race(
        contenders,
        calls=LAYERS,
        beside=("auto", "one bare", "triton", "cublas", "cuda"),
        note=lambda seconds: f"{packed[0]['weight'].nbytes / seconds / 1e12:.2f} TB/s of weights",
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"] if ON_GPU else [DTYPE_NAME])
@pytest.mark.parametrize("tokens", [1, 7, 333, 3001] if ON_GPU else [1, 7, 333])
@pytest.mark.parametrize("shape", UNTUNED)
def test_untuned(race, shape, tokens, dtype):
    count = LAYERS if ON_GPU else 1
    layers = [qkv_inputs(SHAPES[shape], tokens, DEVICE, getattr(torch, dtype)) for _ in range(count)]
    flat = [each | {name: each[name].flatten().to(each["x"]) for name in ("q_offset", "v_offset")} for each in layers]
    contenders = {"auto": over(layers, dk.ops.qkv_steer), "hooks": over(flat, hooks)}
    race(contenders | {"compiled hooks": over(flat, torch.compile(hooks, dynamic=False))}, 7, count, seconds=1)
