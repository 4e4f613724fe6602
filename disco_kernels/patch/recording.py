"""Checks that also work while ``torch.compile`` traces the code or a CUDA graph captures it."""

import torch
from torch import Tensor

from ..compat import assert_on_device


def is_recording(device: torch.device) -> bool:
    """Whether this code is being compiled or captured, so that it may not read a tensor's value."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def ensure(condition: Tensor, message: str) -> None:
    if is_recording(condition.device):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)
