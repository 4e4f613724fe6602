"""The options that say how steerings are applied, and how answers are sampled."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .files import add_strength_argument
from .shared import name_and_number, one_each


def add_mode_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode",
        choices=["add", "ablate", "clamp"],
        default="add",
        help="add the vectors, remove their directions, or set the amount of them (default: %(default)s)",
    )


def add_tokens_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens",
        choices=["all", "prompt", "response"],
        default="all",
        help="which tokens to steer; the response begins at the prompt's last token (default: %(default)s)",
    )


def add_applying_arguments(parser: argparse.ArgumentParser, more_on_strength: str = "") -> None:
    add_strength_argument(parser, more_on_strength)
    parser.add_argument(
        "--weight",
        type=name_and_number,
        action="append",
        metavar="NAME=NUMBER",
        help="multiplies a steering's strengths; its name is that of its file, without the ending (default: 1)",
    )
    add_mode_argument(parser)
    add_tokens_argument(parser)


def _named_sources(texts: Sequence[str]) -> dict[str, str]:
    """Each ``[NAME=]STEERING`` by its name."""
    sources: dict[str, str] = {}
    for text in texts:
        name, _, source = text.partition("=")
        if not source or not name.replace("-", "_").isidentifier() or Path(text).exists():
            name, source = "_".join(Path(text).stem.split()), text
        if name in sources:
            raise ValueError(f"two steerings would be called {name!r}; name one, as in other={source}")
        sources[name] = source
    return sources


def read_mix[T](
    options: argparse.Namespace, texts: Sequence[str], read: Callable[[argparse.Namespace], T]
) -> tuple[dict[str, T], dict[str, float]]:
    """What ``read`` makes of each steering, by name; and the weights that were given."""
    sources, weights = _named_sources(texts), one_each("--weight", options.weight)
    if unknown := [name for name in weights if name not in sources]:
        raise ValueError(f"--weight names {unknown[0]!r}, but the steerings are {', '.join(map(repr, sources))}")
    return {name: read(argparse.Namespace(**vars(options) | {"steering": s})) for name, s in sources.items()}, weights


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-new-tokens", type=int, default=256, help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="(default: 0, which is greedy)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    """Seeds the sampler, and returns its arguments for ``generate``."""
    import torch

    torch.manual_seed(options.seed)
    return {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}
