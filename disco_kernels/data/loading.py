"""Turns a file's or a DataFrame's rows into `Pairs`."""

import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from .cells import unpacked
from .collection import Pairs, match
from .columns import AnswerColumn, Columns, Names, find_columns, normal
from .items import Answered, Item, as_answered, as_prompt, continuing, prompt_key
from .pairs import Pair, as_messages
from .rows import Row, frame_rows, is_frame, read_rows


class _Skip(Exception):
    """A row lacks something; the message says what."""


def load_pairs(
    path: str | os.PathLike[str] | Any,
    *,
    prompt: str | None = None,
    positive: str | None = None,
    negative: str | None = None,
    category: str | None = None,
) -> Pairs:
    """Reads examples from a UTF-8 CSV, TSV, JSON or JSON Lines file of up to 256 MiB, or from a DataFrame.

    The keywords name columns that are not recognised by themselves; `prompt=""` and `category=""` say there is none.
    Skipped rows are counted in one warning. Bad content is a ValueError that names the file, row and cause.
    """
    names = Names(prompt, positive, negative, category)
    for role, name in names._asdict().items():
        if not isinstance(name, str | None):
            raise TypeError(f"{role} must be a column's name, not {name!r}")
    rows = frame_rows(path) if is_frame(path) else read_rows(Path(path), names)
    path = "the table" if is_frame(path) else Path(path)
    items: list[Item] = []
    unpaired: tuple[list[Answered], list[Answered]] = ([], [])
    skipped = defaultdict(list)
    layouts: dict[tuple[str, ...], Columns] = {}
    prompted: dict[bool, str] = {}
    for row in rows:
        where = f"{path}, {row.place}"
        try:
            if row.skip:
                raise _Skip(row.skip)
            if row.header not in layouts:
                layouts[row.header] = find_columns(row.header, names, where)
            columns = layouts[row.header]
            prompted.setdefault(columns.prompt is not None, row.place)
            if len(prompted) == 2:
                raise ValueError(f"{path}, {prompted[False]}: no prompt field, though {prompted[True]} has one")
            system = _text(row, columns.system, where)
            good, bad = ([_instructed(system, each) for each in side] for side in _examples(row, columns, where))
            if _is_one_item(good, bad):
                items.append(_item(row, columns, good, bad, where))
            else:
                unpaired[0].extend(good)
                unpaired[1].extend(bad)
        except _Skip as reason:
            skipped[str(reason)].append(row.place)
        except TypeError as error:  # the file is at fault, not the caller's argument
            raise ValueError(str(error)) from None

    pairs = Pairs.from_items(items) + match(*unpaired)
    if not len(pairs) and not (pairs.positives and pairs.negatives):
        lacking = "negative " if pairs.positives else "positive " if pairs.negatives else ""
        raise ValueError(f"{path}: no {lacking}examples" + (f"; {_describe(skipped)}" if skipped else ""))
    if skipped:
        warnings.warn(f"{path}: {_describe(skipped)}", stacklevel=2)
    return pairs


def _examples(row: Row, columns: Columns, where: str) -> tuple[list[Answered], list[Answered]]:
    good, bad = (_answers(row, column, where) for column in (columns.positive, columns.negative))
    if columns.prompt is None:
        if not (good or bad):
            raise _Skip("with no answers")
        # A column with no name is a row index, unless it holds text.
        cells = dict(zip(row.header, row.cells, strict=False))
        unexplained = [name for name in columns.unexplained if name.strip() or not _is_index(cells.get(name, ""))]
        if unexplained and not all(prompt for prompt, _ in good + bad):
            raise ValueError(
                f"{where}: no prompt column; if it is one of {unexplained!r:.200}, name it with prompt=, "
                'or pass prompt="" for texts with no prompt'
            )
        return good, bad

    if max(columns.prompt, columns.positive.position, columns.negative.position) >= len(row.cells):
        # Not skipped: after an unquoted line break, the next row would be read with half a prompt.
        raise ValueError(
            f"{where}: only {len(row.cells)} of {len(row.header)} cells; "
            "complete or remove the row, and put double quotes around text that holds a line break"
        )
    if _is_blank(row.cells[columns.prompt]):
        raise _Skip("with no prompt")
    if not (good and bad):
        raise _Skip(f"with no {'negative' if good else 'positive'} answer")
    prompt = as_prompt(row.cells[columns.prompt], where)
    return [continuing(prompt, each, where) for each in good], [continuing(prompt, each, where) for each in bad]


def _instructed(system: str, example: Answered) -> Answered:
    prompt, answer = example
    messages = as_messages(prompt)
    has_it = any(each["role"] == "system" and each["content"].strip() == system for each in messages)
    if has_it or not (system and prompt):
        return example
    return [{"role": "system", "content": system}, *messages], answer


def _answers(row: Row, column: AnswerColumn, where: str) -> list[Answered]:
    name = row.header[column.position]
    where = f"{where}, {name!r}"
    is_list = column.is_list or normal(name) in ("positives", "negatives")
    cell = unpacked(_cell(row, column.position), where, is_list=is_list)
    if column.is_list and isinstance(cell, str):
        cell = [piece.strip() for piece in cell.split(";")]
    if not isinstance(cell, list) or (cell and isinstance(cell[0], dict)):
        return [] if _is_blank(cell) else [as_answered(cell, where)]
    return [as_answered(value, f"{where}[{index}]") for index, value in enumerate(cell) if not _is_blank(value)]


def _is_one_item(good: list[Answered], bad: list[Answered]) -> bool:
    prompts = {prompt_key(prompt) for prompt, _ in good + bad}
    return bool(good and bad) and len(prompts) == 1 and (prompts != {""} or len(good) == len(bad) == 1)


def _item(row: Row, columns: Columns, good: list[Answered], bad: list[Answered], where: str) -> Item:
    yes, no, category = (
        _text(row, at, where) for at in (columns.positive.best, columns.negative.best, columns.category)
    )
    pair = Pair(good[0][0], yes or good[0][1], no or bad[0][1])
    positives, negatives = (tuple(answer for _, answer in side) for side in (good, bad))
    return Item(pair, positives, negatives, category or None)


def _text(row: Row, position: int | None, where: str) -> str:
    cell = _cell(row, position)
    if position is not None and not isinstance(cell, str | None):
        raise ValueError(f"{where}: {row.header[position]!r} must be text, not {cell!r:.80}")
    return (cell or "").strip()


def _cell(row: Row, position: int | None) -> Any:
    return row.cells[position] if position is not None and position < len(row.cells) else None


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, list | np.ndarray) and not len(cell))


def _describe(skipped: dict[str, list[str]]) -> str:
    total = sum(map(len, skipped.values()))
    reasons = (
        f"{len(places)} {reason} ({', '.join(places[:5])}{', ...' if places[5:] else ''})"
        for reason, places in skipped.items()
    )
    return f"skipped {total} row{'s' if total > 1 else ''}: {'; '.join(reasons)}"


def _is_index(cell: object) -> bool:
    return not str(cell).strip() or str(cell).strip().isdigit()
