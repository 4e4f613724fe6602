"""The one kind of progress bar."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(title: str, unit: str, shown: bool | None, items: Any = None, **options: Any) -> Any:
    """With ``shown=None`` it appears on a terminal, after two seconds."""
    hidden = None if shown is None else not shown
    return tqdm(items, desc=title, unit=unit, leave=False, delay=0 if shown else 2, disable=hidden, **options)
