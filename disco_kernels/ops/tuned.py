"""The file that ``disco-kernels tune`` leaves for a card: a table like the built-in ones, and what it is valid for."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..files import cache_folder, replacing
from ..kernels import tiles
from ..kernels.cards import card_of
from ..kernels.tiles import Case, Table, Tile
from . import machine
from .slow_paths import Obstacle, tell_once

FORMAT_VERSION = 1
_TILED = ("qkv", "prefill", "decode", "summary")
_BACKENDS = {
    "qkv_backends": ("cuda", "triton", "unfused"),
    "prefill_backends": ("triton", "cudnn", "torch"),
    "linear_backends": ("cuda", "torch"),
    "gated_backends": ("cuda", "torch"),
}


class Loaded(NamedTuple):
    path: Path | None = None  # if a tuned table is in use
    obstacle: Obstacle | None = None


def path_for(device: torch.device) -> Path:
    return cache_folder() / "tuned" / f"{machine.card_name(device)}.json"


@functools.cache
def load(device: torch.device) -> Loaded:
    """Puts the card's tuned table ahead of the built-in ones, if it has one that can be used."""
    try:
        table = read(device)
    except ValueError as error:
        remedy = "The built-in tables are used. Run `disco-kernels tune` again, or delete the file."
        tell_once(obstacle := Obstacle("tuned kernels", f"{path_for(device)} {error}", remedy))
        return Loaded(obstacle=obstacle)
    tiles.prefer(card_of(device), table)
    return Loaded(path_for(device) if table else None)


def read(device: torch.device) -> Table:
    """The card's tuned table, empty if there is no file. A ``ValueError`` says what is wrong with one."""
    try:
        table = json.loads(path_for(device).read_bytes())
        about = table.pop("about")
        version, versions = about["format_version"], dict(about["versions"])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"is damaged ({type(error).__name__}: {error})") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"has format version {version}, and this release reads version {FORMAT_VERSION}")
    now = machine.versions()
    if changed := [name for name in now | versions if now.get(name) != versions.get(name)]:
        raise ValueError(f"is stale: it was timed with another {' and another '.join(changed)} version")
    for subject, rules in table.items():
        if not (isinstance(rules, list) and all(_is_rule(subject, rule) for rule in rules)):
            raise ValueError(f"is damaged (a rule for {subject!r} cannot be read)")
    return dict(table)


def write(device: torch.device, table: Table) -> None:
    """Writes the card's table with a rule on each line, as in the built-in tables."""
    about = {"format_version": FORMAT_VERSION, "card": machine.card_name(device), "versions": machine.versions()}
    parts = [f'  "about": {json.dumps(about)}']
    for subject, rules in table.items():
        parts.append(f'  "{subject}": [\n' + ",\n".join(f"    {json.dumps(rule)}" for rule in rules) + "\n  ]")
    path = path_for(device)
    with replacing(path) as partial:
        partial.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")


def _is_rule(subject: str, rule: Any) -> bool:
    if not (isinstance(rule, dict) and isinstance(rule.get("when"), dict)):
        return False
    of_a_tile = ("load", "waves", "fill") if subject in (*_TILED, "qkv_backends") else ()
    facts, use = (*Case._fields, *of_a_tile), rule.get("use")
    if not all(name in facts and _is_condition(name, wanted) for name, wanted in rule["when"].items()):
        return False
    if subject in _BACKENDS:
        return isinstance(use, list) and all(name in _BACKENDS[subject] for name in use)
    if not (subject in _TILED and isinstance(use, dict) and set(use) == set(Tile._fields)):
        return False
    tile = Tile(**use)
    whole = all(type(size) is int and size > 0 for size in tile[:5])
    return whole and all(size.bit_count() == 1 for size in tile[:4]) and tile.load in ("pointer", "tma")


def _is_condition(name: str, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return isinstance(wanted, int | float | str)
    bounds = set(wanted) <= {"min", "max"} and all(isinstance(bound, int | float) for bound in wanted.values())
    return bounds and name not in ("kernel", "load")
