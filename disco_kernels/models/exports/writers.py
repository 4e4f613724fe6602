"""The two forms of an export: a whole checkpoint, and a PEFT adapter."""

import copy
import errno
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..families import find_decoder
from .biases import Biases, total
from .sources import INDEX, Source

_METADATA = {"format": "pt"}
_MOST_ROUNDING = 0.1


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_checkpoint(folder: Path, source: Source, spaces: dict[str, Biases], shard_bytes: int) -> None:
    if (needed := sum(source.sizes.values())) > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the checkpoint needs {needed / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB is free")
    _, family = find_decoder(source.model)
    biases = total(spaces)
    changed = {
        f"{name}.bias": _bias(source, name, biases.get(place))
        for place, name in source.projections().items()
        if place[1] in family.biases
    }
    _check_rounding(source, spaces, changed)
    sizes = source.sizes | {name: bias.nbytes for name, bias in changed.items()}
    shards: list[list[str]] = [[]]
    room = shard_bytes
    for name, size in sizes.items():
        if size > room and shards[-1]:
            shards, room = [*shards, []], shard_bytes
        shards[-1].append(name)
        room -= size
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for file, names in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        save_file({n: changed[n] if n in changed else source.tensor(n) for n in names}, folder / file, _METADATA)
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})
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
    """A small offset on a large 16-bit bias is rounded away. Each is checked alone, or a larger one would hide that."""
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
    """LoRA computes ``B @ A @ x + bias``, so with B = 0 it adds the bias and nothing else."""
    decoder, _ = find_decoder(source.model)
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
