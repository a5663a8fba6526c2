"""--input, --shape and --rank: the arrays that a model runs on, and the sizes and ranks that it leaves open."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from pir.dtypes import Array
from pir.errors import ArgumentError
from pirkit.formats.npz_file import read_arrays


def add_input_argument(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help=meaning)


def add_shape_argument(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument("--shape", action="append", default=[], metavar="DIM=SIZE", help=f"{meaning}; may be repeated")


def add_input_or_shape_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that generates inputs unless it is given some."""
    either = parser.add_mutually_exclusive_group()
    add_input_argument(either, "run on these inputs, not generated ones")
    add_shape_argument(either, "the size of a dynamic dim in the generated inputs")


def given_feed(arguments: argparse.Namespace) -> dict[str, Array] | None:
    return None if arguments.input is None else read_arrays(arguments.input)


def given_sizes(arguments: argparse.Namespace) -> dict[str, int]:
    return _named_numbers(arguments.shape, "--shape", "a dim's name and a whole number, as in batch=1", "sizes")


def given_ranks(arguments: argparse.Namespace) -> dict[str, int]:
    return _named_numbers(arguments.rank, "--rank", "an input's name and a whole number, as in image=4", "ranks")


def _named_numbers(texts: list[str], flag: str, form: str, plural: str) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for item in (item for text in texts for item in text.split(",")):
        found = re.fullmatch(r"\s*(\S.*?)\s*=\s*([0-9]{1,18})\s*", item)
        if not found:
            raise ArgumentError(f"{flag} takes {form}, but got {item!r}")
        if numbers.setdefault(found[1], int(found[2])) != int(found[2]):
            raise ArgumentError(f"{flag} gives {found[1]} two {plural}, {numbers[found[1]]} and {found[2]}")
    return numbers
