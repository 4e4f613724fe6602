"""How the report names spaces and methods, and writes numbers."""

import math
from collections.abc import Mapping

from ..steering.spaces import LAYER_SPACES

SPACES = {
    "q": "Query",
    "k": "Key",
    "v": "Value",
    "head_out": "Head output",
    "attn_in": "Attention input",
    "attn_out": "Attention output",
    "post_attn": "Post-attention",
    "mlp_in": "MLP input",
    "mlp_out": "MLP output",
    "residual": "Residual stream",
}
METHODS = {
    "unsteered": "Unsteered",
    "disco-q": "DISCO-Q",
    "disco-v": "DISCO-V",
    "disco-qv": "DISCO-QV",
    "keys": "Keys",
    "iti": "ITI",
    "caa": "CAA",
    "post-attn": "Post-attention",
    "mlp-in": "MLP input",
    "mlp-out": "MLP output",
    "comm": "Communication",
    "attn-out": "Attention output",
}
MISSING = "\N{EN DASH}"
MINUS = "\N{MINUS SIGN}"


def measured(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def space_name(space: str) -> str:
    return SPACES.get(space, space)


def method_name(method: str) -> str:
    return METHODS.get(method, method)


def unit(space: str) -> str:
    return "layer" if space in LAYER_SPACES else "head"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None, spec: str = ".3f") -> str:
    return format(value, spec).replace("-", MINUS) if measured(value) else MISSING


def percent(share: float | None) -> str:
    return number(share, ".1%")


def heads_text(heads: Mapping[str, int]) -> str:
    """``24 heads`` or ``1 layer``; with several spaces, ``24 q heads, 8 v heads``."""
    parts = (counted(n, f"{space} {unit(space)}" if len(heads) > 1 else unit(space)) for space, n in heads.items())
    return ", ".join(parts) or MISSING


def strengths_text(strengths: Mapping[str, float]) -> str:
    """``1.5``; with several spaces, ``q 1.5, v 0.25``."""
    parts = (f"{space} " * (len(strengths) > 1) + number(value, ".4g") for space, value in strengths.items())
    return ", ".join(parts) or MISSING
