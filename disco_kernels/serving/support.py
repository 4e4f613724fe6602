"""The vLLM releases, models and modes that can be steered rightly. Any other is refused at start-up."""

import os
import re
from typing import Any

from ..steering import Geometry
from . import FOLDER_VARIABLE
from .folder import Folder

OLDEST, NEWEST = (0, 32), (0, 36)
ARCHITECTURES = (
    "LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM", "GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM",
)  # fmt: skip

_SPLITS = "divides a batch's tokens, which would part them from their steering"
_MODES = {  # a setting's place in vLLM's configuration: its option, and what is wrong with it
    "parallel_config.use_ubatching": ("--enable-dbo or --ubatch-size", _SPLITS),
    "parallel_config.enable_elastic_ep": ("--enable-elastic-ep", "starts workers whose steerings are not checked"),
    "kv_transfer_config": (
        "--kv-transfer-config or --kv-offloading-size",
        "keeps keys and values in a store that may mix up those of different steerings",
    ),
    "aux_output_config.object_key_prefix": ("object_key_prefix", "needs the cache salt for itself"),
}


def check_version(version: str) -> None:
    """The plugin wraps methods that vLLM does not promise to keep, and a change there could lose a steering unseen."""
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        supported = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        raise RuntimeError(
            f"disco_kernels steers vLLM {supported}, and this is {version}: install one of those, "
            f"or unset {FOLDER_VARIABLE} to run without steering"
        )


def folder_for(config: Any, path: str) -> Folder:
    """Reads the folder and fits it to vLLM's model, unless that model or its configuration cannot be steered."""
    model = config.model_config
    if (architecture := (model.hf_config.architectures or [None])[0]) not in ARCHITECTURES:
        raise ValueError(f"disco_kernels cannot steer {architecture} in vLLM, only {', '.join(ARCHITECTURES)}")
    if model.runner_type != "generate":
        raise ValueError(f"only requests to generate can name a steering, and vLLM's runner is {model.runner_type!r}")
    for option, reason in _refused_modes(config):
        raise ValueError(f"disco_kernels cannot steer with {option}, since it {reason}")
    folder = Folder(path)
    folder.fit(geometry_of(config), model.dtype)
    return folder


def geometry_of(config: Any) -> Geometry:
    model, sizes = config.model_config, config.model_config.hf_text_config
    heads = sizes.num_attention_heads, model.get_total_num_kv_heads()
    return Geometry(sizes.num_hidden_layers, sizes.hidden_size, *heads, model.get_head_size())


def _refused_modes(config: Any) -> list[tuple[str, str]]:
    found = []
    for place, refusal in _MODES.items():
        value = config
        for name in place.split("."):
            value = getattr(value, name, None)  # an older release lacks some
        found += [refusal] * bool(value)
    if config.parallel_config.prefill_context_parallel_size > 1:
        found.append(("--prefill-context-parallel-size", _SPLITS))
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        found.append(("VLLM_USE_RUST_FRONTEND", "admits requests without running plugins"))
    return found
