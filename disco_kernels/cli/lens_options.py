"""The options that the lens commands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..lenses import Lens

_KINDS = ("logit", "normed")


def add_place_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--at",
        choices=["residual", "post_attn"],
        help="each layer's output (the default), or the stream before its MLP",
    )


def add_texts_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 text files, or JSON Lines with a text field")
    parser.add_argument("--window", type=int, default=128, help="tokens read at once (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling the texts (default: %(default)s)")


def add_lens_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lens", action="append", help="logit, normed, or a Tuned Lens's file; may be repeated")
    add_place_argument(parser)
    parser.add_argument("--other-weights", action="store_true", help="accept a Tuned Lens of this model's relative")
    parser.add_argument("--html", type=Path, help="also write a self-contained page")
    group = parser.add_argument_group("the Normed Lens")
    group.add_argument("--p-norm", type=float, default=2.0, help="(default: 2)")
    group.add_argument("--only-above-one", action="store_true", help="leave vectors shorter than 1 as they are")
    group.add_argument("--power", type=float, default=1.0, help="sharpen the probabilities by this power")


def lens_files(options: argparse.Namespace) -> list[Path | None]:
    paths = [Path(name) for name in options.lens or () if name not in _KINDS]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"--lens is logit, normed or a lens file, and there is no file {path}")
    return [*paths]


def lenses_of(options: argparse.Namespace, model: Any, default: list[str]) -> dict[str, Lens]:
    from ..lenses import LogitLens, NormedLens, TunedLens

    lenses: dict[str, Lens] = {}
    for name in dict.fromkeys(options.lens or default):
        lens: Lens
        if name == "logit":
            lens = LogitLens(model, at=options.at or "residual")
        elif name == "normed":
            variant = {"p": options.p_norm, "only_above_one": options.only_above_one, "power": options.power}
            lens = NormedLens(model, at=options.at or "residual", **variant)
        else:
            lens = TunedLens.load(model, name, same_weights=not options.other_weights)
            if options.at not in (None, lens.at):
                raise ValueError(f"{name} was trained at {lens.at}, not at {options.at}")
        lenses[name if lens.name in lenses else lens.name] = lens
    return lenses
