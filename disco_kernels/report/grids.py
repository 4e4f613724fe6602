"""A lens's readings as layer-by-token grids of text, for the page and the terminal alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..lenses.readings import Comparison, Reading
from .tokens import labeller

MEASURES = {"probability": "the top token's probability", "entropy": "entropy", "kl": "KL to the final distribution"}
_DIVERGENCE = "KL(steered \N{DOUBLE VERTICAL LINE} unsteered)"
_MOST_CELLS = 500_000

AnyReadings = Reading | Comparison | Mapping[str, Reading]


class Cell(NamedTuple):
    top: list[tuple[str, float]]  # tokens and their probabilities
    entropy: float
    kl: float
    value: float  # of the measure that shades it
    shade: float  # from 0 to 1
    changed: bool  # whether steering changed the top token


class Grid(NamedTuple):
    title: str
    measure: str
    most: float  # the value of the deepest shade
    tokens: list[str]
    rows: dict[str, list[Cell]]  # by layer, the embeddings first


def grids_of(tokenizer: Any, readings: AnyReadings, measure: str = "probability") -> list[Grid]:
    """One for each prompt and reading. A comparison's steered grid is shaded by how far the steering moved it."""
    if measure not in MEASURES:
        raise ValueError(f"unknown measure {measure!r}; choose from {', '.join(MEASURES)}")
    compared = readings if isinstance(readings, Comparison) else None
    if isinstance(readings, Comparison):
        readings = {"Unsteered": readings.unsteered, "Steered": readings.steered}
    named = readings if isinstance(readings, Mapping) else {"": readings}
    if not named or not all(isinstance(each, Reading) and each.top_tokens.shape[-1] for each in named.values()):
        raise TypeError("expected a lens's reading with top_k of 1 or more, a comparison, or readings by name")
    if (cells := sum(len(each.kl) * int(each.mask.sum()) for each in named.values())) > _MOST_CELLS:
        raise ValueError(f"that is {cells:,} cells, and a table holds at most {_MOST_CELLS:,}; read fewer tokens")
    values = {
        n: r.top_probabilities[..., 0] if measure == "probability" else getattr(r, measure) for n, r in named.items()
    }
    most = 1.0 if measure == "probability" else max(float(each.max()) for each in values.values())
    label, grids = labeller(tokenizer), []
    for row in range(prompts := max(len(each.mask) for each in named.values())):
        for name, reading in named.items():
            if row < len(reading.mask):
                title = ", ".join(filter(None, [name, f"prompt {row + 1}" * (prompts > 1)]))
                shading, usual = (MEASURES[measure], values[name], most), reading
                if compared is not None and reading is compared.steered:
                    shading = _DIVERGENCE, compared.divergence, float(compared.divergence.max())
                    usual = compared.unsteered
                grids.append(_grid(title, reading, usual, row, label, *shading))
    return grids


def _grid(
    title: str, reading: Reading, usual: Reading, row: int, label: Callable[[int], str], measure: str, values: Tensor,
    most: float,
) -> Grid:  # fmt: skip
    real, changed = reading.mask[row], reading.top_tokens[..., 0] != usual.top_tokens[..., 0]
    measures = reading.top_tokens, reading.top_probabilities, reading.entropy, reading.kl, values, changed
    rows = {}
    for entry, layer in enumerate(zip(*(each[:, row, real].tolist() for each in measures), strict=True)):
        rows[str(entry) if entry else "input"] = [
            Cell(list(zip(map(label, top), shares, strict=True)), entropy, kl, value, value / (most or 1), differs)
            for top, shares, entropy, kl, value, differs in zip(*layer, strict=True)
        ]
    return Grid(title, measure, most, [label(token) for token in reading.input_ids[row, real].tolist()], rows)
