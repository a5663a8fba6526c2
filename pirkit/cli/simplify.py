"""Make an ONNX model smaller: lower it to its own ops, with its weights frozen.

What depends on no input is folded, sizes are worked out once, and batch norms go into the weights before them.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from pirkit.cli import lower
from pirkit.cli._models import add_reading_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    add_reading_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="an .onnx file")
    lower.add_shared_arguments(parser)
    parser.set_defaults(target=None, keep=[], opset=None, narrow=False, allow_approximate=False)
    parser.set_defaults(fallback=False, no_raise=True, freeze=True, simplifies=True)


run = lower.run
