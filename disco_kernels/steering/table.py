"""The offset table that kernels read: strength x mask x vector, with one slot for each distinct setting."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..compat import mark_dynamic
from .spaces import QKV_SPACES, SPACES, Geometry, check_space
from .steering import Steering

Strength = float | Sequence[float] | Tensor


class Offsets:
    """Steerings and their strengths, checked against a model. One of either serves every row."""

    def __init__(
        self, steerings: Sequence[Steering | None], strengths: Mapping[str, Strength], geometry: Geometry
    ) -> None:
        self.steerings = list(steerings)
        self.geometry = geometry
        self._distinct = list(dict.fromkeys(steering for steering in steerings if steering is not None))
        self._held = [space for space in SPACES if any(space in each.vectors for each in self._distinct)]
        # The fused spaces are small and free to apply, so they are kept ready. The others wait until they are named.
        self.spaces = [space for space in self._held if space in QKV_SPACES or space in strengths]
        self.strengths = {space: self._as_strengths(space, value) for space, value in strengths.items()}
        counts = {"steerings": len(self.steerings)}
        counts |= {f"{space} strengths": value.numel() for space, value in self.strengths.items()}
        self.rows = max(counts.values())
        if any(count not in (1, self.rows) for count in counts.values()):
            given = ", ".join(f"{count} {name}" for name, count in counts.items() if count != 1)
            raise ValueError(f"per-row lists must have one length, but there are {given}")
        sources = [*self.strengths.values(), *(v for each in self._distinct for v in each.vectors.values())]
        self.learned = any(tensor.requires_grad for tensor in sources)

    def _as_strengths(self, space: str, value: Strength) -> Tensor:
        check_space(space)
        try:
            learned = isinstance(value, Tensor) and value.requires_grad
            strengths = value if learned else torch.as_tensor(value, dtype=torch.float32, device="cpu").clone()
        except (TypeError, ValueError) as error:
            raise TypeError(f"the {space!r} strength must be a number or one number a row, not {value!r}") from error
        assert isinstance(strengths, Tensor)
        if strengths.ndim > 1 or strengths.numel() == 0:
            raise ValueError(f"the {space!r} strength must be a number or one number a row, not {value!r}")
        if not strengths.isfinite().all():
            raise ValueError(f"the {space!r} strength is not finite (NaN or infinity): {value!r}")
        if self._distinct and space not in self._held and strengths.any():
            raise ValueError(f"a {space!r} strength is set, but the steering has only {', '.join(self._held)} vectors")
        return strengths

    def of_rows(self, rows: list[int]) -> "Offsets":
        steerings = [self.steerings[row] for row in rows] if len(self.steerings) > 1 else self.steerings
        present = {space for steering in steerings if steering for space in steering.vectors}
        strengths = {
            s: value[rows] if value.numel() > 1 else value for s, value in self.strengths.items() if s in present
        }
        return Offsets(steerings, strengths, self.geometry)

    @functools.cached_property
    def slots(self) -> list[int]:
        """For each row, its place in the table. Rows share one if they have the same steering and strengths."""
        if any(value.requires_grad and value.numel() > 1 for value in self.strengths.values()):
            return list(range(self.rows))  # each has a gradient of its own
        columns = [value.expand(self.rows).tolist() for value in self.strengths.values()]
        settings = zip(self.steerings * (self.rows // len(self.steerings)), *columns, strict=True)
        numbers: dict[tuple[object, ...], int] = {}
        return [numbers.setdefault(setting, len(numbers)) for setting in settings]

    @functools.cached_property
    def slot_rows(self) -> list[int]:
        """For each slot, a row that uses it."""
        return list({slot: row for row, slot in enumerate(self.slots)}.values())

    def fold(self, space: str, device: torch.device) -> Tensor:
        """One space's offsets, float32 ``[layers, slots, heads, width]``."""
        zero = torch.zeros(self.geometry.shape(space), device=device)
        masked: dict[Steering | None, Tensor] = {}
        for steering in self._distinct:
            if space in steering.vectors:
                vectors = steering.vectors[space].to(device, torch.float32)
                mask = steering.masks.get(space)
                masked[steering] = vectors if mask is None else vectors * mask.to(device)[..., None]
        steerings = [self.steerings[row] for row in self.slot_rows] if len(self.steerings) > 1 else self.steerings
        stacked = torch.stack([masked.get(steering, zero) for steering in steerings], dim=1)
        strengths = self.strengths.get(space, torch.zeros(())).expand(self.rows)
        strengths = (strengths if len(self.slot_rows) == self.rows else strengths[self.slot_rows]).to(
            device, torch.float32
        )
        return stacked * strengths[:, None, None]


