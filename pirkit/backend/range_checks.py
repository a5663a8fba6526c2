"""Checks of a tensor's range, as a kernel that looks for an offender and a test of that one number."""

from __future__ import annotations

import functools
import operator

from passes.rewrites import uniform_value
from pir import Block, Operation, Tensor, dtypes, insert_before
from pir.ops import max, where
from pir.tensor import emit


def reduce_range_checks(block: Block) -> None:
    """`assert_range` runs in Python, so it is given one number, and the tensor's users wait for its verdict."""
    for op in [op for op in block.walk() if op.name == "assert_range"]:
        with insert_before(op):
            op.replace_with(_checked(op))


def _checked(op: Operation) -> Tensor:
    x, low, high = Tensor(op.operands[0]), op.attributes["low"], op.attributes["high"]
    scalar = uniform_value(x.value)
    if scalar is not None and isinstance(low, int) and isinstance(high, int) and low <= scalar <= high:
        return x
    faults = [x < low] if high is None else [x < low, x > high]
    if x.dtype in dtypes.FLOATS and not op.attributes["allows_nan"]:
        faults.append(x != x)
    outside = functools.reduce(operator.or_, faults)
    offender = where(max(outside), max(where(outside, x, dtypes.lowest(x.dtype))), low)
    return where(emit("assert_range", offender, **op.attributes) >= low, x, 0)
