"""The flags that `lower --check` and `check` share."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pir import PirError, Program
from pir.errors import ArgumentError
from pirkit.cli._arrays import read_arrays
from pirkit.cli._models import given_constants
from pirkit.cli._progress import working

if TYPE_CHECKING:
    from pirkit.testing.comparison import Comparison


def add_check_arguments(parser: argparse.ArgumentParser, shape_help: str) -> None:
    parser.add_argument("--shape", action="extend", nargs=1, default=[], metavar="DIM=SIZE", help=shape_help)
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help="check on these inputs, not generated ones")
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help="the largest error, as a share of the output's scale (default: 1e-4; more for half precision)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 up, but is {text!r}")


def given_sizes(arguments: argparse.Namespace) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in (item for text in arguments.shape for item in text.split(",")):
        found = re.fullmatch(r"\s*(\S.*?)\s*=\s*([0-9]{1,18})\s*", item)
        if not found:
            raise ArgumentError(f"--shape takes a dim's name and a whole number, as in batch=1, but got {item!r}")
        if sizes.setdefault(found[1], int(found[2])) != int(found[2]):
            raise ArgumentError(f"--shape gives {found[1]} two sizes, {sizes[found[1]]} and {found[2]}")
    return sizes


def given_feed(arguments: argparse.Namespace) -> Mapping[str, Any] | None:
    return None if arguments.input is None else read_arrays(arguments.input)


def compared(
    arguments: argparse.Namespace,
    source: Path,
    other: Path,
    feed: Mapping[str, Any] | None,
    prog: Program | None = None,
) -> Comparison:
    """`prog` is the source's program, if it has been read already."""
    from pirkit.testing.comparison import Model, compare_models

    with working("checking"):
        constants = given_constants(arguments)
        models = Model(source, prog, constants), Model(other)
        return compare_models(*models, feed, given_sizes(arguments), arguments.tolerance)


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
