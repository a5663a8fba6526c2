"""Arithmetic and casts."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from pir import Operation, Tensor, Value, dtypes
from pir.dtypes import BOOL, FLOATS, SIGNED, UNSIGNED, DType
from pir.ops import abs, concatenate, constant, exp, expand_dims, floor, full, log, maximum, minimum, round, sqrt, where
from pir.tensor import emit
from prim_rules.activations import relu
from prim_rules.elementwise import add_n, ceil, clip, fmod, reciprocal, sign, trunc_divide
from prim_rules.rewrites.registry import (
    approximation,
    before_broadcast,
    constant_last,
    fixed_numbers,
    replaced_op,
    rewrite,
    splat_value,
    stored,
)

_LONGEST_PRODUCT = 64
_ROUNDING = frozenset({"floor", "round", "ceil", "trunc"})
_KEEP_WHOLE_NUMBERS = frozenset(
    {"add", "sub", "neg", "abs", "maximum", "minimum", "clip", "cast", "reshape", "transpose", "broadcast"}
)


def _is_float(x: Tensor) -> bool:
    return x.dtype in FLOATS


@rewrite("add", needs=["add_n"], label="add_n")
def _add_by_sum(x: Tensor, y: Tensor) -> Tensor:
    return add_n([x, y])


@rewrite("add", label="x - -y")
def _subtract_negated(x: Tensor, y: Tensor) -> Tensor:
    return x - -y


@rewrite("sub", label="x + -y")
def _add_negated(x: Tensor, y: Tensor) -> Tensor:
    return x + -y


@rewrite("mul", label="-x or x + x, for y = -1 or 2")
def _negated_or_doubled(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    if splat_value(y) == -1:
        return -x
    return x + x if splat_value(y) == 2 else None


def _reciprocal_of(x: Tensor) -> Tensor | None:
    """Of fixed numbers, if each reciprocal is a normal number of its dtype, and as good as x for what follows."""
    limit = 2.0**14 if stored(x.dtype) == dtypes.FLOAT16 else 2.0**126
    if not _is_float(x) or (numbers := fixed_numbers(x)) is None:
        return None
    sizes = np.abs(numbers.astype(np.float64))
    if not ((sizes >= 1 / limit) & (sizes <= limit)).all():
        return None
    if (np.frexp(sizes)[0] != 0.5).any() and is_rounded(replaced_op().result):
        return None
    return 1 / before_broadcast(x) if (number := splat_value(x)) is None else constant(1 / number, x.dtype)


def is_rounded(value: Value, reach: int = 3) -> bool:
    """Whether a user makes a whole number of it, so that its last bit can decide the result: floor(41 / 41 + 1)."""

    def rounds(user: Operation, position: int) -> bool:
        name = user.name.rpartition(".")[2].lower()  # it may have become a format's op already
        if name in _ROUNDING or (name == "cast" and user.result.dtype in dtypes.INTEGERS):
            return True
        if user.body and is_rounded(user.body.block.arguments[position], reach):
            return True
        return name in _KEEP_WHOLE_NUMBERS and reach > 0 and is_rounded(user.result, reach - 1)

    return any(rounds(*use) for use in value.uses)


@rewrite("mul", label="x / (1 / c), for a constant")
def _divide_by_constant_reciprocal(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    return None if splat_value(y) is None or (divisor := _reciprocal_of(y)) is None else x / divisor


@rewrite("div", label="x * (1 / c), for a constant")
def _multiply_by_constant_reciprocal(x: Tensor, y: Tensor) -> Tensor | None:
    return None if splat_value(x) == 1 or (factor := _reciprocal_of(y)) is None else x * factor


@rewrite("div", needs=["reciprocal"], label="reciprocal(y), for x = 1")
def _one_over_by_reciprocal(x: Tensor, y: Tensor) -> Tensor | None:
    return reciprocal(y) if splat_value(x) == 1 else None


@rewrite("div", needs=["pow"], label="y ** -1, for x = 1")
def _one_over_by_power(x: Tensor, y: Tensor) -> Tensor | None:
    return y**-1 if splat_value(x) == 1 else None


@approximation("div", "x * (1 / y)", "two roundings in place of one, and inf or NaN where 1 / y overflows")
def _multiply_by_reciprocal(x: Tensor, y: Tensor) -> Tensor | None:
    return None if splat_value(x) == 1 else x * (1 / before_broadcast(y))


@rewrite("neg", label="x * -1")
def _times_minus_one(x: Tensor) -> Tensor:
    return x * -1 if x.dtype not in UNSIGNED else x * dtypes.highest(x.dtype)


@rewrite("neg", label="0 - x")
def _subtract_from_zero(x: Tensor) -> Tensor:
    return constant(-0.0, x.dtype) - x


@rewrite("neg", label="x / -1")
def _divide_by_minus_one(x: Tensor) -> Tensor | None:
    return x / -1 if _is_float(x) else None


@rewrite("abs", label="max(x, -x)")
def _abs_by_maximum(x: Tensor) -> Tensor:
    return x if x.dtype == BOOL or x.dtype in UNSIGNED else maximum(x, -x)


@rewrite("abs", label="selection")
def _abs_by_selection(x: Tensor) -> Tensor | None:
    return None if x.dtype == BOOL else where(x <= 0, 0 - x, x)


@rewrite("abs", needs=["sign"], label="x * sign(x)")
def _abs_by_sign(x: Tensor) -> Tensor | None:
    return None if x.dtype == BOOL else x * sign(x)


@rewrite("abs", label="max(x, 0) + max(-x, 0)")
def _abs_by_positive_parts(x: Tensor) -> Tensor | None:
    if x.dtype in SIGNED:  # the lowest integer has no negative, and stays itself
        return (positive := maximum(x, 0)) + (positive - x)
    return maximum(x, 0) + maximum(-x, 0) if _is_float(x) else None


@rewrite("maximum", needs=["relu"], label="relu(x), for y = 0")
def _maximum_by_relu(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    return relu(x) if splat_value(y) == 0 and x.dtype != BOOL else None


def _extreme_rewrites(primitive: str, is_maximum: bool) -> None:
    other = minimum if is_maximum else maximum

    @rewrite(primitive, label="logic")
    def by_logic(x: Tensor, y: Tensor) -> Tensor | None:
        return (x | y if is_maximum else x & y) if x.dtype == BOOL else None

    @rewrite(primitive, needs=["clip"], label="clip, for a constant")
    def by_clip(x: Tensor, y: Tensor) -> Tensor | None:
        x, y = constant_last(x, y)
        if (bound := splat_value(y)) is None or x.dtype == BOOL or math.isnan(bound):
            return None
        return clip(x, bound, None) if is_maximum else clip(x, None, bound)

    @rewrite(primitive, label="selection")
    def by_selection(x: Tensor, y: Tensor) -> Tensor | None:
        if x.dtype == BOOL:
            return None
        x, y = constant_last(x, y)
        takes_y = x < y if is_maximum else y < x
        return where(takes_y | (y != y) if _is_float(x) else takes_y, y, x)

    @rewrite(primitive, label="its opposite, between negations")
    def mirrored(x: Tensor, y: Tensor) -> Tensor:
        return -other(-x, -y) if _is_float(x) else ~other(~x, ~y)

    # A last resort, since runtimes' reductions drop NaN.
    @rewrite(primitive, needs=[f"reduce_{primitive[:3]}"], last_resort=True, label="a reduction of the pair")
    def by_reduction(x: Tensor, y: Tensor) -> Tensor:
        return emit(f"reduce_{primitive[:3]}", concatenate([expand_dims(x, 0), expand_dims(y, 0)]), axes=(0,))


_extreme_rewrites("maximum", True)
_extreme_rewrites("minimum", False)


@rewrite("floor", needs=["ceil"], label="-ceil(-x)")
def _floor_by_ceil(x: Tensor) -> Tensor:
    return -ceil(-x)


@rewrite("floor", label="round and selection")
def _floor_by_rounding(x: Tensor) -> Tensor:
    nearest = round(x)
    return where(x < nearest, nearest - 1, nearest)


@rewrite("round", label="adding and subtracting a large number")
def _round_by_absorption(x: Tensor) -> Tensor | None:
    """Adding a large number pushes the fraction out, and the addition rounds to even."""
    if stored(x.dtype) in dtypes.HALVES:
        return None
    large = 2.0 ** (52 if stored(x.dtype) == dtypes.FLOAT64 else 23)  # from here on every float is whole
    shift = where(x < 0, constant(-large, x.dtype), large)
    return where(x * x < large * large, x + shift - shift, x)


def safe_divisor(y: Tensor) -> Tensor:
    """1 in place of the divisors at which a machine's integer division traps."""
    return where((y == 0) | (y == -1) if y.dtype in SIGNED else y == 0, 1, y)


