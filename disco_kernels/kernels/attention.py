"""The arguments that every implementation of attention takes. Tensors are ``[batch, tokens, heads, head_dim]``."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cards import is_aligned
from .tiles import Case

MAX_SPLITS = 128
# Queries times the group's heads, beyond which a prefill tile is the better fit. Packed queries get one sooner, since
# it takes their whole group and their keys are never split.
_MOST_DECODE_ROWS, _MOST_PACKED_DECODE_ROWS = 64, 16


class Scoring(NamedTuple):
    """How a query weighs keys. A sequence's last query lines up with the last key that it uses."""

    scale: float
    softcap: float = 0.0  # 0 is none
    left: int = -1  # how many keys before its own a query sees; -1 is all
    right: int = -1  # and after it; 0 is causal


class Layout(NamedTuple):
    """Where each sequence's queries and keys are, in memory linear in the tokens. Indices are int32 or int64."""

    context_lens: Tensor | None = None  # [1 or sequences]: the keys in use; what lies beyond them may be garbage
    first_key: Tensor | None = None  # [1 or sequences, 1 or queries]: earlier keys are padding, or another text's
    key_mask: Tensor | None = None  # bool [sequences, keys]: false for a key that no query sees
    first_gap: Tensor | None = None  # [sequences]: a hint that the mask is true from first_key up to here
    cu_seqlens_q: Tensor | None = None  # [sequences + 1], if the queries are packed into one batch row
    cu_seqlens_k: Tensor | None = None  # the same for keys; with a block table only their differences count
    block_table: Tensor | None = None  # [sequences, pages]: k and v are then [pages, page size, heads, head_dim]
    cache_rows: Tensor | None = None  # [sequences]: each one's batch row in k and v
    addresses: Tensor | None = None  # as in the QKV op's outputs: where paged k and v are. Only Triton takes it
    max_seqlen_q: int = 0  # the most queries in one sequence, if they are packed
    max_seqlen_k: int = 0  # the most keys in one sequence, if known to be fewer than k and v could hold
    splits: int = 0  # how many programs share one sequence's keys; 0 leaves it to the kernel
    # [tiles, 2], for packed queries: a sequence, and which `tile_rows` of its queries times the group's heads. With it,
    # Triton launches a program for each and none that is empty.
    tile_list: Tensor | None = None
    tile_rows: int = 0

    def to(self, device: torch.device) -> "Layout":
        return Layout._make([value.to(device) if isinstance(value, Tensor) else value for value in self])

    @property
    def is_ragged(self) -> bool:
        """Whether k and v hold anything but the sequences' own keys, row by row."""
        indirect = self.cu_seqlens_q is not None or self.block_table is not None or self.cache_rows is not None
        return indirect or self.context_lens is not None

    def capacity(self, k: Tensor) -> int:
        """The keys that a row of ``k``, or of the block table, has room for."""
        return k.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def sizes(self, q: Tensor, k: Tensor) -> tuple[int, int, int]:
        """The number of sequences, and the most queries and keys that one can have."""
        keys = min(self.capacity(k), self.max_seqlen_k) if self.max_seqlen_k else self.capacity(k)
        if self.cu_seqlens_q is None:
            return q.shape[0], q.shape[1], keys
        return self.cu_seqlens_q.shape[0] - 1, min(self.max_seqlen_q, q.shape[1]), keys


def case_of(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Case:
    (sequences, queries, _), group = layout.sizes(q, k), q.shape[2] // k.shape[2]
    packed = layout.cu_seqlens_q is not None
    most = _MOST_PACKED_DECODE_ROWS if packed else _MOST_DECODE_ROWS
    kernel = "decode" if queries == 1 or queries * group <= most else "prefill"
    typical = -(-q.shape[1] * group // sequences) if packed else queries * group
    rows = typical if packed or kernel == "decode" else queries
    page = 0 if layout.block_table is None else k.shape[1]
    aligned = layout.addresses is None and is_aligned(k) and is_aligned(v)
    return Case(kernel, 8 * q.element_size(), rows, q.shape[3], aligned=aligned, page=page)


def unit_stride(tensor: Any) -> Any:
    """A tensor, or None, as kernels index it: with neighbouring elements along its last dimension."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def count_stride(layout: Layout) -> int:
    """The stride of ``context_lens``, or 0 where one length serves all sequences."""
    return 0 if layout.context_lens is None or layout.context_lens.shape[0] == 1 else layout.context_lens.stride(0)


class Rotary(NamedTuple):
    """FlashAttention's rotary tables, ``[positions, rotary_dim // 2]``. Later coordinates are not rotated."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False  # coordinate 2j is paired with 2j + 1, not j with j + rotary_dim / 2
    position: Tensor | None = None  # [sequences]: one position for all of a sequence's queries, not their own keys'


class HeadOffsets(NamedTuple):
    """Steering that attention applies itself: to each query as it is loaded, and to each output once."""

    q: Tensor | None = None  # [1 or sequences, heads, head_dim]
    v: Tensor | None = None  # [1 or sequences, kv_heads, head_dim]
    q_mask: Tensor | None = None  # bool [1 or sequences, heads]
    v_mask: Tensor | None = None


class Attention(NamedTuple):
    scoring: Scoring
    layout: Layout = Layout()
    offsets: HeadOffsets = HeadOffsets()
    rotary: Rotary = Rotary()  # rotates the query offset

    @property
    def is_steered(self) -> bool:
        return self.offsets.q is not None or self.offsets.v is not None
