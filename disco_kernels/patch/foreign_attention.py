"""Steers an attention module whose code another library has replaced. It runs as it is, between hooks."""

import functools
import threading
from typing import Any

from torch import Tensor

from ..models.decoder import cache_in
from ..steering.spaces import HEAD_SPACES, QKV_SPACES
from .forward_pass import KEYWORD, ForwardPass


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
            attention.o_proj.register_forward_hook(functools.partial(_steer, attention, "attn_out")),
            *(
                attention.family.projection(attention, space)[0].register_forward_hook(
                    functools.partial(_steer, attention, space)
                )
                for space in QKV_SPACES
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
    if space not in QKV_SPACES or not attention.family.fused_projections:
        return current.at(space, attention.disco_position, x)
    _, columns = attention.family.projection(attention, space)
    steered = current.at(space, attention.disco_position, x[..., columns].contiguous())
    return x.slice_scatter(steered, -1, columns.start, columns.stop)


def _before_output(attention: Any, projection: Any, args: tuple[Tensor]) -> Tensor:
    return _steer(attention, "head_out", projection, (), args[0])


def _leave(attention: Any, args: Any, output: Any) -> None:
    call = _CALLS.open.pop(attention, None)
    if call is None or output is None:  # it has raised
        return
    (current, reached), position = call, attention.disco_position
    if missed := [space for space in (*HEAD_SPACES, "attn_out") if space not in reached and current.uses((space,))]:
        raise ValueError(
            f"{missed[0]!r} cannot be reached: another library has replaced the forward of layer {position}'s "
            "attention with one that does not call its projections"
        )
