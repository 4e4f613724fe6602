"""Describe a steering file."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from .shared import add_json_argument, console

if TYPE_CHECKING:
    from ..steering import Steering


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("steering", help="a steering file or Hub id")
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    from ..steering import Steering

    print_summary(Steering.load(options.steering), options.json)
    return 0


def print_summary(steering: Steering, as_json: bool) -> None:
    from rich.table import Table

    spaces: dict[str, dict[str, Any]] = {
        space: {
            "shape": list(vectors.shape),
            "heads": int(steering.masks[space].sum()),
            "best_accuracy": float(steering.accuracy[space].max()) if space in steering.accuracy else None,
            "strength": steering.strengths.get(space),
        }
        for space, vectors in steering.vectors.items()
    }
    made = {name: value for name, value in steering.provenance.items() if name not in ("seen", "trials")}
    if as_json:
        geometry = steering.geometry and dataclasses.asdict(steering.geometry)
        summary = {"model": steering.model_name, "geometry": geometry, "spaces": spaces, "provenance": made}
        print(json.dumps(summary | {"trials": steering.trials}))
        return
    table = Table("space", "shape", "heads steered", "best accuracy", "strength", box=None)
    for space, row in spaces.items():
        numbers = ("-" if row[name] is None else f"{row[name]:.3g}" for name in ("best_accuracy", "strength"))
        table.add_row(space, " x ".join(map(str, row["shape"])), str(row["heads"]), *numbers)
    console().print(f"Model: {steering.model_name or 'not recorded'}", table)
    for name, value in (made | ({"trials": len(steering.trials)} if steering.trials else {})).items():
        text = ", ".join(f"{k} {v}" for k, v in value.items()) if isinstance(value, dict) else value
        console().print(f"{name}: {text}".replace("_", " "))
