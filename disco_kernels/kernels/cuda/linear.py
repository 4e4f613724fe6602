"""Launchers for csrc/linear.cu."""

from torch import Tensor

from ..plans import empty, planned
from . import row_pair

Weights = tuple[Tensor, Tensor | None]  # and bias


@planned
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _launch(x, (weight, bias), (weight, bias), "NONE", -(-len(weight) // 2))


@planned
def gated(x: Tensor, gate: Weights, up: Weights, activation: str) -> Tensor:
    """``activation(gate(x)) * up(x)``."""
    return _launch(x, gate, up, activation, len(gate[0]))


def _launch(x: Tensor, first: Weights, second: Weights, activation: str, pairs: int) -> Tensor:
    out = empty(x, (*x.shape[:-1], len(first[0])))
    biases = [None if bias is None else bias.contiguous() for _, bias in (first, second)]
    macros: dict[str, int | str] = {"WIDTH": out.shape[-1], "ACTIVATION": activation}
    row_pair.launch("linear", x, (first[0], second[0]), pairs, macros, [*biases, out, x.numel() // x.shape[-1]])
    return out
