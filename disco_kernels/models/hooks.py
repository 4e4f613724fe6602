"""Small tools for PyTorch's forward hooks."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


class ThreadHook:
    """A module's hook that acts only on calls from the thread that made it. ``see`` may return a replacement."""

    def __init__(self, see: Callable[..., Any]) -> None:
        self._see, self._thread = see, threading.get_ident()

    def applies(self) -> bool:
        return threading.get_ident() == self._thread

    def __call__(self, _: nn.Module, *arguments: Any) -> Any:
        return self._see(*arguments) if self.applies() else None


def register(module: nn.Module, is_input: bool, hook: Callable[..., Any]) -> Any:
    """Registers a hook on a module's input or output. It gets the arguments, the keywords and any output."""
    return (module.register_forward_pre_hook if is_input else module.register_forward_hook)(hook, with_kwargs=True)


def activations_in(args: tuple[Any, ...], kwargs: Mapping[str, Any], *output: Any) -> Any:
    """The tensor that a hook is about: the first of the output if there is one, and else of the input."""
    value = output[0] if output else args[0] if args else kwargs.get("hidden_states")
    return value[0] if isinstance(value, tuple | list) and value else value
