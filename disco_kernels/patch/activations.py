"""Reads the spaces of a model at chosen tokens."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import has_hooks
from ..models.anatomy import anatomy_of
from ..models.decoder import Decoder
from ..models.families import family_of
from ..models.hooks import ThreadHook, activations_in, register
from ..models.sharding import all_heads
from ..models.stock import is_stock_linear
from ..ops.layer import linear
from ..steering.spaces import LAYER_SPACES, QKV_SPACES


class ActivationRecorder:
    """Collects one forward pass's activations, layer after layer."""

    def __init__(self, decoder: Decoder, spaces: Sequence[str], at: tuple[Tensor, Tensor] | None = None) -> None:
        """``at`` picks rows and tokens, for a pass that hands over all of them."""
        self._decoder, self._at, self._geometry = decoder, at, decoder.disco_state.geometry
        self._mesh = decoder.disco_state.mesh
        self.found: dict[str, list[Any]] = {space: [] for space in spaces}
        self._watched: set[nn.Module] = set()
        self.sources = {"attn_in" if space in QKV_SPACES else space for space in spaces}

    def add(self, source: str, activations: Tensor) -> None:
        """Records the next layer's activations. q, k and v come from projecting ``attn_in`` at the chosen tokens."""
        chosen = self._chosen(activations)
        for space, layers in self.found.items():
            if space == source:
                layers.append(chosen)
            elif space in QKV_SPACES and source == "attn_in":
                attention = self._decoder.layers[len(layers)].self_attn
                projection, columns = attention.family.projection(attention, space)
                layers.append(None if projection in self._watched else self._project(projection, chosen)[..., columns])

    def _chosen(self, activations: Tensor) -> Tensor:
        return activations.clone() if self._at is None else activations[self._at]

    def _project(self, projection: Any, x: Tensor) -> Tensor:
        if is_stock_linear(projection, x):
            return linear(x, projection.weight, projection.bias, self._decoder.disco_state.backend)
        return projection(x[None])[0]  # a wrapper may expect a batch

    @contextlib.contextmanager
    def after_hooks(self) -> Iterator[None]:
        """Where a hook of the user's may change a space after we have read it, reads it again behind that hook."""
        with contextlib.ExitStack() as hooks:
            for space, index, module, is_input, *columns in self._borders():
                if space in self.found and has_hooks(module):
                    self._watched.add(module)
                    see = functools.partial(self._read_again, space, index, columns[0] if columns else slice(None))
                    hooks.enter_context(register(module, is_input, ThreadHook(see)))
            yield

    def _borders(self) -> Iterator[tuple[Any, ...]]:
        """Each space of each layer, with a module whose input or output it is, and for a projection its columns."""
        layers = list(self._decoder.layers)
        for index, (layer, following) in enumerate(zip(layers, [*layers[1:], self._decoder.norm], strict=True)):
            attention = layer.self_attn
            if "disco_hooks" not in attention.__dict__:  # those would add the offsets first
                for space in QKV_SPACES:
                    projection, columns = attention.family.projection(attention, space)
                    yield space, index, projection, False, columns
            yield "head_out", index, attention.o_proj, True
            yield "attn_out", index, attention, False
            yield "mlp_in", index, layer.mlp, True
            yield "residual", index, layer, False
            yield "residual", index, following, True

    def _read_again(self, space: str, index: int, columns: slice, *arguments: Any) -> None:
        self.found[space][index] = self._chosen(activations_in(*arguments))[..., columns]

    def stacked(self) -> dict[str, Tensor]:
        """The recorded activations of each space, as float32 ``[tokens, layers, heads, width]``."""
        stacks = {s: torch.stack([y.to(ys[0].device, torch.float32) for y in ys], 1) for s, ys in self.found.items()}
        stacks = {s: stack if s in LAYER_SPACES else all_heads(stack, self._mesh, 2) for s, stack in stacks.items()}
        return {space: stack.view(len(stack), *self._geometry.shape(space)) for space, stack in stacks.items()}


def heads_in_model(decoder: Decoder, space: str) -> Tensor:
    """Which heads exist, as bool ``[layers, heads]``. A hybrid model's layers may have fewer, or none."""
    layers, heads, _ = decoder.disco_state.geometry.shape(space)
    if not decoder.disco_state.why_general:
        return torch.ones(layers, heads, dtype=torch.bool, device="cpu")
    counts = [site.heads if site else 0 for site in anatomy_of(decoder).sites[space]]
    return torch.arange(heads, device="cpu") < torch.tensor(counts, device="cpu")[:, None]


def projects_linearly(decoder: Decoder, space: str) -> bool:
    """Whether a mean in this space is the projection of the attention input's mean."""
    if space not in QKV_SPACES or decoder.disco_state.why_general or family_of(decoder).fused_projections:
        return False
    return all(
        is_stock_linear(getattr(layer.self_attn, f"{space}_proj"), layer.post_attention_layernorm.weight)
        for layer in decoder.layers
    )


@torch.no_grad()
def projected_means(decoder: Decoder, space: str, means: Tensor) -> Tensor:
    """The paper's equation 24, for two classes' float64 ``[2, layers, 1, hidden]`` means of ``attn_in``."""
    layers = []
    for layer, (positive, negative) in zip(decoder.layers, means[:, :, 0].transpose(0, 1), strict=True):
        projection = getattr(layer.self_attn, f"{space}_proj")
        weight, bias = projection.weight.float(), 0.0 if projection.bias is None else projection.bias.cpu().double()
        # The difference is projected on its own: it can be far smaller than either mean.
        base, difference = (torch.stack([negative, positive - negative]).to(weight) @ weight.T).cpu().double()
        layers.append(torch.stack([base + difference, base]) + bias)
    return torch.stack(layers, 1).view(2, *decoder.disco_state.geometry.shape(space))
