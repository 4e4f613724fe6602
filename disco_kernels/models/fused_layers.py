"""A decoder layer's norms and MLP, through fused kernels where its modules are plain and by calling them otherwise."""

from typing import Any

import torch
from torch import Tensor

from ..ops.backends import obstacle
from .families import Family
from .plain import call_linear, gated_mlp, is_plain_linear

_ACTIVATIONS = {"SiLU": "SILU", "SiLUActivation": "SILU", "GELUTanh": "GELU_TANH"}


class FusedLayers:
    def __init__(self, family: Family, backend: str, device: torch.device, dtype: torch.dtype) -> None:
        self._family = family
        wanted = backend != "torch" and (backend != "auto" or device.type == "cuda")
        self.has_triton = wanted and not obstacle("triton", device, dtype)
        self._has_cuda = wanted and backend in ("auto", "cuda") and not obstacle("cuda", device, dtype)

    def _streams_weights(self, x: Tensor, *modules: Any) -> bool:
        """For one token the CUDA kernel is faster than cuBLAS."""
        single = self._has_cuda and x.numel() == x.shape[-1]
        return single and all(is_plain_linear(module, x) and module.weight.stride(1) == 1 for module in modules)

    def linear(self, module: Any, x: Tensor) -> Tensor:
        if self._streams_weights(x, module):
            from ..kernels.cuda import linear as cuda

            return cuda.linear(x, module.weight, module.bias)
        return call_linear(module, x)

    def mlp(self, mlp: Any, x: Tensor) -> Tensor:
        if type(mlp) is not self._family.mlp:
            return mlp(x)
        gate, up = mlp.gate_proj, mlp.up_proj
        activation = _ACTIVATIONS.get(type(mlp.act_fn).__name__)
        if activation and self._streams_weights(x, gate, up):
            from ..kernels.cuda import linear as cuda

            hidden = cuda.gated(x, (gate.weight, gate.bias), (up.weight, up.bias), activation)
        elif activation and self.has_triton:
            from ..kernels.triton import layer as triton

            hidden = triton.gate(call_linear(gate, x), call_linear(up, x), activation)
        else:
            return gated_mlp(mlp, x)
        return self.linear(mlp.down_proj, hidden)

    def add_norm(self, stream: Tensor, update: Tensor | None, before: Any, after: Any) -> Tensor:
        """Adds ``update``, normed by ``before`` if there is one, to ``stream`` in place; returns ``after(stream)``."""
        if self.has_triton:
            first, last = (norm and self._family.plain_norm(norm) for norm in (before, after))
            if last and (first or before is None):
                from ..kernels.triton import layer as triton

                return triton.add_norm(stream, update, first, last)
        if update is not None:
            stream += update if before is None else before(update)
        return after(stream)
