"""--json: a command's report for scripts."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pir import PirError


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2))


@contextmanager
def errors_as_json(arguments: argparse.Namespace) -> Iterator[None]:
    """With --json, a script gets a report whatever happens."""
    try:
        yield
    except PirError as error:
        if arguments.json:
            gaps = {name: getattr(error, name, []) for name in ("missing", "add")}
            print_json({"ok": False, "error": str(error), **gaps})
        raise
