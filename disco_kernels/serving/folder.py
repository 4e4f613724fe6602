"""The operator's folder of steerings, which holds all that a request can name."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime.identity import sample_of
from ..steering import Geometry, Steering
from ..steering.hub import DEFAULT_FILE
from ..steering.offsets import Offsets
from .mix import Mix, mix_of, normal_name, weights_in

MAX_FILES = 1000
_ENDINGS = (".safetensors", ".gguf")
_NAMES_SHOWN = 20
_HEADROOM = 4  # the offsets may take this part of a type's range, and the activations the rest
_FINE_TUNED = 0.1  # the most that fine-tuning is taken to change the final norm's weight, as a share of its size


class Folder:
    """The steerings by name, as they were when it was read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._paths = _files(Path(path).expanduser())
        self._steerings = {name: Steering.load(each) for name, each in self._paths.items()}
        self._each(_check_strengths)
        self.offsets: dict[str, dict[str, Tensor]] = {}  # at weight 1: ``[layers, heads, width]`` for each space
        self._sizes: dict[str, float] = {}
        self._dtype = torch.float32

    def fit(self, geometry: Geometry, dtype: torch.dtype) -> None:
        """Works out the ``offsets`` for a model, or raises if a file is not for one of its shape."""
        for name, path in self._paths.items():
            if path.suffix.lower() == ".gguf":  # such a file may leave out the last layers
                self._steerings[name] = Steering.load(path, layers=geometry.layers)
        self.offsets, self._dtype = self._each(lambda steering: _folded(steering, geometry)), dtype
        # The residual stream carries each layer's offsets on to the next, so their peaks add up.
        self._sizes = {
            name: math.fsum(float(each.abs().amax((1, 2)).sum()) for each in by_space.values())
            for name, by_space in self.offsets.items()
        }

    def check_weights(self, final_norm: Tensor) -> None:
        """Raises for a file from an unrelated model of the same shape. Quantising leaves the final norm as it is."""
        served = torch.tensor(sample_of(final_norm))

        def check(steering: Steering) -> None:
            recorded = torch.tensor((steering.model_identity or {}).get("samples", {}).get("norm.weight", []))
            if recorded.shape == served.shape and (recorded - served).norm() > _FINE_TUNED * recorded.norm():
                raise ValueError(f"it was made for {steering.model_name or 'a model'!r}, whose weights are not these")

        self._each(check)

    def mix(self, extra_args: Mapping[str, Any] | None) -> Mix:
        """What a request asks for. The error for a bad one is fit to show to its sender."""
        weights = weights_in(extra_args)
        for name in weights:
            if name not in self._steerings:
                known = ", ".join(list(self._steerings)[:_NAMES_SHOWN]) + ", ..." * (len(self._paths) > _NAMES_SHOWN)
                raise ValueError(f"there is no steering called {name!r:.80}; this server has {known}")
        size = sum(abs(weight) * self._sizes.get(name, 0) for name, weight in weights.items())
        if not size <= torch.finfo(self._dtype).max / _HEADROOM:
            raise ValueError(f"at these weights the offsets add up to {size:.3g}, which could overflow {self._dtype}")
        return mix_of(weights)

    def digest(self) -> str:
        """Equal for folders that steer alike."""
        hashed = hashlib.sha256()
        for name, by_space in self.offsets.items():
            for space, offsets in by_space.items():
                hashed.update(f"{name}/{space}".encode() + offsets.numpy().tobytes())
        return hashed.hexdigest()

    def _each(self, work: Callable[[Steering], Any]) -> dict[str, Any]:
        """Does the work for each steering, and says in an error which file it is about."""
        results = {}
        for name, steering in self._steerings.items():
            try:
                results[name] = work(steering)
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"{self._paths[name]} cannot be served: {error}") from error
        return results


def _files(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise NotADirectoryError(f"the steerings must be in a folder, and there is no folder at {folder}")
    found: dict[str, Path] = {}
    for entry in sorted(folder.iterdir()):
        path, name = (entry / DEFAULT_FILE, entry.name) if entry.is_dir() else (entry, entry.stem)
        wanted = path.exists() if entry.is_dir() else path.suffix.lower() in _ENDINGS
        if not wanted or entry.name.startswith("."):
            continue
        if not (name := normal_name(name)) or "," in name or "=" in name:
            raise ValueError(f"a request could not name {entry}: give it a name with no ',' or '='")
        if found.setdefault(name, path) != path:
            raise ValueError(f"{found[name]} and {path} would both be called {name!r}: rename one")
    if not 0 < len(found) <= MAX_FILES:
        raise ValueError(f"{folder} must hold 1 to {MAX_FILES:,} {' or '.join(_ENDINGS)} files, and has {len(found):,}")
    return dict(sorted(found.items()))


def _check_strengths(steering: Steering) -> None:
    if not any(steering.strengths.values()):
        raise ValueError(
            "it stores no strength other than 0 for a weight to multiply; "
            "search or learn some, or save it with steering.at(v=0.5)"
        )


def _folded(steering: Steering, geometry: Geometry) -> dict[str, Tensor]:
    offsets = Offsets.of(steering, {}, geometry)
    return {space: offsets.fold(space, torch.device("cpu"))[:, 0] for space in offsets.named}
