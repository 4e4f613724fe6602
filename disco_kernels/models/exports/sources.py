"""The model that is exported: one in memory, or a checkpoint that is read a tensor at a time."""

import copy
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ..families import find_decoder
from ..plain import uncompiled
from ..sharding import is_sharded

INDEX = "model.safetensors.index.json"
# What a served model needs besides its weights, and what its licence asks to be passed on.
_COMPANIONS = (
    "tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*",
    "additional_chat_templates/*", "*processor_config.json", "generation_config.json", "LICENSE*", "NOTICE*",
    "USE_POLICY*", "disco_steering.json",
)  # fmt: skip
_PROJECTION = re.compile(r"(?!.*vision).*layers\.(\d+)\.self_attn\.([qkvo])_proj\.weight")


class Source:
    """``model`` may have no weights. ``sizes`` is each tensor's bytes, by its name in a checkpoint."""

    model: Any
    name: str
    sizes: dict[str, int]
    config: dict[str, Any]
    revision: str | None = None
    on_hub = True  # a name that is not a folder may be looked up

    def tensor(self, name: str) -> Tensor:
        raise NotImplementedError

    def projections(self) -> dict[tuple[int, str], str]:
        """Each projection's name, by layer and letter."""
        found = filter(None, map(_PROJECTION.fullmatch, self.sizes))
        names = {(int(match[1]), match[2]): match[0].removesuffix(".weight") for match in found}
        if len(names) != 4 * len(find_decoder(self.model)[0].layers):
            raise ValueError(
                f"{self.name or 'the model'} does not hold plain q, k, v and o projections for every layer"
            )
        return names

    def copy_companions(self, folder: Path) -> None:
        """Byte for byte, so that a server reads the tokenizer that it would have read."""
        if not self.name or not (self.on_hub or Path(self.name).is_dir()):
            return
        home = _home(self.name, [*_COMPANIONS, "config.json"], self.revision)
        # A model from a subfolder, or with a resized vocabulary, may not go with the files there.
        theirs, ours = (c.get("text_config", c) for c in (json.loads((home / "config.json").read_bytes()), self.config))
        if any(theirs.get(key, ours.get(key)) != ours.get(key) for key in ("model_type", "hidden_size", "vocab_size")):
            return
        for path in (path for pattern in _COMPANIONS for path in home.glob(pattern) if path.is_file()):
            (copied := folder / path.relative_to(home)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copied)


def _home(name: str, patterns: list[str], revision: str | None) -> Path:
    if name and Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the client's errors have no common base
        raise FileNotFoundError(f"{name!r} is not a folder, and the Hub does not give it: {error}") from error


def source_of(model: nn.Module | str | os.PathLike[str]) -> Source:
    source = _Stored(os.fspath(model)) if isinstance(model, str | os.PathLike) else _Loaded(model)
    if source.config.get("quantization_config"):
        raise ValueError("the model is quantised; export the original, and quantise the result")
    return source


class _Loaded(Source):
    def __init__(self, model: nn.Module) -> None:
        decoder, _ = find_decoder(model)
        self.model = model = uncompiled(model)
        if len(decoder.layers) != (stated := decoder.config.num_hidden_layers):
            raise ValueError(f"the model has {len(decoder.layers)} layers, but its configuration says {stated}")
        if getattr(model, "peft_config", None):
            raise ValueError("the model has a PEFT adapter, which would be left out; export model.merge_and_unload()")
        self._tensors = model.state_dict()
        if any(tensor.is_meta or is_sharded(tensor) for tensor in self._tensors.values()):
            raise ValueError("the model is offloaded or sharded; pass its name or folder in place of the model")
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        if (head := model.get_output_embeddings()) is not None:
            config.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
            if config.tie_word_embeddings:
                del self._tensors["lm_head.weight"]
        self.name, self.revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
        self.config, self.on_hub = json.loads(config.to_json_string()), self.revision is not None
        self.sizes = {name: tensor.nbytes for name, tensor in self._tensors.items()}

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name].to("cpu", memory_format=torch.contiguous_format, copy=True)


class _Stored(Source):
    def __init__(self, name: str) -> None:
        self.name, self._files, self.sizes = name, {}, {}
        home = _home(name, ["config.json", "adapter_config.json"], None)
        if (home / "adapter_config.json").exists():
            raise ValueError(f"{name} has a PEFT adapter, which would be left out; merge it first")
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(home))
        find_decoder(self.model)  # before any weights are fetched
        self.config = json.loads((home / "config.json").read_bytes())
        home = _home(name, [INDEX, "model*.safetensors"], None)
        shards = ["model.safetensors"]
        if not (home / shards[0]).is_file() and (home / INDEX).is_file():
            shards = sorted(set(json.loads((home / INDEX).read_bytes())["weight_map"].values()))
        for path in (home / shard for shard in shards):
            if not path.is_file():
                raise FileNotFoundError(f"{name} has no {path.name}; only safetensors checkpoints are read")
            try:
                with safe_open(path, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118 (not a mapping)
                        part = opened.get_slice(key)
                        bits = int(re.search(r"\d+|$", part.get_dtype())[0] or 8)  # type: ignore[index]
                        self._files[key], self.sizes[key] = path, math.prod(part.get_shape()) * bits // 8
            except SafetensorError as error:
                raise ValueError(f"{path} is cut short or damaged: {error}") from error

    def tensor(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as opened:
            return opened.get_tensor(name)
