import pytest
import torch

from disco_kernels.kernels.attention import Attention, Layout, Scoring
from disco_kernels.kernels.reference import attention
from tests.kernels.padding_cases import PADDINGS, check_padding
from tests.ops.attention_cases import indices, normal, textbook


@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("kind", PADDINGS)
def test_nan_in_padding_reaches_no_query(kind, queries, softcap):
    check_padding(attention.attend, kind, queries, torch.bfloat16, softcap)


def test_nan_in_padding_reaches_no_gradient():
    q, k, v = normal(3, 1, 300, 2, 8, dtype=torch.float64)
    k[:, :9] = v[:, :9] = torch.nan
    leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
    out = attention.attend(*leaves, Attention(Scoring(8**-0.5, 0.0, -1, 0), Layout(first_key=indices([[9]]))))
    truth = textbook(*(leaf[0, 9:] for leaf in leaves), torch.float64, {"causal": True})
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (out, truth)))
