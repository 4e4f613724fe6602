"""Whether a module is *stock*: a call runs the code that Transformers or PyTorch wrote for it, and nothing else."""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import WRAPPED_FORWARD, device_hook, has_hooks, is_autocast_on, parameters_of, uncompiled
from .decoder import Model
from .sharding import is_sharded

_AUTHORS = ("torch.", "transformers.", "kernels.", "disco_kernels.")  # `kernels` decorates Transformers' classes
_ORIGINALS: dict[type, Any] = {}  # the classes whose forward has been found to be their own


def unwrapped(model: Model) -> Any:
    """The model inside ``torch.compile`` and a LoRA adapter, whose layers hold all that the adapter does."""
    model = uncompiled(model)
    adapter = getattr(model, "active_peft_config", None)
    is_lora = adapter and adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None)
    return model.get_base_model() if is_lora else model


def forward_of(module: Any) -> Any:
    """The function that a call runs on the module, given inputs on its own device.

    None if a wrapper has been set on this one instance: like a hook, that may record or keep state.
    """
    own = module.__dict__.get("forward")
    if own is None:
        return type(module).forward
    hook = device_hook(module)
    if hasattr(own, "func") and type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True):
        own = vars(module)[WRAPPED_FORWARD]  # accelerate only moves the inputs
    return own.__func__ if isinstance(own, types.MethodType) and own.__self__ is module else None


def innermost_forward(module: Any) -> Any:
    """Like ``forward_of``, but looks inside any of accelerate's wrappers, even one that fetches offloaded weights."""
    own = module.__dict__.get(WRAPPED_FORWARD, module.__dict__.get("forward"))
    return type(module).forward if own is None else getattr(own, "__func__", None)


def is_original(cls: type, forward: Any) -> bool:
    """Whether that is the ``forward`` that PyTorch, Transformers or this library wrote for the class."""
    if forward is not None and forward is _ORIGINALS.get(cls):
        return True
    if forward is None or torch.compiler.is_compiling():
        return False
    if found := any(is_written_as(forward, f"{base.__name__}.forward") for base in cls.__mro__):
        _ORIGINALS[cls] = forward
    return found


def is_written_as(function: Any, name: str) -> bool:
    """Whether a function is the stock one of that name. Judged by its code, since ``functools.wraps`` copies names."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_AUTHORS):
        return False
    inner = getattr(function, "__wrapped__", None)
    return function.__code__.co_qualname == name if inner is None else is_written_as(inner, name)


def is_stock(module: nn.Module) -> bool:
    """Whether a call would run the class's original ``forward`` and nothing else."""
    kind = type(module)
    usual = "forward" not in module.__dict__ and kind.forward is _ORIGINALS.get(kind)  # a short cut, for speed
    return (usual or is_original(kind, forward_of(module))) and not has_hooks(module)


def is_stock_linear(module: nn.Module, x: Tensor) -> bool:
    """Whether the module's result on ``x`` follows from its weight and bias. Adapters and quantised layers fail."""
    return type(module) is nn.Linear and is_stock(module) and parameters_for((module,), x) is not None


def is_sharded_linear(module: Any, x: Tensor) -> bool:
    """Like ``is_stock_linear``, for a module inside the wrapper of Transformers' tensor parallelism."""
    wrapped = "forward" not in module.__dict__ or getattr(module.forward, "__name__", None) == "tp_forward"
    stock = type(module) is nn.Linear and is_original(nn.Linear, nn.Linear.forward) and not has_hooks(module)
    return wrapped and stock and parameters_for((module,), x, sharded=True) is not None


def parameters_for(linears: Sequence[nn.Module], x: Tensor, sharded: bool = False) -> tuple[Any, Any] | None:
    """The layers' weights and biases, if they are ordinary parameters that fit ``x`` and autocast is off."""
    device, dtype, width, weights, biases = x.device, x.dtype, x.shape[-1], [], []
    for linear in linears:
        own = parameters_of(linear)
        weight, bias = own.get("weight"), own.get("bias")
        if weight is None or not (is_sharded(weight) if sharded else type(weight) is nn.Parameter):
            return None
        if weight.dtype != dtype or weight.device != device or weight.shape[1] != width:
            return None
        if bias is not None and bias.dtype != dtype:
            return None
        weights.append(weight)
        biases.append(bias)
    return None if is_autocast_on(device) else (tuple(weights), tuple(biases))
