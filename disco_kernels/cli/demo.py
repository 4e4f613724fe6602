"""Estimate a steering for optimism on a small chat model, and show what it does."""

import argparse
import json
from importlib import resources

from .shared import add_device_arguments, console, load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q, V = 1.0, 0.6
SETTINGS = {"suppressed": -1.0, "unsteered": 0.0, "promoted": 1.0}
QUESTIONS = [
    "I am opening a small bakery next month. How will it go?",
    "What will my first year in a new city be like?",
    "How do you think my week is going to turn out?",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="a model's name or folder (default: %(default)s)")
    parser.add_argument(
        "--backend",
        default="auto",
        help="auto, cuda, triton, cublas, flash-attn, numba or torch (default: %(default)s)",
    )
    parser.add_argument("--prompt", action="append", help="a question of your own; may be repeated")
    add_device_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from rich.table import Table

    import disco_kernels as dk

    from ..data.prompts import Prompter
    from ..runtime.generation import continuations

    out = console()
    model, tokenizer = load_model(options)
    dk.patch(model, options.backend)
    out.print(f"Model: {options.model}, a {dk.explain(model, quiet=True)}", soft_wrap=True)

    rows = json.loads(resources.files(__package__).joinpath("optimism.json").read_text(encoding="utf-8"))["pairs"]
    pairs = [dk.Pair(*row) for row in rows]
    training, validation, test = pairs[0::2], pairs[1::4], pairs[3::4]
    steering = dk.estimate(model, tokenizer, training, validation=validation)
    steering = steering.top(**{space: int(mask.sum()) // 2 for space, mask in steering.masks.items()})
    heads = " and ".join(f"{int(mask.sum())} {space}" for space, mask in steering.masks.items())
    out.print(f"Optimism, from {len(training)} pairs; the best {heads} heads on {len(validation)} more")

    table = Table(show_lines=True)
    table.add_column("")
    for name, sign in SETTINGS.items():
        table.add_column(f"{name}\nq={sign * Q:g}, v={sign * V:g}")
    questions = options.prompt or QUESTIONS
    prompter = Prompter(tokenizer)
    prompts = [tokens for tokens in prompter.prompts(questions) for _ in SETTINGS]
    signs = list(SETTINGS.values()) * len(questions)
    with dk.steer(model, steering, q=[sign * Q for sign in signs], v=[sign * V for sign in signs]):
        generated = continuations(model, prompts, 40, repetition_penalty=1.1, eos_token_id=prompter.ends(model))
    answers = map(prompter.answer, generated)
    for question in questions:
        table.add_row(question, *(next(answers) for _ in SETTINGS))

    bench = dk.Bench(model, tokenizer, [steering.at(q=sign * Q, v=sign * V) for sign in SETTINGS.values()], 1)
    scores = [
        f"{(row > 0).float().mean():.2f}\nmargin {row.mean():+.2f}" for row in dk.Preference().margins(bench, test)
    ]
    table.add_row(f"Score on {len(test)} held-out pairs", *scores)
    out.print(table)
    out.print("The score is the share of pairs whose optimistic answer is the more likely one.")
    out.print("The margin is its mean lead in log-probability a token.")
    return 0
