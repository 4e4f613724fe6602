"""The decoder layer of every family: written once, for Transformers' own calls and for the packed decoder."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .attention import SteeredAttention
from .families import FAMILIES, Family, cache_in, family_of
from .forward_pass import KEYWORD, ForwardPass
from .plain import is_original
from .stand_ins import StandIns

OUTER_SPACES = ("post_attn", "mlp_in", "mlp_out", "residual")


class SteeredLayer(nn.Module):
    """Mixed in ahead of a family's own layer class, whose modules it uses."""

    family: Family

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        parts: Any = self._modules
        attention, current = parts["self_attn"], kwargs.get(KEYWORD)
        if current is None:
            mask = kwargs.get("attention_mask")
            current = SteeredAttention.pass_alone(attention, hidden_states, mask, cache_in(kwargs), kwargs)
        if current is None:  # not `super()`: another thread may just have unpatched the model
            return family_of(self).layer.forward(self, hidden_states, *args, **kwargs)
        stock = self.family.layer
        if args or not is_original(stock, stock.forward):
            if current.uses(OUTER_SPACES):
                if args:
                    raise TypeError("a steered decoder layer takes everything but its hidden states by keyword")
                raise ValueError(f"{', '.join(OUTER_SPACES)} cannot be reached: the layers' forward has been replaced")
            return super().forward(hidden_states, *args, **kwargs)

        def attend(stream: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            return stream, attention(hidden_states=x, **kwargs)[0]

        stand_ins = attention.stand_ins()
        x = stand_ins.normed(parts["input_layernorm"], hidden_states)
        return self.run(hidden_states, x, attend, None, current, stand_ins)[0]

    def run(
        self,
        stream: Tensor,
        x: Tensor,
        attend: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        next_norm: nn.Module | None,
        current: ForwardPass,
        stand_ins: StandIns,
    ) -> tuple[Tensor, Tensor]:
        """From the stream and its norm ``x`` to the next layer's. Each sum is one kernel with the norm after it.

        ``attend`` takes both, and returns the stream of the tokens that go on, and attention's output for them.
        """
        parts: Any = self._modules
        family, position = self.family, parts["self_attn"].disco_position
        stream, update = attend(stream, x)
        stream = current.steer("post_attn", position, stream)  # ahead of the sum, which then feeds the norm directly
        stream, x = current.add_norm(
            stand_ins, stream, update, parts.get(family.after_attention), parts[family.before_mlp]
        )
        current.read("post_attn", stream)
        update = current.at("mlp_out", position, stand_ins.mlp(parts["mlp"], current.at("mlp_in", position, x)))
        stream = current.steer("residual", position, stream)
        stream, x = current.add_norm(stand_ins, stream, update, parts.get(family.after_mlp), next_norm)
        return current.read("residual", stream), x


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
