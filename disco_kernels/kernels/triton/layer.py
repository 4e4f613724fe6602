"""The element-wise work of a decoder layer: the residual sum with its norms, and the gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from ..layer import Norm
from ..plans import empty, planned
from .common import as_mask, launch, narrow


@triton.jit
def _normed(x: tl.tensor, norm: tl.tuple, column: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    weight, epsilon, shift = norm
    scale = tl.load(weight + column, mask=column < HIDDEN, other=0.0).to(tl.float32) + shift
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN + epsilon) * scale


@triton.jit
def _add_norm_kernel(
    stream: tl.tensor, update: tl.tensor, out: tl.tensor, before: tl.tuple, after: tl.tuple,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * HIDDEN + column, column < HIDDEN
    x = tl.load(stream + at, mask=inside, other=0.0)
    if update is not None:
        added = tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
        if before is not None:
            added = _normed(added, before, column, HIDDEN)
        x = narrow(x.to(tl.float32) + added, x.dtype)
    y = narrow(_normed(x.to(tl.float32), after, column, HIDDEN), x.dtype)
    if update is not None:
        tl.store(stream + at, x, mask=inside)  # after the sum, which every warp's loads must have reached
    tl.store(out + at, y, mask=inside)


@planned
def add_norm(stream: Tensor, update: Tensor | None, before: Norm | None, after: Norm) -> Tensor:
    """Adds ``before(update)`` to the contiguous ``stream`` in place, and returns ``after(stream)``."""
    out, hidden = empty(stream, stream.shape), stream.shape[-1]
    width = triton.next_power_of_2(hidden)
    launch(
        _add_norm_kernel, (stream.numel() // hidden,), stream.device,
        stream, None if update is None else update.contiguous(), out, before and tuple(before), tuple(after),
        HIDDEN=hidden, WIDTH=width, num_warps=max(1, min(width // 512, 16)),  # two 16-byte loads a thread
    )  # fmt: skip
    return out


@triton.jit
def _gate_kernel(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(gate + at, mask=inside).to(tl.float32)
    argument = x
    if ACTIVATION == "GELU_TANH":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        argument = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    y = x * tl.sigmoid(argument) * tl.load(up + at, mask=inside).to(tl.float32)
    tl.store(out + at, narrow(y, out.dtype.element_ty), mask=inside)


@planned
def gate(gates: Tensor, up: Tensor, activation: str) -> Tensor:
    """``activation(gates) * up``."""
    out, width = empty(gates, gates.shape), gates.shape[-1]
    grid = gates.numel() // width, triton.cdiv(width, 2048)
    tensors = gates.contiguous(), up.contiguous(), out
    launch(_gate_kernel, grid, out.device, *tensors, ACTIVATION=activation, WIDTH=width, BLOCK=2048, num_warps=8)
    return out


@triton.jit(do_not_specialize_on_alignment=["address"])
def _offset_kernel(
    x: tl.tensor, address: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    table, slot = tl.load(address), tl.load(slots + row).to(tl.int64)
    steered = as_mask((column < WIDTH) & (slot >= 0) & (table != 0))
    offset = tl.load(table.to(tl.pointer_type(tl.float32)) + slot * WIDTH + column, mask=steered)
    at = x + row * WIDTH + column
    tl.store(at, narrow(tl.load(at, mask=steered).to(tl.float32) + offset, x.dtype.element_ty), mask=steered)


def add_offset(x: Tensor, address: Tensor, slots: Tensor) -> None:
    """Adds to each row of the contiguous ``x`` its slot's entry of the float32 table at ``address``, if not 0."""
    width = x.shape[-1]
    launch(
        _offset_kernel, (slots.numel(), triton.cdiv(width, 1024)), x.device, x, address, slots, WIDTH=width, BLOCK=1024
    )
