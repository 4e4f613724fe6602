"""The options that name a file of pairs, and the rule for output files."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..data import Pairs

_COLUMNS = ("prompt", "positive", "negative", "category")


def add_pairs_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", type=Path, help="a CSV, TSV, JSON or JSON Lines file of examples")
    group = parser.add_argument_group("reading the pairs")
    for column in _COLUMNS:
        group.add_argument(f"--{column}-column", metavar="NAME", help=f"the {column} column, if it has another name")
    group.add_argument("--seed", type=int, default=0, help="for splits and letter order (default: %(default)s)")


def read_pairs(options: argparse.Namespace, path: Path | None = None) -> Pairs:
    from ..data import load_pairs

    return load_pairs(path or options.pairs, **{column: getattr(options, f"{column}_column") for column in _COLUMNS})


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace output files that exist")


def check_outputs(options: argparse.Namespace, outputs: list[Path], inputs: list[Path | None]) -> None:
    """Before any long work, and again before writing."""
    taken = {path.resolve() for path in inputs if path is not None}
    for path in outputs:
        if path.resolve() in taken:
            raise ValueError(f"{path} is named as an output, and also as an input or another output")
        taken.add(path.resolve())
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder, or its folder does not exist")
        if path.exists() and not options.force:
            raise FileExistsError(f"{path} exists; pass --force to replace it")
