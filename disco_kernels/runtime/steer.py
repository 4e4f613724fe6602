"""``steer``: a block inside which everything that calls the model is steered."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..models.block import Block, Start
from ..models.families import find_decoder, geometry_of, home_of
from ..models.patching import LOCK, borrowed, check_reachable
from ..models.steer import Live, entered, live_handle
from ..steering import Steering
from ..steering.table import Offsets, Strength, stored_strengths
from .drop_in import wrapping_generate


@contextlib.contextmanager
def steer(
    model: nn.Module,
    steering: Steering | Sequence[Steering | None],
    *,
    start: Start = 0,
    accelerate: bool = True,
    **strengths: Strength,
) -> Iterator[Live]:
    """Steers the model inside a ``with`` block, and patches it for that long if need be.

    Args:
        model: A model of a supported family.
        steering: One for all batch rows, or one for each, where None leaves a row unsteered.
        start: The first token to steer, counted from 0 in each row without its padding; or one number for each row.
        accelerate: Whether ``model.generate`` takes the loop of ``dk.generate`` wherever that gives the same result.
        **strengths: By space, such as ``q=3.0, v=0.5``: a number, or one for each row. A space that is not named is
            not steered. With none named, the strengths stored in the steering apply.
    """
    rows: list[Any] = list(steering) if isinstance(steering, (list, tuple)) else [steering]
    if steering is None or not rows or not all(each is None or isinstance(each, Steering) for each in rows):
        raise TypeError(f"expected a Steering, or a list with a Steering or None for each row, not {steering!r}")
    decoder, _ = find_decoder(model)
    geometry = geometry_of(decoder)
    for each in dict.fromkeys(rows):
        if each is not None:
            each.validate(geometry)
    block = Block(Offsets(rows, strengths or stored_strengths(rows), geometry), start, *home_of(decoder))
    with (
        live_handle(model, block) as live,
        borrowed(model) as state,
        entered(state, block),
        wrapping_generate(model, state, block, accelerate),
    ):
        check_reachable(model, block.table.offsets.spaces)
        yield live
        with LOCK:  # a streamer's thread must not finish its text unsteered
            LOCK.wait_for(lambda: set(block.generating) <= {threading.get_ident()})
