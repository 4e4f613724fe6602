"""What is worked out once for a forward pass and read by every layer: offsets, slots and the layout of the keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.qkv import Epilogue
from ..kernels.reference.qkv import add_offset, looked_up
from ..steering.spaces import LAYER_SPACES
from .key_layout import Keys
from .sharding import own_heads
from .state import PatchState
from .taps import Readings

_FEW_SLOTS = 256


@dataclass(eq=False)
class ForwardPass:
    tables: Mapping[str, Any]  # for each space, a table for each layer
    slots: Tensor | None
    keys: list[Keys] | None = None  # for each layer; None where only the mask can say which keys are seen
    readings: Readings | None = None
    mesh: Any = None  # as in PatchState

    @classmethod
    def of(cls, state: PatchState, tables: Mapping[str, Tensor], slots: Tensor | None) -> "ForwardPass":
        """Where PyTorch does the steering, each call costs more than its sums, so all layers are looked up at once."""
        plain = state.backend == "torch" or (state.backend == "auto" and not torch.cuda.is_available())
        many = slots is not None and slots.numel() > _FEW_SLOTS
        if torch.compiler.is_compiling() or not plain or many or state.mesh is not None:
            return cls(tables, slots, mesh=state.mesh)
        if slots is not None:
            return cls({space: looked_up(table, slots.to(table.device)) for space, table in tables.items()}, None)
        return cls({space: _first_slots(state, space, table) for space, table in tables.items()}, None)

    def uses(self, spaces: tuple[str, ...]) -> bool:
        return any(space in self.tables or (self.readings and space in self.readings.sources) for space in spaces)

    def at(self, space: str, layer: int, x: Tensor) -> Tensor:
        """``x [batch, tokens, width]`` as it leaves a space that is steered by plain addition."""
        if space in self.tables:
            x = add_offset(
                x, self._table(space, layer, x.device), None if self.slots is None else self.slots.to(x.device)
            )
        if self.readings is not None and space in self.readings.sources:
            self.readings.add(space, x)
        return x

    def _table(self, space: str, layer: int, device: torch.device) -> Tensor:
        table = self.tables[space][layer]
        table = table if table.device == device else table.to(device)
        return table if self.mesh is None or space in LAYER_SPACES else own_heads(table, self.mesh, 1)

    def epilogue(self, layer: int, head_dim: int, cos: Tensor, sin: Tensor, device: torch.device) -> Epilogue:
        q, k, v = [self._table(space, layer, device) if space in self.tables else None for space in "qkv"]
        slots = None if self.slots is None else self.slots.to(device)
        return Epilogue(head_dim, cos.narrow(-1, 0, head_dim // 2), sin.narrow(-1, 0, head_dim // 2), (q, k, v), slots)


def _first_slots(state: PatchState, space: str, table: Tensor) -> tuple[Tensor, ...]:
    """Views follow their buffer's contents, so a block keeps them for as long as it keeps the buffer."""
    kept = {} if state.block is None or torch.is_grad_enabled() else state.block.views
    if space not in kept or kept[space][0] is not table:
        kept[space] = table, looked_up(table, None)
    return kept[space][1]
