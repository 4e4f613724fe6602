"""``load_pairs``: examples from a file or a DataFrame."""

import os
from typing import Any

from .collection import Pairs, read_pairs
from .columns import Names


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
    return read_pairs(path, names)
