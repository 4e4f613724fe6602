"""The two forms of an export: a whole checkpoint, and a PEFT adapter."""

import copy
import errno
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from ..models.decoder import find_decoder
from ..models.families import family_of
from .biases import Biases, total
from .sources import INDEX, Source

_METADATA = {"format": "pt"}
_MOST_ROUNDING = 0.1


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_checkpoint(folder: Path, source: Source, spaces: dict[str, Biases], shard_bytes: int) -> None:
    if (needed := sum(source.sizes.values())) > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the checkpoint needs {needed / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB is free")
    family = family_of(find_decoder(source.model))
    biases = total(spaces)
    changed = {
        f"{name}.bias": _bias(source, name, biases.get(place))
        for place, name in source.projections().items()
        if place[1] in family.biases
    }
    _check_rounding(source, spaces, changed)
    sizes = source.sizes | {name: bias.nbytes for name, bias in changed.items()}
    # Given sizes in place of tensors, so that only one shard is ever in memory.
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=shard_bytes
    )
    for file, names in split.filename_to_tensors.items():
        save_file({n: changed[n] if n in changed else source.tensor(n) for n in names}, folder / file, _METADATA)
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    config = copy.deepcopy(source.config)
    if family.bias_flag:
        config.get("text_config", config)[family.bias_flag] = True
    write_json(folder / "config.json", config)


def _bias(source: Source, name: str, added: Tensor | None) -> Tensor:
    if f"{name}.bias" in source.sizes:
        own = source.tensor(f"{name}.bias")
    else:
        own = (weight := source.tensor(f"{name}.weight")).new_zeros(len(weight))
    bias = own if added is None else (own + added).to(own.dtype)
    if not bias.isfinite().all():
        raise ValueError(f"the bias of {name} would not be finite in {bias.dtype}; use a lower strength")
    return bias


def _check_rounding(source: Source, spaces: dict[str, Biases], changed: dict[str, Tensor]) -> None:
    """Raises if 16-bit biases would round an offset away. Each is checked alone, or a larger one would hide that."""
    names, errors = source.projections(), {}
    for place, added in total(spaces).items():
        name = f"{names[place]}.bias"
        errors[place] = changed[name].float() - (source.tensor(name) if name in source.sizes else 0) - added
    for space, biases in spaces.items():
        for letter in sorted({letter for _, letter in biases}):
            places = [place for place in biases if place[1] == letter]
            added, error = (torch.cat([each[place] for place in places]) for each in (biases, errors))
            if (lost := error[added != 0].norm()) > _MOST_ROUNDING * added.norm():
                raise ValueError(
                    f"rounding the biases of {letter}_proj to {changed[name].dtype} would change the {space!r} "
                    f"steering there by {lost / added.norm():.0%}; export an adapter, or the model in float32"
                )


def write_adapter(folder: Path, source: Source, biases: Biases) -> None:
    """Writes the biases as a LoRA adapter. That computes ``B @ A @ x + bias``, so with B = 0 it adds only the bias."""
    decoder = find_decoder(source.model)
    names = {module: name for name, module in source.model.named_modules()}
    tensors = {}
    for (layer, letter), bias in biases.items():
        projection = getattr(decoder.layers[layer].self_attn, f"{letter}_proj")
        prefix = f"base_model.model.{names[projection]}"
        tensors[f"{prefix}.lora_A.weight"] = bias.new_zeros(1, projection.in_features)
        tensors[f"{prefix}.lora_B.weight"] = bias.new_zeros(len(bias), 1)
        tensors[f"{prefix}.lora_B.bias"] = bias.to(torch.float32)
    save_file(tensors, folder / "adapter_model.safetensors", _METADATA)
    letters = "".join(sorted({letter for _, letter in biases}))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name or None,
        "target_modules": rf"{re.escape(names[decoder.layers])}\.\d+\.self_attn\.[{letters}]_proj",
        "r": 1,
        "lora_alpha": 1,
        "lora_bias": True,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)
