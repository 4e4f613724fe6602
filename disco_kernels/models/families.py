"""The supported model families, and how to find one inside whatever the user holds."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.llama import modeling_llama as llama

from ..steering import Geometry

# Transformers renamed this argument within the supported range.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(llama.LlamaAttention.forward).parameters else "past_key_values"


@dataclass(frozen=True)
class Family:
    """Transformers' classes for a family, and the attributes in which they keep their parts and settings."""

    name: str
    causal_lm: Any
    decoder: Any
    layer: Any
    attention: type[nn.Module]
    eager: Callable[..., Any]
    mlp: Any
    norm: Any
    epsilon: str  # of a norm
    norm_shift: float = 0.0  # added to a norm's weight
    after_attention: str | None = None  # a layer's norms, besides input_layernorm
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    softcap: str | None = None  # of an attention module
    window: str | None = None
    final_softcap: str | None = None  # of the configuration


def _family(name: str, module: Any, prefix: str, **settings: Any) -> Family:
    suffixes = {
        "causal_lm": "ForCausalLM", "decoder": "Model", "layer": "DecoderLayer", "attention": "Attention", "mlp": "MLP",
        "norm": "RMSNorm",
    }  # fmt: skip
    classes = {role: getattr(module, prefix + suffix) for role, suffix in suffixes.items()}
    return Family(name, eager=module.eager_attention_forward, **classes, **settings)


FAMILIES = (
    _family("LLaMA", llama, "Llama", epsilon="variance_epsilon"),
    _family(
        "Gemma 2", gemma2, "Gemma2", epsilon="eps", norm_shift=1.0, after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm", after_mlp="post_feedforward_layernorm",
        softcap="attn_logit_softcapping", window="sliding_window", final_softcap="final_logit_softcapping",
    ),
)  # fmt: skip


def find_decoder(model: nn.Module) -> tuple[Any, Family]:
    """The stack of decoder layers, under any head, adapter or ``torch.compile`` wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a Transformers model, not {type(model).__name__}")
    found = [
        (module, family) for module in model.modules() for family in FAMILIES if isinstance(module, family.decoder)
    ]
    if not found:
        supported = ", ".join(family.name for family in FAMILIES)
        raise ValueError(f"{type(model).__name__} is not supported; the supported model families are {supported}")
    if len(found) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} language models; pass the one to steer")
    return found[0]


def find_causal_lm(model: nn.Module) -> Any:
    """The module that holds the decoder and the unembedding."""
    decoder, _ = find_decoder(model)
    return next(m for m in model.modules() if "lm_head" in m._modules and decoder in m.modules())


def geometry_of(decoder: Any) -> Geometry:
    config = decoder.config
    head_dim = decoder.layers[0].self_attn.head_dim
    return Geometry(
        len(decoder.layers), config.hidden_size, config.num_attention_heads, config.num_key_value_heads, head_dim
    )


def cache_in(arguments: Mapping[str, Any]) -> Any:
    cache = arguments.get(CACHE_ARGUMENT)
    return arguments.get("past_key_values") if cache is None else cache
