"""The ways to run the QKV op, and the table that ``auto`` picks from. Arguments here are already valid."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.cards import card_of
from ..kernels.qkv import Epilogue, OptionalTriple, Outputs, Triple
from ..kernels.reference import qkv as reference
from .backends import obstacle, require
from .library import needs_gradients, register

BACKENDS = ("auto", "cuda", "triton", "cublas", "torch")

# The most tokens for which a backend is preferred, in order. docs/kernels.md says what each row rests on.
_EVERY_SIZE = 2**63
_HOPPER = (("cuda", 2), ("triton", _EVERY_SIZE))
_HOPPER_PACKED = (("cuda", 2), ("triton", 128), ("cublas", 1024), ("triton", _EVERY_SIZE))
_WITHOUT_TMA = (("cuda", 2), ("triton", 128), ("cublas", _EVERY_SIZE))
_FLOAT32 = (("cuda", 4), ("cublas", _EVERY_SIZE))


def choose(x: Tensor, weights: Triple, head_dim: int) -> str:
    """The backend that ``auto`` stands for."""
    if not x.is_cuda:
        return "torch"
    if any(weight.stride(1) != 1 for weight in weights):
        table: tuple[tuple[str, int], ...] = (("cublas", _EVERY_SIZE),)  # the kernels would have to copy them
    elif x.dtype == torch.float32:
        table = _FLOAT32
    elif card_of(x.device).has_tma and 256 % head_dim == 0 and x.shape[-1] % 8 == 0:
        table = _HOPPER if _packed(weights) is None else _HOPPER_PACKED
    else:
        table = _WITHOUT_TMA
    rows = x.shape[0] * x.shape[1]
    return next((name for name, most in table if rows <= most and not obstacle(name, x.device, x.dtype)), "torch")


def qkv_steer(x: Tensor, weights: Triple, biases: OptionalTriple, epilogue: Epilogue, backend: str) -> Triple:
    if backend == "torch" or (backend == "auto" and not x.is_cuda):
        return reference.qkv_steer(x, weights, biases, epilogue)
    if backend in ("auto", "cublas") and needs_gradients(x, *weights, *biases, *epilogue.offsets):
        # With the products outside the op, the backward pass does not repeat them.
        return steer_and_rotate(reference.project(x, weights, biases), epilogue, backend)
    return _fused_op(backend, x, *weights, *biases, *_flatten(epilogue))


def steer_and_rotate(projected: Triple, epilogue: Epilogue, backend: str) -> Triple:
    """The op's second half, for projections that were computed elsewhere."""
    if backend == "torch" or (backend == "auto" and not projected[0].is_cuda):
        return reference.steer_and_rotate(projected, epilogue)
    return _epilogue_op(backend, *projected, *_flatten(epilogue))


def qkv_steer_into(
    out: Outputs, x: Tensor, weights: Triple, biases: OptionalTriple, epilogue: Epilogue, backend: str
) -> None:
    if backend == "auto":
        backend = choose(x, weights, epilogue.head_dim)
    require(backend, x.device, x.dtype)
    if out.q.numel() == 0:
        return
    if backend == "cuda":
        from ..kernels.cuda import qkv as cuda

        cuda.qkv_steer(x, weights, biases, epilogue, out)
    elif backend == "triton":
        from ..kernels.triton import qkv as triton

        triton.qkv_steer(x, weights, biases, epilogue, out)
    elif backend == "torch":
        _store(out, reference.qkv_steer(x, weights, biases, epilogue))
    else:
        steer_and_rotate_into(out, _project(x, weights, biases), epilogue, backend)


def steer_and_rotate_into(out: Outputs, projected: Triple, epilogue: Epilogue, backend: str) -> None:
    device, dtype = out.q.device, out.q.dtype
    if backend == "auto":
        backend = "triton" if out.q.is_cuda and not obstacle("triton", device, dtype) else "torch"
    require(backend, device, dtype)
    if backend == "torch":
        _store(out, reference.steer_and_rotate(projected, epilogue))
    elif out.q.numel():
        from ..kernels.triton import qkv as triton

        triton.steer_and_rotate(projected, epilogue, out)


