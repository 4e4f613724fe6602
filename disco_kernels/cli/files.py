"""The options that name input files, and the rule for output files."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .shared import leads

if TYPE_CHECKING:
    from ..data import Pairs
    from ..steering import Steering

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


def _strength(text: str) -> tuple[str, float]:
    space, _, value = text.partition("=")
    try:
        return space, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like v=0.5") from None


def add_strength_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strength", type=_strength, action="append", metavar="SPACE=NUMBER", help="in place of the stored strengths"
    )


def load_steering(options: argparse.Namespace, name: str) -> Steering:
    from ..steering import Steering

    if name.lower().endswith(".gguf") and options.model:  # it does not say how many layers there are
        from transformers import AutoConfig

        return Steering.load(name, layers=AutoConfig.from_pretrained(options.model).get_text_config().num_hidden_layers)
    return Steering.load(name)


def read_steering(options: argparse.Namespace) -> Steering:
    """With the strengths to use stored in it."""
    steering = load_steering(options, options.steering)
    steering = steering.at(**dict(options.strength)) if options.strength else steering
    if not steering.strengths:
        raise ValueError(f"{options.steering} stores no strengths: pass some, such as --strength v=0.5")
    return steering


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace output files that exist, but never a folder")


def check_outputs(options: argparse.Namespace, outputs: list[Path], inputs: list[Path | None]) -> None:
    """Before any long work, and again before writing."""
    taken = {path.resolve() for path in inputs if path is not None}
    for path in outputs if leads() else []:
        if path.resolve() in taken:
            raise ValueError(f"{path} is named as an output, and also as an input or another output")
        taken.add(path.resolve())
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder, or its folder does not exist")
        if path.exists() and not options.force:
            raise FileExistsError(f"{path} exists; pass --force to replace it")
