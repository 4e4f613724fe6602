"""``export``: checks a steering against a model, and writes the folder whole or not at all."""

import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from ..files import new_folder
from ..models.anatomy import geometry_of
from ..models.decoder import find_decoder
from ..steering import Steering
from ..steering.table import Offsets, stored_strengths
from .biases import biases_of, check_expressible, exportable_family, total
from .companions import NOTE, write_companions
from .sources import Source, source_of
from .writers import write_adapter, write_checkpoint, write_json


def export(
    model: nn.Module | str | os.PathLike[str] | Source,
    steering: Steering,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    tokenizer: Any = None,
    shard_bytes: int = 2**31,
    **strengths: float,
) -> Path:
    """Writes an ordinary checkpoint with the offsets as attention's biases. The model is not changed.

    Args:
        model: A model, or its name or folder, from which one shard is held at a time. A LoRA adapter's
            folder is loaded whole, and merged into its base model.
        folder: Where to write. It must not exist, or be empty.
        adapter: Write a small PEFT adapter in place of the checkpoint. vLLM does not accept that form.
        tokenizer: By default, the tokenizer's files are copied from where the model came from.
        shard_bytes: The most that one file holds, unless a single tensor is larger.
        **strengths: One number for each space, as for ``steer``; by default those that the steering stores.
    """
    if not isinstance(steering, Steering):
        raise TypeError(f"expected one Steering, not {type(steering).__name__}")
    with new_folder(Path(folder)) as partial:
        source = model if isinstance(model, Source) else source_of(model)
        if adapter and source.adapter:
            raise ValueError(f"{source.adapter} is itself an adapter, which another would replace; export a checkpoint")
        family = exportable_family(decoder := find_decoder(source.model))
        steering.validate(geometry := geometry_of(decoder))
        offsets = Offsets([steering], strengths or stored_strengths([steering]), geometry)
        if offsets.rows > 1:
            raise ValueError("an export has one strength for each space, not one for each row")
        used = {space: float(f"{value.item():.7g}") for space, value in offsets.strengths.items() if value.any()}
        if not used:
            raise ValueError("every strength is 0, so there is nothing to export")
        check_expressible(used, family, adapter)
        names = source.projections()
        biases = {
            space: biases_of(offsets, space, lambda *place: source.tensor(f"{names[place]}.weight")) for space in used
        }
        note = {
            "base_model": source.name or None,
            "merged_adapter": source.adapter,
            "form": "PEFT adapter" if adapter else "checkpoint",
            "what": "strength x mask x vector, added to the biases of attention's projections",
            "strengths": used,
            "heads": {space: steering.masks[space].nonzero().tolist() for space in used},
            "steering": {k: v for k, v in steering.provenance.items() if k not in ("seen", "trials")},
        }
        if adapter:
            write_adapter(partial, source, total(biases))
        else:
            write_companions(partial, source, tokenizer or source.tokenizer)
            if (partial / NOTE).exists():
                note["earlier"] = json.loads((partial / NOTE).read_bytes())
            write_checkpoint(partial, source, biases, shard_bytes)
        write_json(partial / NOTE, note)
    return Path(folder)
