"""Arithmetic and casts."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from pir import Tensor, dtypes
from pir.dtypes import BOOL, FLOATS, INTEGERS, SIGNED, UNSIGNED, DType
from pir.ops import abs, concatenate, constant, exp, expand_dims, floor, full, log, maximum, minimum, round, sqrt, where
from pirkit.formats.onnx_export.forms import approximation, constant_last, known, node, rewrite, row, target

_LONGEST_PRODUCT = 64


def same_op(primitive: str, op_type: str) -> None:
    row(primitive)(lambda *operands: node(op_type, *operands))


def _is_float(x: Tensor) -> bool:
    return x.dtype in FLOATS


same_op("add", "Add")
rewrite("add")(lambda x, y: node("Sum", x, y))
rewrite("add")(lambda x, y: x - -y)

same_op("sub", "Sub")
rewrite("sub")(lambda x, y: x + -y)

same_op("mul", "Mul")


@rewrite("mul")
def _negated_or_doubled(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    if known(y) == -1:
        return -x
    return x + x if known(y) == 2 else None


@rewrite("mul")
def _divided_by_reciprocal(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    return x / (1 / known(y)) if _has_reciprocal(y) else None


def _has_reciprocal(x: Tensor) -> bool:
    """Whether x is a constant whose reciprocal is a normal number of its dtype."""
    limit = 2.0**14 if x.dtype == dtypes.FLOAT16 else 2.0**126
    return _is_float(x) and known(x) is not None and 1 / limit <= math.fabs(known(x)) <= limit


same_op("div", "Div")
rewrite("div")(lambda x, y: x * (1 / known(y)) if _has_reciprocal(y) else None)
rewrite("div")(lambda x, y: x * node("Reciprocal", y))
rewrite("div")(lambda x, y: x * node("Pow", y, constant(-1, y.dtype)))

same_op("neg", "Neg")
rewrite("neg")(lambda x: x * -1 if x.dtype not in UNSIGNED else x * dtypes.highest(x.dtype))
rewrite("neg")(lambda x: constant(-0.0, x.dtype) - x)
rewrite("neg")(lambda x: x / -1 if _is_float(x) else None)

row("abs")(lambda x: x if x.dtype == BOOL or x.dtype in UNSIGNED else node("Abs", x))
rewrite("abs")(lambda x: maximum(x, -x))
rewrite("abs")(lambda x: where(x <= 0, 0 - x, x))
rewrite("abs")(lambda x: x * node("Sign", x))
rewrite("abs")(lambda x: maximum(x, 0) + maximum(-x, 0))


def _extreme_forms(primitive: str, op_type: str, is_maximum: bool) -> None:
    other = minimum if is_maximum else maximum

    @row(primitive)
    def direct(x: Tensor, y: Tensor) -> Tensor:
        return (x | y if is_maximum else x & y) if x.dtype == BOOL else node(op_type, x, y)

    @rewrite(primitive)
    def clipped(x: Tensor, y: Tensor) -> Tensor | None:
        x, y = constant_last(x, y)
        if known(y) is None or x.dtype == BOOL:
            return None
        # Clip's default bounds are the finite extremes, which would change an infinity.
        bounds = (known(y), dtypes.highest(x.dtype)) if is_maximum else (dtypes.lowest(x.dtype), known(y))
        return node("Clip", x, min=constant(bounds[0], x.dtype), max=constant(bounds[1], x.dtype))

    @rewrite(primitive)
    def rectified(x: Tensor, y: Tensor) -> Tensor | None:
        x, y = constant_last(x, y)
        return node("Relu", x) if is_maximum and known(y) == 0 else None

    @rewrite(primitive)
    def chosen(x: Tensor, y: Tensor) -> Tensor | None:
        if x.dtype == BOOL:
            return None
        x, y = constant_last(x, y)
        takes_y = x < y if is_maximum else y < x
        return where(takes_y | (y != y) if _is_float(x) else takes_y, y, x)

    @rewrite(primitive)
    def mirrored(x: Tensor, y: Tensor) -> Tensor:
        return -other(-x, -y) if _is_float(x) else ~other(~x, ~y)

    @rewrite(primitive)
    def reduced(x: Tensor, y: Tensor) -> Tensor:
        both = concatenate([expand_dims(x, 0), expand_dims(y, 0)])
        return node(f"Reduce{op_type}", both, axes=(0,), keepdims=0)


_extreme_forms("maximum", "Max", True)
_extreme_forms("minimum", "Min", False)


def _first_whole(dtype: DType) -> float:
    """From here on every float is a whole number."""
    return 2.0 ** (52 if target().stored(dtype) == dtypes.FLOAT64 else 23)


same_op("floor", "Floor")
rewrite("floor")(lambda x: -node("Ceil", -x))


@rewrite("floor")
def _floor_by_rounding(x: Tensor) -> Tensor:
    nearest = round(x)
    return where(x < nearest, nearest - 1, nearest)


same_op("round", "Round")


@rewrite("round")
def _round_by_absorption(x: Tensor) -> Tensor | None:
    """Adding a large number pushes the fraction out, and the addition rounds to even."""
    if x.dtype in dtypes.HALVES:
        return None
    large = _first_whole(x.dtype)
    shift = where(x < 0, constant(-large, x.dtype), large)
    return where(x * x < large * large, x + shift - shift, x)


def safe_divisor(y: Tensor) -> Tensor:
    """1 in place of the divisors at which a machine's integer division traps."""
    return where((y == 0) | (y == -1) if y.dtype in SIGNED else y == 0, 1, y)


def _signs_differ(rest: Tensor, y: Tensor) -> Tensor:
    """Whether a truncated division, which left `rest`, gave one more than the floor."""
    if known(y) is not None:
        return rest > 0 if known(y) < 0 else rest < 0
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


