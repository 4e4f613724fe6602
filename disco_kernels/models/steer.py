"""Puts a ``steer`` block in place on a patched model, and changes it while it is open."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..steering.table import Offsets, Strength
from .block import Block
from .families import find_decoder
from .patching import LOCK, borrowed, check_reachable
from .state import Entry, PatchState


class Live:
    """The handle of an open ``steer`` block."""

    def __init__(self, model: nn.Module, block: Block) -> None:
        self._model: Any = model
        self._block: Block | None = block

    def set(self, **strengths: Strength) -> None:
        """Changes strengths for the tokens that follow. A space that is not named keeps its strength."""
        if self._block is None:
            raise RuntimeError("this steer block has ended, so setting a strength would have no effect")
        offsets = self._block.table.offsets
        if unready := set(strengths) - set(offsets.spaces):
            check_reachable(self._model, unready)
        self._block.write(Offsets(offsets.steerings, {**offsets.strengths, **strengths}, offsets.geometry))


@contextlib.contextmanager
def live_handle(model: nn.Module, block: Block) -> Iterator[Live]:
    """One that lets go of the model at the end, although the caller's ``as live`` still names it."""
    live = Live(model, block)
    try:
        yield live
    finally:
        live._block = live._model = None


@contextlib.contextmanager
def entered(state: PatchState, block: Block | None) -> Iterator[None]:
    """Puts a block, or no steering, in place of the one around it."""
    entry = Entry(block, threading.get_ident(), _current_task())
    with LOCK:
        for other in state.entries:
            if other.thread != entry.thread or (other.task not in (None, entry.task) and not other.task.done()):
                raise RuntimeError(
                    "another thread or task is steering this model, and a steering applies to every call of it. "
                    "Batch the requests, with one steering a row"
                )
        state.entries.append(entry)
        _activate_last(state)
    try:
        yield
    finally:
        with LOCK:
            state.entries.remove(entry)  # not always the last: generators can close out of order
            _activate_last(state)


@contextlib.contextmanager
def unsteered(model: nn.Module) -> Iterator[PatchState]:
    """The patched model with no steering, even inside a block."""
    with borrowed(model) as state, entered(state, None):
        yield state


def block_of(model: nn.Module) -> Block | None:
    """The block that steers the model now."""
    return getattr(getattr(find_decoder(model)[0], "disco_state", None), "block", None)


def _current_task() -> Any:
    try:
        return asyncio.current_task()
    except RuntimeError:  # no event loop
        return None


def _activate_last(state: PatchState) -> None:
    previous, state.block = state.block, state.entries[-1].block if state.entries else None
    if previous is not None:
        previous.origin.close()
    if state.block is not None:
        state.block.origin.open = True


@contextlib.contextmanager
def generating(block: Block | None) -> Iterator[None]:
    """Keeps the block from ending, and lets a batch repeat each of its rows."""
    threads = [] if block is None else block.generating
    with LOCK:
        threads.append(threading.get_ident())
    try:
        yield
    finally:
        with LOCK:
            threads.remove(threading.get_ident())
            LOCK.notify_all()
