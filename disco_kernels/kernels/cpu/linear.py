"""Launcher for the CPU's linear kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .native import buffer, empty, launch
from .sizes import PANEL, VECTOR

_STREAMED_ROWS = 6  # more rows than this share each weight better across the lanes of a vector
# A stream of weights takes a while to get up to speed, so a thread's share is cut up only if it is large. Pieces even
# out cores of unlike speed.
_PROGRAM_BYTES = 2**21


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """``F.linear`` with each of up to three weights, whose rows are contiguous."""
    x = x.contiguous()
    *outer, depth = x.shape
    rows, source, packed = x.numel() // depth, buffer(x), None
    if rows > _STREAMED_ROWS:
        packed = empty((rows + VECTOR - 1 & -VECTOR, depth + VECTOR - 1 & -VECTOR), x, torch.float32)
        launch("pack", -(-rows // PANEL), source, rows, depth, buffer(packed))
    widths = [weight.shape[0] for weight in weights]
    total, threads = sum(widths), torch.get_num_threads()
    work = total * depth * x.element_size() * (1 + rows // 32)
    span = -(-total // (threads * max(1, min(work // (threads * _PROGRAM_BYTES), 16)))) + VECTOR - 1 & -VECTOR
    outputs = [empty((*outer, width), x) for width in widths]
    biases = [None if bias is None else bias.contiguous() for bias in biases]
    parts = [0] * 15
    for i, (weight, width, bias, out) in enumerate(zip(weights, widths, biases, outputs, strict=True)):
        parts[5 * i : 5 * i + 5] = buffer(weight), weight.stride(0), width, buffer(bias), buffer(out)
    launch("linear", -(-total // span) if rows and total else 0, source, rows, depth, buffer(packed), span, *parts)
    return outputs
