"""When a kernel may stand in for one of the user's modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ..kernels.reference.linear import is_thin, linear
from .sharding import is_sharded


def uncompiled(model: Any) -> Any:
    return model._modules.get("_orig_mod", model)


def is_unhooked(module: nn.Module, sharded: bool = False) -> bool:
    """Whether calling the module runs its class's ``forward`` and nothing else, given inputs on its own device.

    ``sharded`` allows the wrapper of Transformers' tensor parallelism.
    """
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or ("forward" in module.__dict__ and not _only_places(module, sharded))
        or has_global_hooks()
    )


def _only_places(module: Any, sharded: bool) -> bool:
    if sharded:
        return getattr(module.forward, "__name__", None) == "tp_forward"
    hook, inner = module.__dict__.get("_hf_hook"), module.__dict__.get("_old_forward")
    stock = getattr(inner, "__func__", None) is type(module).forward and hasattr(module.forward, "func")
    return stock and type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True)


def has_global_hooks() -> bool:
    return bool(all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks)


def is_plain_linear(module: nn.Module, x: Tensor, sharded: bool = False) -> bool:
    """Whether the module's result on ``x`` follows from its weight and bias. Adapters and quantised layers fail."""
    if type(module) is not nn.Linear or not is_unhooked(module, sharded) or torch.is_autocast_enabled(x.device.type):
        return False
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")  # an attribute costs ten times this
    if weight is None:
        return False
    alike = weight.dtype == x.dtype and weight.device == x.device and (bias is None or bias.dtype == x.dtype)
    return (
        (is_sharded(weight) if sharded else type(weight) is nn.Parameter) and alike and weight.shape[1] == x.shape[-1]
    )


def call_linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias) if is_thin(x) and is_plain_linear(module, x) else module(x)


def gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    """What every family's MLP computes."""
    return call_linear(mlp.down_proj, mlp.act_fn(call_linear(mlp.gate_proj, x)) * call_linear(mlp.up_proj, x))
