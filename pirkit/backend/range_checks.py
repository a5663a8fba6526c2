"""Checks of a tensor's range, as a kernel that looks for an offender and a branch that reports it."""

from __future__ import annotations

import functools
import operator

from pir import Block, Operation, Tensor, dtypes
from pir.dims import Dim
from pir.ops import cond, max, where, zeros_like
from pir.rewrite import Driver, peephole, uniform_value
from pir.tensor import emit


def reduce_range_checks(block: Block) -> None:
    """Afterwards an `assert_range` is reached only to fail, on one number. The tensor's users wait for the branch."""
    Driver([_checked], once=True).run(block.ops)


@peephole("assert_range")
def _checked(op: Operation, x: Tensor, *, low: Dim, high: Dim | None, allows_nan: bool, what: str) -> Tensor:
    scalar = uniform_value(x.value)
    if scalar is not None and isinstance(low, int) and isinstance(high, int) and low <= scalar <= high:
        return x
    faults = [x < low] if high is None else [x < low, x > high]
    if x.dtype in dtypes.FLOATS and not allows_nan:
        faults.append(x != x)
    outside = functools.reduce(operator.or_, faults)
    offender = max(where(outside, x, dtypes.lowest(x.dtype)))
    zero = zeros_like(offender)
    return where(cond(max(outside), lambda: emit("assert_range", offender, **op.attributes), lambda: zero) == 0, x, 0)
