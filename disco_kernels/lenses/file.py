"""The lens file, which also serves as a training's checkpoint. See docs/format.md."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files import TensorFormat
from ..models.anatomy import geometry_of
from ..models.decoder import Model, find_decoder
from ..runtime.identity import Identity, difference
from ..steering import Geometry
from . import residual_stream
from .lens import Lens
from .translators import Translators

FORMAT = TensorFormat(
    "lens",
    version=1,
    fields=("model_name", "geometry", "at", "weight_samples", "provenance"),
    optional=("model_identity",),
)
_FOR_A_RELATIVE = "To use it on a fine-tune, pass same_weights=False (--other-weights)"


def write(
    path: Path, lens: Lens, identity: Identity, tensors: Mapping[str, Tensor], provenance: Any, *, overwrite: bool
) -> None:
    fields = {
        "model_name": lens.config.name_or_path or None,
        "geometry": asdict(lens.geometry),
        "at": lens.at,
        "weight_samples": identity["samples"],
        "model_identity": {name: part for name, part in identity.items() if name != "samples"},
        "provenance": provenance,
    }
    FORMAT.write(path, tensors, fields, overwrite=overwrite)


def read(path: Path, model: Model, identity: Identity | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's tensors and fields. Refuses one for another shape of model or, given ``identity``, another model."""
    geometry, (tensors, fields) = geometry_of(find_decoder(model)), FORMAT.read(path)
    try:
        made_for = Geometry(**fields["geometry"])
        how = identity and difference(
            {**(fields["model_identity"] or {}), "samples": fields["weight_samples"]}, identity
        )
        if fields["at"] not in residual_stream.PLACES or not isinstance(fields["provenance"], dict):
            raise ValueError("its description is not one that save writes")
        if (tensors["weight"].shape, tensors["bias"].shape) != Translators.shapes(made_for, fields["at"]):
            raise ValueError("its translators have the wrong shape")
        if not all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("its translators are not finite float32")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged lens file: {error}") from error
    origin = f"{path} is a lens for another model ({fields['model_name'] or 'unnamed'!r})"
    if made_for != geometry:
        raise ValueError(f"{origin}, with {made_for}; this one has {geometry}")
    if how:
        remedy = "It was kept; delete it to start anew" if "scales" in fields["provenance"] else _FOR_A_RELATIVE
        raise ValueError(f"{origin}: {how}. {remedy}")
    return tensors, fields
