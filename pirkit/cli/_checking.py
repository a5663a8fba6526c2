"""--tolerance, and the comparison that `lower --check` and `check` share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pir import Program
from pir.dtypes import Array
from pirkit.cli._inputs import given_sizes
from pirkit.cli._models import given_constants
from pirkit.cli._progress import working

if TYPE_CHECKING:
    from pirkit.testing.comparison import Comparison


def add_tolerance_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help="the largest error, as a share of the output's scale (default: 1e-4; more for half precision)",
    )


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 up, but is {text!r}")


def compared(
    arguments: argparse.Namespace,
    source: Path,
    other: Path,
    feed: Mapping[str, Array] | None,
    prog: Program | None = None,
) -> Comparison:
    """`prog` is the source's program, if it has been read already."""
    from pirkit.testing.comparison import Model, compare_models, overriding

    with working("checking"):
        constants = given_constants(arguments)
        models = Model(source, prog, constants), Model(other, constants=overriding(constants, other))
        return compare_models(*models, feed, given_sizes(arguments), arguments.tolerance)
