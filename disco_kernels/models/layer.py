"""The decoder layer that every family is patched with, for the spaces that lie outside attention."""

from typing import Any

from torch import Tensor, nn

from ..kernels.reference.linear import is_thin
from . import decoder_hooks
from .families import FAMILIES, Family, cache_in
from .plain import gated_mlp, is_unhooked

OUTER_SPACES = ("post_attn", "mlp_in", "mlp_out", "residual")


class SteeredLayer(nn.Module):
    """Mixed in ahead of a family's own layer class, whose ``forward`` runs unless one of those spaces is in use or
    a CPU has so few tokens that our products are faster."""

    family: Family
    self_attn: Any
    input_layernorm: nn.Module
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        attention, family = self.self_attn, self.family
        current = kwargs.get(decoder_hooks.KEYWORD)
        if current is None and hasattr(attention, "disco_state"):
            mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
            current = decoder_hooks.stand_alone(attention, hidden_states, mask, positions, cache_in(kwargs))
        thin = is_thin(hidden_states) and not args and type(self.mlp) is family.mlp and is_unhooked(self.mlp)
        if current is None or not (thin or current.uses(OUTER_SPACES)):
            return super().forward(hidden_states, *args, **kwargs)
        if args:
            raise TypeError("a steered decoder layer takes everything but its hidden states by keyword")

        position = attention.disco_position
        update, _ = attention(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        stream = current.at("post_attn", position, hidden_states + self._normed(family.after_attention, update))
        x = current.at("mlp_in", position, self._normed(family.before_mlp, stream))
        update = gated_mlp(self.mlp, x) if thin else self.mlp(x)
        update = self._normed(family.after_mlp, current.at("mlp_out", position, update))
        return current.at("residual", position, stream + update)

    def _normed(self, norm: str | None, x: Tensor) -> Tensor:
        return x if norm is None else getattr(self, norm)(x)


# They keep the originals' names, by which accelerate and FSDP know what not to split.
STEERED_LAYERS = {
    family.layer: type(
        family.layer.__name__,
        (SteeredLayer, family.layer),
        {"family": family, "__module__": __name__, "__qualname__": f"Steered{family.layer.__name__}"},
    )
    for family in FAMILIES
}
globals().update({cls.__qualname__: cls for cls in STEERED_LAYERS.values()})  # so that they can be pickled
