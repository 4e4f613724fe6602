"""Steered attention, against FlexAttention, cuDNN and the memory's limit."""

import functools
import importlib.metadata
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import disco_kernels as dk
from benchmarks.peers import DEVICE, DTYPE, DTYPE_NAME, ON_GPU, SHAPES, UNTUNED
from disco_kernels.ops.backends import obstacle
from disco_kernels.ops.selfcheck import attention_inputs, eager_attention

SOFTCAPS = {name: 50.0 for name in SHAPES if "gemma" in name}
UNSTEERED = {"q_offset": None, "v_offset": None}
BACKENDS = ["auto", "triton"] + ["flash-attn"] * (not obstacle("flash-attn", DEVICE, DTYPE))


def that_run(peers):
    """A peer that this card cannot run, such as cuDNN with heads of 256 on Ampere, is left out with a warning."""
    working = {}
    for name, run in peers.items():
        try:
            run()
            working[name] = run
        except Exception as error:  # each library refuses in a way of its own
            warnings.warn(f"{name} was left out: {str(error)[:300]}", stacklevel=1)
    return working


def flash_attn_4(q, k, v, **options):
    """Its contender, if it is installed."""

    def run():
        from flash_attn.cute import flash_attn_func

        return flash_attn_func(q, k, v, **options)

    return {"flash-attn-4": run} if any(importlib.metadata.distributions(name="flash-attn-4")) else {}


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens"), [(16, 512), (4, 2048), (3, 1111), (1, 8192)])
@pytest.mark.parametrize("name", SHAPES)
def test_prefill(race, name, batch, tokens):
    shape, cap = SHAPES[name], SOFTCAPS.get(name, 0.0)
    inputs = attention_inputs(shape, batch, tokens, tokens, cap, DEVICE, DTYPE)
    q, k, v = (inputs[part].transpose(1, 2).contiguous() for part in "qkv")
    causal = functools.cache(lambda: create_block_mask(lambda b, h, i, j: i >= j, None, None, tokens, tokens, DEVICE))
    capped = (lambda score, *_: cap * torch.tanh(score / cap)) if cap else None
    flex = torch.compile(flex_attention, dynamic=False)

    def cudnn():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    contenders = {b: lambda b=b: dk.ops.flash_attn_func(**inputs | UNSTEERED, backend=b) for b in BACKENDS}
    contenders["triton with offsets"] = lambda: dk.ops.flash_attn_func(**inputs, backend="triton")
    peers = flash_attn_4(*(inputs[part] for part in "qkv"), causal=True, softcap=cap)
    peers["FlexAttention"] = lambda: flex(q, k, v, score_mod=capped, block_mask=causal(), enable_gqa=True)
    peers["cuDNN, no cap" if cap else "cuDNN"] = cudnn
    operations = 2 * batch * shape.heads * tokens**2 * shape.head_dim
    race(
        contenders | that_run(peers),
        note=lambda seconds: f"{operations / seconds / 1e12:.0f} TFLOP/s",
        beside=("triton", "cuDNN, no cap"),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens"), [(64, 2048), (1, 32768), (7, 5000)])
@pytest.mark.parametrize("name", SHAPES)
def test_decode(race, name, batch, tokens):
    inputs = attention_inputs(SHAPES[name], batch, 1, tokens, SOFTCAPS.get(name, 0.0), DEVICE, DTYPE)
    k, v = inputs.pop("k"), inputs.pop("v")
    inputs |= {
        "k_cache": k,
        "v_cache": v,
        "cache_seqlens": torch.full((batch,), tokens, dtype=torch.int32, device=DEVICE),
    }
    attend, same_bytes = dk.ops.flash_attn_with_kvcache, torch.stack([k, v])
    contenders = {b: lambda b=b: attend(**inputs | UNSTEERED, backend=b) for b in BACKENDS}
    contenders["triton with offsets"] = lambda: attend(**inputs, backend="triton")
    if tokens % 64 == 0:
        pages = {name: inputs[name].view(-1, 64, *k.shape[2:]) for name in ("k_cache", "v_cache")}
        table = torch.randperm(batch * tokens // 64, device=DEVICE).int().view(batch, -1)
        contenders["triton, paged"] = lambda: attend(**inputs | pages | UNSTEERED, block_table=table, backend="triton")
    contenders |= that_run(flash_attn_4(inputs["q"], k, v, softcap=inputs["softcap"], num_splits=0))
    contenders["reading the same bytes"] = same_bytes.sum
    race(
        contenders, note=lambda seconds: f"{same_bytes.nbytes / seconds / 1e12:.2f} TB/s", beside=("triton", "reading")
    )


@pytest.mark.parametrize("dtype", ["float16"] if ON_GPU else [DTYPE_NAME])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 777, 777), (3, 1, 1501)])
@pytest.mark.parametrize("name", UNTUNED)
def test_untuned(race, name, batch, queries, keys, dtype):
    """With offsets. SDPA has no softcap, so Gemma's peer is eager attention."""
    inputs = attention_inputs(
        SHAPES[name], batch, queries, keys, SOFTCAPS.get(name, 0.0), DEVICE, getattr(torch, dtype)
    )

    def sdpa(q, k, v, q_offset, v_offset, **_):
        heads_first = (t.transpose(1, 2) for t in (q + q_offset.to(q), k, v + v_offset.to(v)))
        return F.scaled_dot_product_attention(*heads_first, is_causal=queries > 1, enable_gqa=True)

    label, peer = ("eager", eager_attention) if name in SOFTCAPS else ("SDPA", sdpa)
    race({"auto": lambda: dk.ops.flash_attn_func(**inputs), label: lambda: peer(**inputs)}, 7, seconds=1)
