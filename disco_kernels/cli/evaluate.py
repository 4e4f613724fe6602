"""Score tuned steerings on test pairs, beside the unsteered model."""

import argparse
import dataclasses
import json
from pathlib import Path

from .files import add_pairs_arguments, read_pairs
from .scoring import add_scorer_arguments, print_evaluation, scorers_of
from .shared import add_json_argument, add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pairs_arguments(parser)
    parser.add_argument("steerings", type=Path, nargs="+", help="steering files that store their strengths")
    add_model_arguments(parser)
    parser.add_argument("--answers", type=int, default=100, help="prompts to measure degradation on (default: 100)")
    add_scorer_arguments(parser)
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    import disco_kernels as dk

    pairs, steerings, scorers = (
        read_pairs(options),
        [dk.Steering.load(p) for p in options.steerings],
        scorers_of(options),
    )
    model, tokenizer = load_model(options, options.model or steerings[0].model_name)
    length = {"max_new_tokens": options.max_new_tokens} if options.max_new_tokens else {}
    evaluation = dk.evaluate(model, tokenizer, steerings, pairs, answered_pairs=options.answers, **length, **scorers)
    if options.json:
        print(json.dumps(dataclasses.asdict(evaluation)))
    else:
        print_evaluation(evaluation)
    return 0
