"""``export``: checks a steering against a model, and writes the folder whole or not at all."""

import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from ...files import new_folder
from ...steering import Steering
from ...steering.table import Offsets, stored_strengths
from ..families import find_decoder, geometry_of
from .biases import biases_of, check_expressible
from .sources import Source, source_of
from .writers import write_adapter, write_checkpoint, write_json

NOTE = "disco_steering.json"


def export(
    model: nn.Module | str | os.PathLike[str],
    steering: Steering,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    tokenizer: Any = None,
    shard_bytes: int = 2**31,
    **strengths: float,
) -> Path:
    """Writes a plain checkpoint with the offsets as attention's biases. The model is not changed.

    Args:
        model: A model, or its name or folder, from which one shard is held at a time.
        folder: Where to write. It must not exist, or be empty.
        adapter: Write a small PEFT adapter in place of the checkpoint. vLLM does not accept that form.
        tokenizer: By default, the tokenizer's files are copied from where the model came from.
        shard_bytes: The most that one file holds, unless a single tensor is larger.
        **strengths: One number for each space, as for ``steer``; by default those that the steering stores.
    """
    if not isinstance(steering, Steering):
        raise TypeError(f"expected one Steering, not {type(steering).__name__}")
    with new_folder(Path(folder)) as partial:
        source = source_of(model)
        decoder, family = find_decoder(source.model)
        steering.validate(geometry := geometry_of(decoder))
        offsets = Offsets([steering], strengths or stored_strengths([steering]), geometry)
        if offsets.rows > 1:
            raise ValueError("an export has one strength for each space, not one for each row")
        used = {space: float(f"{value.item():.7g}") for space, value in offsets.strengths.items() if value.any()}
        if not used:
            raise ValueError("every strength is 0, so there is nothing to export")
        check_expressible(used, family, adapter)
        names = source.projections()
        biases = biases_of(offsets, used, lambda *place: source.tensor(f"{names[place]}.weight"))
        note = {
            "base_model": source.name or None,
            "form": "PEFT adapter" if adapter else "checkpoint",
            "what": "strength x mask x vector, added to the biases of attention's projections",
            "strengths": used,
            "heads": {space: steering.masks[space].nonzero().tolist() for space in used},
            "steering": {k: v for k, v in steering.provenance.items() if k not in ("seen", "trials")},
        }
        if adapter:
            write_adapter(partial, source, biases)
        else:
            _write_companions(partial, source, tokenizer)
            if (partial / NOTE).exists():
                note["earlier"] = json.loads((partial / NOTE).read_bytes())
            write_checkpoint(partial, source, biases, shard_bytes)
        write_json(partial / NOTE, note)
    return Path(folder)


def _write_companions(folder: Path, source: Source, tokenizer: Any) -> None:
    with contextlib.suppress(FileNotFoundError):  # the model was made in memory, or its folder has gone
        source.copy_companions(folder)
    if source.model.device.type != "meta" and source.model.can_generate():
        source.model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        for stale in (*folder.glob("tokenizer*"), *folder.glob("chat_template.*"), *folder.glob("*_tokens*.json")):
            stale.unlink()
        tokenizer.save_pretrained(folder)
    elif not any(folder.glob("tokenizer*")):
        warnings.warn("the model's tokenizer was not found, so the export has none; pass tokenizer=", stacklevel=3)
