"""GPT-2, which has no fused description, steered in q and v against one hook on each layer's fused projection."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

import disco_kernels as dk
from benchmarks.hooks import exactly, twin
from benchmarks.peers import DEVICE, DTYPE_NAME, prompts


@pytest.mark.parametrize(("rows", "tokens", "new"), [(1, 13, 8), (7, 45, 8), (1, 333, 1)])
def test_generate(race, rows, tokens, new):
    """Random weights in GPT-2's shapes."""
    model = AutoModelForCausalLM.from_config(GPT2Config(), dtype=DTYPE_NAME).to(DEVICE).eval()
    q, v = 0.1 * torch.randn(2, 12, 12, 64)
    hooked, arguments = twin(model), exactly(new, prompts(rows, tokens))
    offsets = torch.cat([q, torch.zeros_like(q), v], 1).flatten(1).to(DEVICE, model.dtype)
    for layer, offset in zip(hooked.transformer.h, offsets, strict=True):
        layer.attn.c_attn.register_forward_hook(lambda _, __, y, offset=offset: y + offset)
    with dk.steer(model, dk.Steering({"q": q, "v": v}), q=1.0, v=1.0):
        contenders = {"steered": lambda: model.generate(**arguments), "hooks": lambda: hooked.generate(**arguments)}
        race(contenders, 9, graphs=False, seconds=8)
