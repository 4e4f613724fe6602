"""Reads the spaces of a model at chosen tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..steering.spaces import LAYER_SPACES, QKV_SPACES
from .plain import is_plain_linear
from .sharding import all_heads


class Readings:
    """Collects one forward pass's activations, layer after layer."""

    def __init__(self, decoder: Any, spaces: Sequence[str], at: tuple[Tensor, Tensor] | None = None) -> None:
        """``at`` picks rows and tokens, for a pass that hands over all of them."""
        self._layers, self._at, self._geometry = decoder.layers, at, decoder.disco_state.geometry
        self._mesh = decoder.disco_state.mesh
        self._found: dict[str, list[Tensor]] = {space: [] for space in spaces}
        self.sources = {"attn_in" if space in QKV_SPACES else space for space in spaces}

    def add(self, source: str, activations: Tensor) -> None:
        """q, k and v follow from the attention's input, so only the chosen tokens are projected again."""
        chosen = activations.clone() if self._at is None else activations[self._at]
        for space, layers in self._found.items():
            if space == source:
                layers.append(chosen)
            elif space in QKV_SPACES and source == "attn_in":
                projection = getattr(self._layers[len(layers)].self_attn, f"{space}_proj")
                layers.append(projection(chosen[None])[0])  # a hook on it expects a batch

    def stacked(self) -> dict[str, Tensor]:
        """float32 ``[tokens, layers, heads, width]``."""
        stacks = {s: torch.stack([y.to(ys[0].device, torch.float32) for y in ys], 1) for s, ys in self._found.items()}
        stacks = {s: stack if s in LAYER_SPACES else all_heads(stack, self._mesh, 2) for s, stack in stacks.items()}
        return {space: stack.view(len(stack), *self._geometry.shape(space)) for space, stack in stacks.items()}


def projects_linearly(decoder: Any, space: str) -> bool:
    """Whether a mean in this space is the projection of the attention input's mean."""
    return space in QKV_SPACES and all(
        is_plain_linear(getattr(layer.self_attn, f"{space}_proj"), layer.input_layernorm.weight)
        for layer in decoder.layers
    )


@torch.no_grad()
def projected_means(decoder: Any, space: str, means: Tensor) -> Tensor:
    """The paper's equation 24, for two classes' float64 ``[2, layers, 1, hidden]`` means of ``attn_in``."""
    layers = []
    for layer, (positive, negative) in zip(decoder.layers, means[:, :, 0].transpose(0, 1), strict=True):
        projection = getattr(layer.self_attn, f"{space}_proj")
        weight, bias = projection.weight.float(), 0.0 if projection.bias is None else projection.bias.cpu().double()
        # The difference is projected on its own: it can be far smaller than either mean.
        base, difference = (torch.stack([negative, positive - negative]).to(weight) @ weight.T).cpu().double()
        layers.append(torch.stack([base + difference, base]) + bias)
    return torch.stack(layers, 1).view(2, *decoder.disco_state.geometry.shape(space))
