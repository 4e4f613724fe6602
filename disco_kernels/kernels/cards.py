"""The classes of GPU that kernels are configured for."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 86 is sm_86
    processors: int
    shared_memory: int  # the most bytes that one block may use

    @property
    def has_tma(self) -> bool:
        return self.capability == 90

    @property
    def is_roomy(self) -> bool:
        return self.shared_memory >= A100.shared_memory


A100 = Card(80, 108, 166_912)
A6000 = Card(86, 84, 101_376)
H100 = Card(90, 132, 232_448)


@functools.cache
def card_of(device: torch.device) -> Card:
    """The card behind a device. The interpreter stands in for an A6000."""
    if device.type != "cuda":
        return A6000
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether rows are contiguous and each starts on 16 bytes, as vector loads and TMA need."""
    size = tensor.element_size()
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(s > 0 and s * size % 16 == 0 for s in outer)
