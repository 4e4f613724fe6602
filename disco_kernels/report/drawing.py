"""What the plots share: one look, and the way from a figure to an image in the page."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under every common colour blindness.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
INK, GREY = "#1b1f24", "#6b7280"

# Each plot is about as wide as a phone, and the page puts as many in a row as fit, so text stays legible.
WIDTH = 3.8

_STYLE: dict[str, Any] = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.fonttype": "none",
    "svg.hashsalt": "disco",  # The same results give the same page.
}


@dataclass(frozen=True)
class Panel:
    """One plot, as a data URI. Its title and note are set in HTML, where they wrap and any alphabet works."""

    title: str
    note: str
    image: str


@contextmanager
def house_style() -> Iterator[None]:
    """Sets aside the user's matplotlib settings (LaTeX text, a dark theme) while the report draws."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def new_figure(height: float, *, left: float = 0.62, right: float = 0.16, bottom: float = 0.48) -> Figure:
    """A figure with margins in inches. Fixed margins line panels up, and save a layout pass over each."""
    figure = Figure(figsize=(WIDTH, height))
    figure.subplots_adjust(left / WIDTH, bottom / height, 1 - right / WIDTH, 1 - 0.1 / height, hspace=0.12)
    return figure


def panel(figure: Figure, title: str, note: str = "") -> Panel:
    # As an image of its own, an SVG cannot clash with another's ids or with the page's styles.
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Panel(title, note, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())
