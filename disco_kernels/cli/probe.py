"""Score texts, and each of their tokens, along a steering's direction."""

from __future__ import annotations

import argparse
import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from .files import add_force_argument, add_format_arguments, check_outputs, load_steering, naming_options
from .own_model import load_own_model
from .shared import add_json_argument, add_model_arguments, add_template_argument, console, template_arguments

if TYPE_CHECKING:
    from ..tuning.probe_scores import ProbeScores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("steering", help="a steering file or Hub id")
    parser.add_argument(
        "texts", nargs="*", help="answers, or prompts for a steering made from prompts; optional with --file"
    )
    parser.add_argument(
        "--file",
        type=Path,
        action="append",
        default=[],
        help="more texts: a .txt file with one on each line, a JSON list, or a table; may be repeated",
    )
    parser.add_argument("--text-column", metavar="NAME", help="a table's column of texts, if it has an unusual name")
    add_format_arguments(parser)
    parser.add_argument("--prompt", help="read the texts as answers to this")
    add_model_arguments(parser)
    add_template_argument(parser)
    parser.add_argument("--html", type=Path, help="also write a self-contained page")
    add_force_argument(parser)
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    outputs = [options.html] if options.html else []
    check_outputs(options, outputs, [Path(options.steering), *options.file])
    texts = _texts(options)
    from ..report.probe_page import probe_page
    from ..tuning.probing import linear_classifiers, probe

    steering = load_steering(options, options.steering)
    linear_classifiers(steering)  # refuses a steering that cannot probe, before the model loads
    if options.prompt and steering.provenance.get("examples") == "prompts":
        raise ValueError("the steering was estimated from prompts alone, so it reads no answers: leave out --prompt")
    model, tokenizer = load_own_model(options, [steering])
    given = [(options.prompt, text) for text in texts] if options.prompt else texts
    found = probe(model, tokenizer, steering, given, template_arguments=template_arguments(options))
    if options.html:
        check_outputs(options, outputs, [])
        probe_page(found, title=f"Probe along {options.steering}").save(options.html)
    if options.json:
        rows = zip(texts, found.scores.tolist(), found.tokens, [s.tolist() for s in found.token_scores], strict=True)
        print(json.dumps([dict(zip(("text", "score", "tokens", "token_scores"), row, strict=True)) for row in rows]))
    else:
        _print_shaded(found)
    return 0


def _texts(options: argparse.Namespace) -> list[str]:
    from ..data import load_texts

    texts = list(options.texts)
    for text in texts:
        if not text.strip():
            raise ValueError("one of the texts is empty")
        if len(text) < 256 and os.path.isfile(text):  # noqa: PTH113 (it never raises)
            warnings.warn(f"{text} is scored as it stands; to read that file, pass --file {text}", stacklevel=1)
    with naming_options({"column": "--text-column", "encoding": "--encoding", "sheet": "--sheet"}):
        texts += load_texts(
            *options.file, column=options.text_column, lines=True, encoding=options.encoding, sheet=options.sheet
        )
    if not texts:
        raise ValueError("there is nothing to score: give some texts, or --file")
    return texts


def _print_shaded(found: ProbeScores) -> None:
    from rich.color import Color, blend_rgb
    from rich.color_triplet import ColorTriplet
    from rich.style import Style
    from rich.table import Table
    from rich.text import Text

    from ..tuning.probe_scores import legend, shade
    from .terminal import harmless

    def style(score: float) -> Style:
        """Black on a tint of white, since the terminal's own colours are unknown."""
        colour, opacity = shade(score)
        tint = blend_rgb(ColorTriplet(255, 255, 255), ColorTriplet(*colour), opacity)
        return Style(color="#000000", bgcolor=Color.from_triplet(tint))

    table, out = Table(box=None), console()
    table.add_column("score", justify="right", no_wrap=True)
    table.add_column("text", overflow="fold")
    for score, tokens, scores in zip(found.scores.tolist(), found.tokens, found.token_scores, strict=True):
        shaded = zip(map(harmless, tokens), map(style, scores.tolist()), strict=True)
        table.add_row(f"{score:+.2f}", Text.assemble(*shaded))
    out.print(table)
    if out.color_system and not out.no_color:
        out.print(legend(found.read))
