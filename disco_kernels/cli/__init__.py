"""The ``disco-kernels`` command. Each subcommand imports what it needs only when it runs, so ``--help`` is quick."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence

from . import check, demo, estimate, evaluate, export, generate, info, lens, lens_diagnose, lens_train, search


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="disco-kernels", description="DISCO steering for language models.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (demo, estimate, search, evaluate, generate, lens, lens_train, lens_diagnose, export, info, check):
        name = command.__name__.rpartition(".")[2].replace("_", " ")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    words = list(sys.argv[1:] if arguments is None else arguments)
    at = words[:1] == ["--traceback"]
    if " ".join(words[at : at + 2]) in commands.choices:  # argparse has no commands of two words
        words[at : at + 2] = [" ".join(words[at : at + 2])]
    options = parser.parse_args(words)
    # A polite kill unwinds as Ctrl-C does, so that partial files go and a training is saved.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return int(options.run(options))
    except KeyboardInterrupt:
        return 130
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        if options.traceback:
            raise
        _say("error", error)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say(kind: str, message: object) -> None:
    print(f"disco-kernels: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
