"""How much memory a run may take, and moving its plans to the device."""

from typing import Any

import psutil
import torch
from torch import Tensor


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def tokens_at_once(device: torch.device) -> int:
    """How many tokens to run together: enough to keep a GPU busy, or few enough to stay in a CPU's cache."""
    return 8192 if device.type == "cuda" else 1024


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies values to the device through pinned memory, so that the host does not wait for queued work."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