def signs_differ(rest: Tensor, y: Tensor) -> Tensor:
    """Whether a truncated division, which left `rest`, gave one more than the floor."""
    if splat_value(y) is not None:
        return rest > 0 if splat_value(y) < 0 else rest < 0
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


@rewrite("floordiv", needs=["trunc_divide"], label="trunc_divide and selection")
def _floor_divide_by_truncating(x: Tensor, y: Tensor) -> Tensor | None:
    if _is_float(x):
        return None
    quotient = trunc_divide(x, y)
    if x.dtype in UNSIGNED:
        return quotient
    return where(signs_differ(x - quotient * y, y) & (y != 0), quotient - 1, quotient)


@rewrite("floordiv", needs=["trunc_divide"], label="trunc_divide twice, for a constant")
def _floor_divide_without_comparing(x: Tensor, y: Tensor) -> Tensor | None:
    if _is_float(x) or splat_value(y) is None or not 0 < 2 * splat_value(y) <= dtypes.highest(stored(x.dtype)):
        return None
    quotient = trunc_divide(x, y)
    return quotient + trunc_divide(x - quotient * y + y, y) - 1


@rewrite("mod", label="x - x // y * y")
def _remainder_by_division(x: Tensor, y: Tensor) -> Tensor | None:
    return None if _is_float(x) else x - x // safe_divisor(y) * safe_divisor(y)


