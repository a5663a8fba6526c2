"""Products of quantised matrices, summed exactly."""

from __future__ import annotations

from pir import Tensor, dtypes, register_composite
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast
from prim_rules.arguments import has_dtype

_BYTES = frozenset(map(dtypes.as_dtype, ("int8", "uint8")))


def _centred(x: Tensor, zero_point: Tensor | None, name: str) -> Tensor:
    has_dtype(x, _BYTES, f"integer_matmul: {name}")
    if zero_point is None:
        return x.astype("int32")
    has_dtype(zero_point, frozenset([x.dtype]), f"integer_matmul: the zero point of {name}")
    zero = (reshaped(zero_point, ()) if zero_point.size == 1 else zero_point).astype("int32")
    return x.astype("int32") - broadcast(zero, x.shape, f"integer_matmul: the zero point of {name}")


@register_composite("integer_matmul")
def integer_matmul(x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None) -> Tensor:
    """(x - x_zero) @ (y - y_zero) in int32, for 8-bit operands. Each zero point broadcasts to its operand."""
    return _centred(x, x_zero, "x") @ _centred(y, y_zero, "y")
