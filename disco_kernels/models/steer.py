"""``steer``: a block inside which everything that calls the model is steered."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from torch import nn

from ..steering import Steering
from ..steering.table import Offsets, Strength, stored_strengths
from .block import Block, Start
from .families import find_decoder, geometry_of
from .patching import LOCK, borrowed, home_of
from .state import PatchState


class Live:
    """The handle of an open ``steer`` block."""

    def __init__(self, block: Block) -> None:
        self._block: Block | None = block

    def set(self, **strengths: Strength) -> None:
        """Changes strengths for the tokens that follow. A space that is not named keeps its strength."""
        if self._block is None:
            raise RuntimeError("this steer block has ended, so setting a strength would have no effect")
        offsets = self._block.table.offsets
        self._block.write(Offsets(offsets.steerings, {**offsets.strengths, **strengths}, offsets.geometry))


@contextlib.contextmanager
def steer(
    model: nn.Module, steering: Steering | Sequence[Steering | None], *, start: Start = 0, **strengths: Strength
) -> Iterator[Live]:
    """Steers the model inside a ``with`` block, and patches it for that long if need be.

    Args:
        model: A LLaMA or Gemma 2 model from Transformers.
        steering: One for all batch rows, or one for each, where None leaves a row unsteered.
        start: The first token to steer, counted from 0 in each row without its padding; or one number for each row.
        **strengths: By space, such as ``q=3.0, v=0.5``: a number, or one for each row. A space that is not named is
            not steered. With none named, the strengths stored in the steering apply.
    """
    steerings = list(steering) if isinstance(steering, (list, tuple)) else [steering]
    if steering is None or not steerings or not all(each is None or isinstance(each, Steering) for each in steerings):
        raise TypeError(f"expected a Steering, or a list with a Steering or None for each row, not {steering!r}")
    decoder, _ = find_decoder(model)
    geometry = geometry_of(decoder)
    rows: list[Steering | None] = [each if isinstance(each, Steering) else None for each in steerings]
    for each in dict.fromkeys(rows):
        if each is not None:
            each.validate(geometry)
    block = Block(Offsets(rows, strengths or stored_strengths(rows), geometry), start, *home_of(decoder))
    live = Live(block)
    try:
        with borrowed(model) as state, entered(state, block):
            yield live
    finally:
        live._block = None


@contextlib.contextmanager
def entered(state: PatchState, block: Block | None) -> Iterator[None]:
    """Puts a block, or no steering, in place of the one around it."""
    with LOCK:
        outer = state.block
        if outer is not None and outer.thread != threading.get_ident():
            raise RuntimeError(
                "another thread is steering this model, and a steering applies to every call of it. "
                "Batch the requests, with one steering a row"
            )
        _switch(state, block)
    try:
        yield
    finally:
        with LOCK:
            _switch(state, outer)


def _switch(state: PatchState, block: Block | None) -> None:
    if state.block is not None:
        state.block.origin.open = False
    state.block = block
    if block is not None:
        block.origin.open = True
