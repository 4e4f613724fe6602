"""The steering file: safetensors, with the description in its metadata. See docs/format.md."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

KIND = "disco_kernels.steering"
VERSION = 1
INJECTION_POINT = "projection_output_before_rope"
_FIELDS = ("model_name", "geometry", "strengths", "provenance")


def write(
    path: Path, tensors: Mapping[str, Mapping[str, Tensor]], fields: Mapping[str, Any], *, overwrite: bool
) -> None:
    if path.is_file() and path.stat().st_size and not overwrite:
        try:
            read(path)
        except ValueError as error:
            raise FileExistsError(f"{error}. It was kept; pass overwrite=True to replace it") from error
    flat = {
        f"{group}.{space}": tensor.detach().cpu().contiguous().clone()
        for group, by_space in tensors.items()
        for space, tensor in by_space.items()
    }
    metadata = {"kind": KIND, "format_version": str(VERSION), "injection_point": INJECTION_POINT}
    write_atomically(path, save(flat, metadata | {name: json.dumps(fields[name]) for name in _FIELDS}))


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves ``path`` either as it was or with all of ``content``."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors by group and space, and the fields."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no steering file at {path}")
    try:
        with safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            _check_header(path, metadata)
            tensors: dict[str, dict[str, Tensor]] = {}
            for name in opened.keys():  # noqa: SIM118 (not a mapping)
                group, _, space = name.partition(".")
                tensors.setdefault(group, {})[space] = opened.get_tensor(name).clone()
        return tensors, {name: json.loads(metadata[name]) for name in _FIELDS}
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a steering file, or is cut short or damaged: {error}") from error


def _check_header(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("kind") != KIND:
        raise ValueError(f"{path} is a safetensors file, but not a steering file")
    if metadata["format_version"] != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata['format_version']} and this release reads version {VERSION}: "
            "upgrade disco_kernels"
        )
    if metadata["injection_point"] != INJECTION_POINT:
        raise ValueError(f"{path} has the injection point {metadata['injection_point']!r}, not {INJECTION_POINT!r}")
