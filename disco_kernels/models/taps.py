"""Reads the spaces of a model at chosen tokens."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class Readings:
    """Collects one forward pass's activations, layer after layer."""

    def __init__(self, decoder: Any, spaces: Sequence[str]) -> None:
        self._layers = decoder.layers
        self._found: dict[str, list[Tensor]] = {space: [] for space in spaces}
        self.sources = {"attn_in"} if spaces else set()

    def add(self, source: str, activations: Tensor) -> None:
        """q, k and v follow from the attention's input, so only the chosen tokens are projected again."""
        for space, layers in self._found.items():
            attention = self._layers[len(layers)].self_attn
            layers.append(getattr(attention, f"{space}_proj")(activations).unflatten(-1, (-1, attention.head_dim)))

    def stacked(self) -> dict[str, Tensor]:
        """float32 ``[tokens, layers, heads, width]``."""
        return {
            s: torch.stack([y.to(layers[0].device, torch.float32) for y in layers], 1)
            for s, layers in self._found.items()
        }


@contextlib.contextmanager
def tapped(decoder: Any, readings: Readings, at: tuple[Tensor, Tensor]) -> Iterator[None]:
    """Fills ``readings`` from the model's own ``forward``, at the rows and tokens ``at``."""
    with contextlib.ExitStack() as hooks:
        for layer in decoder.layers if readings.sources else ():
            hooks.enter_context(
                layer.input_layernorm.register_forward_hook(lambda _, __, y: readings.add("attn_in", y[at]))
            )
        yield