@row("floordiv")
def _integer_floor_divide(x: Tensor, y: Tensor) -> Tensor | None:
    if _is_float(x):
        return None
    divisor = y if known(y) not in (None, 0, -1) else safe_divisor(y)
    quotient = node("Div", x, divisor)
    if x.dtype in UNSIGNED:
        return where(y == 0, 0, quotient)
    quotient = where(_signs_differ(x - quotient * divisor, divisor), quotient - 1, quotient)
    return where((y == 0) | (y == -1), x * y, quotient)


@rewrite("floordiv")
def _floor_divide_by_div(x: Tensor, y: Tensor) -> Tensor | None:
    if _is_float(x) or known(y) is None or not 0 < 2 * known(y) <= dtypes.highest(target().stored(x.dtype)):
        return None
    quotient = node("Div", x, y)
    return quotient + node("Div", x - quotient * y + y, y) - 1


@row("floordiv")
def _float_floor_divide(x: Tensor, y: Tensor) -> Tensor | None:
    if not _is_float(x) or x.dtype in dtypes.HALVES:
        return None
    rest = node("Mod", x, y, fmod=1)
    quotient = round((x - rest) / y)
    return where(y == 0, x / y, where(_signs_differ(rest, y), quotient - 1, quotient))


@row("mod")
def _remainder(x: Tensor, y: Tensor) -> Tensor:
    if not _is_float(x):
        return node("Mod", x, safe_divisor(y))
    rest = node("Mod", x, y, fmod=1)
    return where(_signs_differ(rest, y), rest + y, rest)


rewrite("mod")(lambda x, y: None if _is_float(x) else x - x // safe_divisor(y) * safe_divisor(y))

_OFF_BY_ONE = "off by one where the quotient rounds to a whole number"
approximation("floordiv", "floor(x / y)", _OFF_BY_ONE)(lambda x, y: floor(x / y) if _is_float(x) else None)
approximation("mod", "x - floor(x / y) * y", f"one y {_OFF_BY_ONE}")(
    lambda x, y: x - floor(x / y) * y if _is_float(x) else None
)


def _may_use_pow(x: Tensor, y: Tensor) -> bool:
    """Runtimes compute an integer Pow in floating point, so it is used only where the target names it."""
    return _is_float(x) or (target().names("Pow") and known(y) is None)


@row("pow")
def _guarded_power(x: Tensor, y: Tensor) -> Tensor | None:
    """0 to a negative power is an integer division by 0."""
    return node("Pow", x, where((x == 0) & (y < 0), 1, y)) if x.dtype in SIGNED and _may_use_pow(x, y) else None


@row("pow")
def _power(x: Tensor, y: Tensor) -> Tensor | None:
    return node("Pow", x, y) if _may_use_pow(x, y) else None


@rewrite("pow")
def _constant_power(x: Tensor, y: Tensor) -> Tensor | None:
    exponent = known(y)
    if exponent is None or not math.fabs(exponent) <= _LONGEST_PRODUCT or x.dtype in dtypes.HALVES:
        return None
    if exponent % 0.5 or (exponent < 0 and not _is_float(x)):
        return None
    count, square = int(math.fabs(exponent)), x if exponent >= 0 else 1 / x
    factors = [sqrt(square)] if exponent % 1 else []
    for bit in range(count.bit_length()):
        factors += [square] if count >> bit & 1 else []
        square = square * square
    return functools.reduce(operator.mul, factors) if factors else full(x.shape, 1, x.dtype)


@rewrite("pow")
def integer_power(x: Tensor, y: Tensor) -> Tensor | None:
    if _is_float(x):
        return None
    two = constant(2, x.dtype)
    result, square, rest = full(x.shape, 1, x.dtype), x, y
    for _ in range(8 * target().stored(x.dtype).itemsize):
        half = node("Div", rest, two, gives=rest.type)
        result, square, rest = where(rest == half * 2, result, result * square), square * square, half
    return result if x.dtype in UNSIGNED else where((y >= 0) | (x == 1) | (x == -1), result, 0)


@rewrite("pow")
def _power_by_logarithm(x: Tensor, y: Tensor) -> Tensor | None:
    if not _is_float(x) or x.dtype in dtypes.HALVES:
        return None
    if known(x) is not None and 0 < known(x) < np.inf and known(x) != 1:
        return exp(y * math.log(known(x)))
    magnitude = where(abs(x) == 1, 1, exp(y * log(abs(x))))
    is_whole, is_negative = floor(y) == y, (x < 0) | (1 / x < 0)
    signed = where(is_negative & is_whole & (floor(y * 0.5) != y * 0.5), -magnitude, magnitude)
    return where((y == 0) | (x == 1), 1, where((x < 0) & (x > -np.inf) & ~is_whole, np.nan, signed))


@row("cast")
def _saturating_cast(x: Tensor, *, dtype: DType) -> Tensor | None:
    """ONNX leaves a float outside the integer's range to the runtime."""
    if not _is_float(x) or dtype not in INTEGERS:
        return None
    x = x.astype(dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x
    low, high = dtypes.lowest(target().stored(dtype)), dtypes.highest(target().stored(dtype))
    inside = where(x > float(low), where(x < float(high), x, 0), 0)
    return where(x >= float(high), high, where(x <= float(low), low, node("Cast", inside, to=dtype)))


@row("cast")
def _cast(x: Tensor, *, dtype: DType) -> Tensor:
    return node("Cast", x, to=dtype)


@rewrite("cast")
def _cast_by_comparison(x: Tensor, *, dtype: DType) -> Tensor | None:
    if dtype == BOOL:
        return x != 0
    return where(x, constant(1, dtype), 0) if x.dtype == BOOL else None
