"""``F.linear``, with every core at work when there are only a few rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 32
_VERY_FEW_ROWS = 8


def is_thin(x: Tensor) -> bool:
    """Whether ``linear`` does better than ``F.linear`` with this input."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    return 0 < x.numel() <= _FEW_ROWS * x.shape[-1] and torch.get_num_threads() > 1


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not is_thin(x) or (width := len(weight)) % (parts := torch.get_num_threads()) or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    # BLAS libraries often leave a thin product to one core, but they spread a batch of them.
    hidden = x.shape[-1]
    rows, blocks = x.reshape(1, -1, hidden).expand(parts, -1, -1), weight.view(parts, -1, hidden)
    if rows.shape[1] == 1:  # with the weights on the left, they are streamed and not repacked
        y = torch.bmm(blocks, rows.mT).view(*x.shape[:-1], width)
    elif rows.shape[1] <= _VERY_FEW_ROWS:
        y = torch.bmm(blocks, rows.mT).view(width, -1).T.contiguous().view(*x.shape[:-1], width)
    else:
        y = torch.bmm(rows, blocks.mT).transpose(0, 1).reshape(*x.shape[:-1], width)
    return y if bias is None else y + bias
