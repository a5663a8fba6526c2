"""Converters of the elementwise primitives. An operand may lack the axes that it would be broadcast along."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pir import Operation, dtypes
from pir.dtypes import DType
from pir.rewrite import uniform_value
from pirkit.formats.torch_export.table import HELD_AS_SIGNED, aten, converted, converter, full, held, in_order, in_torch

_ALIKE = {
    name: name
    for name in "neg exp expm1 log log1p sqrt rsqrt tanh erf sin cos atan2".split()  # noqa: SIM905
}
_ALIKE |= {name: f"{name}.Tensor" for name in ("add", "sub", "mul", "div", "eq", "ne")}
_ALIKE |= {name: f"bitwise_{name}.Tensor" for name in ("and", "or", "xor")}
_ALIKE |= {"not": "bitwise_not", "logistic": "sigmoid", "select": "where.self", "stop_gradient": "detach"}
_ALIKE |= {"shift_left": "bitwise_left_shift.Tensor"}

converter(*_ALIKE)(lambda op, *operands: aten(_ALIKE[op.name], *operands))
# PyTorch would send zeros back through these, which an infinite factor turns into NaN.
converter("floor", "round")(lambda op, x: aten(op.name, aten("detach", x)))
converter("identity", "barrier", "shard", "assert_range")(lambda op, x, **_: x)


def _where(condition: Any, number: Any, x: Any, dtype: DType) -> Any:
    return aten("where.self", condition, full([], number, dtype), x)


@converter("abs")
def _abs(op: Operation, x: Any) -> Any:
    return aten("abs", x) if op.result.dtype in dtypes.SIGNED | dtypes.FLOATS else x


@converter("lt", "le")
def _compare(op: Operation, *operands: Any) -> Any:
    return aten(f"{op.name}.Tensor", *(in_order(x, op.operands[0].dtype) for x in operands))


@converter("maximum", "minimum")
def _extreme(op: Operation, *operands: Any) -> Any:
    return in_order(aten(op.name, *(in_order(x, op.result.dtype) for x in operands)), op.result.dtype)


def _shifted_in_zeros(x: Any, count: int, dtype: DType) -> Any:
    width = 8 * dtype.itemsize
    mask = (1 << max(width - count, 0)) - 1 if count else -1
    return aten("bitwise_and.Scalar", aten("bitwise_right_shift.Tensor_Scalar", x, min(count, width - 1)), mask)


@converter("shift_right")
def _shift_right(op: Operation, x: Any, count: Any) -> Any:
    dtype = op.result.dtype
    if dtype not in HELD_AS_SIGNED:
        return aten("bitwise_right_shift.Tensor", x, count)
    is_whole = op.operands[0].op is None or op.operands[0].op.name != "broadcast"
    if is_whole and (known := uniform_value(op.operands[1])) is not None:
        return _shifted_in_zeros(x, int(known), dtype)
    # One step clears the sign, and a count of -1 would clear everything.
    rest = aten("bitwise_right_shift.Tensor", _shifted_in_zeros(x, 1, dtype), aten("sub.Tensor", count, 1))
    return aten("where.self", aten("eq.Scalar", count, 0), x, rest)


@converter("pow")
def _power(op: Operation, x: Any, y: Any) -> Any:
    if (dtype := op.result.dtype) not in HELD_AS_SIGNED:
        return aten("pow.Tensor_Tensor", x, y)
    half = aten("pow.Tensor_Tensor", aten("mul.Tensor", x, x), _shifted_in_zeros(y, 1, dtype))
    return aten("mul.Tensor", half, aten("pow.Tensor_Tensor", x, aten("bitwise_and.Scalar", y, 1)))


def _unsigned_quotient(x: Any, y: Any, dtype: DType) -> Any:
    """Half of x is not negative, and twice its quotient is at most one too small."""
    is_large = aten("lt.Scalar", y, 0)
    half = aten("div.Tensor_mode", _shifted_in_zeros(x, 1, dtype), y, rounding_mode="floor")
    twice = _where(is_large, 0, aten("add.Tensor", half, half), dtype)
    rest = aten("sub.Tensor", x, aten("mul.Tensor", twice, y))
    return aten(
        "add.Tensor", twice, converted(aten("le.Tensor", in_order(y, dtype), in_order(rest, dtype)), in_torch(dtype))
    )


@converter("floordiv", "mod")
def _divide(op: Operation, x: Any, y: Any) -> Any:
    dtype = op.result.dtype
    divide = functools.partial(aten, "div.Tensor_mode", rounding_mode="floor")
    if op.name == "mod":
        divide = functools.partial(aten, "remainder.Tensor")
    elif dtype in dtypes.FLOATS:
        x, y = aten("detach", x), aten("detach", y)
    if dtype in dtypes.HALVES:
        return converted(divide(converted(x, torch.float32), converted(y, torch.float32)), in_torch(dtype))
    if dtype in dtypes.FLOATS:
        return divide(x, y)
    is_zero = aten("eq.Scalar", y, 0)  # PyTorch would raise, where pirkit gives 0
    x, y = _where(is_zero, 0, x, dtype), _where(is_zero, 1, y, dtype)
    if dtype in HELD_AS_SIGNED:
        quotient = _unsigned_quotient(x, y, dtype)
        return quotient if op.name == "floordiv" else aten("sub.Tensor", x, aten("mul.Tensor", quotient, y))
    if dtype in dtypes.SIGNED:  # the processor traps on the least integer over -1
        negates = aten("eq.Scalar", y, -1)
        x, y = aten("where.self", negates, aten("neg", x), x), _where(negates, 1, y, dtype)
    return divide(x, y)


def _saturated(x: Any, dtype: DType) -> Any:
    wide, low, high = converted(aten("detach", x), torch.float64), dtypes.lowest(dtype), dtypes.highest(dtype)
    is_low, is_high = aten("le.Scalar", wide, float(low)), aten("ge.Scalar", wide, float(high))
    inside = aten("clamp", aten("nan_to_num", wide), float(low), float(high))
    if dtype == dtypes.UINT64:
        inside = aten("where.self", aten("ge.Scalar", inside, 2.0**63), aten("sub.Tensor", inside, 2.0**64), inside)
    whole = converted(inside, torch.int64)
    if dtype.itemsize < 8:
        return converted(whole, in_torch(dtype))
    return _where(is_high, high, _where(is_low, low, whole, dtype), dtype)


@converter("cast")
def _cast(op: Operation, x: Any, *, dtype: DType) -> Any:
    source = dtypes.widened(op.operands[0].dtype)
    if source in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        return _saturated(x, dtype)
    if source == dtypes.UINT64 and dtype in dtypes.FLOATS:
        # Halved, with a last bit that keeps the rounding.
        half = aten("bitwise_or.Tensor", _shifted_in_zeros(x, 1, source), aten("bitwise_and.Scalar", x, 1))
        large = aten("mul.Tensor", converted(half, in_torch(dtype)), 2)
        return aten("where.self", aten("lt.Scalar", x, 0), large, converted(x, in_torch(dtype)))
    if source in HELD_AS_SIGNED and source != dtypes.UINT64:
        x = aten("bitwise_and.Scalar", converted(x, torch.int64), dtypes.highest(source))
    return converted(x, in_torch(dtype))


@converter("bitcast")
def _bitcast(op: Operation, x: Any, *, dtype: DType) -> Any:
    x = aten("detach", x)
    return x if held(dtype) == held(op.operands[0].dtype) else aten("view.dtype", x, in_torch(dtype))
