"""The flags and the comparison that `lower --check` and `check` share."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from pathlib import Path

from pir import Program
from pir.errors import ArgumentError
from pirkit.check.report import Comparison
from pirkit.check.request import Request, checked_request
from pirkit.cli._arrays import read_arrays
from pirkit.cli._inputs import given_sizes
from pirkit.cli._models import given_constants
from pirkit.cli._progress import working


def add_inputs_argument(parser: argparse._ActionsContainer) -> None:
    meaning = "check on these inputs, not generated ones; may be repeated"
    parser.add_argument("--input", type=Path, action="append", metavar="FILE.npz", help=meaning)


def add_judging_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "keep a generated input between two values; may be repeated"
    parser.add_argument("--range", action="append", metavar="NAME=LOW:HIGH", help=meaning)
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help="the largest error, as a share of the output's scale (default: what the source's precision explains)",
    )


def given_request(arguments: argparse.Namespace) -> Request:
    if arguments.input and arguments.range:
        raise ArgumentError("--range is for generated inputs, so it cannot be given with --input")
    feeds = arguments.input and [read_arrays(path) for path in arguments.input]
    request = checked_request(feeds, None, _given_ranges(arguments), arguments.tolerance)
    return replace(request, shape=given_sizes(arguments), narrowed=getattr(arguments, "narrow", False))


def compared(
    arguments: argparse.Namespace, source: Path, other: Path, request: Request, prog: Program | None = None
) -> Comparison:
    """`prog` is the source's program, if it has been read already."""
    from pirkit.check.comparing import compare_files

    with working("checking"):
        return compare_files(source, other, request, given_constants(arguments), prog)


def _given_ranges(arguments: argparse.Namespace) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for item in (item for text in arguments.range or () for item in text.split(",")):
        name, _, bounds = item.rpartition("=")
        try:
            low, high = (int(x) if x.strip().lstrip("+-").isdecimal() else float(x) for x in bounds.split(":"))
        except ValueError:
            name = ""
        if not (name := name.strip()):
            raise ArgumentError(f"--range takes an input's name and two numbers, as in image=0:255, but got {item!r}")
        if ranges.setdefault(name, (low, high)) != (low, high):
            raise ArgumentError(f"--range gives {name} two ranges")
    return ranges


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 up, but is {text!r}")
