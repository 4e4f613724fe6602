"""Control vectors: GGUF files with a direction to add to each layer's output. llama.cpp has none for the first."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files import replacing

_ARCHITECTURE = "controlvector"
_MOST_LAYERS = 1024


def _gguf() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise ImportError("GGUF files need the gguf package: pip install gguf") from error
    return gguf


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def write(path: Path, directions: Tensor, model_hint: str, *, overwrite: bool) -> None:
    """Writes float32 ``directions [layers, hidden]`` as a control vector, which has no place for the first."""
    if path.is_file() and path.stat().st_size and not overwrite:
        try:
            read(path, None)
        except ValueError as error:
            raise FileExistsError(f"{error}. It was kept; pass overwrite=True to replace it") from error
    with replacing(path) as partial:
        writer = _gguf().GGUFWriter(partial, _ARCHITECTURE)
        try:
            writer.add_string(f"{_ARCHITECTURE}.model_hint", model_hint)
            writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(directions) - 1)
            for block in range(1, len(directions)):
                writer.add_tensor(f"direction.{block}", directions[block].numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        # NumPy's tofile does not report a failed write that was still in its buffer.
        with contextlib.suppress(ValueError):
            if torch.equal(read(partial, len(directions))[1:], directions[1:]):
                return
        raise OSError(f"cannot write {path}: it came out incomplete; the disk may be full")


def read(path: Path, layers: int | None) -> Tensor:
    """A file's directions as float32 ``[layers, hidden]``, 0 where it has none. ``layers`` defaults to the file's."""
    gguf = _gguf()
    try:
        reader = gguf.GGUFReader(path)
        architecture = reader.fields["general.architecture"].contents()
    except (IndexError, KeyError, OverflowError, ValueError) as error:
        raise ValueError(f"{path} is not a GGUF file, or is cut short or damaged: {error}") from error
    if architecture != _ARCHITECTURE:
        raise ValueError(f"{path} is a GGUF file of a {architecture!r} model, not a control vector")
    found = {}
    for tensor in reader.tensors:
        if not (name := re.fullmatch(r"direction\.(0|[1-9]\d*)", tensor.name)) or int(name[1]) >= (
            layers or _MOST_LAYERS
        ):
            last = (layers or _MOST_LAYERS) - 1
            raise ValueError(f"{path} has the tensor {tensor.name!r}; expected direction.0 to direction.{last}")
        if tensor.data.dtype.kind != "f" or tensor.data.ndim != 1:
            raise ValueError(f"{path}: {tensor.name} is not a 1-D tensor of float16, float32 or float64")
        found[int(name[1])] = torch.from_numpy(tensor.data.astype("float32"))
    if len(widths := {len(direction) for direction in found.values()}) != 1:
        raise ValueError(f"{path} has no directions, or directions of several widths")
    zeros = torch.zeros(widths.pop(), dtype=torch.float32)
    return torch.stack([found.get(block, zeros) for block in range(layers or max(found) + 1)])