def _store(out: Outputs, results: Triple) -> None:
    out.q.copy_(results[0])
    for destination, result in zip((out.k, out.v), results[1:], strict=True):
        destination.flatten(0, 1)[slice(None) if out.kv_rows is None else out.kv_rows] = result.flatten(0, 1)


def _project(x: Tensor, weights: Triple, biases: OptionalTriple) -> Triple:
    packed = _packed(weights)
    if packed is None or any(bias is not None for bias in biases):
        return reference.project(x, weights, biases)
    q, k, v = torch.nn.functional.linear(x, packed).split([weight.shape[0] for weight in weights], dim=-1)
    return q, k, v


def _packed(weights: Triple) -> Tensor | None:
    """The one matrix that the three weights are consecutive slices of, if there is one."""
    q, k, v = weights
    if k.data_ptr() != q.data_ptr() + q.nbytes or v.data_ptr() != k.data_ptr() + k.nbytes:
        return None
    if not all(w.is_contiguous() and w.untyped_storage().data_ptr() == q.untyped_storage().data_ptr() for w in weights):
        return None
    return q.as_strided((q.shape[0] + 2 * k.shape[0], q.shape[1]), (q.shape[1], 1))


# An op's schema has no tuples, so the epilogue travels as its last seven arguments.
_EPILOGUE = (
    "int head_dim, Tensor? cos, Tensor? sin, Tensor? q_offset, Tensor? k_offset, Tensor? v_offset, Tensor? slots"
)


def _flatten(epilogue: Epilogue) -> tuple[Any, ...]:
    return epilogue.head_dim, epilogue.cos, epilogue.sin, *epilogue.offsets, epilogue.slots


def _epilogue_of(arguments: tuple[Any, ...]) -> Epilogue:
    head_dim, cos, sin, q_offset, k_offset, v_offset, slots = arguments[-7:]
    return Epilogue(head_dim, cos, sin, (q_offset, k_offset, v_offset), slots)


def _fused_outputs(backend: str, x: Tensor, *arguments: Any) -> Triple:
    return Outputs.empty(x, [weight.shape[0] for weight in arguments[:3]], _epilogue_of(arguments).head_dim)[:3]


def _run_fused(backend: str, x: Tensor, *arguments: Any) -> Triple:
    outputs = _fused_outputs(backend, x, *arguments)
    qkv_steer_into(Outputs(*outputs), x, arguments[:3], arguments[3:6], _epilogue_of(arguments), backend)
    return outputs


def _epilogue_outputs(backend: str, *arguments: Any) -> Triple:
    return Outputs.empty(arguments[0], [y.shape[-1] for y in arguments[:3]], _epilogue_of(arguments).head_dim)[:3]


def _run_epilogue(backend: str, *arguments: Any) -> Triple:
    outputs = _epilogue_outputs(backend, *arguments)
    steer_and_rotate_into(Outputs(*outputs), arguments[:3], _epilogue_of(arguments), backend)
    return outputs


_fused_op = register(
    "qkv_steer(str backend, Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
    f"Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, {_EPILOGUE}) -> (Tensor, Tensor, Tensor)",
    _run_fused,
    _fused_outputs,
    lambda backend, x, *arguments: reference.qkv_steer(x, arguments[:3], arguments[3:6], _epilogue_of(arguments)),
)
_epilogue_op = register(
    f"steer_and_rotate(str backend, Tensor q, Tensor k, Tensor v, {_EPILOGUE}) -> (Tensor, Tensor, Tensor)",
    _run_epilogue,
    _epilogue_outputs,
    lambda backend, *arguments: reference.steer_and_rotate(arguments[:3], _epilogue_of(arguments)),
)
