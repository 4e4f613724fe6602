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
class Entry:
    """An open block, or a stretch with no steering, and who opened it."""

    block: Block | None
    thread: int
    task: Any


@dataclass(eq=False)
class PatchState:
    """Shared by a decoder and its attention modules, as their ``disco_state``. It refers to no module in return."""

    backend: str
    geometry: Geometry
    mesh: Any = None  # the ranks that share the heads, under tensor parallelism
    permanent: bool = False  # asked for by ``patch``, not only borrowed
    borrowers: int = 0
    entries: list[Entry] = field(default_factory=list)
    block: Block | None = None  # the last entry's
    hooks: list[Any] = field(default_factory=list)
    foreign_rope: bool = False  # a library has replaced the function that rotates q and k with one that differs

    def __getstate__(self) -> dict[str, Any]:
        # No block will ever close on a copy of the model, so the copy must not be inside one.
        return self.__dict__ | {"block": None, "entries": [], "borrowers": 0}


def is_recording(device: torch.device) -> bool:
    """Whether this code is being compiled or captured, so that it may not read a tensor's value."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def ensure(condition: Tensor, message: str) -> None:
    if is_recording(condition.device):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
