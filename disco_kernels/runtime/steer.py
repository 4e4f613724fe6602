"""``steer``: a block inside which the model is steered."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..models.anatomy import geometry_of
from ..models.decoder import find_decoder, home_of
from ..patch.active_steering import ActiveSteering, Start
from ..patch.callers import Entry, holding_generator
from ..patch.patching import borrowed, reach
from ..patch.steer import Live, entered, live_handle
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

    The block belongs to the thread or asyncio task that opens it, so others can open their own on the same model.

    Args:
        model: A causal language model from Transformers.
        steering: One for all batch rows, or one for each, where None leaves a row unsteered.
        start: The first token to steer, counted from 0 in each row without its padding; or one number for each row.
        accelerate: Whether ``model.generate`` takes the loop of ``dk.generate`` wherever that gives the same result.
        **strengths: By space, such as ``q=3.0, v=0.5``: a number, or one for each row. A space that is not named is
            not steered. With none named, the strengths stored in the steering apply.
    """
    active = _activate(model, steering, start, strengths)
    active.accelerated = model if accelerate else None
    entry = Entry(active, shared=True, generator=holding_generator())
    with live_handle(model, active) as live, wrapping_generate(model), _inside(model, entry):
        yield live


def steer_privately(
    model: nn.Module, steering: Steering | Sequence[Steering | None], *, start: Start = 0, **strengths: Strength
) -> contextlib.AbstractContextManager[None]:
    """Like ``steer``, for the library's own calls: other threads never get this steering."""
    return _inside(model, Entry(_activate(model, steering, start, strengths)))


@contextlib.contextmanager
def _inside(model: nn.Module, entry: Entry) -> Iterator[None]:
    assert entry.active is not None
    with borrowed(model) as state:
        offsets = entry.active.table.offsets
        reach(model, [space for space in offsets.spaces if space in offsets.strengths], offsets.spaces)
        with entered(state, entry):
            yield
    entry.missed_rows.report()


def _activate(
    model: nn.Module, steering: Steering | Sequence[Steering | None], start: Start, strengths: dict[str, Strength]
) -> ActiveSteering:
    rows: list[Any] = list(steering) if isinstance(steering, (list, tuple)) else [steering]
    if steering is None or not rows or not all(each is None or isinstance(each, Steering) for each in rows):
        raise TypeError(f"expected a Steering, or a list with a Steering or None for each row, not {steering!r}")
    decoder = find_decoder(model)
    geometry = geometry_of(decoder)
    for each in dict.fromkeys(rows):
        if each is not None:
            each.validate(geometry)
    return ActiveSteering(Offsets(rows, strengths or stored_strengths(rows), geometry), start, *home_of(decoder))
