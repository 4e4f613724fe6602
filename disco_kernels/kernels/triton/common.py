"""Launching, and the arithmetic that needs care in Triton's interpreter."""

import contextlib
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .. import addresses, plans

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
QKV_OFFSETS, KEY_CACHE, VALUE_CACHE = map(
    tl.constexpr, (addresses.QKV_OFFSETS, addresses.KEY_CACHE, addresses.VALUE_CACHE)
)
LOG2_E = tl.constexpr(1.4426950408889634)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor if tensor.ndim == 2 else tensor.flatten(0, -2)
    return flat if flat.stride(1) == 1 else flat.contiguous()


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else contextlib.nullcontext():
        # Newer Tritons leave fusion off by default.
        compiled = kernel.run(*args, grid=grid, warmup=plans.is_only_compiling(), enable_fp_fusion=True, **options)
        if plans.is_noting() and not INTERPRETED.value:  # a compiled kernel takes every argument, by position
            plans.note(compiled[(*grid, 1, 1)[:3]], (*args, *(options[name] for name in kernel.arg_names[len(args) :])))


@functools.cache
def placeholder(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A typed pointer that is never read. Unlike None, it selects the same compiled kernel as a real tensor."""
    return torch.empty(0, device=device, dtype=dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it multiplies bfloat16 as raw integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if a.dtype == tl.float32:  # the default would drop to TF32
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of ``dtype``."""
    if INTERPRETED:
        if dtype == tl.bfloat16:  # it would truncate
            bits = x.to(tl.uint32, bitcast=True)
            x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """For a mask that includes a comparison of scalars."""
    if INTERPRETED:  # it spreads such a comparison as integers, which Triton 3.9 then refuses as a mask
        condition = condition != 0
    return condition


@triton.jit
def halves(tile: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Deals a tile's columns into two tiles, ``RUN`` columns at a time."""
    BLOCK_M: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1] // 2
    first, second = tl.split(tl.permute(tl.reshape(tile, (BLOCK_M, WIDTH // RUN, 2, RUN)), (0, 1, 3, 2)))
    return tl.reshape(first, (BLOCK_M, WIDTH)), tl.reshape(second, (BLOCK_M, WIDTH))


@triton.jit
def pointer_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A 16-byte aligned address as a pointer of the type of ``like``."""
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # it has neither libdevice nor PTX
        return (1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0).to(tl.float64)) + 1)).to(tl.float32)
    elif dtype == tl.float32:
        return libdevice.tanh(x)
    else:  # one instruction, good to 2^-11: as fine as float16
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
