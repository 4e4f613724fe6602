"""The ``disco-kernels`` command. Each subcommand imports what it needs only when it runs, so ``--help`` is quick."""

import argparse
import contextlib
import io
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence

from . import (
    chat,
    check,
    demo,
    estimate,
    evaluate,
    export,
    generate,
    info,
    learn,
    lens,
    lens_diagnose,
    lens_train,
    probe,
    search,
    serve,
    tune,
)  # fmt: skip
from .shared import leads

_COMMANDS = (
    demo, estimate, search, learn, evaluate, generate, chat, probe, lens, lens_train, lens_diagnose, export, serve,
    info, check, tune,
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="disco-kernels", description="DISCO steering for language models.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2].replace("_", " ")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, on_every_rank=command in (estimate, search, learn, evaluate, serve))
    words = list(sys.argv[1:] if arguments is None else arguments)
    at = words[:1] == ["--traceback"]
    if " ".join(words[at : at + 2]) in commands.choices:  # argparse has no commands of two words
        words[at : at + 2] = [" ".join(words[at : at + 2])]
    options, unknown = parser.parse_known_args(words)
    options.passed_on = unknown
    if unknown and options.run is not serve.run:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # tokens and answers hold more than some terminals can show
        sys.stdout.reconfigure(errors="backslashreplace")
    if not leads() and not options.on_every_rank:
        return 0
    try:
        with warnings.catch_warnings(), _ending_as_on_ctrl_c():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return int(options.run(options))
    except KeyboardInterrupt:
        return 130
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        if options.traceback:
            _print_error(traceback.format_exc().rstrip())
        else:
            _say("error", error)
        return 1


@contextlib.contextmanager
def _ending_as_on_ctrl_c() -> Iterator[None]:
    """A polite kill unwinds, so that partial files go and a training is saved. Only the main thread gets signals."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def _say(kind: str, message: object) -> None:
    _print_error(f"disco-kernels: {kind}: {' '.join(str(message).split())}")


def _print_error(text: str) -> None:
    from .terminal import harmless

    print(harmless(text), file=sys.stderr)
