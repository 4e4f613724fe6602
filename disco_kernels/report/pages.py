"""A finished page, and the templates that pages come from."""

import html
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from ..files import write_atomically
from . import words

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.globals["words"] = words


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


@dataclass(frozen=True, repr=False)
class Page:
    """HTML that needs no other file, network or script. A notebook displays it."""

    html: str
    height: int = 800

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.html.encode())

    def _repr_html_(self) -> str:
        """In a frame, so that neither its styles nor the notebook's reach the other."""
        style = f"width: 100%; height: {self.height}px; border: 0"
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'
