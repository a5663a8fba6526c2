"""Integer arithmetic. pirkit's wraps and is defined everywhere; TOSA's sums must not overflow, nor its divisors be 0.

A sum of int32 is guarded unless its operands are known to be small. One of int64 is not: it has to fit in 32 bits
for the file to be right at all.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir import Tensor, Value, dtypes
from pir.dtypes import INTEGERS, SIGNED
from pir.ops import broadcast_together, constant, where
from pirkit.formats.mlir.tosa.limits import MOVEMENTS
from pirkit.formats.mlir.tosa.ops import INT32, PREFIX, constant_value, converts, elementwise
from prim_rules.rewrites.arithmetic import safe_divisor
from prim_rules.rewrites.registry import replaced_op, result_type, splat_value, stored

_RANGE = 2**31
_SIGN = -_RANGE
_LARGEST_PRODUCT = 255 * 255
_CONVS = frozenset({"conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d"})


def magnitude(value: Value, depth: int = 8) -> int:
    """A bound on the absolute values of an integer tensor, from the ops that make it."""
    limit = min(max(-int(dtypes.lowest(value.dtype)), int(dtypes.highest(value.dtype))), _RANGE)
    op = value.op
    if (
        (op is None or op.name == "constant")
        and value.dtype.itemsize > 1
        and (array := constant_value(Tensor(value))) is not None
    ):
        return min(limit, max(-int(array.min(initial=0)), int(array.max(initial=0))))
    if op is None or not depth or value.dtype not in INTEGERS:
        return limit
    name = op.name.removeprefix(PREFIX)

    def of(*operands: Value) -> list[int]:
        return [_RANGE if x.dtype in dtypes.FLOATS else magnitude(x, depth - 1) for x in operands]

    if name in MOVEMENTS or name in ("maximum", "minimum", "select", "abs"):
        return max(of(*op.operands))
    if name in ("cast", "gather") and value.dtype in SIGNED:
        return min(limit, *of(op.operands[0]))
    if name in ("add", "sub", "mul"):
        return min(limit, (math.prod if name == "mul" else sum)(of(*op.operands[:2])))
    if name in ("and", "bitwise_and") and (mask := splat_value(Tensor(op.operands[1]))) is not None and mask >= 0:
        return int(mask)
    if op.name == "tosa.reduce_sum":
        return min(limit, of(op.operands[0])[0] * int(op.operands[0].type.size) // int(value.type.size))
    if op.name == "tosa.matmul":
        return min(limit, int(op.operands[0].shape[-1]) * _LARGEST_PRODUCT)
    if name in _CONVS and op.name != name:
        taps = int(op.operands[1].type.size) // int(value.shape[-1])
        return min(limit, taps * _LARGEST_PRODUCT + of(op.operands[2])[0])
    if op.name == "tosa.rescale":
        multiplier, shift, zero_in, zero_out = (np.asarray(constant_value(Tensor(x)), float) for x in op.operands[1:])
        scaled = (of(op.operands[0])[0] + np.abs(zero_in)) * multiplier / 2**shift + np.abs(zero_out)
        return min(limit, int(scaled.max()) + 1)
    return limit


def may_overflow(*terms: Tensor, count: int = 1) -> bool:
    """Whether the sum of `count` of each term may."""
    return terms[0].dtype == INT32 and count * sum(magnitude(x.value) for x in terms) >= _RANGE


@converts("add", "sub")
def _sum(x: Tensor, y: Tensor) -> Tensor | None:
    """Where it could overflow, the sign bit of x is flipped before and that of the result after, which wraps it."""
    name = replaced_op().name
    if x.dtype not in INTEGERS:
        return None
    if not may_overflow(x, y):
        return elementwise(name, x, y)
    flip = (~(x ^ y) if name == "add" else x ^ y) & _SIGN
    return elementwise(name, x ^ flip, y) ^ flip


converts("neg")(lambda x: x * -1 if x.dtype in SIGNED else None)  # a product wraps


@converts("abs")
def _absolute(x: Tensor) -> Tensor | None:
    if x.dtype not in SIGNED:
        return None
    return where(x < 0, -x, x) if may_overflow(x) else elementwise("abs", x)


@converts("trunc_divide")
def _quotient(x: Any, y: Any) -> Tensor | None:
    dtype = result_type().dtype
    if dtype not in INTEGERS:
        return None
    x, y = broadcast_together(constant(x, dtype), constant(y, dtype))
    if stored(dtype).itemsize < 4:
        return _guarded_quotient(x.astype(INT32), y.astype(INT32)).astype(dtype)
    return _guarded_quotient(x, y)


def _guarded_quotient(x: Tensor, y: Tensor) -> Tensor:
    if splat_value(y) not in (None, 0, -1):
        return elementwise("intdiv", x, y)
    divisor = safe_divisor(y)
    return where(divisor == y, elementwise("intdiv", x, divisor), x * y)


@converts("shift_left", "shift_right")
def _shift(x: Tensor, amount: Tensor) -> Tensor:
    """An amount beyond the width, or below 0, shifts everything out."""
    last = 8 * stored(x.dtype).itemsize - 1
    fits = (amount & last) == amount
    if replaced_op().name == "shift_left":
        return where(fits, elementwise("logical_left_shift", x, amount & last), 0)
    if x.dtype in SIGNED:
        return elementwise("arithmetic_right_shift", x, where(fits, amount, last), round=False)
    return where(fits, elementwise("logical_right_shift", x, amount & last), 0)
