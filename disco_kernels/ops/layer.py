"""The rest of a decoder layer: products, norms, the gated activation and offsets. Arguments here are already valid."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..kernels.cpu import linear as numba
from ..kernels.cpu import onednn
from ..kernels.layer import Norm
from ..kernels.reference import qkv as reference
from .choice import route
from .library import is_observed

ACTIVATIONS = {"SILU": F.silu, "GELU_TANH": functools.partial(F.gelu, approximate="tanh")}


@functools.cache
def kernels(backend: str, name: str) -> Any:
    """A backend's module of launchers. Those for GPUs cannot be imported everywhere, so each loads on first use."""
    return importlib.import_module(f"..kernels.{'cpu' if backend == 'numba' else backend}.{name}", __package__)


def product_route(op: str, backend: str, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> str:
    if is_observed(x, *weights, *biases) or not x.numel():
        return "torch"
    strided = any(weight.stride(1) != 1 for weight in weights)
    return route(op, backend, x, rows=x.numel() // x.shape[-1], strided=strided)


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], backend: str) -> list[Tensor]:
    """``F.linear`` with each of up to three weights, all in the dtype of ``x``."""
    chosen = product_route("linear", backend, x, weights, biases)
    if chosen in ("numba", "onednn"):
        return (numba if chosen == "numba" else onednn).linear(x, weights, biases)
    product = F.linear if chosen == "torch" else kernels(chosen, "linear").linear
    return [product(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    return linears(x, (weight,), (bias,), backend)[0]


def gated(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str, backend: str
) -> Tensor:
    """``activation(gate(x)) * up(x)``, for the weights and biases of those two."""
    if (chosen := product_route("gated", backend, x, weights, biases)) != "torch":
        return kernels(chosen, "linear").gated(x, *zip(weights, biases, strict=True), activation)
    gates, up = linears(x, weights, biases, backend)
    return gate(gates, up, activation, backend)


def gate(gates: Tensor, up: Tensor, activation: str, backend: str) -> Tensor:
    chosen = "torch" if gates.dtype != up.dtype else row_route("gate", backend, gates, up)
    return (
        ACTIVATIONS[activation](gates) * up
        if chosen == "torch"
        else kernels(chosen, "layer").gate(gates, up, activation)
    )


def row_route(op: str, backend: str, x: Tensor, *others: Tensor | None) -> str:
    return "torch" if is_observed(x, *others) or not x.numel() else route(op, backend, x, width=x.shape[-1])


def add_norm(chosen: str, stream: Tensor, update: Tensor | None, before: Norm | None, after: Norm) -> Tensor:
    """Adds ``before(update)`` to the contiguous ``stream`` in place, and returns ``after(stream)``."""
    out: Tensor = kernels(chosen, "layer").add_norm(stream, update, before, after)
    return out


def add_offset(x: Tensor, table: Tensor, slots: Tensor | None, backend: str) -> Tensor:
    """Steers ``x [batch, tokens, width]``. Triton's kernel is for CUDA graphs, and finds its table by address."""
    if row_route("offset", backend, x, table) == "numba":
        return kernels("numba", "layer").add_offset(x, table, slots)
    return reference.add_offset(x, table, slots)
