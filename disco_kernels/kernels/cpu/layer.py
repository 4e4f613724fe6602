"""Launchers for the CPU's element-wise kernels."""

from typing import Any

from torch import Tensor

from ..layer import Norm
from ..qkv import broadcast_strides
from .native import DTYPES, bits, buffer, empty, launch

_PROGRAM_ELEMENTS = 8192  # a microsecond or two, against a tenth of one to hand a program out


def launch_by_rows(kernel: str, rows: int, width: int, *arguments: int) -> None:
    span = _PROGRAM_ELEMENTS // width or 1
    launch(kernel, -(-rows // span), span, rows, *arguments)


def readable(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.dtype in DTYPES else tensor.float()


def norm_arguments(norm: Norm | None) -> tuple[int, int, int]:
    return (0, 0, 0) if norm is None else (buffer(norm.weight), bits(norm.epsilon), bits(norm.shift))


def add_norm(stream: Tensor, update: Tensor | None, before: Norm | None, after: Norm) -> Tensor:
    """Adds ``before(update)`` to the contiguous ``stream`` in place, and returns ``after(stream)``."""
    out, width, update = empty(stream.shape, stream), stream.shape[-1], None if update is None else update.contiguous()
    tensors = buffer(stream), buffer(update), buffer(out)
    launch_by_rows(
        "add_norm", stream.numel() // width, width, width, *tensors, *norm_arguments(before), *norm_arguments(after)
    )
    return out


def gate(gates: Tensor, up: Tensor, activation: str) -> Tensor:
    """``activation(gates) * up``."""
    gates, up, out, width = gates.contiguous(), up.contiguous(), empty(gates.shape, gates), gates.shape[-1]
    tensors = buffer(gates), buffer(up), buffer(out)
    launch_by_rows("gate", gates.numel() // width, width, width, *tensors, activation == "GELU_TANH")
    return out


def add_offset(x: Tensor, table: Tensor, slots: Tensor | None) -> Tensor:
    """``x [batch, tokens, width]`` plus each token's entry of the table."""
    x, table, out, (batch, tokens, width) = x.contiguous(), readable(table).contiguous(), empty(x.shape, x), x.shape
    lookup = buffer(table), table.shape[0], buffer(slots), *broadcast_strides(slots)
    launch_by_rows("add_offset", batch * tokens, width, width, buffer(x), buffer(out), tokens, *lookup)
    return out
