"""The arguments that every implementation of the QKV op takes. Triples are in the order q, k, v."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Triple = tuple[Tensor, Tensor, Tensor]
OptionalTriple = tuple[Tensor | None, Tensor | None, Tensor | None]
NONE: OptionalTriple = (None, None, None)


class Epilogue(NamedTuple):
    """What follows the projections of ``[batch, tokens]`` rows: first the offsets, then RoPE on q and k."""

    head_dim: int
    cos: Tensor | None = None  # [1 or batch, 1 or tokens, head_dim // 2]
    sin: Tensor | None = None
    offsets: OptionalTriple = NONE  # [slots, heads, head_dim], of one dtype and one number of slots
    slots: Tensor | None = None  # [1 or batch, 1 or tokens]; outside the table is unsteered, and None is slot 0


class Outputs(NamedTuple):
    """Contiguous tensors for a kernel to fill."""

    q: Tensor
    k: Tensor
    v: Tensor
    slot_mapping: Tensor | None = None  # int32 [batch * tokens]: the row of k and v for each token, if they are a cache
    # See addresses.py. If it is given, it replaces the offsets, k and v. Only the GPU kernels take it.
    addresses: Tensor | None = None

    @classmethod
    def empty(cls, like: Tensor, widths: Sequence[int], head_dim: int) -> "Outputs":
        batch, tokens = like.shape[:2]
        q, k, v = [like.new_empty(batch, tokens, width // head_dim, head_dim) for width in widths]
        return cls(q, k, v)


class FlatEpilogue(NamedTuple):
    """An ``Epilogue`` and biases as GPU kernels address them."""

    biases: OptionalTriple
    offsets: OptionalTriple
    offset_dtype: torch.dtype
    slot_count: int
    slots: Tensor | None
    slot_strides: tuple[int, int]
    cos: Tensor | None
    sin: Tensor | None
    angle_strides: tuple[int, int]

    @classmethod
    def of(cls, epilogue: Epilogue, biases: OptionalTriple, out: Outputs) -> "FlatEpilogue":
        cos, sin = epilogue.cos, epilogue.sin
        if cos is not None and sin is not None and (cos.stride() != sin.stride() or cos.stride(-1) != 1):
            cos, sin = cos.contiguous(), sin.contiguous()
        table = next((offset for offset in epilogue.offsets if offset is not None), None)
        slot_count = 2**31 - 1 if out.addresses is not None else 0 if table is None else table.shape[0]
        slots = epilogue.slots if slot_count else None
        return cls(
            _contiguous(biases),
            _contiguous(epilogue.offsets),
            torch.float32 if table is None else table.dtype,
            slot_count,
            slots,
            broadcast_strides(slots),
            cos,
            sin,
            broadcast_strides(cos),
        )


def broadcast_strides(tensor: Tensor | None) -> tuple[int, int]:
    """The strides of the first two dimensions, with 0 where one entry serves all."""
    if tensor is None:
        return 0, 0
    return tensor.stride(0) if tensor.shape[0] > 1 else 0, tensor.stride(1) if tensor.shape[1] > 1 else 0


def _contiguous(tensors: OptionalTriple) -> OptionalTriple:
    q, k, v = (None if tensor is None else tensor.contiguous() for tensor in tensors)
    return q, k, v
