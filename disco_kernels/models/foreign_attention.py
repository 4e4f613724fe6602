"""Steers an attention module whose code another library has replaced. It runs as it is, between hooks."""

import functools
import threading
from typing import Any

from torch import Tensor

from .families import cache_in
from .forward_pass import KEYWORD, ForwardPass

_OUTPUTS = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "attn_out": "o_proj"}


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: dict[Any, tuple[ForwardPass, set[str]]] = {}  # for each module, with the spaces reached so far


_CALLS = _Calls()


def set_hooked(attention: Any, hooked: bool) -> None:
    for handle in attention.__dict__.pop("disco_hooks", ()):
        handle.remove()
    if hooked:
        attention.disco_hooks = [
            attention.register_forward_pre_hook(_enter, with_kwargs=True),
            attention.register_forward_hook(_leave, always_call=True),
            attention.o_proj.register_forward_pre_hook(functools.partial(_before_output, attention), prepend=True),
            *(
                getattr(attention, name).register_forward_hook(functools.partial(_steer, attention, space))
                for space, name in _OUTPUTS.items()
            ),
        ]


def _enter(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kwargs, x = dict(kwargs), args[0] if args else kwargs["hidden_states"]
    current = kwargs.pop(KEYWORD, None) or attention.pass_alone(
        x, kwargs.get("attention_mask"), cache_in(kwargs), kwargs
    )
    x = current.at("attn_in", attention.disco_position, x)
    _CALLS.open[attention] = current, set()
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})


def _steer(attention: Any, space: str, projection: Any, args: Any, x: Tensor) -> Tensor:
    if attention not in _CALLS.open:
        return x
    current, reached = _CALLS.open[attention]
    reached.add(space)
    return current.at(space, attention.disco_position, x)


def _before_output(attention: Any, projection: Any, args: tuple[Tensor]) -> Tensor:
    return _steer(attention, "head_out", projection, (), args[0])


def _leave(attention: Any, args: Any, output: Any) -> None:
    call = _CALLS.open.pop(attention, None)
    if call is None or output is None:  # it has raised
        return
    (current, reached), position = call, attention.disco_position
    if missed := [space for space in (*_OUTPUTS, "head_out") if space not in reached and current.uses((space,))]:
        raise ValueError(
            f"{missed[0]!r} cannot be reached: another library has replaced the forward of layer {position}'s "
            "attention with one that does not call its projections"
        )
