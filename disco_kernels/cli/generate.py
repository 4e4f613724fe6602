"""Answer prompts under a steering."""

import argparse
import json
from typing import Any

from .files import add_strength_argument, read_sweep
from .own_model import load_own_model
from .shared import add_json_argument, add_model_arguments, add_template_argument, console, template_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("steering", help="a steering file or Hub id")
    parser.add_argument("prompts", nargs="+", help="the questions to answer")
    add_model_arguments(parser)
    add_strength_argument(parser, "; repeat a space to get an answer for each value")
    add_template_argument(parser)
    parser.add_argument("--compare", action="store_true", help="show the unsteered answers too")
    parser.add_argument("--max-new-tokens", type=int, default=256, help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="(default: 0, which is greedy)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    import torch
    from rich.table import Table

    import disco_kernels as dk

    from ..data.prompts import Prompter
    from ..tuning.bench import continuations
    from ..tuning.examples import template_arguments_of

    sweep = read_sweep(options)
    arguments = template_arguments_of(sweep, template_arguments(options))
    model, tokenizer = load_own_model(options, sweep[:1])
    prompter = Prompter(tokenizer, template_arguments=arguments)
    labels = [", ".join(f"{space}={value}" for space, value in each.strengths.items()) for each in sweep]
    columns: dict[str, Any] = dict(zip(labels if len(sweep) > 1 else ["steered"], sweep, strict=True))
    columns |= {"unsteered": None} if options.compare else {}
    prompts = [tokens for tokens in prompter.prompts(options.prompts) for _ in columns]
    sampling: dict[str, Any] = {"do_sample": True, "temperature": options.temperature} if options.temperature else {}
    torch.manual_seed(options.seed)
    with dk.steer(model, list(columns.values()) * len(options.prompts)):
        answers = iter(
            continuations(model, prompts, options.max_new_tokens, eos_token_id=prompter.ends(model), **sampling)
        )
    rows = [
        {"prompt": prompt} | {name: prompter.answer(next(answers)) for name in columns} for prompt in options.prompts
    ]
    if options.json:
        print(json.dumps(rows))
    else:
        table = Table("prompt", *columns, show_lines=True)
        for row in rows:
            table.add_row(*row.values())
        console().print(table)
    return 0
