"""The least and the greatest value of an integer primitive's result, before it wraps."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir import Value, dtypes
from pir.dtypes import DType
from pir.rewrite import uniform_value

_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
}
_VIEWS = frozenset({"reshape", "transpose", "slice", "broadcast"})
_BYTES = tuple(map(dtypes.as_dtype, ("uint8", "int8")))
_SHIFTS = {"shift_left": operator.lshift, "shift_right": operator.rshift}


class Range(NamedTuple):
    low: int
    high: int

    @staticmethod
    def of(dtype: DType) -> Range:
        return Range(int(dtypes.lowest(dtype)), int(dtypes.highest(dtype)))

    def holds(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high


def result_range(primitive: str, operands: Sequence[Range]) -> Range | None:
    """None if it is not known."""
    if primitive in ("cast", "identity"):
        return operands[0]
    if primitive == "neg":
        return Range(-operands[0].high, -operands[0].low)
    if len(operands) < 2:
        return None
    a, b = operands[-2:]
    if primitive == "select":
        return Range(min(a.low, b.low), max(a.high, b.high))
    if primitive == "and" and max(a.low, b.low) >= 0:
        return Range(0, min(each.high for each in (a, b) if each.low >= 0))
    if primitive in ("or", "xor") and min(a.low, b.low) >= 0:
        return Range(0, 2 ** max(a.high, b.high).bit_length() - 1)
    if primitive == "mod" and b.low > 0:
        return Range(0, b.high - 1)
    function = _MONOTONIC.get(primitive)
    if primitive in _SHIFTS and Range(0, 63).holds(b):
        function = _SHIFTS[primitive]
    if primitive == "floordiv" and b.low > 0:
        function = operator.floordiv
    corners = list(itertools.starmap(function, itertools.product(a, b))) if function else []
    return Range(min(corners), max(corners)) if corners else None


def stored_dtype(value: Value) -> DType:
    """A byte, for computed integers that are known to fit one."""
    if value.dtype not in dtypes.INTEGERS or value.dtype.itemsize == 1:
        return value.dtype
    return next((dtype for dtype in _BYTES if Range.of(dtype).holds(_range_of(value))), value.dtype)


def _range_of(value: Value, depth: int = 6) -> Range:
    op, whole = value.op, Range.of(value.dtype)
    if (number := uniform_value(value)) is not None:
        return Range(int(number), int(number))
    if op is None or not depth or any(operand.dtype not in dtypes.INTEGERS for operand in op.operands):
        return whole
    name = "identity" if op.name in _VIEWS else op.name
    found = result_range(name, [_range_of(operand, depth - 1) for operand in op.operands])
    return found if found and whole.holds(found) else whole
