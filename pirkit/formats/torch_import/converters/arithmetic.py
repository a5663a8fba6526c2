"""Elementwise mathematics, comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import inductor_prims

from pir import Tensor, dims, dtypes
from pir.errors import ArgumentError
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, Conversion, converted, converts, demand, fitting, is_one, plain
from pirkit.formats.torch_import.tensors import DTYPES
from prim_rules.elementwise import remainder_by_fmod, round_to_decimals

_SAME_NAME = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_not", "ceil", "cos", "cosh", "deg2rad",
    "erf", "erfc", "exp", "exp2", "expm1", "floor", "fmax", "fmin", "frac", "hypot", "log", "log10", "log1p", "log2",
    "logaddexp", "maximum", "minimum", "rad2deg", "reciprocal", "round", "rsqrt", "sigmoid", "sin", "sinc",
    "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_WITH_TENSOR_OR_SCALAR = {
    "bitwise_and": pk.bitwise_and,
    "bitwise_or": pk.bitwise_or,
    "bitwise_xor": pk.bitwise_xor,
    "copysign": pk.copysign,
    "div": pk.divide,
    "true_divide": pk.divide,  # PyTorch adds it after decomposing, for arithmetic on dynamic floats
    "mul": pk.multiply,
    "__lshift__": pk.left_shift,
    "__rshift__": pk.right_shift,
}
_COMPARISONS = {
    "eq": pk.equal,
    "ne": pk.not_equal,
    "lt": pk.less,
    "le": pk.less_equal,
    "gt": pk.greater,
    "ge": pk.greater_equal,
}
_BY_ZERO = "an integer must not be divided by zero"
_ON_OWN_DTYPE = ("isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor", "signbit")


def _in_result_dtype(function: Callable[..., Tensor]) -> Conversion:
    return lambda call, *operands: function(*call.operands(*operands))


def _refuse_zero(call: Call, divisor: Any) -> None:
    """PyTorch raises on an integer division by zero, where our rules give 0."""
    if call.dtype in dtypes.INTEGERS and (divisor == 0) is not False:
        demand(pk.all(converted(divisor, call.dtype) != 0) | (pk.constant(dims.product(call.shape)) == 0), _BY_ZERO)


def _remainder(function: Callable[..., Tensor]) -> Conversion:
    """Unlike a quotient, it takes a number in the tensor's own precision."""

    def compute(call: Call, x: Any, y: Any) -> Tensor:
        _refuse_zero(call, y)
        return function(converted(x, call.dtype), converted(y, call.dtype))

    return compute


def _comparison(function: Callable[..., Tensor]) -> Conversion:
    def compare(call: Call, x: Tensor, y: Any) -> Tensor:
        common = DTYPES[torch.result_type(*(_stand_in(call.argument_example(place)) for place in (0, 1)))]
        return function(converted(x, common), converted(y, common))

    return compare


def _stand_in(example: Any) -> Any:
    """What promotes as `example` does, without fixing a symbolic number."""
    if isinstance(example, torch.Tensor):
        return torch.empty([0] * min(example.ndim, 1), dtype=example.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


for _name in _SAME_NAME:
    converts(_name)(_in_result_dtype(getattr(pk, _name)))
for _name, _function in _WITH_TENSOR_OR_SCALAR.items():
    converts(f"{_name}.Tensor", f"{_name}.Scalar")(_in_result_dtype(_function))
for _name, _function in _COMPARISONS.items():
    converts(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(_function))
for _name in _ON_OWN_DTYPE:
    converts(_name)(plain(getattr(pk, _name)))

converts("neg")(_in_result_dtype(pk.negative))
converts("fmod.Tensor", "fmod.Scalar")(_remainder(pk.fmod))
converts("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")(
    _remainder(lambda x, y: remainder_by_fmod(x, y) if x.dtype in dtypes.FLOATS else x % y)
)
converts(inductor_prims.fma)(_in_result_dtype(lambda x, y, z: x * y + z))
converts("pow.Tensor_Tensor", "pow.Scalar")(_in_result_dtype(pk.power))
converts("lerp.Scalar", "lerp.Tensor")(_in_result_dtype(pk.lerp))
converts("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")(_in_result_dtype(pk.xlogy))
converts("bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar")(_in_result_dtype(pk.left_shift))
converts("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar")(_in_result_dtype(pk.right_shift))


def _scaled(call: Call, y: Any, alpha: Any) -> Tensor:
    return call.operands(y)[0] if is_one(alpha) else pk.multiply(*call.operands(y, fitting(alpha, call.dtype)))


@converts("add.Tensor", "add.Scalar")
def add(call: Call, x: Any, y: Any, alpha: Any) -> Tensor:
    return call.operands(x)[0] + _scaled(call, y, alpha)


@converts("sub.Tensor", "sub.Scalar")
def sub(call: Call, x: Any, y: Any, alpha: Any) -> Tensor:
    return call.operands(x)[0] - _scaled(call, y, alpha)


@converts("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "floor_divide.Scalar")
def rounded_div(call: Call, x: Any, y: Any, rounding_mode: str | None = "floor") -> Tensor:
    divide: Any = {None: pk.divide, "floor": pk.floor_divide, "trunc": pk.trunc_divide}[rounding_mode]
    _refuse_zero(call, y)
    if rounding_mode == "trunc" and isinstance(y, Tensor) and y.size != 1:  # PyTorch rounds this quotient to the dtype
        return divide(converted(x, call.dtype), converted(y, call.dtype))
    return divide(*call.operands(x, y))


@converts("pow.Tensor_Scalar")
def power(call: Call, x: Tensor, exponent: Any) -> Tensor:
    if call.dtype in dtypes.INTEGERS and type(fitting(exponent, call.dtype)) is int and exponent < 0:
        raise ArgumentError("an integer must not be raised to a negative power")
    base, general = call.operands(x, exponent)
    if base.dtype == dtypes.BOOL:
        return base | ~general
    return pk.power(base, exponent if isinstance(exponent, int | float) and base.dtype in dtypes.FLOATS else general)


@converts("sign", "sgn")
def sign(call: Call, x: Tensor) -> Tensor:
    """PyTorch's sign of NaN and of -0.0 is 0."""
    return x if x.dtype == dtypes.BOOL else pk.where((x < 0) | (x > 0), pk.sign(x), 0)


@converts("heaviside")
def heaviside(call: Call, x: Tensor, at_zero: Tensor) -> Tensor:
    """PyTorch's step of NaN is 0."""
    return pk.where(x == 0, at_zero, x > 0)


converts("round.decimals")(lambda call, x, decimals: round_to_decimals(call.operands(x)[0], decimals))


@converts("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")
def clamp(call: Call, x: Tensor, low: Any, high: Any = None) -> Tensor:
    bounds = (
        pk.cast(bound, call.dtype) if isinstance(bound, Tensor) else fitting(bound, call.dtype) for bound in (low, high)
    )
    return pk.clip(pk.cast(x, call.dtype), *bounds)


@converts("clamp_max", "clamp_max.Tensor")
def clamp_max(call: Call, x: Tensor, high: Any) -> Tensor:
    return clamp(call, x, None, high)


@converts("where.self")
def where(call: Call, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return pk.where(condition, converted(x, call.dtype), converted(y, call.dtype))


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return pk.where(mask, converted(fitting(value, x.dtype), x.dtype), x)


@converts("nan_to_num")
def nan_to_num(call: Call, x: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    return pk.nan_to_num(x, nan or 0.0, posinf, neginf) if x.dtype in dtypes.FLOATS else x
