"""Printing, so that text from a file, a model or a user stays text."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text


def harmless(text: str) -> str:
    """Spells out the control characters, other than line breaks and tabs, that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


class PlainConsole(Console):
    """Every string that it prints, in a table or not, passes through ``render_str``."""

    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(harmless(text), **options)
