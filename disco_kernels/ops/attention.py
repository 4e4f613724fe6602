"""Steered attention with FlashAttention 2's argument names, layouts and conventions. See docs/ops.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import explicit_attention
from ..kernels.attention import MAX_SPLITS, Attention, HeadOffsets, Layout
from ..kernels.explicit_attention import Extras
from . import attention_checks as checks
from . import attention_routes
from .backends import check_name, require
from .checks import as_int, check_shape
from .library import needs_gradients

Output = Any  # a tensor; or a tuple that begins with it, under ``return_attn_probs`` or ``return_softmax_lse``


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    q_mask: Tensor | None = None,
    v_mask: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    backend: str = "auto",
) -> Output:
    """Attention over ``[batch, tokens, heads, head_dim]``, as if the offsets had been added to ``q`` and ``v``.

    Args:
        causal: The last query lines up with the last key. A query that sees no key gives zeros.
        window_size: How many keys before and after its own a query sees; -1 is all.
        softcap: If positive, scores become ``softcap * tanh(scores / softcap)`` before the mask.
        alibi_slopes: ``[heads]``, or one for each batch row. A score loses its slope times the key's distance.
        deterministic: Gradients are then the same on every run. The output always is, but for dropout.
        return_attn_probs: Returns the output, the log-sum-exp ``[batch, heads, queries]``, and the weights. As in
            FlashAttention, those are empty without dropout, and negative where they were dropped.
        q_offset, v_offset: ``[heads, head_dim]``, or one for each batch row. The value's has the KV heads.
        q_mask, v_mask: bool ``[heads]``, or one for each batch row: the heads that are steered.
        rotary_cos, rotary_sin: ``[positions, rotary_dim // 2]``. They rotate ``q_offset`` to the position of each
            query's own key, which equals steering before RoPE. ``q`` and ``k`` are taken as already rotated.
        backend: "auto", "triton", "flash-attn", "numba" (on a CPU) or "torch".
    """
    check_name(backend, attention_routes.BACKENDS)
    checks.check_tensors(q, k, v, 4, 4)
    check_shape("k", k, (q.shape[0], *k.shape[1:]), meaning="q's batch size")
    call = Attention(
        checks.as_scoring(q, softmax_scale, causal, window_size, softcap),
        Layout(),
        checks.as_offsets(q, k, q.shape[0], HeadOffsets(q_offset, v_offset, q_mask, v_mask)),
        checks.as_rotary(q, rotary_cos, rotary_sin, rotary_interleaved, k.shape[1], q_offset is not None),
    )
    extras = checks.as_extras(q, q.shape[0], dropout_p, alibi_slopes, return_attn_probs)
    results = _attend(q, k, v, call, backend, extras, deterministic, return_attn_probs)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    q_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    q_mask: Tensor | None = None,
    v_mask: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    backend: str = "auto",
) -> Output:
    """``flash_attn_func`` over sequences that are packed into ``[tokens, heads, head_dim]``.

    Args:
        cu_seqlens_q, cu_seqlens_k: ``[sequences + 1]``: where each sequence starts, then where the last one ends.
        max_seqlen_q, max_seqlen_k: At least the longest sequence's length.
        return_attn_probs: Here the log-sum-exp is ``[heads, tokens]``.
        block_table: ``[sequences, pages]``. ``k`` and ``v`` are then ``[pages, page_size, heads, head_dim]``.
    """
    check_name(backend, attention_routes.BACKENDS)
    paged = block_table is not None
    checks.check_tensors(q, k, v, 3, 4 if paged else 3)
    if not isinstance(cu_seqlens_q, Tensor) or not isinstance(cu_seqlens_k, Tensor):
        raise TypeError("cu_seqlens_q and cu_seqlens_k must be tensors")
    sequences = max(cu_seqlens_q.numel() - 1, 0)
    checks.check_per_sequence(q, sequences + 1, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    checks.check_per_sequence(q, sequences, block_table=block_table)
    longest_q, longest_k = as_int(max_seqlen_q), as_int(max_seqlen_k)
    checks.check_starts("q", cu_seqlens_q, q.shape[0], longest_q)
    checks.check_starts("k", cu_seqlens_k, None if paged else k.shape[0], longest_k)
    q, k, v = (q[None], k, v) if paged else (q[None], k[None], v[None])
    layout = Layout(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        max_seqlen_q=longest_q,
        max_seqlen_k=longest_k,
    )
    checks.check_cache_use(q, k, layout)
    call = Attention(
        checks.as_scoring(q, softmax_scale, causal, window_size, softcap),
        layout,
        checks.as_offsets(q, k, sequences, HeadOffsets(q_offset, v_offset, q_mask, v_mask)),
        checks.as_rotary(q, rotary_cos, rotary_sin, rotary_interleaved, longest_k, q_offset is not None),
    )
    extras = checks.as_extras(q, sequences, dropout_p, alibi_slopes, return_attn_probs)
    results = _attend(q, k, v, call, backend, extras, deterministic, return_attn_probs)
    return (results[0][0], results[1][0], results[2]) if return_attn_probs else results[0][0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    q_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    q_mask: Tensor | None = None,
    v_mask: Tensor | None = None,
    backend: str = "auto",
) -> Output:
    """``flash_attn_func`` over the filled part of a cache. The cache stays unsteered.

    Args:
        k_cache, v_cache: ``[rows, capacity, heads, head_dim]``, or ``[pages, page_size, heads, head_dim]``.
        k, v: New keys and values, which are written to the cache at ``cache_seqlens``.
        rotary_cos, rotary_sin: They rotate ``q_offset``. With new keys they also rotate ``q`` and ``k``, as in
            FlashAttention. Pass ``rotary_interleaved=False`` for LLaMA and Gemma.
        cache_seqlens: Where each sequence's keys end, before the new ones. As a tensor it is read on the device, so
            a CUDA graph follows it.
        cache_batch_idx: Each sequence's row in the cache.
        cache_leftpad: Where each sequence's keys begin.
        block_table: ``[batch, pages]``: each sequence's pages, of any size.
        num_splits: How many programs share a sequence's keys; 0 chooses.
        return_softmax_lse: Returns the output and the log-sum-exp, ``[batch, heads, queries]``.
    """
    check_name(backend, attention_routes.BACKENDS)
    checks.check_tensors(q, k_cache, v_cache, 4, 4, ("q", "k_cache", "v_cache"))
    batch = q.shape[0]
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need k, v and cache_seqlens together")
    if k is not None and v is not None:
        checks.check_tensors(q, k, v, 4, 4)
        check_shape("k", k, (batch, k.shape[1], *k_cache.shape[2:]), meaning="q's batch and the cache's heads")
    new_keys = 0 if k is None else k.shape[1]
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx both say where a sequence is; pass one")
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] < batch:
        raise ValueError(f"q has {batch} rows, but the cache has only {k_cache.shape[0]}")
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 0 to {MAX_SPLITS}, not {num_splits}")
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else None
    indices = {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad, "block_table": block_table}
    checks.check_per_sequence(q, batch, cache_seqlens=lengths, **indices)

    first_key = None if cache_leftpad is None else cache_leftpad[:, None]
    before = Layout(lengths, first_key, block_table=block_table, cache_rows=cache_batch_idx, splits=as_int(num_splits))
    keys = before.sizes(q, k_cache)[2]
    if not isinstance(cache_seqlens, Tensor):
        filled = keys if cache_seqlens is None else as_int(cache_seqlens)
        if not 0 <= filled <= keys - new_keys:
            raise ValueError(f"the cache holds {keys} keys a sequence, not {filled} and {new_keys} new ones")
        keys = filled + new_keys
        before = before._replace(
            context_lens=torch.full((batch,), filled, dtype=torch.int32, device=q.device), max_seqlen_k=keys
        )
    assert before.context_lens is not None
    after = before._replace(context_lens=before.context_lens + new_keys) if new_keys else before
    checks.check_cache_use(q, k_cache, after)
    scoring = checks.as_scoring(q, softmax_scale, causal, window_size, softcap)
    extras = checks.as_extras(q, batch, 0.0, alibi_slopes, False)
    offsets = checks.as_offsets(q, k_cache, batch, HeadOffsets(q_offset, v_offset, q_mask, v_mask))
    rotary = checks.as_rotary(
        q, rotary_cos, rotary_sin, rotary_interleaved, keys, q_offset is not None or k is not None
    )
    if k is not None and v is not None:
        if rotary.cos is not None and scoring.left < 0 and scoring.right < 0:
            rotary = rotary._replace(position=before.context_lens)  # FlashAttention's rule for unmasked attention
        elif rotary.cos is not None and q_offset is not None and q.shape[1] != new_keys:
            raise ValueError(f"q_offset cannot be placed: there are {q.shape[1]} queries but {new_keys} new keys")
        q = attention_routes.append(q, k, v, k_cache, v_cache, before, rotary, backend)
    call = Attention(scoring, after, offsets, rotary)
    results = _attend(q, k_cache, v_cache, call, backend, extras, False, return_softmax_lse)
    return results[:2] if return_softmax_lse else results[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, call: Attention, backend: str, extras: Extras, deterministic: bool, with_lse: bool
) -> tuple[Tensor, ...]:
    """The output; and after it the log-sum-exp and the weights, if ``with_lse``."""
    # Only a backward pass can vary from run to run.
    deterministic = deterministic and needs_gradients(q, k, v, *call.offsets, *call.rotary)
    if not (extras.dropout_p or extras.alibi_slopes is not None or deterministic or with_lse):
        return (attention_routes.attend(q, k, v, call, backend).contiguous(),)
    if not torch.compiler.is_compiling():
        require(backend, q.device, q.dtype)
    return explicit_attention.attend(q, k, v, call, extras)
