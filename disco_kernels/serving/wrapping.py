"""Adds a step to one of vLLM's methods, on a class or on one object. The method's own work is left as it is."""

import functools
from collections.abc import Callable
from typing import Any


def before(owner: Any, name: str, step: Callable[..., object]) -> None:
    """``step`` gets the call's arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        step(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, wrapped)


def after(owner: Any, name: str, step: Callable[..., object]) -> None:
    """``step`` gets the result, and then the call's arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        step(result := method(*args, **kwargs), *args, **kwargs)
        return result

    setattr(owner, name, wrapped)
