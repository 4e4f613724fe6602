"""Reads a file or a DataFrame as rows of cells, whatever its format."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Names, count_known, normal

MAX_BYTES = 256 * 2**20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BINARY_SUFFIXES = (".parquet", ".arrow", ".feather", ".xlsx", ".xls", ".ods", ".pkl", ".gz", ".zip", ".zst")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_SPACES = " \t\xa0"
_NOT_SPACE = re.compile(r"\S")


class Row(NamedTuple):
    place: str
    header: tuple[str, ...]
    cells: list[Any]
    skip: str | None = None  # why the row is not data


def read_rows(path: Path, names: Names) -> Iterator[Row]:
    text = read_text(path)
    return json_rows(path, text) if is_json(path) else _table_rows(path, text, names)


def is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def is_frame(value: Any) -> bool:
    """True for a table of pandas, Polars, Arrow or ``datasets``. Most of them iterate over columns, not rows."""
    return not isinstance(value, Mapping) and (hasattr(type(value), "columns") or hasattr(type(value), "column_names"))


def frame_rows(frame: Any) -> Iterator[Row]:
    """A DataFrame's rows, numbered from 0. Numbers become text, as in a file."""
    if hasattr(frame, "itertuples"):  # pandas, which has several kinds of empty cell
        cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
        records: Iterable[Any] = (zip(frame.columns, row, strict=True) for row in cells)
    else:
        listed = next((getattr(frame, name)() for name in ("to_dicts", "to_pylist") if hasattr(frame, name)), frame)
        records = (record.items() for record in listed)
    for number, record in enumerate(map(list, records)):
        yield Row(f"row {number}", tuple(str(name) for name, _ in record), [_spelt(cell) for _, cell in record])


def _spelt(cell: Any) -> Any:
    if isinstance(cell, bool) or not isinstance(cell, Real):
        return cell
    return None if math.isnan(cell) else str(cell)


def read_text(path: Path) -> str:
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise ValueError(
            f"{path}: {path.suffix} files are not read; export it as CSV or JSON Lines, or pass a DataFrame"
        )
    with path.open("rb") as stream:  # a pipe has no size to check first
        content = b"" if (size := path.stat().st_size) > MAX_BYTES else stream.read((size or MAX_BYTES) + 1)
    if max(size, len(content)) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB; use a sample of it")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path}: not UTF-8 text, since it holds zero bytes; save the file as UTF-8")
    return text


def _table_rows(path: Path, text: str, names: Names) -> Iterator[Row]:
    # The module's default refuses cells over 128 KiB, which a long prompt can be.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    stream = io.StringIO(text)
    delimiter, header_row, top = _find_header(stream, names)
    padded = any(name != name.lstrip() for name in top)
    stream.seek(0)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=padded, strict=True)
    header: tuple[str, ...] = ()
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            place = f"row {number}"
            # A leading space is part of an answer such as " (A)", unless the header shows that cells are padded.
            cells = [cell.strip(_SPACES) if padded else cell.rstrip(_SPACES) for cell in cells]
            while cells and not cells[-1].strip() and (not header or len(cells) > len(header)):
                cells.pop()
            if not any(cell.strip() for cell in cells):
                continue
            if number < header_row:
                yield Row(place, header, cells, "above the header")
            elif not header:
                header, known = tuple(cells), {"", *map(normal, cells)}
            elif len(cells) > len(header):
                raise ValueError(
                    f"{path}, {place}: {len(cells)} cells under {len(header)} columns; "
                    f"put double quotes around text that holds {delimiter!r}"
                )
            else:
                both = itertools.zip_longest(cells, header, fillvalue="")
                repeats = normal(min(cells, key=len)) in known and all(normal(a) == normal(b) for a, b in both)
                yield Row(place, header, cells, "repeating the header" if repeats else None)
    except csv.Error as error:
        raise ValueError(
            f"{path}, row {number + 1}: a double quote is unclosed or misplaced ({error}); "
            'enclose the whole cell in quotes, and write a quote inside it as ""'
        ) from None


def _find_header(stream: io.StringIO, names: Names) -> tuple[str, int, list[str]]:
    """The delimiter, number and cells of the first row that names two known columns, or else of the likeliest one."""
    candidates = []
    for delimiter in _DELIMITERS:
        stream.seek(0)
        for number, cells in enumerate(itertools.islice(csv.reader(stream, delimiter=delimiter), _HEADER_WITHIN), 1):
            # Behind a padding space, the reader leaves a name's quotes on.
            known = count_known([cell.strip(' "') for cell in cells], names)
            filled = sum(bool(cell.strip()) for cell in cells)
            rank = (-min(known, 2), -min(filled, 2), number, -filled)
            candidates.append((rank, (delimiter, number, cells)))
    if not candidates:
        return ",", 1, []
    (known, *_, width), best = min(candidates)
    if known == -2:
        return best
    # One known name may be a value, such as the label "positive", under an earlier row that is as wide.
    return next(found for rank, found in candidates if found[0] == best[0] and rank[-1] <= width)


def json_rows(path: Path, text: str) -> Iterator[Row]:
    for line, value in _json_values(path, text):
        if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
            value = inner  # {"data": [...]}
        is_array = isinstance(value, list)
        for number, record in enumerate(value if is_array else [value], 1):
            place = f"item {number}" if is_array else f"line {line}"
            if not isinstance(record, dict):
                raise ValueError(f"{path}, {place}: expected an object with named fields, not {record!r:.80}")
            yield Row(place, tuple(record), list(record.values()), None if record else "with no fields")


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value and its line, so that JSON and JSON Lines are read alike."""
    # Numbers keep their spelling; NaN is how pandas writes an empty cell.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_fields)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {line}: not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        yield line, value


def _fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in fields:
        if record.setdefault(name, value) != value:
            raise ValueError(f"an object has two values for {name!r}")
    return record