def stored_strengths(steerings: Sequence[Steering | None]) -> dict[str, Strength]:
    """The strengths that each row's steering carries."""
    if any(steering is not None and not steering.strengths for steering in steerings):
        raise ValueError("no strength was named and the steering stores none: pass one, such as q=3.0 or v=0.5")
    rows = [steering.strengths if steering else {} for steering in steerings]
    return {space: [row.get(space, 0.0) for row in rows] for space in SPACES if any(space in row for row in rows)}


class OffsetTable:
    """Folded offsets in buffers that are rewritten in place, so that compiled and captured code sees each change."""

    def __init__(self, offsets: Offsets, device: torch.device, dtype: torch.dtype, capacity: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        # torch.compile specialises on a size of 1, and would then recompile for a larger table.
        self.capacity = max(capacity, len(offsets.slot_rows), 2)
        shapes = {space: offsets.geometry.shape(space) for space in offsets.spaces}
        with torch.inference_mode(False):
            self.buffers = {
                space: torch.zeros(layers, self.capacity, heads, width, dtype=torch.float32, device=device)
                for space, (layers, heads, width) in shapes.items()
            }
            self.slots = torch.zeros(max(offsets.rows, self.capacity), dtype=torch.int64, device=device)
            self.row_count = torch.zeros((), dtype=torch.int32, device=device)
        for buffer in self.buffers.values():
            mark_dynamic(buffer, 1)
        mark_dynamic(self.slots, 0)
        self.write(offsets)

    def write(self, offsets: Offsets) -> None:
        """Replaces the contents with offsets that it has room for, or raises and leaves them as they were."""
        with torch.inference_mode(False), torch.no_grad():
            folded = {space: offsets.fold(space, self.device) for space in offsets.spaces}
            peaks = {space: float(table.abs().max()) for space, table in folded.items()}
            for space, peak in peaks.items():
                if not peak <= torch.finfo(self.dtype).max:
                    raise ValueError(f"the {space!r} offsets reach {peak:.3g}, which is not finite in {self.dtype}")
            for space, table in folded.items():
                self.buffers[space][:, : table.shape[1]] = table
            self.slots[: offsets.rows] = torch.tensor(offsets.slots, device="cpu")
            self.row_count.fill_(offsets.rows)
        self.offsets = offsets
        self.nonzero_spaces = [space for space, peak in peaks.items() if peak > 0]
        self.fingerprint = b"".join(
            space.encode() + _fingerprint(folded[space], offsets.slots) for space in self.nonzero_spaces
        )

    def steered(self) -> dict[str, Tensor]:
        """The spaces that are steered now, each ``[layers, slots, heads, width]``."""
        if self.offsets.learned:
            return {space: self.offsets.fold(space, self.device).contiguous() for space in self.buffers}
        return {space: self.buffers[space] for space in self.nonzero_spaces}

    def has_room_for(self, offsets: Offsets) -> bool:
        fits = offsets.rows <= len(self.slots) and len(offsets.slot_rows) <= self.capacity
        return fits and set(offsets.spaces) <= set(self.buffers)


def _fingerprint(table: Tensor, slots: list[int]) -> bytes:
    """A few bytes that tell tables apart, without bringing a large one to the host."""
    flat = table.flatten(2)
    probe = torch.arange(1, flat.shape[2] + 1, device=table.device, dtype=torch.float32).sin()
    return (flat * probe).sum(-1).cpu()[:, slots].numpy().tobytes()
