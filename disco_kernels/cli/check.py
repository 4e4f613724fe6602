"""Run every backend here against the reference, with its error and speed; or say what will run for a model."""

import argparse
import json

from .shared import add_device_arguments, add_json_argument, console, device_and_dtype, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, nargs="+", help="token counts (default: 1 16 256 2048; 1 16 on a CPU)")
    parser.add_argument("--model", help="a model's name or folder: say instead what will run for it, and why")
    add_json_argument(parser)
    add_device_arguments(parser)


def _explain(options: argparse.Namespace) -> int:
    import disco_kernels as dk

    explanation = dk.explain(load_model(options)[0], quiet=True)
    if options.json:
        print(json.dumps(vars(explanation) | {"obstacles": [each._asdict() for each in explanation.obstacles]}))
    else:
        console().print(str(explanation), soft_wrap=True)
    return 0


def run(options: argparse.Namespace) -> int:
    from rich.table import Table

    from ..ops import selfcheck

    if options.model:
        return _explain(options)
    device, dtype = device_and_dtype(options)
    if options.tokens and min(options.tokens) < 1:
        raise ValueError(f"token counts must be at least 1, not {min(options.tokens)}")
    missing = selfcheck.unavailable(device, dtype)
    results = list(selfcheck.run(device, dtype, options.tokens))
    machine = selfcheck.describe_machine(device)
    if options.json:
        print(json.dumps({"machine": machine, "unavailable": missing, "results": [r._asdict() for r in results]}))
    else:
        table = Table("op", "shape", "tokens", "backend", "error", "allowed", "µs", "steering", "", box=None)
        table.pad_edge = False
        for r in results:
            cells = ["-"] * 4 if r.error is None else [f"{r.error:.1e}", f"{r.allowed:.1e}", "-", "-"]
            if r.seconds is not None:
                cells[2:] = f"{r.seconds * 1e6:,.1f}", f"{r.overhead:+.1%}"
            table.add_row(r.op, r.shape, str(r.tokens), r.backend, *cells, "FAILED" if r.failure else "ok")
        out = console()
        out.print(", ".join(f"{name} {value}" for name, value in machine.items()) + f", {dtype}", soft_wrap=True)
        out.print(table)
        out.print("error: the largest against float64. steering: time over the same call unsteered.")
        for backend, reason in missing.items():
            out.print(f"Not run: {backend}, because {reason}.")
        for r in results:
            if r.failure:
                out.print(f"Failed: {r.op} on {r.backend}, {r.shape}, {r.tokens} tokens: {r.failure}")
    return int(any(r.failure for r in results))
