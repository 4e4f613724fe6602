"""Registers a kernel with torch.library, with the gradients of its PyTorch definition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..compat import has_dispatch_mode, has_forward_gradients, is_transformed

_LIBRARY = torch.library.Library("disco_kernels", "DEF")
_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))  # a subclass may keep its values anywhere


def needs_gradients(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)


def is_observed(x: Tensor, *others: Any) -> bool:
    """Whether PyTorch must see each step of a call on ``x``: to compile, trace, transform or differentiate it."""
    if is_compiling() or type(x) not in _ORDINARY or not _ORDINARY.issuperset(map(type, others)):
        return True
    if torch.is_grad_enabled() and needs_gradients(x, *others):
        return True
    return is_transformed() or has_forward_gradients() or (x.is_cpu and has_dispatch_mode())


def register(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], definition: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Defines the op and returns the function to call.

    All three take the schema's arguments by position. The dispatcher costs tens of microseconds, so the function
    goes through it only to be compiled or differentiated.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"disco_kernels::{name}", fake, lib=_LIBRARY)
    if definition is not None:
        torch.library.register_autograd(
            f"disco_kernels::{name}", _backward_of(definition), setup_context=_save_inputs, lib=_LIBRARY
        )
    op = getattr(torch.ops.disco_kernels, name).default

    def call(*arguments: Any) -> Any:
        if is_compiling() or needs_gradients(*arguments):
            return op(*arguments)
        return run(*arguments)

    return call


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))


def _backward_of(definition: Callable[..., Any]) -> Callable[..., tuple[Tensor | None, ...]]:
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            for i in wanted:
                # A view each, so that a tensor passed twice is not counted twice.
                tensor = arguments[i]
                arguments[i] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            outputs = definition(*arguments)
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        reached = [pair for pair in zip(outputs, output_gradients, strict=True) if pair[0].requires_grad]
        found = torch.autograd.grad(
            [output for output, _ in reached],
            [arguments[i] for i in wanted],
            [gradient for _, gradient in reached],
            create_graph=higher_order,
            allow_unused=True,
        )
        gradients = dict(zip(wanted, found, strict=True))
        return tuple(gradients.get(i) for i in range(len(ctx.needs_input_grad)))

    return backward
