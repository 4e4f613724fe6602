"""What a patched model remembers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..steering import Geometry

if TYPE_CHECKING:
    from .block import Block


@dataclass(eq=False)
class PatchState:
    """Shared by a decoder and its attention modules, as their ``disco_state``."""

    backend: str
    geometry: Geometry
    permanent: bool = False  # asked for by ``patch``, not only borrowed
    borrowers: int = 0
    block: Block | None = None
    generating: int = 0  # calls of ``generate`` under way, which repeat rows for beams and return sequences
    hooks: list[Any] = field(default_factory=list)
    generators: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # each with the attributes replaced

    def __getstate__(self) -> dict[str, Any]:
        # No block will ever close on a copy of the model, so the copy must not be inside one.
        return self.__dict__ | {"block": None, "borrowers": 0, "generating": 0}


def is_recording(device: torch.device) -> bool:
    """Whether this code is being compiled or captured, so that it may not read a tensor's value."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def ensure(condition: Tensor, message: str) -> None:
    if is_recording(condition.device):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
