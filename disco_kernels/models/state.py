"""What a patched model remembers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..steering import Geometry
from .callers import LOCK, Callers

if TYPE_CHECKING:
    from .block import Block


@dataclass(eq=False)
class PatchState:
    """Shared by a decoder and its attention modules, as their ``disco_state``. Only ``undo`` refers back to them."""

    backend: str
    geometry: Geometry
    mesh: Any = None  # the ranks that share the heads, under tensor parallelism
    permanent: bool = False  # asked for by ``patch``, not only borrowed
    borrowers: int = 0
    callers: Callers = field(default_factory=Callers)
    holds: dict[int, int] = field(default_factory=dict)  # the thread of each `Hold`
    undo: Callable[[], None] | None = None  # an unpatching that waits for them
    hooks: list[Any] = field(default_factory=list)
    foreign_rope: bool = False  # a library has replaced the function that rotates q and k with one that differs

    @property
    def block(self) -> Block | None:
        """The one that steers this caller."""
        entry = self.callers.current()
        return None if entry is None else entry.block

    def __getstate__(self) -> dict[str, Any]:
        # No block or pass will ever end on a copy of the model, so the copy must not be inside one.
        return self.__dict__ | {"callers": Callers(), "borrowers": 0, "holds": {}, "undo": None}


class Hold:
    """Keeps a model patched until it is dropped, so that no thread unpatches it under another's forward pass.

    It goes by its lifetime because no hook runs after a ``KeyboardInterrupt``.
    """

    def __init__(self, state: PatchState) -> None:
        self._state = state
        with LOCK:
            state.holds[id(self)] = threading.get_ident()

    def __del__(self) -> None:
        state = self._state
        with LOCK:
            state.holds.pop(id(self), None)
            if state.undo is not None and not state.holds:
                state.undo()


def is_recording(device: torch.device) -> bool:
    """Whether this code is being compiled or captured, so that it may not read a tensor's value."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def ensure(condition: Tensor, message: str) -> None:
    if is_recording(condition.device):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
