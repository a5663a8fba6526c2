"""The flags and the comparison that `lower --check` and `check` share."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pir import Program
from pir.errors import ArgumentError
from pirkit.check.narrowing import Narrowing
from pirkit.check.report import Comparison
from pirkit.check.request import Request, checked_request
from pirkit.cli._inputs import given_ranks, given_sizes
from pirkit.cli._models import given_constants
from pirkit.cli._progress import working
from pirkit.formats.npz_file import read_arrays

if TYPE_CHECKING:
    from pirkit.check.parts import Lowering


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
    meaning = "run the second model by this command, which has {model}, {inputs} and {outputs} (.npz files) in it"
    parser.add_argument("--runner", metavar="COMMAND", help=meaning)
    meaning = "on a difference, write the smallest failing part here, and its inputs beside it"
    parser.add_argument("--reduce", type=Path, metavar="FILE", help=meaning)


def given_request(arguments: argparse.Namespace) -> Request:
    if arguments.input and arguments.range:
        raise ArgumentError("--range is for generated inputs, so it cannot be given with --input")
    feeds = arguments.input and [read_arrays(path) for path in arguments.input]
    request = checked_request(feeds, None, _given_ranges(arguments), arguments.tolerance)
    narrowed = Narrowing.FLOAT32 if getattr(arguments, "narrow", False) else Narrowing.NONE
    return replace(request, shape=given_sizes(arguments), ranks=given_ranks(arguments), narrowed=narrowed)


def check_reduce_and_runner(arguments: argparse.Namespace, source: Path, other: Path, suffix: str) -> None:
    """Refuse bad ones before any work is done. `suffix` is that of a part of the second model."""
    if arguments.runner is not None:
        from pirkit.check.command_backend import Command

        Command(arguments.runner)
    if (path := arguments.reduce) is None:
        return
    if path.suffix.lower() != suffix:
        raise ArgumentError(f"--reduce writes a part of {other}, so its file must end in {suffix}, but is {path}")
    if not path.parent.is_dir():
        raise ArgumentError(f"--reduce cannot write {path}: there is no folder {path.parent}")
    from pirkit.check.parts.failing_part import files_beside

    kept = {each.resolve() for each in (source, other, arguments.constants, *(arguments.input or ())) if each}
    if taken := [each for each in files_beside(path) if each.resolve() in kept]:
        raise ArgumentError(f"--reduce {path} would overwrite {taken[0]}; give it another name")


def compared(
    arguments: argparse.Namespace,
    source: Path,
    other: Path,
    request: Request,
    prog: Program | None = None,
    lowering: Lowering | None = None,
) -> Comparison:
    """`prog` is the source's program, if it has been read already."""
    from pirkit.check.command_backend import Command
    from pirkit.check.comparing import compare_files

    backend_for = None if arguments.runner is None else Command(arguments.runner)
    constants, path = given_constants(arguments), arguments.reduce
    with working("checking"):
        report = compare_files(source, other, request, constants, prog, backend_for, lowering, path is not None)
    if path and report.failing_part:
        part, inputs, *replaced = report.failing_part.save(path)
        report.notes.append(f"wrote the failing part to {part}, and its inputs to {inputs}")
        report.notes += [f"wrote the source's part to {each}" for each in replaced]
    elif path:
        report.notes.append(f"found no failing part, so {path} was not written")
    return report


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
