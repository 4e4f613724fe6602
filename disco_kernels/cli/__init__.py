"""The ``disco-kernels`` command. Each subcommand imports what it needs only when it runs, so ``--help`` is quick."""

import argparse
import sys
from collections.abc import Sequence

from . import check, demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="disco-kernels", description="DISCO steering for language models.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (demo, check):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return 130
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        if options.traceback:
            raise
        print(f"disco-kernels: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
