"""Look for an input on which two models differ.

The exit status is 0 if they agree, 1 if they differ, and 3 if the check is inconclusive.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from pirkit.cli._checking import (
    add_inputs_argument,
    add_judging_arguments,
    check_reduce_and_runner,
    compared,
    given_request,
)
from pirkit.cli._inputs import add_shape_argument
from pirkit.cli._json import add_json_argument, errors_as_json, print_json
from pirkit.cli._models import add_reading_arguments, load_rules
from pirkit.formats.detection import detect_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="A", help="the model that is taken to be right")
    parser.add_argument("other", type=Path, metavar="B", help="the model to check against it")
    either = parser.add_mutually_exclusive_group()
    add_inputs_argument(either)
    add_shape_argument(either, "the size of a dynamic dim in the generated inputs")
    add_judging_arguments(parser)
    add_json_argument(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with errors_as_json(arguments):
        suffix = ".onnx" if arguments.reduce and detect_format(arguments.other) == "onnx" else ".pir"
        check_reduce_and_runner(arguments, arguments.source, arguments.other, suffix)
        load_rules(arguments.rules)
        comparison = compared(arguments, arguments.source, arguments.other, given_request(arguments))
    if arguments.json:
        print_json(comparison.as_data())
    else:
        print(comparison)
    return comparison.status
