"""Adds each token's offsets at a site, in a way that ``torch.compile`` traces and a CUDA graph records."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.reference import qkv as reference
from ..ops.choice import route
from ..ops.layer import kernels
from ..ops.trials.kernel import NeedsKernel
from .sites import Site


@dataclass
class Selection:
    """What all of a model's hooks share. ``slots`` is rewritten in place, so that recorded code sees each change."""

    slots: Tensor  # for each token of the step; -1 is unsteered
    backend: str  # for calls that are not compiled
    is_recorded: bool  # in CUDA graphs, which later steps replay
    is_idle: bool = True  # all slots are -1


@dataclass
class _Hook:
    table: Tensor  # float32 [slots, 1, columns]
    address: Tensor  # the table's, by which the Triton kernel finds it
    selection: Selection


def hook(module: nn.Module, site: Site, table: Tensor, selection: Selection) -> None:
    """The hooks are plain functions that find their tensors on the module, as vLLM's stored compiled models must."""
    own = _Hook(table, torch.tensor([table.data_ptr()], device=table.device), selection)
    setattr(module, "disco_input" if site.is_input else "disco_output", own)
    if site.is_input:
        module.register_forward_pre_hook(_steer_input)
    else:
        module.register_forward_hook(_steer_output)


def _steer_input(module: Any, arguments: tuple[Any, ...]) -> Any:
    return _steer(arguments[0], module.disco_input), *arguments[1:]


def _steer_output(module: Any, _: Any, output: Any) -> Any:
    own = module.disco_output
    return (_steer(output[0], own), *output[1:]) if isinstance(output, tuple) else _steer(output, own)


def _steer(x: Tensor, own: _Hook) -> Tensor:
    """``x`` is ``[tokens, columns]``, perhaps in a batch of one. The compiler fuses the sum into its neighbours."""
    selection = own.selection
    if not torch.compiler.is_compiling():
        if selection.is_idle and not selection.is_recorded:
            return x
        if (chosen := route("offset", selection.backend, x)) != "torch":
            with contextlib.suppress(NeedsKernel):  # it has failed its check on this card
                kernels(chosen, "layer").add_offset(x := x.contiguous(), own.address, selection.slots[: x.shape[-2]])
                return x
    return reference.add_offset(x, own.table, selection.slots[: x.shape[-2]])
