"""What a request asks for: text such as "warm=0.5,brief", and the salt that keeps its cached keys and values apart."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping
from typing import Any

FIELD = "steering"
MAX_WEIGHT = 100.0
MAX_CHARACTERS = 4096

# Names and weights, sorted and without zeros, so that each setting has one form. Empty is unsteered.
Mix = tuple[tuple[str, float], ...]


def weights_in(extra_args: Mapping[str, Any] | None) -> dict[str, float]:
    """The weight of each name in a request's extra arguments."""
    if (text := (extra_args or {}).get(FIELD)) is None:
        return {}
    if not isinstance(text, str):
        raise ValueError(f"{FIELD} must be text such as 'warm=0.5,brief', not {text!r:.80}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{FIELD} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    weights: dict[str, float] = {}
    for term in text.split(",") if text.strip() else ():
        name, has_weight, weight = term.partition("=")
        if not (name := normal_name(name)):
            raise ValueError(f"{FIELD} has a part with no name: write it like 'warm=0.5,brief', not {text!r:.80}")
        if name in weights:
            raise ValueError(f"{FIELD} names {name!r:.80} twice")
        weights[name] = _weight(name, weight) if has_weight else 1.0
    return weights


def mix_of(weights: Mapping[str, float]) -> Mix:
    return tuple(sorted((name, weight) for name, weight in weights.items() if weight))


def normal_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())  # macOS stores an accent in a file's name as a second character


def salt_for(mix: Mix, own: str | None) -> str | None:
    """Equal only for equal mixes with equal salts of the user's own. No salt that a user writes can pass for it."""
    return hashlib.sha256(json.dumps([mix, own or None]).encode()).hexdigest() if mix or own else None


def _weight(name: str, text: str) -> float:
    try:
        if abs(weight := float(text)) <= MAX_WEIGHT:
            return weight
    except ValueError:
        pass
    limits = f"from {-MAX_WEIGHT:g} to {MAX_WEIGHT:g}"
    raise ValueError(f"the weight of {name!r:.80} must be a number {limits}, not {text.strip()!r:.80}")
