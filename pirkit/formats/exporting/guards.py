"""What goes around a format's op whose result is undefined for some values, where pirkit's is not."""

from __future__ import annotations

from collections.abc import Callable

from pir import Tensor, dtypes
from pir.dtypes import DType
from pir.ops import where
from prim_rules.rewrites.arithmetic import safe_divisor
from prim_rules.rewrites.registry import splat_value, stored


def saturated(x: Tensor, dtype: DType, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A float as an integer: NaN is 0, and what is out of range saturates."""
    x = x.astype(dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x
    low, high = dtypes.lowest(stored(dtype)), dtypes.highest(stored(dtype))
    inside = where(x > float(low), where(x < float(high), x, 0), 0)
    return where(x >= float(high), high, where(x <= float(low), low, convert(inside)))


def integer_quotient(x: Tensor, y: Tensor, divide: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Division by 0 gives 0, and the lowest integer over -1 wraps."""
    if splat_value(y) not in (None, 0, -1):
        return divide(x, y)
    return where(safe_divisor(y) == y, divide(x, safe_divisor(y)), x * y)
