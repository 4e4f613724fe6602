"""A search's finished measurements, in a file that a kill cannot spoil."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..files import naming_failures, write_atomically
from .procedures import Measurement, Setting
from .ranks import Team


class Value(NamedTuple):
    mean: float | None  # of the grades there are
    ungraded: int


class Journal:
    """JSON Lines: a header that identifies the search, then one measurement a line. With no path it is only memory.

    The team's leader keeps the file, and the others hear what is in it.
    """

    def __init__(self, path: str | os.PathLike[str] | None, identity: dict[str, str], team: Team) -> None:
        self.team, self._path = team, None if path is None else Path(path)
        self.values = _values(team.from_leader(lambda: _open(self._path, identity) if self._path else []))

    def add(self, values: dict[Measurement, Value]) -> None:
        self.values |= values
        self.team.from_leader(lambda: _append(self._path, values) if self._path else None)


def _values(entries: list[dict[str, Any]]) -> dict[Measurement, Value]:
    return {
        (entry["measure"], Setting(tuple(entry["heads"].items()), tuple(entry["strengths"].items()))): Value(
            entry["mean"], entry["ungraded"]
        )
        for entry in entries
    }


def _open(path: Path, identity: dict[str, str]) -> list[dict[str, Any]]:
    header = {"kind": "disco_kernels.journal", "format_version": 1, **identity}
    if not path.exists() or not path.stat().st_size:
        write_atomically(path, json.dumps(header).encode() + b"\n")
    content = path.read_bytes()
    whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
    try:
        found, *entries = map(json.loads, whole.splitlines())
        if found["kind"] != header["kind"]:
            raise KeyError("kind")
        _values(entries if (version := found["format_version"]) == header["format_version"] else [])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a search journal, or is damaged") from error
    if version != header["format_version"]:
        raise ValueError(f"{path} has format version {version}, which this release cannot read: upgrade disco_kernels")
    if differing := [name for name, value in header.items() if found.get(name) != value]:
        raise ValueError(f"{path} is from a search with another {' and '.join(differing)}; delete it to start anew")
    os.truncate(path, len(whole))
    return entries


def _append(path: Path, values: dict[Measurement, Value]) -> None:
    with naming_failures(path), path.open("a", encoding="utf-8") as stream:
        for (measure, setting), value in values.items():
            entry = {"measure": measure, "heads": dict(setting.heads), "strengths": dict(setting.strengths)}
            stream.write(json.dumps(entry | value._asdict()) + "\n")
        stream.flush()
        os.fsync(stream.fileno())
