"""The model families that our fused layer can run, each as a few lines of data."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import activations

from ..compat import parameters_of
from ..kernels.layer import Norm

_ACTIVATIONS = {nn.SiLU: "SILU", activations.SiLUActivation: "SILU", activations.GELUTanh: "GELU_TANH"}


@dataclass(frozen=True)
class Family:
    """Transformers' classes for a family, and the attributes in which they keep their parts and settings.

    The defaults describe LLaMA. A description is trusted only after a check: see ``miniature.py``.
    """

    name: str
    source: Any  # the Python module
    causal_lm: Any
    decoder: Any
    layer: Any
    attention: type[nn.Module]
    eager: Callable[..., Any]
    mlp: Any  # None where there is only a mixture of experts, which is called as it is
    norm: Any

    # Attributes and settings of a norm.
    epsilon: str = "variance_epsilon"
    norm_shift: float = 0.0  # added to its weight

    # Attributes and settings of a layer.
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    residual_scale: str | None = None  # multiplies what attention and the MLP add to the stream
    experts: bool = False
    activation: str = "act_fn"
    fused_projections: bool = False  # qkv_proj and gate_up_proj, in place of five modules

    # Attributes of an attention module, or else of its configuration.
    softcap: str | None = None
    window: str | None = None
    uses_rope: str | None = None  # if not every layer does
    head_norms: bool = False  # q_norm and k_norm, between the offsets and RoPE
    wide_norms: bool = False  # the same, but over all heads at once
    biases: str = "qkvo"  # the projections that can have a bias
    bias_flag: str | None = "attention_bias"  # the setting that gives them one, if they do not always have it

    # Settings in the configuration.
    rope_by_layer_type: bool = False
    embedding_scale: str | None = None
    logit_divisor: str | None = None
    final_softcap: str | None = None
    dropout: str | None = None  # a dropout that our layer lacks, so its rate must be 0

    # The model's own version of this step of `generate` only serves LongRoPE, which our loop never runs.
    harmless_override: str | None = None

    def norm_of(self, module: Any) -> Norm:
        return Norm(parameters_of(module)["weight"], float(getattr(module, self.epsilon)), self.norm_shift)

    def can_stand_in_for(self, module: nn.Module) -> bool:
        """Whether there is code of ours that does the work of the module's class."""
        known = self.causal_lm, self.decoder, self.mlp, self.norm, nn.Linear
        return type(module) in known or activation_of(module) is not None

    def projection(self, attention: Any, space: str) -> tuple[Any, slice]:
        """The module that makes q, k or v, and the columns of its output that hold it."""
        if not self.fused_projections:
            return getattr(attention, f"{space}_proj"), slice(None)
        widths, index = qkv_widths(attention), "qkv".index(space)
        return attention.qkv_proj, slice(sum(widths[:index]), sum(widths[: index + 1]))


def qkv_widths(attention: Any) -> list[int]:
    keys = attention.num_key_value_heads * attention.head_dim
    return [keys * attention.num_key_value_groups, keys, keys]


def setting(owner: Any, name: str | None, default: float) -> float:
    """The number in ``owner``'s attribute ``name``, or ``default`` if either is None."""
    value = None if name is None else getattr(owner, name)
    return default if value is None else float(value)


def activation_of(module: nn.Module) -> str | None:
    """The kernels' name for an activation module, or None if they do not have it."""
    return _ACTIVATIONS.get(type(module))


def _family(name: str, model_type: str, prefix: str, decoder: str = "Model", **settings: Any) -> Family:
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    suffixes = {
        "causal_lm": "ForCausalLM", "decoder": decoder, "layer": "DecoderLayer", "attention": "Attention",
        "norm": "RMSNorm",
    }  # fmt: skip
    classes = {role: getattr(module, prefix + suffix) for role, suffix in suffixes.items()}
    mlp = getattr(module, f"{prefix}MLP", None)
    return Family(name, module, eager=module.eager_attention_forward, mlp=mlp, **classes, **settings)


_WINDOW: dict[str, Any] = {"window": "sliding_window"}
_NO_BIAS: dict[str, Any] = {"biases": "", "bias_flag": None}
_POST_NORMS: dict[str, Any] = {"after_attention": "post_attention_layernorm", "after_mlp": "post_feedforward_layernorm"}
_GEMMA: dict[str, Any] = {"epsilon": "eps", "norm_shift": 1.0}
_GEMMA_2 = _GEMMA | _POST_NORMS | _WINDOW
_GEMMA_2 |= {"before_mlp": "pre_feedforward_layernorm", "final_softcap": "final_logit_softcapping"}
_OLMO: dict[str, Any] = _POST_NORMS | {"before_attention": None, "before_mlp": None, "wide_norms": True}
FAMILIES = (
    _family("LLaMA", "llama", "Llama"),
    _family("Mistral", "mistral", "Mistral", **_WINDOW, **_NO_BIAS),
    _family("Ministral", "ministral", "Ministral", **_WINDOW, **_NO_BIAS),
    _family("Mixtral", "mixtral", "Mixtral", **_WINDOW, **_NO_BIAS, experts=True),
    _family("Qwen2", "qwen2", "Qwen2", **_WINDOW, biases="qkv", bias_flag=None),
    _family("Qwen3", "qwen3", "Qwen3", **_WINDOW, head_norms=True),
    _family("Qwen3-MoE", "qwen3_moe", "Qwen3Moe", **_WINDOW, head_norms=True, experts=True),
    _family("Gemma 1", "gemma", "Gemma", **_GEMMA),
    _family("Gemma 2", "gemma2", "Gemma2", **_GEMMA_2, softcap="attn_logit_softcapping"),
    _family("Gemma 3", "gemma3", "Gemma3", "TextModel", **_GEMMA_2, head_norms=True, rope_by_layer_type=True),
    _family("OLMo 2", "olmo2", "Olmo2", **_OLMO),
    _family("OLMo 3", "olmo3", "Olmo3", **_OLMO, **_WINDOW, rope_by_layer_type=True),
    _family("SmolLM3", "smollm3", "SmolLM3", **_WINDOW, uses_rope="use_rope"),
    _family(
        "Phi-3", "phi3", "Phi3", **_WINDOW, **_NO_BIAS, fused_projections=True, activation="activation_fn",
        dropout="resid_pdrop", harmless_override="prepare_inputs_for_generation",
    ),
    _family(
        "Granite", "granite", "Granite", residual_scale="residual_multiplier", embedding_scale="embedding_multiplier",
        logit_divisor="logits_scaling",
    ),
)  # fmt: skip
_BY_CLASS: dict[type, Family | None] = {}


def family_of(part: nn.Module) -> Family:
    """The family of a decoder, a layer or an attention module that has one."""
    family = described_family(part)
    assert family is not None
    return family


def described_family(part: nn.Module) -> Family | None:
    """The family of a decoder, a layer or an attention module; None for any other module."""
    if (cls := type(part)) not in _BY_CLASS:
        matches = (each for each in FAMILIES if issubclass(cls, (each.decoder, each.layer, each.attention)))
        _BY_CLASS[cls] = next(matches, None)
    return _BY_CLASS[cls]
