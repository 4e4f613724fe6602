"""One open ``steer`` block: its offsets, the rows and tokens they apply to, and the caches it may continue."""

import hashlib
import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..models.decoder import cached_length
from ..steering.table import Offsets, OffsetTable, Strength
from .cache_stamp import NEVER, Origin, Stamp
from .recording import ensure, is_recording

Start = int | Sequence[int] | Tensor | np.ndarray

_FEW_ROWS = 128
_STALE_CACHE = (
    "this KV cache was filled under another steering, or none, and continuing it would all but erase the steering. "
    "Fill the cache inside this steer block or, if it is unsteered on purpose (as a learned prefix is), "
    "pass start= its length or more"
)


class ActiveSteering:
    def __init__(self, offsets: Offsets, start: Start, device: torch.device, dtype: torch.dtype) -> None:
        self.accelerated: nn.Module | None = None  # the model, with any adapter, if `model.generate` takes our loop
        self.captured = False
        self._writing = threading.Lock()
        self.starts = _as_starts(start)
        with torch.inference_mode(False):
            self.start = torch.tensor(self.starts, device=device) if any(self.starts) else None
            self.origin = Origin(device)
        self._check_rows(offsets)
        self.table = OffsetTable(offsets, device, dtype)
        self._describe()
        self._make_room()

    def set(self, strengths: Mapping[str, Strength]) -> None:
        with self._writing:
            table, old = self.table, self.table.offsets
            offsets = Offsets(old.steerings, {**old.strengths, **strengths}, old.geometry)
            self._check_rows(offsets)
            if table.has_room_for(offsets) and (self.captured or offsets.slots == old.slots):
                table.write(offsets)
            elif self.captured:
                raise ValueError(
                    "a CUDA graph has captured this block's table, which cannot grow: enter the block with every row "
                    f"and space that you will set, and above {_FEW_ROWS} rows with as many distinct settings"
                )
            else:  # a pass under way in another thread keeps the old table, in which its slots mean what they did
                self.table = OffsetTable(offsets, table.device, table.dtype, table.capacity)
            self._describe()

    def _make_room(self) -> None:
        """Gives a small batch a slot for each row, since the table cannot grow once a CUDA graph has captured it."""
        cramped = self.table.capacity < self.table.offsets.rows <= _FEW_ROWS
        if cramped and self.table.device.type == "cuda" and not self.captured:
            with self._writing:
                table = self.table
                self.table = OffsetTable(table.offsets, table.device, table.dtype, table.offsets.rows)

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
        """Raises unless the batch fits the steering's rows. With ``repeats``, as for beams, a multiple of them does."""
        if self.rows > 1 and (batch % self.rows if repeats else batch != self.rows):
            raise ValueError(f"the steering has {self.rows} rows, one for each prompt, but the batch has {batch}")

    def select(
        self, batch: int, token_numbers: Tensor | None, device: torch.device, repeats: bool
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """The tables and slots for one forward pass. ``token_numbers`` is needed if there is a ``start``."""
        if not (recording := is_recording(device)):
            self._make_room()
        table = self.table
        if torch.compiler.is_compiling():
            ensure(
                (table.row_count == 1) | (batch % table.row_count == 0 if repeats else table.row_count == batch),
                "the steering has one row for each prompt, but the batch has another number of rows",
            )
        else:
            self.check_batch(batch, repeats)
            self.captured |= recording
        # A space that is zero now may be set before a recording runs again.
        tables = dict(table.buffers) if recording and not self.learned else table.steered()
        if torch.is_grad_enabled() and not self.learned:  # the backward pass may come after the next write
            tables = {space: buffer.clone() for space, buffer in tables.items()}
        if not recording and self.rows == 1 and self.start is None:
            return tables, None
        if recording or table.offsets.rows != batch:
            slots = table.slots.to(device)[torch.arange(batch, device=device) * table.row_count.to(device) // batch]
        else:
            slots = table.slots[:batch].to(device)
        slots = slots.unsqueeze(1)
        if self.start is not None:
            assert token_numbers is not None
            slots = torch.where(token_numbers >= self.starts_for(batch, device).unsqueeze(1), slots, -1)
        return tables, slots.int()

    def tables(self) -> dict[str, Tensor]:
        return self.table.steered()

    def for_rows(self, rows: np.ndarray) -> "ActiveSteering":
        """A new ``ActiveSteering`` for a batch made of those rows."""
        starts = np.array(self.starts)[rows] if len(self.starts) > 1 else self.starts
        return ActiveSteering(self.table.offsets.of_rows(rows.tolist()), starts, self.table.device, self.table.dtype)

    def starts_for(self, batch: int, device: torch.device) -> Tensor:
        if self.start is None:
            return torch.zeros(batch, dtype=torch.int64, device=device)
        return self.start.to(device)[torch.arange(batch, device=device) * len(self.start) // batch]

    def check_cache(self, cache: Any, real_tokens: Tensor | None, batch: int) -> None:
        """Refuses a cache whose tokens were not steered as this block would have steered them.

        ``real_tokens`` is the batch's padding mask, if it has one.
        """
        stamp: Stamp | None = getattr(cache, "disco_stamp", None)
        compiling = torch.compiler.is_compiling()  # then comparing objects would tie the graph to this block
        if stamp is not None and not compiling and stamp.origin is self.origin and stamp.is_intact(cache):
            return
        length = cached_length(cache)
        if not isinstance(length, Tensor) and length == 0:
            return
        device = self.table.device
        length = length.to(device) if isinstance(length, Tensor) else torch.full((), length, device=device)
        held = length
        if real_tokens is not None:
            held = (
                real_tokens.to(device, torch.bool) & (torch.arange(real_tokens.shape[1], device=device) < length)
            ).sum(1)
        fits = (held <= self.starts_for(batch, device)).all() | ~self._steers
        if stamp is not None:
            fits = fits & (held <= stamp.origin.steered_from.to(device)).all()
            if stamp.is_intact(cache):
                fits = fits | (stamp.digest.to(device) == self.origin.digest)
                fits = fits | (stamp.origin.identity.to(device) == self.origin.identity)
        ensure(fits, _STALE_CACHE)

    def stamp(self, cache: Any) -> None:
        cache.disco_stamp = Stamp(cache, self.origin)


def offsets_of(active: ActiveSteering | None) -> Offsets | None:
    """The offsets now in force. Every change makes a new object, so ``is`` tells whether the steering has changed."""
    return None if active is None else active.table.offsets


class RowPlan(NamedTuple):
    """The offset tables, and each sequence's slot and start, for code that runs the layers itself."""

    offsets: Offsets | None
    tables: dict[str, Tensor]
    slots: np.ndarray  # for each sequence
    starts: np.ndarray

    @classmethod
    def of(cls, active: ActiveSteering | None, rows: np.ndarray) -> "RowPlan":
        """The plan for sequences that get those ``rows`` of ``active``. If it has just one row, all get that one."""
        if active is None:
            return cls(None, {}, np.zeros_like(rows), np.zeros_like(rows))
        table, starts = active.table, np.array(active.starts)
        offsets = table.offsets
        slots = np.array(offsets.slots)[rows * (offsets.rows > 1)]
        return cls(offsets, table.steered(), slots, starts[rows * (len(starts) > 1)])

    def is_current(self, active: ActiveSteering | None) -> bool:
        return self.offsets is offsets_of(active)

    def slots_of(self, sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.where(positions >= self.starts[sequences], self.slots[sequences], -1)

    def groups(self) -> list[int]:
        """A number for each sequence, the same for those that are steered alike."""
        numbers: dict[Any, int] = {}
        keys = zip(self.slots.tolist(), self.starts.tolist(), strict=True)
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
