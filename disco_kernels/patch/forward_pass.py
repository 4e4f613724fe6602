"""What is worked out once for a forward pass and read by every layer: offsets, slots and the layout of the keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.qkv import Epilogue
from ..models.sharding import own_heads
from ..ops.layer import add_offset
from ..steering.spaces import LAYER_SPACES
from .activations import ActivationRecorder
from .key_layout import Keys
from .layer_ops import LayerOps

KEYWORD = "disco_pass"  # the keyword under which the decoder hands the pass to its layers


@dataclass(eq=False)
class ForwardPass:
    tables: Mapping[str, Any]  # for each space, a table for each layer
    slots: Tensor | None
    keys: list[Keys] | None = None  # for each layer; None where only the mask can say which keys are seen
    recorder: ActivationRecorder | None = None
    mesh: Any = None  # as in PatchState
    backend: str = "auto"
    _views: dict[str, tuple[Tensor, ...]] = field(default_factory=dict)
    _angles: tuple[Tensor, Tensor, Tensor, Tensor] | None = None

    def uses(self, spaces: tuple[str, ...]) -> bool:
        return any(space in self.tables or (self.recorder and space in self.recorder.sources) for space in spaces)

    def steer(self, space: str, layer: int, x: Tensor) -> Tensor:
        """``x [batch, tokens, width]`` with a space's offsets added."""
        if space not in self.tables:
            return x
        slots = None if self.slots is None else self.slots.to(x.device)
        return add_offset(x, self._table(space, layer, x.device), slots, self.backend)

    def read(self, space: str, x: Tensor) -> Tensor:
        if self.recorder is not None and space in self.recorder.sources:
            self.recorder.add(space, x)
        return x

    def at(self, space: str, layer: int, x: Tensor) -> Tensor:
        """``x`` with a space's offsets added, and recorded if that space is being read."""
        if space in self.tables:
            x = self.steer(space, layer, x)
        return x if self.recorder is None else self.read(space, x)

    def add_norm(
        self, layer_ops: LayerOps, stream: Tensor, update: Tensor, before: Any, after: Any
    ) -> tuple[Tensor, Tensor]:
        """The stream plus ``before(update)``, and ``after`` of that sum. The caller may still hold the old stream."""
        stream = stream + layer_ops.normed(before, update)
        return stream, layer_ops.normed(after, stream)

    def _table(self, space: str, layer: int, device: torch.device) -> Tensor:
        tables = self.tables[space]
        if not (torch.compiler.is_compiling() or tables.requires_grad):  # all layers' views cost as much as a few
            tables = self._views.get(space) or self._views.setdefault(space, tables.unbind())
        table = tables[layer]
        table = table if table.device == device else table.to(device)
        return table if self.mesh is None or space in LAYER_SPACES else own_heads(table, self.mesh, 1)

    def epilogue(self, layer: int, head_dim: int, cos: Tensor, sin: Tensor, device: torch.device) -> Epilogue:
        q, k, v = [self._table(space, layer, device) if space in self.tables else None for space in "qkv"]
        slots = None if self.slots is None else self.slots.to(device)
        return Epilogue(head_dim, *self._halves(cos, sin, head_dim // 2), (q, k, v), slots)

    def _halves(self, cos: Tensor, sin: Tensor, half: int) -> tuple[Tensor, Tensor]:
        """The first half of ``cos`` and ``sin``, which Transformers repeats. The views are kept for the next layer."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling():  # a layer may be run again, in another graph
            return cos.narrow(-1, 0, half), sin.narrow(-1, 0, half)
        if self._angles is None or self._angles[0] is not cos or self._angles[1] is not sin:
            self._angles = cos, sin, cos.narrow(-1, 0, half), sin.narrow(-1, 0, half)
        return self._angles[2:]
