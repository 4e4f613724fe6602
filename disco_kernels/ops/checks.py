"""Argument checks that the public ops share."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def check_alike(tensors: Mapping[str, Tensor | None], *, dtype: bool) -> None:
    """Checks that the tensors, less any None, share the first one's device, and its dtype if ``dtype`` is set."""
    present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for name, tensor in present:
        first_name, first = present[0]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
        if dtype and tensor.dtype != first.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")
        if dtype and not tensor.is_floating_point():
            raise TypeError(f"{name} must hold floating-point numbers, not {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, *allowed: Sequence[int], meaning: str) -> None:
    for shape in allowed:
        if tuple(tensor.shape) == tuple(shape):
            return
    expected = " or ".join(str(list(shape)) for shape in allowed)
    raise ValueError(f"{name} has the shape {list(tensor.shape)}; expected {meaning}, which is {expected}")


def check_index(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")


def can_read_values(tensor: Tensor) -> bool:
    """Whether a check may look at a tensor's values without stalling a GPU or breaking a compiled graph."""
    return not torch.compiler.is_compiling() and tensor.device.type == "cpu" and type(tensor) is Tensor


def as_int(value: Any) -> int:
    """A Python int, also from NumPy's integers and one-element tensors, which Triton's launcher does not take."""
    return value if isinstance(value, int) else operator.index(value)
