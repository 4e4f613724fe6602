import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

pytest.importorskip("triton")

from disco_kernels.kernels.layer import Norm
from disco_kernels.kernels.triton import layer
from tests.support import DEVICE, DTYPES, assert_as_accurate

ACTIVATIONS = {"SILU": F.silu, "GELU_TANH": lambda x: F.gelu(x, approximate="tanh")}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [50, 3584])
@pytest.mark.parametrize("gemma", [False, True])
def test_add_norm(dtype, hidden, gemma):
    module = (Gemma2RMSNorm if gemma else LlamaRMSNorm)(hidden, 1e-5).to(DEVICE, dtype).requires_grad_(False)
    module.weight.normal_()
    stream, update = torch.randn(2, 1, 3, hidden).to(DEVICE, dtype)
    stream[..., 0] = 400  # its square overflows float16

    def exact(x):
        return F.rms_norm(x.double(), [hidden], module.weight.double() + gemma, 1e-5)

    plain, truth = (
        stream + (module(update) if gemma else update),
        stream + (exact(update) if gemma else update.double()),
    )
    norm = Norm(module.weight, 1e-5, float(gemma))
    assert_as_accurate(layer.add_norm(stream, update, norm if gemma else None, norm), module(plain), exact(truth))
    assert_as_accurate(stream, plain, truth)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate(dtype, activation):
    gates, up = (5 * torch.randn(2, 1, 3, 2100)).to(DEVICE, dtype)
    act = ACTIVATIONS[activation]
    assert_as_accurate(layer.gate(gates, up, activation), act(gates) * up, act(gates.double()) * up)
