"""--json: a command's report for scripts."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pirkit.cli._errors import USER_ERRORS, error_text


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2))


@contextmanager
def errors_as_json(arguments: argparse.Namespace, *lists: str) -> Iterator[None]:
    """With --json, a script gets a report after an error too. It has the error's `lists`, or empty ones."""
    try:
        yield
    except USER_ERRORS as error:
        if arguments.json:
            details = {name: getattr(error, name, []) for name in lists}
            print_json({"ok": False, "error": error_text(error), **details})
        raise
