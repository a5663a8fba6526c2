"""The `pirkit` command.

Each module here whose name has no leading underscore is a subcommand. It has a docstring, `add_arguments(parser)` and
`run(arguments)`, which returns the exit status. `--help` imports them all, so they import heavy things in `run`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from pirkit.cli._errors import USER_ERRORS, error_text

# As shells report a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names need not fit the terminal's encoding
    try:
        status = _dispatch(argv)
        sys.stdout.flush()  # a closed pipe must show here, not while Python exits
    except KeyboardInterrupt:
        print("pirkit: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return _BROKEN_PIPE
    except USER_ERRORS as error:
        if os.environ.get("PIRKIT_TRACEBACK"):
            raise
        print(f"pirkit: error: {error_text(error)}", file=sys.stderr)
        return 1
    return status


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = _parser(next(iter(sys.argv[1:] if argv is None else argv), None))
    arguments = parser.parse_args(argv)
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return 2
    arguments.ends_process = argv is None
    return arguments.run(arguments)


def _parser(chosen: str | None = None) -> argparse.ArgumentParser:
    """With all the commands, unless one of them is `chosen`."""
    # An abbreviated flag would stop working as soon as another flag began the same way.
    parser = argparse.ArgumentParser(
        "pirkit", description="Lower tensor programs to primitives, check them and run them.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    for name in [chosen] if chosen in names else names:
        command = importlib.import_module(f"{__name__}.{name}")
        summary = (command.__doc__ or name).splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        subparser.register("action", None, _StoreOnce)
        command.add_arguments(subparser)
    return parser


class _StoreOnce(argparse.Action):
    """The default action. argparse's own would silently drop all but the last of a repeated flag."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, *args: Any) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, values)


class _ShowVersion(argparse.Action):
    """Looks the version up only when asked, since importlib.metadata is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"pirkit {version('pirkit')}")
        parser.exit()
