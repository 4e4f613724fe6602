"""The lens file, which also serves as a training's checkpoint. See docs/format.md."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files import TensorFormat
from ..models import insides
from ..models.families import find_decoder, geometry_of
from ..steering import Geometry
from .lens import Lens
from .translators import Translators

FORMAT = TensorFormat("lens", version=1, fields=("model_name", "geometry", "at", "weight_samples", "provenance"))


def write(path: Path, lens: Lens, tensors: Mapping[str, Tensor], provenance: Any, *, overwrite: bool) -> None:
    fields = {
        "model_name": lens.config.name_or_path or None,
        "geometry": asdict(lens.geometry),
        "at": lens.at,
        "weight_samples": {name: values.tolist() for name, values in insides.weight_samples(lens.model).items()},
        "provenance": provenance,
    }
    FORMAT.write(path, tensors, fields, overwrite=overwrite)


def read(path: Path, model: Any, same_weights: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    geometry, (tensors, fields) = geometry_of(find_decoder(model)[0]), FORMAT.read(path)
    try:
        made_for = Geometry(**fields["geometry"])
        samples = {name: torch.tensor(values) for name, values in fields["weight_samples"].items()}
        if fields["at"] not in insides.PLACES or not isinstance(fields["provenance"], dict):
            raise ValueError("its description is not one that save writes")
        if (tensors["weight"].shape, tensors["bias"].shape) != Translators.shapes(made_for, fields["at"]):
            raise ValueError("its translators have the wrong shape")
        if not all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("its translators are not finite float32")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged lens file: {error}") from error
    origin = f"{path} is a lens for another model ({fields['model_name'] or 'unnamed'})"
    if made_for != geometry:
        raise ValueError(f"{origin}, with {made_for}; this one has {geometry}")
    if same_weights and (name := _first_difference(samples, insides.weight_samples(model))):
        raise ValueError(f"{origin}: its {name} differs. To use it on a fine-tune, pass same_weights=False")
    return tensors, fields


def _first_difference(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> str | None:
    """Rounding to a 16-bit type is no difference. An offloaded weight has no values to compare."""
    for name in [*ours, *theirs]:
        a, b = ours.get(name), theirs.get(name)
        if a is None or b is None:
            return name
        if len(a) and len(b) and not (a.shape == b.shape and torch.allclose(a, b, rtol=2**-7, atol=1e-7)):
            return name
    return None