@rewrite("floordiv", needs=["fmod"], label="fmod and selection")
def _floor_divide_by_remainder(x: Tensor, y: Tensor) -> Tensor | None:
    if not _is_float(x) or x.dtype in dtypes.HALVES:
        return None
    rest = fmod(x, y)
    quotient = round((x - rest) / y)
    return where(y == 0, x / y, where(signs_differ(rest, y), quotient - 1, quotient))


@rewrite("mod", needs=["fmod"], label="fmod and selection")
def _remainder_by_fmod(x: Tensor, y: Tensor) -> Tensor | None:
    if not _is_float(x):
        return None
    rest = fmod(x, y)
    return where(signs_differ(rest, y), rest + y, rest)


_WHERE_ROUNDED = "where the quotient rounds to a whole number"


@approximation("floordiv", "floor(x / y)", f"off by one {_WHERE_ROUNDED}, and inf where x is")
def _floor_of_quotient(x: Tensor, y: Tensor) -> Tensor | None:
    return floor(x / y) if _is_float(x) else None


@approximation(
    "mod",
    "x - floor(x / y) * y",
    f"off by y {_WHERE_ROUNDED}, plus rounding; wrong if a step is inf",
)
def _remainder_by_floor(x: Tensor, y: Tensor) -> Tensor | None:
    return x - floor(x / y) * y if _is_float(x) else None


def _product_power(x: Tensor, exponent: float | None) -> Tensor | None:
    if exponent is None or not math.fabs(exponent) <= _LONGEST_PRODUCT:
        return None
    if exponent % 0.5 or (exponent < 0 and not _is_float(x)) or (x.dtype in dtypes.HALVES and not 0 <= exponent <= 3):
        return None
    count, square = int(math.fabs(exponent)), x if exponent >= 0 else 1 / x
    factors = [sqrt(x) if exponent > 0 else 1 / sqrt(x)] if exponent % 1 else []  # 1 / x may overflow, and its root not
    for bit in range(count.bit_length()):
        factors += [square] if count >> bit & 1 else []
        square = square * square
    return functools.reduce(operator.mul, factors) if factors else full(x.shape, 1, x.dtype)


