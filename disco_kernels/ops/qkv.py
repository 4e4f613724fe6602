"""``qkv_steer``: the public form of the fused projection."""

from typing import cast

import torch
from torch import Tensor

from ..kernels.qkv import Epilogue, OptionalTriple, Triple
from . import qkv_routes
from .backends import KERNEL_DTYPES, check_name
from .checks import as_int, can_read_values, check_alike, check_index, check_shape

MAX_ROWS = 2**30  # kernels number rows in 32 bits; addresses are 64


def qkv_steer(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    *,
    head_dim: int,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    q_offset: Tensor | None = None,
    k_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    slots: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    backend: str = "auto",
) -> Triple:
    """Projects ``x`` to queries, keys and values, adds the steering offsets, then applies RoPE to queries and keys.

    Args:
        x: ``[batch, tokens, hidden]`` or ``[tokens, hidden]``.
        q_weight, k_weight, v_weight: ``[heads * head_dim, hidden]``, as ``nn.Linear`` holds them.
        head_dim: The width of a head; even.
        q_bias, k_bias, v_bias: ``[heads * head_dim]``.
        q_offset, k_offset, v_offset: ``[heads, head_dim]`` for every token, or a table ``[slots, heads, head_dim]``.
            Strength and head mask are folded in: a head that is not steered holds zeros.
        slots: Each token's entry in the tables, ``[batch, tokens]``, where either size may be 1. A negative slot is
            not steered.
        cos, sin: Each token's angles, ``[batch, tokens, head_dim // 2]``; the batch may be 1 or left out. Transformers'
            tables, which repeat that half, are taken as they are. Without them there is no rotation.
        backend: "auto", "cuda", "triton", "cublas" (cuBLAS, then one Triton kernel), "numba" (on a CPU) or "torch".

    Returns:
        q, k and v, shaped like ``x`` with ``hidden`` replaced by ``[heads, head_dim]``, in the dtype of ``x``.
    """
    check_name(backend, qkv_routes.BACKENDS)
    head_dim = as_int(head_dim)
    weights, biases = (q_weight, k_weight, v_weight), (q_bias, k_bias, v_bias)
    if isinstance(x, Tensor) and torch.is_autocast_enabled(x.device.type):  # as F.linear does
        low = torch.get_autocast_dtype(x.device.type)
        x, weights = x.to(low), (q_weight.to(low), k_weight.to(low), v_weight.to(low))
        biases = cast(OptionalTriple, tuple(None if bias is None else bias.to(low) for bias in biases))
    _check_projections(x, weights, biases, head_dim)
    extras = {"q_offset": q_offset, "k_offset": k_offset, "v_offset": v_offset, "slots": slots, "cos": cos, "sin": sin}
    check_alike({"x": x, **extras}, dtype=False)
    batched = x if x.ndim == 3 else x.unsqueeze(0)
    tables = _as_tables((q_offset, k_offset, v_offset), weights, head_dim)
    slots = _as_slots(slots, tables, x)
    cos, sin = _as_angles(cos, sin, batched, head_dim)
    epilogue = Epilogue(head_dim, cos, sin, tables, slots)
    q, k, v = qkv_routes.qkv_steer(batched, weights, biases, epilogue, backend)
    return (q, k, v) if x.ndim == 3 else (q[0], k[0], v[0])


def _check_projections(x: Tensor, weights: Triple, biases: OptionalTriple, head_dim: int) -> None:
    named = {f"{part}_weight": weight for part, weight in zip("qkv", weights, strict=True)}
    check_alike({"x": x, **named, "q_bias": biases[0], "k_bias": biases[1], "v_bias": biases[2]}, dtype=True)
    if x.ndim not in (2, 3) or x.shape[-1] == 0:
        raise ValueError(f"x must be [batch, tokens, hidden] or [tokens, hidden], not {list(x.shape)}")
    if x.numel() // x.shape[-1] > MAX_ROWS:
        raise ValueError(f"x has more than the {MAX_ROWS:,} tokens that one call takes")
    if head_dim <= 0 or head_dim % 2:
        raise ValueError(f"head_dim must be positive and even, not {head_dim}")
    for part, weight, bias in zip("qkv", weights, biases, strict=True):
        if weight.ndim != 2 or weight.shape[1] != x.shape[-1] or weight.shape[0] % head_dim or weight.shape[0] == 0:
            raise ValueError(
                f"{part}_weight has the shape {list(weight.shape)}; expected [heads * {head_dim}, {x.shape[-1]}]"
            )
        if bias is not None:
            check_shape(f"{part}_bias", bias, weight.shape[:1], meaning="[heads * head_dim]")
    check_shape("v_weight", weights[2], weights[1].shape, meaning="the shape of k_weight")


def _as_tables(offsets: OptionalTriple, weights: Triple, head_dim: int) -> OptionalTriple:
    tables: list[Tensor | None] = []
    for part, offset, weight in zip("qkv", offsets, weights, strict=True):
        if offset is not None:
            entry = (weight.shape[0] // head_dim, head_dim)
            count = offset.shape[0] if offset.ndim == 3 and offset.shape[0] else 1
            check_shape(
                f"{part}_offset", offset, entry, (count, *entry), meaning="[heads, head_dim] or a table of them"
            )
            offset = offset if offset.ndim == 3 else offset.unsqueeze(0)
        tables.append(offset)
    present = [table for table in tables if table is not None]
    if any(table.shape[0] != present[0].shape[0] for table in present):
        raise ValueError(f"the offset tables differ in their number of slots: {[table.shape[0] for table in present]}")
    if any(table.dtype != present[0].dtype or table.dtype not in KERNEL_DTYPES for table in present):
        wide = torch.promote_types(weights[0].dtype, torch.float32)
        tables = [None if table is None else table.to(wide) for table in tables]
    return tables[0], tables[1], tables[2]


def _as_slots(slots: Tensor | None, tables: OptionalTriple, x: Tensor) -> Tensor | None:
    counts = [table.shape[0] for table in tables if table is not None]
    if slots is None:
        if counts and counts[0] > 1:
            raise ValueError(f"an offset table with {counts[0]} slots needs slots=, which says each token's entry")
        return None
    check_index("slots", slots)
    if slots.ndim != x.ndim - 1 or any(n != 1 and n != size for n, size in zip(slots.shape, x.shape, strict=False)):
        raise ValueError(
            f"slots has the shape {list(slots.shape)}; expected {list(x.shape[:-1])}, where any size may be 1"
        )
    if counts and can_read_values(slots) and (slots >= counts[0]).any():
        raise ValueError(f"slots reaches {int(slots.max())}, but the offset table has only {counts[0]} entries")
    return slots if slots.ndim == 2 else slots.unsqueeze(0)


def _as_angles(
    cos: Tensor | None, sin: Tensor | None, x: Tensor, head_dim: int
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    if cos is None and sin is None:
        return None, None
    if cos is None or sin is None:
        raise ValueError("cos and sin must be given together")
    check_alike({"cos": cos, "sin": sin}, dtype=True)
    batch, tokens, _ = x.shape
    width = head_dim if cos.shape[-1:] == (head_dim,) else head_dim // 2
    shapes = (batch, tokens, width), (1, tokens, width), (tokens, width)
    check_shape("cos", cos, *shapes, meaning="each token's angles")
    check_shape("sin", sin, cos.shape, meaning="the shape of cos")
    if cos.dtype not in KERNEL_DTYPES and x.dtype in KERNEL_DTYPES:
        cos, sin = cos.float(), sin.float()
    if cos.ndim == 2:
        cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    return cos[..., : head_dim // 2], sin[..., : head_dim // 2]
