import pytest
import torch

from disco_kernels.kernels.reference.linear import linear


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (40,), (0, 4)])
def test_split_products_equal_whole_ones(monkeypatch, threads, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(*shape, 14)[..., ::2], torch.randn(12, 7), torch.randn(12)
    torch.testing.assert_close(linear(x, weight, bias), (x.double() @ weight.double().T + bias).float())
