"""Launcher for the CPU's linear kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .native import buffer, empty, launch
from .sizes import BLOCK_N, PANEL, VECTOR

_STREAMED_ROWS = 5  # more rows than this share each weight better across the lanes of a vector
_PROGRAM_BYTES = 2**18  # of weights: long enough for the hardware to prefetch, short enough to even out the threads


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """``F.linear`` with each of up to three weights, whose rows are contiguous."""
    x = x.contiguous()
    *outer, depth = x.shape
    rows, source, packed = x.numel() // depth, buffer(x), None
    if rows > _STREAMED_ROWS:
        packed = empty((rows + VECTOR - 1 & -VECTOR, depth + VECTOR - 1 & -VECTOR), x, torch.float32)
        launch("pack", -(-rows // PANEL), source, rows, depth, buffer(packed))
    widths = [weight.shape[0] for weight in weights]
    span = min(_PROGRAM_BYTES // (depth * x.element_size()), sum(widths) // (4 * torch.get_num_threads()))
    span = span & -BLOCK_N or span & -VECTOR or VECTOR
    outputs = [empty((*outer, width), x) for width in widths]
    biases = [None if bias is None else bias.contiguous() for bias in biases]
    programs, parts = 0, [0] * 15
    for i, (weight, width, bias, out) in enumerate(zip(weights, widths, biases, outputs, strict=True)):
        parts[5 * i : 5 * i + 5] = buffer(weight), weight.stride(0), width, buffer(bias), buffer(out)
        programs += -(-width // span)
    launch("linear", programs if rows else 0, source, rows, depth, buffer(packed), span, *parts)
    return outputs
