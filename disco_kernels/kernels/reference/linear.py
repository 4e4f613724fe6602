"""``F.linear``, with every core at work when there are only a few rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    width, hidden = weight.shape
    parts, rows = torch.get_num_threads(), x.numel() // hidden
    if parts == 1 or width % parts or not 0 < rows <= _FEW_ROWS or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    # BLAS libraries often leave a thin product to one core, but they spread a batch of them.
    y = torch.bmm(x.reshape(1, rows, hidden).expand(parts, -1, -1), weight.view(parts, -1, hidden).mT)
    y = (y if rows == 1 else y.transpose(0, 1)).reshape(*x.shape[:-1], width)
    return y if bias is None else y + bias
