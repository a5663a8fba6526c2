"""Bounds, far above any real model, beyond which a file is taken to be corrupt."""

from __future__ import annotations

import math

from pir import Program
from pir.dims import Shape
from pir.errors import FormatError
from pir.types import shape_text

MAX_ELEMENTS = 2**36
MAX_RANK = 32
MAX_NESTING = 32
MAX_NODES = 2_000_000
MAX_SEQUENCE_LENGTH = 4096
MAX_FORMULA_LENGTH = 20_000


def check_shape(shape: Shape, what: str) -> None:
    if len(shape) > MAX_RANK:
        raise FormatError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    if any(len(str(size)) > MAX_FORMULA_LENGTH for size in shape):
        raise FormatError(f"{what} has a size whose formula is over {MAX_FORMULA_LENGTH:,} characters; fix the dims")
    if math.prod(size for size in shape if isinstance(size, int) and size) > MAX_ELEMENTS:
        raise FormatError(f"{what} has the shape {shape_text(shape)}, and the limit is {MAX_ELEMENTS:,} elements")


def check_tensors(prog: Program, file: object) -> None:
    """Hold every tensor of a program, those inside its rules too, to the limits on rank and elements."""
    blocks, bodies, seen = [prog.entry], set(), set()
    while blocks:
        block = blocks.pop()
        for value in (*block.arguments, *(result for op in block for result in op.results)):
            if value.shape not in seen:
                seen.add(value.shape)
                what = f"{file}: a result of {value.op.name}" if value.op else f"{file}: an argument"
                check_shape(tuple(size if isinstance(size, int) else 1 for size in value.shape), what)
        for op in block:
            blocks += op.regions
            if op.body and op.body not in bodies:
                bodies.add(op.body)
                blocks.append(op.body.block)
