"""The ways to run attention. Arguments here are already valid."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.attention import Attention, HeadOffsets, Layout, Rotary, Scoring
from ..kernels.reference import attention as reference
from ..kernels.reference.dense_attention import is_plain_causal
from .choice import route
from .layer import kernels
from .library import is_observed, needs_gradients, register

BACKENDS = ("auto", "triton", "flash-attn", "numba", "torch")
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, k: Tensor, v: Tensor, call: Attention, backend: str) -> Tensor:
    if torch.compiler.is_compiling():  # as one op, so that the reference's loops are not unrolled for each length
        return _attention_op(backend, q, k, v, *itertools.chain(*call))
    if not is_observed(q, k, v, call.offsets.q, call.offsets.v, call.rotary.cos, call.rotary.sin):
        return _run(q, k, v, call, backend)
    if route("attention", backend, q, head_dim=q.shape[-1], observed=True) == "torch":
        return reference.attend(q, k, v, call)
    return _attention_op(backend, q, k, v, *itertools.chain(*call))


def route_of(op: str, q: Tensor, k: Tensor, v: Tensor, call: Attention, backend: str) -> str:
    _, queries, keys = call.layout.sizes(q, k)
    plain = q.is_cuda and queries > 1 and not call.is_steered and is_plain_causal(q, k, call.scoring, call.layout)
    return route(
        op, backend, q, rows=queries, head_dim=q.shape[-1], key_bits=keys.bit_length(), ragged=call.layout.is_ragged,
        causal_only=plain, fits_cudnn=plain and fits_cudnn(q, k, v),
    )  # fmt: skip


def fits_cudnn(q: Tensor, k: Tensor, v: Tensor) -> bool:
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    arguments: list[Any] = [*heads_first, None, 0.0, True, q.shape[2] != k.shape[2]]  # mask, dropout, causal, GQA
    return torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(*arguments))


def _run(q: Tensor, k: Tensor, v: Tensor, call: Attention, backend: str) -> Tensor:
    return run_on(route_of("attention", q, k, v, call, backend), q, k, v, call)


def run_on(chosen: str, q: Tensor, k: Tensor, v: Tensor, call: Attention) -> Tensor:
    if chosen == "torch":
        return reference.attend(q, k, v, call)
    if chosen == "cudnn":
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
            return reference.attend(q, k, v, call)
    if chosen == "flash-attn":
        from ..kernels import flash_attn

        return flash_attn.attend(q, k, v, call)
    out: Tensor = kernels(chosen, "attention").attend(q, k, v, call)
    return out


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
    route("attention", backend, q, head_dim=q.shape[-1])  # raises before the cache changes
    chosen = route("append", backend, q, head_dim=q.shape[-1])
    write = reference.append if chosen == "torch" else kernels(chosen, "attention").append
    turned = write(q, k, v, k_cache, v_cache, layout, rotary)
    return q.new_empty(0) if rotary.cos is None else turned.contiguous()  # an op may not return its own input


def _regroup(values: tuple[Any, ...], *groups: Any) -> list[Any]:
    remaining = iter(values)
    return [group._make(itertools.islice(remaining, len(group._fields))) for group in groups]


def _call_of(values: tuple[Any, ...]) -> Attention:
    return Attention(*_regroup(values, Scoring, Layout, HeadOffsets, Rotary))


def _schema(*groups: Any) -> str:
    """The named tuples' fields as an op's arguments, since its schema has no tuples."""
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
