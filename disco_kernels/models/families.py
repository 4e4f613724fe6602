"""The supported model families, and how to find one inside whatever the user holds."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import activations
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gemma3 import modeling_gemma3 as gemma3
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from ..kernels.layer import Norm
from ..steering import Geometry

# Transformers renamed this argument within the supported range.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(llama.LlamaAttention.forward).parameters else "past_key_values"
_ACTIVATIONS = {nn.SiLU: "SILU", activations.SiLUActivation: "SILU", activations.GELUTanh: "GELU_TANH"}


@dataclass(frozen=True)
class Family:
    """Transformers' classes for a family, and the attributes in which they keep their parts and settings."""

    name: str
    source: Any  # the Python module
    causal_lm: Any
    decoder: Any
    layer: Any
    attention: type[nn.Module]
    eager: Callable[..., Any]
    mlp: Any
    norm: Any
    epsilon: str = "variance_epsilon"  # of a norm
    norm_shift: float = 0.0  # added to a norm's weight
    after_attention: str | None = None  # a layer's norms, besides input_layernorm
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    softcap: str | None = None  # of an attention module, or else of its configuration
    window: str | None = None
    final_softcap: str | None = None  # of the configuration
    head_norms: bool = False  # q_norm and k_norm, between the offsets and RoPE
    rope_by_layer_type: bool = False
    biases: str = "qkvo"  # the projections that can have a bias
    bias_flag: str | None = "attention_bias"  # the setting that gives them one, if they do not always have it

    def norm_of(self, module: Any) -> Norm:
        return Norm(module._parameters["weight"], float(getattr(module, self.epsilon)), self.norm_shift)

    def can_stand_in_for(self, module: nn.Module) -> bool:
        """Whether there is code of ours that does the work of the module's class."""
        known = self.causal_lm, self.decoder, self.mlp, self.norm, nn.Linear
        return type(module) in known or activation_of(module) is not None


def activation_of(module: nn.Module) -> str | None:
    """The kernels' name for it."""
    return _ACTIVATIONS.get(type(module))


def _family(name: str, module: Any, prefix: str, decoder: str = "Model", **settings: Any) -> Family:
    suffixes = {
        "causal_lm": "ForCausalLM", "decoder": decoder, "layer": "DecoderLayer", "attention": "Attention", "mlp": "MLP",
        "norm": "RMSNorm",
    }  # fmt: skip
    classes = {role: getattr(module, prefix + suffix) for role, suffix in suffixes.items()}
    return Family(name, module, eager=module.eager_attention_forward, **classes, **settings)


_GEMMA: dict[str, Any] = {
    "epsilon": "eps",
    "norm_shift": 1.0,
    "after_attention": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
    "window": "sliding_window",
    "final_softcap": "final_logit_softcapping",
}
FAMILIES = (
    _family("LLaMA", llama, "Llama"),
    _family("Mistral", mistral, "Mistral", window="sliding_window", biases="", bias_flag=None),
    _family("Qwen2", qwen2, "Qwen2", window="sliding_window", biases="qkv", bias_flag=None),
    _family("Qwen3", qwen3, "Qwen3", window="sliding_window", head_norms=True),
    _family("Gemma 2", gemma2, "Gemma2", **_GEMMA, softcap="attn_logit_softcapping"),
    _family("Gemma 3", gemma3, "Gemma3", "TextModel", **_GEMMA, head_norms=True, rope_by_layer_type=True),
)
_DECODERS = tuple(family.decoder for family in FAMILIES)


def outer_modules(model: nn.Module) -> list[nn.Module]:
    """A model's modules down to its decoders, without the hundreds inside them."""
    found = [model]
    for module in found:
        found += [] if isinstance(module, _DECODERS) else [child for child in module.children() if child not in found]
    return found


def find_decoder(model: nn.Module) -> tuple[Any, Family]:
    """The stack of decoder layers, under any head, adapter or ``torch.compile`` wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a Transformers model, not {type(model).__name__}")
    decoders = [module for module in outer_modules(model) if isinstance(module, _DECODERS)]
    found = [(module, family) for module in decoders for family in FAMILIES if isinstance(module, family.decoder)]
    if not found:
        supported = ", ".join(family.name for family in FAMILIES)
        raise ValueError(f"{type(model).__name__} is not supported; the supported model families are {supported}")
    if len(found) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} language models; pass the one to steer")
    return found[0]


def family_of(part: nn.Module) -> Family:
    """Of a decoder layer or an attention module."""
    return next(family for family in FAMILIES if isinstance(part, (family.layer, family.attention)))


def find_causal_lm(model: nn.Module) -> Any:
    """The module that holds the decoder and the unembedding."""
    decoder, _ = find_decoder(model)
    return next(m for m in model.modules() if "lm_head" in m._modules and decoder in m.modules())


def attentions_of(decoder: Any) -> list[Any]:
    return [layer._modules["self_attn"] for layer in decoder.layers]


def home_of(decoder: Any) -> tuple[torch.device, torch.dtype]:
    """Where the first layer runs, and in which dtype."""
    norm = decoder.layers[0].input_layernorm
    device = norm.weight.device
    if device.type == "meta":  # offloaded by accelerate, or not loaded yet
        device = torch.device(getattr(getattr(norm, "_hf_hook", None), "execution_device", "cpu"))
    return device, norm.weight.dtype


def geometry_of(decoder: Any) -> Geometry:
    config = decoder.config
    head_dim = decoder.layers[0].self_attn.head_dim
    return Geometry(
        len(decoder.layers), config.hidden_size, config.num_attention_heads, config.num_key_value_heads, head_dim
    )


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", None) is not False and not getattr(config, "use_bidirectional_attention", None)


def cache_in(arguments: Mapping[str, Any]) -> Any:
    cache = arguments.get(CACHE_ARGUMENT)
    return arguments.get("past_key_values") if cache is None else cache
