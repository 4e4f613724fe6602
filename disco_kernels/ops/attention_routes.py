"""The ways to run attention, and what ``auto`` picks. Arguments here are already valid."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.attention import Attention, HeadOffsets, Layout, Rotary, Scoring
from ..kernels.cards import card_of
from ..kernels.reference import attention as reference
from ..kernels.reference.dense_attention import is_plain_causal
from .backends import BackendUnavailable, obstacle, require
from .library import needs_gradients, register

BACKENDS = ("auto", "triton", "flash-attn", "torch")
MAX_HEAD_DIM = 256
# cuDNN builds a plan for every new length, which a short prompt cannot repay.
_CUDNN_FROM_TOKENS = 256
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose(q: Tensor, k: Tensor, v: Tensor, call: Attention) -> str:
    """What ``auto`` stands for: "triton", "torch", or "cudnn", which is "torch" with cuDNN preferred."""
    if not q.is_cuda or q.shape[-1] > MAX_HEAD_DIM or obstacle("triton", q.device, q.dtype):
        return "torch"
    if q.dtype == torch.float32:  # cuBLAS multiplies float32 faster than our kernel does
        return "triton" if call.layout.is_ragged or q.shape[1] == 1 else "torch"
    if call.is_steered or q.shape[1] == 1 or not is_plain_causal(q, k, call.scoring, call.layout):
        return "triton"
    if not card_of(q.device).has_tma:
        return "torch"  # SDPA is FlashAttention 2, which was written for these cards
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    arguments: list[Any] = [*heads_first, None, 0.0, True, q.shape[2] != k.shape[2]]  # mask, dropout, causal, GQA
    parameters = torch.backends.cuda.SDPAParams(*arguments)
    usable = q.shape[1] >= _CUDNN_FROM_TOKENS and torch.backends.cuda.can_use_cudnn_attention(parameters)
    return "cudnn" if usable else "triton"


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention, backend: str) -> Tensor:
    gradients = needs_gradients(q, k, v, call.offsets.q, call.offsets.v, call.rotary.cos, call.rotary.sin)
    if torch.compiler.is_compiling():  # as one op, so that the reference's loops are not unrolled for each length
        return _attention_op(backend, q, k, v, *itertools.chain(*call))
    if not gradients:
        return _run(q, k, v, call, backend)
    if backend in ("auto", "torch"):  # the backward pass needs the reference's forward anyway
        return reference.attend(q, k, v, call)
    return _attention_op(backend, q, k, v, *itertools.chain(*call))


def _run(q: Tensor, k: Tensor, v: Tensor, call: Attention, backend: str) -> Tensor:
    if backend == "auto":
        backend = choose(q, k, v, call)
    else:
        _require(backend, q)
    if backend == "triton":
        from ..kernels.triton import attention as triton

        return triton.attend(q, k, v, call)
    if backend == "flash-attn":
        from ..kernels import flash_attn

        return flash_attn.attend(q, k, v, call)
    if backend == "cudnn":
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
            return reference.attend(q, k, v, call)
    return reference.attend(q, k, v, call)


def _require(backend: str, q: Tensor) -> None:
    require(backend, q.device, q.dtype)
    if backend != "torch" and q.shape[-1] > MAX_HEAD_DIM:
        raise BackendUnavailable(f"the {backend!r} backend takes heads up to {MAX_HEAD_DIM} wide, not {q.shape[-1]}")


def append(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, layout: Layout, rotary: Rotary, backend: str
) -> Tensor:
    """Writes new keys and values to the cache. Returns ``q``, rotated if there are tables."""
    if needs_gradients(q, k, v, k_cache, v_cache):
        return reference.append(q, k, v, k_cache, v_cache, layout, rotary)
    turned = _append_op(backend, q, k, v, k_cache, v_cache, *layout, *rotary)
    return q if rotary.cos is None else turned


def _run_append(backend: str, q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Tensor:
    layout, rotary = _regroup(rest, Layout, Rotary)
    if backend != "auto":
        _require(backend, q)  # before the cache changes
    write = reference.append
    if backend == "triton" or (backend == "auto" and q.is_cuda and not obstacle("triton", q.device, q.dtype)):
        from ..kernels.triton import attention as triton

        write = triton.append
    turned = write(q, k, v, k_cache, v_cache, layout, rotary)
    return q.new_empty(0) if rotary.cos is None else turned.contiguous()  # an op may not return its own input


def _regroup(values: tuple[Any, ...], *groups: Any) -> list[Any]:
    remaining = iter(values)
    return [group._make(itertools.islice(remaining, len(group._fields))) for group in groups]


def _call_of(values: tuple[Any, ...]) -> Attention:
    return Attention(*_regroup(values, Scoring, Layout, HeadOffsets, Rotary))


def _schema(*groups: Any) -> str:
    """An op's schema has no tuples, so each group's fields become arguments."""
    kinds = {float: "float", int: "SymInt", bool: "bool"}
    fields = ((group.__name__.lower(), name, kind) for group in groups for name, kind in group.__annotations__.items())
    return ", ".join(f"{kinds.get(kind, 'Tensor?')} {group}_{name}" for group, name, kind in fields)


_attention_op = register(
    f"attention(str backend, Tensor q, Tensor k, Tensor v, {_schema(Scoring, Layout, HeadOffsets, Rotary)}) -> Tensor",
    lambda backend, q, k, v, *rest: _run(q, k, v, _call_of(rest), backend).contiguous(),
    lambda backend, q, *rest: q.new_empty(q.shape),
    lambda backend, q, k, v, *rest: reference.attend(q, k, v, _call_of(rest)),
)
_append_op = register(
    "append_to_cache(str backend, Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    f"{_schema(Layout, Rotary)}) -> Tensor",
    _run_append,
    lambda backend, q, *rest: q.new_empty(0 if _regroup(rest[4:], Layout, Rotary)[1].cos is None else q.shape),
)
