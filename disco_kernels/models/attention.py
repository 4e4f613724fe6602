"""The attention module that every family is patched with."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..kernels.attention import Attention, Layout, Scoring
from ..kernels.reference import dense_attention as reference
from ..ops import attention_routes
from . import decoder_hooks
from .families import CACHE_ARGUMENT, FAMILIES, is_causal
from .forward_pass import ForwardPass
from .key_layout import Keys, keys_by_layer
from .plain import call_linear
from .projection import SteeredProjection


class SteeredAttention(SteeredProjection):
    """Mixed in ahead of a family's own attention class, whose parameters and settings it uses."""

    disco_position: int
    config: Any
    layer_idx: int
    head_dim: int
    scaling: float
    attention_dropout: float
    o_proj: nn.Linear

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop(CACHE_ARGUMENT, past_key_values)
        batch, tokens, _ = hidden_states.shape
        device, position = hidden_states.device, self.disco_position
        current = kwargs.pop(decoder_hooks.KEYWORD, None)
        if current is not None:
            keys = current.keys[position] if current.keys and decoder_hooks.is_placeholder(attention_mask) else None
        else:
            current, keys = self._stand_alone(hidden_states, attention_mask, cache, kwargs)

        x = current.at("attn_in", position, hidden_states)
        q, k, v = self.project(x, current.epilogue(position, self.head_dim, *position_embeddings, device))
        if cache is not None:
            extra = {"kwargs": kwargs} if CACHE_ARGUMENT == "cache" else {}
            k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx, **extra)
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        out, weights = self._attend(q, k, v, keys, attention_mask, kwargs)
        heads = current.at("head_out", position, out.reshape(batch, tokens, -1))
        return current.at("attn_out", position, call_linear(self.o_proj, heads)), weights

    def _stand_alone(self, x: Tensor, mask: Any, cache: Any, kwargs: dict[str, Any]) -> tuple[ForwardPass, Keys | None]:
        """For a call that did not come through the decoder's hook."""
        current = decoder_hooks.stand_alone(self, x, mask, kwargs.get("position_ids"), cache)
        if mask is not None or not self._is_causal(kwargs) or not decoder_hooks.replaces_attention(self.config):
            return current, None
        return current, keys_by_layer(cache, [self.layer_idx], x.shape[1], None, x.device, self.disco_state.backend)[0]

    def _is_causal(self, kwargs: dict[str, Any]) -> bool:
        return is_causal(self.config) if kwargs.get("is_causal") is None else bool(kwargs["is_causal"])

    def _setting(self, name: str | None) -> Any:
        return name and getattr(self if hasattr(self, name) else self.config, name)

    def scoring(self) -> Scoring:
        softcap, window = self._setting(self.family.softcap), self._setting(self.family.window)
        return Scoring(self.scaling, softcap or 0.0, window - 1 if window else -1, 0)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, keys: Keys | None, mask: Any, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        scoring = self.scoring()
        dropout = self.attention_dropout if self.training else 0.0
        needs_matrix = dropout > 0 or kwargs.get("output_attentions", self.config.output_attentions)
        cache_length = k.shape[1]
        if k.dtype != q.dtype:
            k, v = k.to(q.dtype), v.to(q.dtype)
        if keys is None and mask is None and self.config._attn_implementation == "sdpa" and self._is_causal(kwargs):
            keys = Keys(q.shape[1] if q.shape[1] > 1 else None, Layout())  # to SDPA, no mask is a top-left causal one
        if keys is not None:
            layout = keys.layout.to(q.device)
            if keys.keep is not None:
                k, v = k[:, : keys.keep], v[:, : keys.keep]
            if not needs_matrix:
                return attention_routes.attend(
                    q, k, v, Attention(scoring, layout), self.disco_state.attention_backend
                ), None
            mask = reference.visible(scoring, layout, q.shape[1], k.shape[1], q.device)
        elif not decoder_hooks.replaces_attention(self.config) or not _is_dense(mask, self.config):
            return self._attend_as_configured(q, k, v, mask, scoring, dropout, kwargs)
        elif not needs_matrix:
            return reference.attend_masked(q, k, v, scoring, mask), None
        matrix = F.dropout(reference.weights(q, k, scoring, mask), dropout)
        return reference.weigh(matrix, v), F.pad(matrix.to(q.dtype), (0, cache_length - k.shape[1]))

    def _attend_as_configured(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, scoring: Scoring, dropout: float, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, self.family.eager)
        if self.family.softcap:
            kwargs["softcap"] = scoring.softcap or None
        if self.family.window:
            kwargs["sliding_window"] = self._setting(self.family.window)
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out, weights = function(self, q, k, v, mask, dropout=dropout, scaling=scoring.scale, **kwargs)
        return out, weights


def _is_dense(mask: Any, config: Any) -> bool:
    """Whether the mask alone says which keys are seen."""
    if mask is None:
        return "flash" not in (config._attn_implementation or "")
    return isinstance(mask, Tensor) and mask.ndim == 4


# Subclasses of the originals, because Transformers finds attention modules with isinstance.
STEERED_CLASSES = {
    family.attention: type(
        f"Steered{family.attention.__name__}",
        (SteeredAttention, family.attention),
        {"family": family, "__module__": __name__},
    )
    for family in FAMILIES
}
globals().update({cls.__name__: cls for cls in STEERED_CLASSES.values()})  # so that they can be pickled
