"""What a patched model remembers."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..steering import Geometry
from .active_steering import ActiveSteering
from .callers import Callers
from .lock import LOCK


@dataclass(eq=False)
class PatchState:
    """Shared by a decoder and its attention modules, as their ``disco_state``. Only ``undo`` refers back to them."""

    backend: str
    geometry: Geometry
    why_general: str | None = None  # None on the fused route
    mesh: Any = None  # the ranks that share the heads, under tensor parallelism
    permanent: bool = False  # asked for by ``patch``, not only borrowed
    borrowers: int = 0
    callers: Callers = field(default_factory=Callers)
    holds: dict[int, int] = field(default_factory=dict)  # the thread of each `Hold`
    undo: Callable[[], None] | None = None  # an unpatching that waits for the holds to end
    hooks: list[Any] = field(default_factory=list)
    steering_hooks: dict[Any, Any] = field(default_factory=dict)  # the general route's, by module and side
    foreign_rope: bool = False  # a library has replaced the function that rotates q and k with one that differs

    @property
    def active(self) -> ActiveSteering | None:
        """The steering that applies to the calling thread or task, if any."""
        entry = self.callers.current()
        return None if entry is None else entry.active

    def __getstate__(self) -> dict[str, Any]:
        # No block or pass will ever end on a copy of the model, so the copy must not be inside one.
        return self.__dict__ | {"callers": Callers(), "borrowers": 0, "holds": {}, "undo": None}


class Hold:
    """Keeps a model patched until it is dropped, so that no thread unpatches it under another's forward pass.

    It is released in ``__del__`` because no hook runs after a ``KeyboardInterrupt``.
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
