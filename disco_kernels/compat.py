"""Every private name of PyTorch, Transformers, accelerate and vLLM that this library leans on.

A new release may change any of them. tests/test_compat.py checks each one, and that no other module has its own.
"""

from types import CodeType
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

# A module's parts. Reading these dictionaries costs a tenth of an attribute, and a decoding step reads thousands.


def children_of(module: Any) -> dict[Any, Any]:
    return module._modules


def parameters_of(module: Any) -> dict[str, Any]:
    return module._parameters


def with_child(module: nn.Module, name: str, child: Any) -> Any:
    """A shallow copy that has something else, such as a function, in the place of one child."""
    shell = object.__new__(type(module))
    vars(shell).update(vars(module), _modules=module._modules | {name: child})
    return shell


def uncompiled(model: Any) -> Any:
    """The module inside ``torch.compile``'s wrapper."""
    return model._modules.get("_orig_mod", model)


# Hooks.


def has_global_hooks() -> bool:
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    return has_global_hooks()


def forward_hooks(module: nn.Module) -> tuple[Any, ...]:
    return *module._forward_pre_hooks.values(), *module._forward_hooks.values()


def has_hook_on_keywords(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks_with_kwargs)


MODULE_CALL: CodeType = nn.Module._call_impl.__code__  # a frame that runs it has `self` and `kwargs`


# What is watching or recording PyTorch's operations.


def is_transformed() -> bool:
    """Whether the code runs under ``vmap``, ``torch.func`` or ``torch.jit.trace``."""
    return _C._are_functorch_transforms_active() or _C._is_tracing()


def has_forward_gradients() -> bool:
    return forward_ad._current_level >= 0


def has_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def has_tracing_mode() -> bool:
    """Whether a dispatch mode that builds a graph is on, so that tensors may have no values."""
    keys = _C._TorchDispatchModeKey
    return any(map(_C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)))


def is_functional(tensor: Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def is_autocast_on(device: torch.device) -> bool:
    """Like ``torch.is_autocast_enabled``, which raises for a device that has no autocast, such as "meta"."""
    return _C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails without the host reading the condition, so it can be compiled and captured."""
    torch._assert_async(condition, message)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


# Devices and libraries.


def raw_stream(device_index: int) -> int:
    """The current CUDA stream's handle, without the cost of a ``Stream`` object."""
    return _C._cuda_getCurrentRawStream(device_index)


def stop_allocating_to(pool: Any) -> None:
    """Leaves a CUDA graph's memory pool after a capture that failed."""
    _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def free_cublas_workspaces() -> None:
    if torch.backends.cuda.is_built():
        _C._cuda_clearCublasWorkspaces()


def torch_library_path() -> str:
    """The path of PyTorch's extension module, through which the symbols of all its libraries can be found."""
    return _C.__file__


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def default_store() -> Any:
    """The store of the process group that the user has started."""
    return torch.distributed.distributed_c10d._get_default_store()


# accelerate wraps an instance's `forward` to move inputs, and perhaps weights, to the right device.

WRAPPED_FORWARD = "_old_forward"  # the attribute in which it keeps the original


def device_hook(module: nn.Module) -> Any:
    return module.__dict__.get("_hf_hook")


# Transformers.

SAMPLE = "_sample"  # `generate`'s loop for greedy and sampled decoding
GENERATION_STEPS = (
    SAMPLE, "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences", "_prepare_position_ids_for_generation", "_prepare_cache_for_generation",
)  # fmt: skip


def attention_name(config: Any) -> str:
    """The attention implementation, such as "eager" or "sdpa". Empty for a module that was built on its own."""
    return config._attn_implementation or ""


def use_eager_code(config: Any) -> None:
    config._attn_implementation = config._experts_implementation = "eager"


def pad_token(generation_config: Any) -> Any:
    """The padding token as a tensor, once ``generate`` has prepared the call; None if there is none."""
    return generation_config._pad_token_tensor


def is_hub_kernel(module: nn.Module) -> bool:
    return "_kernel_repo" in module.__dict__


def hub_revision(config: Any) -> str | None:
    """The Hub commit that the model came from. Only some releases of Transformers record it."""
    return getattr(config, "_commit_hash", None)


def has_device_mesh(model: nn.Module) -> bool:
    return getattr(model, "_device_mesh", None) is not None


# vLLM. The tests in tests/serving check it.

VLLM_PREPARE_INPUTS = "_prepare_inputs"  # the first model runner's method that lays out a step's tokens
