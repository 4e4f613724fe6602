"""The classes of GPU that kernels are configured for."""

import functools
from typing import Any, NamedTuple

import torch

CLASSES = ("compact", "roomy", "hopper", "blackwell")  # each has a table of tiles


class Card(NamedTuple):
    capability: int  # 86 is sm_86
    num_sms: int
    shared_memory: int  # the most bytes that one block may use

    @property
    def has_tma(self) -> bool:
        """Whether we use TMA. sm_120 has it too, but too little shared memory for the tiles that gain from it."""
        return self.capability // 10 in (9, 10)

    @property
    def kind(self) -> str:
        if self.has_tma:
            return "hopper" if self.capability < 100 else "blackwell"
        return "roomy" if self.shared_memory >= A100.shared_memory else "compact"


A100 = Card(80, 108, 166_912)
A6000 = Card(86, 84, 101_376)
H100 = Card(90, 132, 232_448)
RTX_4090 = Card(89, 128, 101_376)
B200 = Card(100, 148, 232_448)
RTX_5090 = Card(120, 170, 101_376)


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
