"""Runs a layer's modules: by a kernel where that computes the same thing, and otherwise by calling them."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..compat import children_of, has_hooks, parameters_of
from ..kernels.layer import Norm
from ..models.families import Family, activation_of
from ..models.probes import is_proven_hub_kernel
from ..models.stock import is_stock, parameters_for
from ..ops import layer as ops


class LayerOps(NamedTuple):
    family: Family
    backend: str
    packed: bool = False  # for the packed decoder: any replaced forward has just been found to be the stock function

    def allows(self, module: nn.Module) -> bool:
        return is_stock(module) or (not has_hooks(module) and (self.packed or is_proven_hub_kernel(module)))

    def weights(self, modules: tuple[Any, ...], x: Tensor) -> tuple[Any, Any] | None:
        """The weights and the biases of linear layers, if those say all that the layers do to ``x``."""
        for module in modules:
            if type(module) is not nn.Linear or not self.allows(module):
                return None
        return parameters_for(modules, x)

    def split_weights(self, module: Any, x: Tensor, sizes: int | list[int]) -> tuple[Any, Any] | None:
        """Like ``weights``, for a fused layer such as ``qkv_proj``: its weight and bias, split into ``sizes``."""
        if (found := self.weights((module,), x)) is None:
            return None
        (weight,), (bias,) = found
        weights = weight.split(sizes)
        return weights, (None,) * len(weights) if bias is None else bias.split(sizes)

    def norm(self, module: Any, x: Tensor) -> Norm | None:
        """A norm's settings, if those say all that it does to ``x``."""
        if type(module) is not self.family.norm or not self.allows(module):
            return None
        weight: Any = parameters_of(module).get("weight")
        fits = type(weight) is nn.Parameter and weight.dtype == x.dtype and weight.device == x.device
        return self.family.norm_of(module) if fits and weight.shape == x.shape[-1:] and weight.is_contiguous() else None

    def activation(self, mlp: Any) -> str | None:
        """The name of an MLP's activation, if a kernel may apply it."""
        module = children_of(mlp).get(self.family.activation)
        return activation_of(module) if module is not None and self.allows(module) else None

    def linear(self, module: Any, x: Tensor) -> Tensor:
        found = None if is_compiling() else self.weights((module,), x)
        return module(x) if found is None else ops.linears(x, *found, self.backend, self.packed)[0]

    def mlp(self, mlp: Any, x: Tensor) -> Tensor:
        if is_compiling() or type(mlp) is not self.family.mlp or not self.allows(mlp):
            return mlp(x)
        parts, activation = children_of(mlp), self.activation(mlp)
        if self.family.fused_projections:
            if activation is None or not (
                found := self.split_weights(parts["gate_up_proj"], x, mlp.config.intermediate_size)
            ):
                return mlp(x)
            return self.linear(parts["down_proj"], ops.gated(x, *found, activation, self.backend, self.packed))
        gate, up = parts["gate_proj"], parts["up_proj"]
        if activation is None:
            hidden = mlp.act_fn(self.linear(gate, x)) * self.linear(up, x)
        elif found := self.weights((gate, up), x):
            hidden = ops.gated(x, *found, activation, self.backend, self.packed)
        else:
            hidden = ops.gate(self.linear(gate, x), self.linear(up, x), activation, self.backend, self.packed)
        return self.linear(parts["down_proj"], hidden)

    def normed(self, module: Any, x: Tensor) -> Tensor:
        """``module(x)``, by a kernel where possible. ``module`` is None where a family has no norm."""
        if module is None:
            return x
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
        return self.normed(after, stream.add_(self.normed(before, update)))
