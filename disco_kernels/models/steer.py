"""``steer``: a block inside which everything that calls the model is steered."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

from ..steering import Steering
from ..steering.table import Offsets, Strength, stored_strengths
from .block import Block, Start
from .families import find_decoder, geometry_of, outer_modules
from .patching import LOCK, borrowed, check_reachable, home_of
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
def steer(
    model: nn.Module, steering: Steering | Sequence[Steering | None], *, start: Start = 0, **strengths: Strength
) -> Iterator[Live]:
    """Steers the model inside a ``with`` block, and patches it for that long if need be.

    Args:
        model: A model of a supported family.
        steering: One for all batch rows, or one for each, where None leaves a row unsteered.
        start: The first token to steer, counted from 0 in each row without its padding; or one number for each row.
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
    live = Live(model, block)
    try:
        with borrowed(model) as state, entered(state, block), _watching_generate(model, state):
            check_reachable(model, block.table.offsets.spaces)
            yield live
            with LOCK:  # a streamer's thread must not finish its text unsteered
                LOCK.wait_for(lambda: set(block.generating) <= {threading.get_ident()})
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
def _watching_generate(model: nn.Module, state: PatchState) -> Iterator[None]:
    with LOCK:
        generators: list[Any] = [module for module in outer_modules(model) if isinstance(module, GenerationMixin)]
        for module in generators:
            if getattr(module.generate, "func", None) is not _generate:
                wrapper = functools.partial(_generate, module, module.__dict__.get("generate"), state)
                wrapper.__dict__.update(__name__="generate", __wrapped__=type(module).generate)
                module.generate = wrapper
    try:
        yield
    finally:
        with LOCK:
            for module in generators if len(state.entries) == 1 else []:
                if getattr(module.generate, "func", None) is _generate:
                    previous = module.__dict__.pop("generate").args[1]
                    module.__dict__.update({} if previous is None else {"generate": previous})


def _generate(module: Any, previous: Callable[..., Any] | None, state: PatchState, /, *args: Any, **kwargs: Any) -> Any:
    """Checks the number of prompts while it is still known: beams and return sequences then repeat each row."""
    generate = previous or functools.partial(type(module).generate, module)
    if (block := state.block) is None:
        return generate(*args, **kwargs)
    candidates = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    prompts = next((candidate for candidate in candidates if isinstance(candidate, Tensor)), None)
    if prompts is not None:
        block.check_batch(len(prompts), repeats=False)
    with generating(block):
        return generate(*args, **kwargs)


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
