"""The norm that some families put on each head of q and k, and RoPE after it."""

import triton
import triton.language as tl
from torch import Tensor

from ..layer import Norm
from ..plans import planned
from ..qkv import NONE, Epilogue, FlatEpilogue, Outputs
from .common import KEY_CACHE, launch, narrow, pointer_at


@triton.jit
def _heads(
    source: tl.tensor, out: tl.tensor, norm: tl.tuple, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    weight, epsilon, shift = norm
    head, pair = tl.arange(0, BLOCK)[:, None], tl.arange(0, cos.shape[1])[None, :]
    at, inside = head * 2 * HALF + pair, (head < HEADS) & (pair < HALF)
    a = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(source + at + HALF, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + epsilon)[:, None]
    a *= scale * (tl.load(weight + pair, mask=pair < HALF, other=0.0).to(tl.float32) + shift)
    b *= scale * (tl.load(weight + HALF + pair, mask=pair < HALF, other=0.0).to(tl.float32) + shift)
    tl.debug_barrier()  # `out` may be `source`, and small tiles are loaded by several warps
    tl.store(out + at, narrow(a * cos - b * sin, out.dtype.element_ty), mask=inside)
    tl.store(out + at + HALF, narrow(b * cos + a * sin, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tokens", "batch_stride", "token_stride"], do_not_specialize_on_alignment=["addresses"])
def _kernel(
    q: tl.tensor, k: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, slot_mapping: tl.tensor, addresses: tl.tensor,
    q_norm: tl.tuple, k_norm: tl.tuple, cos: tl.tensor, sin: tl.tensor,
    batch_stride: int, token_stride: int, tokens: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)[None, :]
    angle = row // tokens * batch_stride + row % tokens * token_stride + pair
    c = tl.load(cos + angle, mask=pair < HALF, other=0.0).to(tl.float32)
    s = tl.load(sin + angle, mask=pair < HALF, other=0.0).to(tl.float32)
    _heads(q + row * HEADS * 2 * HALF, q_out + row * HEADS * 2 * HALF, q_norm, c, s, HEADS, BLOCK, HALF)
    if slot_mapping is not None:
        row = tl.load(slot_mapping + row).to(tl.int64)
    if addresses is not None:
        k = pointer_at(tl.load(addresses + KEY_CACHE), k)
        k_out = k
    _heads(k + row * KV_HEADS * 2 * HALF, k_out + row * KV_HEADS * 2 * HALF, k_norm, c, s, KV_HEADS, KV_BLOCK, HALF)


@planned
def norm_and_rotate(q: Tensor, k: Tensor, norms: tuple[Norm, Norm], epilogue: Epilogue, out: Outputs) -> None:
    """``q`` and ``k`` are laid out as ``out``'s are, and may be the same tensors."""
    (batch, tokens, heads, head_dim), kv_heads = q.shape, k.shape[-2]
    flat, up = FlatEpilogue.of(epilogue, NONE, out), triton.next_power_of_2
    launch(
        _kernel, (batch * tokens,), q.device, q, k, out.q, out.k, out.slot_mapping, out.addresses, *map(tuple, norms),
        flat.cos, flat.sin, *flat.angle_strides, tokens, HEADS=heads, KV_HEADS=kv_heads, BLOCK=up(heads),
        KV_BLOCK=up(kv_heads), HALF=head_dim // 2, PAIRS=up(head_dim // 2),
        num_warps=8 if heads * head_dim > 4096 else 4,
    )  # fmt: skip
