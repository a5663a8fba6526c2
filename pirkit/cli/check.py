"""Run two models on the same inputs, and say whether they agree.

The exit status is 1 if an output differs by more than the tolerance.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from pirkit.cli._checking import add_tolerance_argument, compared
from pirkit.cli._inputs import add_input_or_shape_arguments, given_feed
from pirkit.cli._json import add_json_argument, errors_as_json, print_json
from pirkit.cli._models import add_reading_arguments, load_rules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="A", help="the model that is taken to be right")
    parser.add_argument("other", type=Path, metavar="B", help="the model to check against it")
    add_input_or_shape_arguments(parser)
    add_tolerance_argument(parser)
    add_json_argument(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with errors_as_json(arguments):
        load_rules(arguments.rules)
        comparison = compared(arguments, arguments.source, arguments.other, given_feed(arguments))
    if arguments.json:
        print_json(comparison.as_data())
    else:
        print(comparison)
    return 0 if comparison.ok else 1