def _has_a_half(y: Tensor) -> bool:
    return (exponent := splat_value(y)) is not None and exponent % 1 == 0.5


@rewrite("pow", label="products, for a whole exponent up to 64")
def _whole_power(x: Tensor, y: Tensor) -> Tensor | None:
    return None if _has_a_half(y) else _product_power(x, splat_value(y))


@rewrite("pow", label="products, sqrt and selection, for an exponent such as 1.5")
def _half_power(x: Tensor, y: Tensor) -> Tensor | None:
    """A power takes -inf for inf and -0.0 for 0, and a root does not."""
    if not _has_a_half(y):
        return None
    return _product_power(where(x == -np.inf, np.inf, x if splat_value(y) > 0 else x + 0.0), splat_value(y))


@approximation("pow", "products and sqrt", "exact unless x is -inf or -0.0")
def _half_power_of_numbers(x: Tensor, y: Tensor) -> Tensor | None:
    return _product_power(x, splat_value(y)) if _has_a_half(y) else None


@rewrite("pow", needs=["trunc_divide"], label="repeated squaring")
def _power_by_squaring(x: Tensor, y: Tensor) -> Tensor | None:
    if _is_float(x):
        return None
    two = full(x.shape, 2, x.dtype)
    result, square, rest = full(x.shape, 1, x.dtype), x, y
    for _ in range(8 * stored(x.dtype).itemsize):
        half = trunc_divide(rest, two)
        result, square, rest = where(rest == half * 2, result, result * square), square * square, half
    return result if x.dtype in UNSIGNED else where((y >= 0) | (x == 1) | (x == -1), result, 0)


def _exact_where_whole(estimate: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """exp(3 log(2)) is not quite 8. A small whole exponent takes products, and a root that is nearly whole is so."""
    product, square, rest = full(x.shape, 1, x.dtype), x, y
    for _ in range(_LONGEST_PRODUCT.bit_length()):
        half = floor(rest * 0.5)
        product, square, rest = where(rest == half + half, product, product * square), square * square, half
    nearest, eps = round(estimate), float(np.finfo(stored(x.dtype)).eps)
    snapped = where(abs(estimate - nearest) <= estimate * (16 * eps), nearest, estimate)
    return where((floor(y) == y) & (rest == 0), product, snapped)


@rewrite("pow", label="exp(y log(x)), with its sign")
def _power_by_logarithm(x: Tensor, y: Tensor) -> Tensor | None:
    if not _is_float(x) or x.dtype in dtypes.HALVES:
        return None
    base, result = splat_value(x), replaced_op().result
    is_positive = base is not None and 0 < base < np.inf and base != 1
    magnitude = exp(y * math.log(base)) if is_positive else where(abs(x) == 1, 1, exp(y * log(abs(x))))
    if is_rounded(result) or any(user.name == "eq" for user in result.users):
        magnitude = _exact_where_whole(magnitude, abs(x), y)
    return magnitude if is_positive else signed_power(x, y, magnitude)


def signed_power(x: Tensor, y: Tensor, magnitude: Tensor) -> Tensor:
    """x ** y, given abs(x) ** y, which may be wrong where y is 0."""
    is_whole, is_negative = floor(y) == y, (x < 0) | (1 / x < 0)
    signed = where(is_negative & is_whole & (floor(y * 0.5) != y * 0.5), -magnitude, magnitude)
    return where((y == 0) | (x == 1), 1, where((x < 0) & (x > -np.inf) & ~is_whole, np.nan, signed))


@rewrite("cast", label="x != 0 or selection, to or from bool")
def _cast_by_comparison(x: Tensor, *, dtype: DType) -> Tensor | None:
    if dtype == BOOL:
        return x != 0
    return where(x, constant(1, dtype), 0) if x.dtype == BOOL else None
