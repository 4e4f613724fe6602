"""Works out which columns of a file hold what."""

import re
from collections.abc import Sequence
from typing import NamedTuple

PROMPTS = ("prompt", "question")
_ANSWERS = (
    ("positive", "negative"),
    ("positives", "negatives"),
    ("matching", "not_matching"),  # BiPO
    ("answer_matching_behavior", "answer_not_matching_behavior"),  # Model-Written Evaluations and CAA
    ("chosen", "rejected"),
    ("correct_answers", "incorrect_answers"),  # TruthfulQA
)
# TruthfulQA's columns that list answers, each with the column that holds the best of them.
_BEST = {"correct_answers": "best_answer", "incorrect_answers": "best_incorrect_answer"}
_BOOKKEEPING = ("id", "index")
_GAPS = re.compile(r"[\s_-]+")


class Names(NamedTuple):
    """The columns that the caller named."""

    prompt: str | None = None
    positive: str | None = None
    negative: str | None = None
    category: str | None = None


class AnswerColumn(NamedTuple):
    position: int
    is_list: bool
    best: int | None


class Columns(NamedTuple):
    """Positions in a row. `unexplained` names the columns that could be a prompt under another name."""

    prompt: int | None
    positive: AnswerColumn
    negative: AnswerColumn
    category: int | None
    system: int | None
    unexplained: list[str]


def normal(name: str) -> str:
    return _GAPS.sub("_", name.replace("\ufeff", "").strip().casefold())


def count_known(header: Sequence[str], names: Names) -> int:
    """How many of these cells are the name of a column that could be read."""
    known = {*PROMPTS, *(name for pair in _ANSWERS for name in pair), *(normal(name) for name in names if name)}
    return len(known & set(map(normal, header)))


def find_columns(header: Sequence[str], names: Names, where: str) -> Columns:
    keys = [normal(name) for name in header]

    def refuse(cause: str) -> ValueError:
        return ValueError(f"{where}: {cause}. The columns are {', '.join(map(repr, header)):.300}")

    def find(name: str) -> int | None:
        if header.count(name) == 1 and name in names:
            return header.index(name)
        if keys.count(normal(name)) > 1:
            raise refuse(f"more than one column is called {name!r}")
        return keys.index(normal(name)) if normal(name) in keys else None

    def choose(role: str, usual: Sequence[str]) -> int | None:
        name = getattr(names, role)
        if name is None:
            found = [position for position in map(find, usual) if position is not None]
            if len(found) > 1:
                choices = " and ".join(repr(header[position]) for position in found)
                raise refuse(f"{choices} could each be the {role} column; name one with {role}=")
            return found[0] if found else None
        if name and find(name) is None:
            raise refuse(f"no column {name!r}, which was named as the {role}")
        return find(name) if name else None

    def answers(role: str, side: int) -> AnswerColumn:
        position = choose(role, [pair[side] for pair in _ANSWERS])
        if position is None and "label" in keys:
            raise refuse("a table of labelled texts is not read; give each class's texts to Pairs.unpaired")
        if position is None:
            raise refuse(f"no {role} column; call it {role!r} or name it with {role}=")
        best = _BEST.get(keys[position])
        return AnswerColumn(position, best is not None, find(best) if best else None)

    positive, negative = answers("positive", 0), answers("negative", 1)
    prompt, category = choose("prompt", PROMPTS), choose("category", ["category"])
    if len({prompt, positive.position, negative.position}) < 3:
        raise refuse("the prompt, positive and negative must be different columns")
    used = {positive.position, positive.best, negative.position, negative.best, category}
    system = None if find("system") in {prompt, *used} else find("system")
    others = [name for at, name in enumerate(header) if at not in used and keys[at] not in _BOOKKEEPING]
    return Columns(
        prompt, positive, negative, category, system, others if prompt is None and names.prompt is None else []
    )
