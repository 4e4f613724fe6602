"""Runs a layer's modules: by a kernel where that computes the same thing, and otherwise by calling them."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..kernels.layer import Norm
from ..ops import layer as ops
from .families import Family, activation_of
from .plain import has_hooks, is_plain, parameters_for
from .probes import is_proven_hub_kernel


class StandIns(NamedTuple):
    family: Family
    backend: str
    packed: bool = False  # for the packed decoder: any replaced forward has just been found to be the stock function

    def allows(self, module: nn.Module) -> bool:
        return is_plain(module) or (not has_hooks(module) and (self.packed or is_proven_hub_kernel(module)))

    def weights(self, modules: tuple[Any, ...], x: Tensor) -> tuple[Any, Any] | None:
        """The weights and the biases of linear layers, if those say all that the layers do to ``x``."""
        for module in modules:
            if type(module) is not nn.Linear or not self.allows(module):
                return None
        return parameters_for(modules, x)

    def norm(self, module: Any, x: Tensor) -> Norm | None:
        """A norm's settings, if those say all that it does to ``x``."""
        if type(module) is not self.family.norm or not self.allows(module):
            return None
        weight = module._parameters.get("weight")
        fits = type(weight) is nn.Parameter and weight.dtype == x.dtype and weight.device == x.device
        return self.family.norm_of(module) if fits and weight.shape == x.shape[-1:] and weight.is_contiguous() else None

    def activation(self, mlp: Any) -> str | None:
        """The name of an MLP's activation, if a kernel may apply it."""
        module = mlp._modules.get("act_fn")
        return activation_of(module) if module is not None and self.allows(module) else None

    def linear(self, module: Any, x: Tensor) -> Tensor:
        found = None if is_compiling() else self.weights((module,), x)
        return module(x) if found is None else ops.linears(x, *found, self.backend, self.packed)[0]

    def mlp(self, mlp: Any, x: Tensor) -> Tensor:
        if is_compiling() or type(mlp) is not self.family.mlp or not self.allows(mlp):
            return mlp(x)
        parts, activation = mlp._modules, self.activation(mlp)
        gate, up = parts["gate_proj"], parts["up_proj"]
        if activation is None:
            hidden = mlp.act_fn(self.linear(gate, x)) * self.linear(up, x)
        elif found := self.weights((gate, up), x):
            hidden = ops.gated(x, *found, activation, self.backend, self.packed)
        else:
            hidden = ops.gate(self.linear(gate, x), self.linear(up, x), activation, self.backend, self.packed)
        return self.linear(parts["down_proj"], hidden)

    def normed(self, module: Any, x: Tensor) -> Tensor:
        norm = None if is_compiling() else self.norm(module, x)
        if norm is None or (chosen := ops.row_route("norm", self.backend, x, norm.weight)) == "torch":
            return module(x)
        return ops.add_norm(chosen, x.contiguous(), None, None, norm)

    def add_norm(self, stream: Tensor, update: Tensor, before: Any, after: Any) -> Tensor:
        """Adds ``before(update)`` to the contiguous ``stream`` in place, and returns ``after(stream)``."""
        first, last = self.norm(before, update), self.norm(after, stream)
        fusable = last is not None and (first is not None or before is None) and update.dtype == stream.dtype
        if last is not None and fusable and (chosen := ops.row_route("norm", self.backend, stream)) != "torch":
            return ops.add_norm(chosen, stream, update, first, last)
        return self.normed(after, stream.add_(update if before is None else self.normed(before, update)))
