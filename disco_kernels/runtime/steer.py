"""``steer``: a block inside which the model is steered."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..models.block import Block, Start
from ..models.callers import Entry, holding_generator
from ..models.families import find_decoder, geometry_of, home_of
from ..models.patching import borrowed, check_reachable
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

    The block belongs to the thread or asyncio task that opens it, so others can open their own on the same model.

    Args:
        model: A model of a supported family.
        steering: One for all batch rows, or one for each, where None leaves a row unsteered.
        start: The first token to steer, counted from 0 in each row without its padding; or one number for each row.
        accelerate: Whether ``model.generate`` takes the loop of ``dk.generate`` wherever that gives the same result.
        **strengths: By space, such as ``q=3.0, v=0.5``: a number, or one for each row. A space that is not named is
            not steered. With none named, the strengths stored in the steering apply.
    """
    block = _new_block(model, steering, start, strengths)
    block.accelerated = model if accelerate else None
    entry = Entry(block, shared=True, generator=holding_generator())
    with live_handle(model, block) as live, wrapping_generate(model), _inside(model, entry):
        yield live


def steer_privately(
    model: nn.Module, steering: Steering | Sequence[Steering | None], *, start: Start = 0, **strengths: Strength
) -> contextlib.AbstractContextManager[None]:
    """For the library's own calls: a block that other threads never notice."""
    return _inside(model, Entry(_new_block(model, steering, start, strengths)))


@contextlib.contextmanager
def _inside(model: nn.Module, entry: Entry) -> Iterator[None]:
    assert entry.block is not None
    with borrowed(model) as state:
        check_reachable(model, entry.block.table.offsets.spaces)
        with entered(state, entry):
            yield
    entry.reach.report()


def _new_block(
    model: nn.Module, steering: Steering | Sequence[Steering | None], start: Start, strengths: dict[str, Strength]
) -> Block:
    rows: list[Any] = list(steering) if isinstance(steering, (list, tuple)) else [steering]
    if steering is None or not rows or not all(each is None or isinstance(each, Steering) for each in rows):
        raise TypeError(f"expected a Steering, or a list with a Steering or None for each row, not {steering!r}")
    decoder, _ = find_decoder(model)
    geometry = geometry_of(decoder)
    for each in dict.fromkeys(rows):
        if each is not None:
            each.validate(geometry)
    return Block(Offsets(rows, strengths or stored_strengths(rows), geometry), start, *home_of(decoder))
