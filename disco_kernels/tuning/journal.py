"""A search's finished measurements, in a file that a kill cannot spoil."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from ..files import write_atomically
from .procedures import Measurement, Setting


class Value(NamedTuple):
    mean: float | None  # of the grades there are
    ungraded: int


class Journal:
    """JSON Lines: a header that identifies the search, then one measurement a line. With no path it is only memory."""

    def __init__(self, path: str | os.PathLike[str] | None, identity: dict[str, str]) -> None:
        self.values: dict[Measurement, Value] = {}
        self._path = None if path is None else Path(path)
        header = {"kind": "disco_kernels.journal", "format_version": 1, **identity}
        if self._path is None:
            return
        if not self._path.exists() or not self._path.stat().st_size:
            write_atomically(self._path, json.dumps(header).encode() + b"\n")
        content = self._path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
        try:
            found, *entries = map(json.loads, whole.splitlines())
            if found["kind"] != header["kind"]:
                raise KeyError("kind")
            for entry in entries:
                setting = Setting(tuple(entry["heads"].items()), tuple(entry["strengths"].items()))
                self.values[entry["measure"], setting] = Value(entry["mean"], entry["ungraded"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a search journal, or is damaged") from error
        if differing := [name for name, value in header.items() if found.get(name) != value]:
            raise ValueError(f"{path} is from a search with another {' and '.join(differing)}; delete it to start anew")
        os.truncate(self._path, len(whole))

    def add(self, values: dict[Measurement, Value]) -> None:
        self.values |= values
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as stream:
                for (measure, setting), value in values.items():
                    entry = {"measure": measure, "heads": dict(setting.heads), "strengths": dict(setting.strengths)}
                    stream.write(json.dumps(entry | value._asdict()) + "\n")
                stream.flush()
                os.fsync(stream.fileno())
