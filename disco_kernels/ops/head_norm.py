"""The second half of the QKV op for families that norm q and k: the offsets come before that norm, and RoPE after."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.layer import Norm
from ..kernels.qkv import Epilogue, Outputs
from ..kernels.reference import qkv as reference
from .choice import route
from .layer import kernels
from .library import is_observed, register


def route_of(backend: str, q: Tensor, *others: Tensor | None) -> str:
    return route("head_norm", backend, q, width=q.shape[-1] * q.shape[-2], observed=is_observed(q, *others))


def norm_and_rotate(
    q: Tensor, k: Tensor, norms: tuple[Norm, Norm], cos: Tensor, sin: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    q, k = _op(backend, q, k, cos, sin, *norms[0], *norms[1])
    return q, k


def norm_and_rotate_in_place(out: Outputs, norms: tuple[Norm, Norm], epilogue: Epilogue, backend: str) -> None:
    """Norms and rotates the q and k in ``out``. The call's route must be a kernel, not "torch"."""
    kernels(route_of(backend, out.q), "head_norm").norm_and_rotate(out.q, out.k, norms, epilogue, out)


def _reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *norms: Any) -> tuple[Tensor, ...]:
    wide = torch.promote_types(q.dtype, torch.float32)
    angles = reference.rotation(cos, sin, wide)
    return tuple(
        reference.rotate(torch.rms_norm(y.to(wide), y.shape[-1:], weight.to(wide) + shift, epsilon), *angles).to(
            y.dtype
        )
        for y, (weight, epsilon, shift) in ((q, norms[:3]), (k, norms[3:]))
    )


def _outputs(backend: str, q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _run(backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *norms: Any) -> tuple[Tensor, ...]:
    if (chosen := route_of(backend, q)) == "torch" or not q.numel():
        return _reference(q, k, cos, sin, *norms)
    q_out, k_out = _outputs(backend, q, k)
    both, epilogue = (Norm(*norms[:3]), Norm(*norms[3:])), Epilogue(q.shape[-1], cos, sin)
    out = Outputs(q_out, k_out, q.new_empty(0))
    kernels(chosen, "head_norm").norm_and_rotate(q.contiguous(), k.contiguous(), both, epilogue, out)
    return q_out, k_out


_op = register(
    "norm_and_rotate(str backend, Tensor q, Tensor k, Tensor cos, Tensor sin, "
    "Tensor q_weight, float q_epsilon, float q_shift, Tensor k_weight, float k_epsilon, float k_shift) "
    "-> (Tensor, Tensor)",
    _run,
    _outputs,
    lambda backend, *arguments: _reference(*arguments),
)
