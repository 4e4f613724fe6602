"""One open ``steer`` block: its offsets, the rows and tokens they apply to, and the caches it may continue."""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..steering.table import Offsets, OffsetTable
from .cache_stamp import NEVER, Origin, Stamp
from .state import ensure, is_recording

Start = int | Sequence[int] | Tensor | np.ndarray

_STALE_CACHE = (
    "this KV cache was filled under another steering, or none, and continuing it would all but erase the steering. "
    "Fill the cache inside this steer block or, if it is unsteered on purpose (as a learned prefix is), "
    "pass start= its length or more"
)


class Block:
    def __init__(self, offsets: Offsets, start: Start, device: torch.device, dtype: torch.dtype) -> None:
        self.generating: list[int] = []  # the threads inside `generate`, which repeats rows for beams
        self.captured = False
        self.starts = _as_starts(start)
        with torch.inference_mode(False):
            self.start = torch.tensor(self.starts, device=device) if any(self.starts) else None
            self.origin = Origin(device)
        self._check_rows(offsets)
        self.table = OffsetTable(offsets, device, dtype)
        self._describe()

    def write(self, offsets: Offsets) -> None:
        self._check_rows(offsets)
        if self.captured and not self.table.has_room_for(offsets):
            raise ValueError(
                "a CUDA graph has captured this block's table, which cannot grow: "
                "enter the block with every row and space that you will set"
            )
        self.table.write(offsets)
        self._describe()

    def _check_rows(self, offsets: Offsets) -> None:
        if len(self.starts) > 1 and offsets.rows not in (1, len(self.starts)):
            raise ValueError(f"there are {len(self.starts)} starts, but the steering has {offsets.rows} rows")

    def _describe(self) -> None:
        self.rows = max(self.table.offsets.rows, len(self.starts))
        self.learned = self.table.offsets.learned
        digest = hashlib.sha256(self.table.fingerprint + str(self.starts).encode()).digest()
        with torch.inference_mode(False):
            self.origin.digest = torch.tensor(int.from_bytes(digest[:7]), device=self.table.device)
            steers = self.learned or bool(self.table.nonzero_spaces)
            self._steers = torch.tensor(steers, device=self.table.device)
            if steers:
                self.origin.steered_from = torch.tensor(min(self.starts), device=self.table.device)

    def check_batch(self, batch: int, repeats: bool) -> None:
        """With ``repeats``, each row may have become several neighbouring rows."""
        if self.rows > 1 and (batch % self.rows if repeats else batch != self.rows):
            raise ValueError(f"the steering has {self.rows} rows, one for each prompt, but the batch has {batch}")

    def select(
        self, batch: int, token_numbers: Tensor | None, device: torch.device
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """The tables and slots for one forward pass. ``token_numbers`` is needed if there is a ``start``."""
        table, recording, repeats = self.table, is_recording(device), len(self.generating) > 0
        if torch.compiler.is_compiling():
            ensure(
                (table.row_count == 1) | (batch % table.row_count == 0 if repeats else table.row_count == batch),
                "the steering has one row for each prompt, but the batch has another number of rows",
            )
        else:
            self.check_batch(batch, repeats)
            self.captured |= recording
        # A space that is zero now may be set before a recording runs again.
        tables = dict(table.buffers) if recording and not self.learned else self.tables()
        if torch.is_grad_enabled() and not self.learned:  # the backward pass may come after the next write
            tables = {space: buffer.clone() for space, buffer in tables.items()}
        if not recording and self.rows == 1 and self.start is None:
            return tables, None
        slots = (torch.arange(batch, device=device) * table.row_count.to(device) // batch).unsqueeze(1)
        if self.start is not None:
            assert token_numbers is not None
            slots = torch.where(token_numbers >= self.starts_for(batch, device).unsqueeze(1), slots, -1)
        return tables, slots.int()

    def tables(self) -> dict[str, Tensor]:
        """The spaces that are steered now, each ``[layers, slots, heads, width]``."""
        table = self.table
        if self.learned:
            return {space: table.offsets.fold(space, table.device).contiguous() for space in table.buffers}
        return {space: table.buffers[space] for space in table.nonzero_spaces}

    def for_rows(self, rows: np.ndarray) -> "Block":
        """A block that steers a batch of those rows."""
        starts = np.array(self.starts)[rows] if len(self.starts) > 1 else self.starts
        return Block(self.table.offsets.of_rows(rows.tolist()), starts, self.table.device, self.table.dtype)

    def starts_for(self, batch: int, device: torch.device) -> Tensor:
        if self.start is None:
            return torch.zeros(batch, dtype=torch.int64, device=device)
        return self.start.to(device)[torch.arange(batch, device=device) * len(self.start) // batch]

    def check_cache(self, cache: Any, real_tokens: Tensor | None, batch: int) -> None:
        """Refuses a cache whose tokens were not steered as this block would have steered them.

        ``real_tokens`` is the batch's padding mask, if it has one.
        """
        stamp: Stamp | None = getattr(cache, "disco_stamp", None)
        if stamp is not None and stamp.origin.open:
            return
        length = cache.get_seq_length()
        if not isinstance(length, Tensor) and length == 0:
            return
        device = self.table.device
        length = torch.as_tensor(length, device=device)
        held = length
        if real_tokens is not None:
            held = (real_tokens.to(device) & (torch.arange(real_tokens.shape[1], device=device) < length)).sum(1)
        fits = (held <= self.starts_for(batch, device)).all() | ~self._steers
        if stamp is not None:
            fits = fits & (held <= stamp.origin.steered_from.to(device)).all()
            if stamp.is_intact(cache):
                fits = fits | (stamp.digest.to(device) == self.origin.digest)
        ensure(fits, _STALE_CACHE)

    def stamp(self, cache: Any) -> None:
        cache.disco_stamp = Stamp(cache, self.origin)


def offsets_of(block: Block | None) -> Offsets | None:
    """A new object after every change of steering."""
    return None if block is None else block.table.offsets


class RowPlan(NamedTuple):
    """How a block steers some sequences, for code that runs the layers itself."""

    offsets: Offsets | None
    tables: dict[str, Tensor]
    slots: np.ndarray  # for each sequence
    starts: np.ndarray

    @classmethod
    def of(cls, block: Block | None, rows: np.ndarray) -> "RowPlan":
        """``rows`` is each sequence's row in the block, and does not matter where the block has just one."""
        if block is None:
            return cls(None, {}, np.zeros_like(rows), np.zeros_like(rows))
        offsets, starts = block.table.offsets, np.array(block.starts)
        return cls(offsets, block.tables(), rows * (offsets.rows > 1), starts[rows * (len(starts) > 1)])

    def is_current(self, block: Block | None) -> bool:
        return self.offsets is offsets_of(block)

    def slots_of(self, sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.where(positions >= self.starts[sequences], self.slots[sequences], -1)

    def groups(self) -> list[int]:
        """A number for each sequence, the same for those that are steered alike."""
        settings = [None] if self.offsets is None else self.offsets.settings()
        numbers: dict[Any, int] = {}
        keys = zip((settings[slot] for slot in self.slots), self.starts.tolist(), strict=True)
        return [numbers.setdefault(key, len(numbers)) for key in keys]


def _as_starts(start: Start) -> list[int]:
    values = start.tolist() if hasattr(start, "tolist") else start
    try:
        starts = [operator.index(value) for value in (values if isinstance(values, Sequence) else [values])]
    except TypeError as error:
        raise TypeError(f"start must be a whole number or one for each row, not {start!r}") from error
    if not starts or min(starts) < 0 or max(starts) >= NEVER:
        raise ValueError(f"start counts a row's tokens from 0, without its padding; it cannot be {start!r}")
    return starts
