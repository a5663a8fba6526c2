"""Arithmetic in which a 64-bit Number would part from a Python number.

A graph cannot raise there, so it keeps a code for the first such fault, which is read once it has run.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dtypes, ops
from pir.errors import PirError

_SMALL_STEP = 2**16
"""No run lasts long enough for a counter that takes such steps to overflow."""
_LARGEST = 2.0**63 * (1 - 2.0**-50)  # less what float64 may round away


class DivisionError(PirError, ZeroDivisionError):
    pass


class NumberRangeError(PirError, OverflowError):
    pass


_DIVISION, _RANGE = 1, 2


def no_fault() -> Tensor:
    return ops.constant(0, dtypes.INT64)


def raise_fault(code: int) -> None:
    if code == _DIVISION:
        raise DivisionError("division by zero, of Python numbers that depend on a tensor")
    if code == _RANGE:
        raise NumberRangeError(
            "a Python number that depends on a tensor is no 64-bit int or float; take it out of the graph with .item()"
        )


def record(fault: Tensor, name: str, operands: Sequence[Any], result: Tensor) -> None:
    """Write to `fault` whether Python's operator `__name__` gives anything other than `result`."""
    if name in ("truediv", "floordiv", "mod") and not (_is_literal(operands[1]) and operands[1]):
        code, failed = _DIVISION, _as_float(operands[1]) == 0
    elif name == "pow" and result.dtype == dtypes.FLOAT64:
        base, exponent = map(_as_float, operands)
        code = ops.where((base == 0) & (exponent < 0), _DIVISION, _RANGE)  # type: ignore[assignment]
        failed = _is_finite(base) & _is_finite(exponent) & ~_is_finite(result.copy())
    elif result.dtype == dtypes.INT64 and _may_overflow(name, operands):
        left, right = map(_as_float, operands)
        exact = left * 2.0**right if name == "lshift" else getattr(operator, name)(left, right)
        code, failed = _RANGE, ~(abs(exact) < _LARGEST)
    else:
        return
    fault._write(ops.where(failed & (fault == 0), code, fault).value)


def _may_overflow(name: str, operands: Sequence[Any]) -> bool:
    is_step = any(_is_literal(operand) and abs(operand) <= _SMALL_STEP for operand in operands)
    return name in ("mul", "pow", "lshift") or (name in ("add", "sub") and not is_step)


def _is_literal(operand: Any) -> bool:
    return isinstance(operand, int | float)


def _as_float(operand: Any) -> Tensor:
    return ops.constant(operand, dtypes.FLOAT64).copy()


def _is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf
