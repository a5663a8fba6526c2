"""Elementwise mathematics beyond the primitives.

Where a formula has branches, each is given a harmless argument on the side where it is not chosen. Otherwise
its NaN or infinite slope there, times a zero cotangent, would put a NaN in the gradient.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from pir import Tensor, dtypes, register_composite
from pir.ops import (
    abs,
    as_tensor,
    bitcast,
    constant,
    erf,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    ones_like,
    power,
    round,
    sqrt,
    stop_gradient,
    where,
    with_shape,
    zeros_like,
)
from pir.ops.operands import Operand, promoted
from prim_rules.arguments import has_dtype, number, static_int, tensor_list
from prim_rules.precision import computed_in, real_function, real_valued, rounded_once

__all__ = [
    "add_n", "ceil", "clip", "copysign", "erfc", "exp2", "fmax", "fmin", "fmod", "frac", "heaviside", "hypot",
    "isclose", "isfinite", "isinf", "isnan", "lerp", "log2", "log10", "logaddexp", "logit", "nan_to_num", "pow",
    "reciprocal", "scale", "sign", "signbit", "square", "trunc", "trunc_divide", "xlogy",
]  # fmt: skip

pow = power


def magnitude(x: Tensor) -> Tensor:
    """|x| with slope 1 at 0, for a function that is smooth there but is computed on one half-line."""
    return where(x < 0, -x, x)


def guarded_sqrt(x: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


def usable_scale(size: Tensor) -> Tensor:
    """What to divide by so that powers neither overflow nor underflow. It must cancel, for it has no gradient."""
    return stop_gradient(where((size > 0) & (size < math.inf), size, 1))


def int_if_whole(factor: Operand) -> Operand:
    """2.0 as 2, so that an integer tensor beside it stays one."""
    return int(factor) if isinstance(factor, float) and factor.is_integer() else factor


@register_composite("clip")
def clip(x: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    """Limit `x` to [min, max]; max wins if they cross. The gradient at a bound is 1."""
    x = as_tensor(x)
    for bound, beyond in ((min, operator.lt), (max, operator.gt)):
        if bound is None or _limits_nothing(bound, beyond, x.dtype):
            continue
        may_be_nan = isinstance(bound, Tensor) or bound != bound
        x = where(beyond(x, bound) | isnan(bound) if may_be_nan else beyond(x, bound), bound, x)
    return x


def _limits_nothing(bound: Operand, beyond: Callable[[Any, Any], Any], dtype: dtypes.DType) -> bool:
    """Whether a number lies outside all that an integer dtype holds, so that it could not even be converted."""
    if dtype not in dtypes.INTEGERS or not isinstance(bound, int | float):
        return False
    return bool(beyond(bound, dtypes.lowest(dtype)) and beyond(bound, dtypes.highest(dtype)))


@register_composite("sign")
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1; NaN for NaN."""
    x = stop_gradient(x)
    has_dtype(x, dtypes.NUMBERS, "sign: x")
    return minimum(x, 1) if x.dtype in dtypes.UNSIGNED else where(x > 0, 1, where(x < 0, -1, x))


@register_composite("signbit")
def signbit(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0."""
    x = as_tensor(x)
    return (bitcast(x, f"int{8 * x.dtype.itemsize}") if x.dtype in dtypes.FLOATS else x) < 0


@register_composite("copysign")
@real_function
def copysign(x: Tensor, y: Tensor) -> Tensor:
    """The magnitude of x with the sign of y."""
    return where(signbit(y), -abs(x), abs(x))


@register_composite("ceil")
def ceil(x: Tensor) -> Tensor:
    """Round up."""
    x = as_tensor(x)
    return x if x.dtype in dtypes.BITS else -floor(-x)


@register_composite("trunc")
def trunc(x: Tensor) -> Tensor:
    """Round towards 0."""
    x = as_tensor(x)
    return where(x < 0, ceil(x), floor(x))


@register_composite("round_to_decimals")
@real_valued
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    """Round to so many places after the point, or before it if `decimals` is negative."""
    places = static_int(decimals, "round_to_decimals: decimals")
    unit = constant(math.pow(10, math.fabs(places)), x.dtype)
    return round(x * unit) / unit if places >= 0 else round(x / unit) * unit


@register_composite("frac")
def frac(x: Tensor) -> Tensor:
    """x - trunc(x)."""
    return x - trunc(x)


@register_composite("fmod")
def fmod(x: Tensor, y: Operand) -> Tensor:
    """The remainder with the sign of x, as in C."""
    x, y = promoted(x, y)
    if x.dtype in dtypes.FLOATS:
        rest = magnitude(x) % abs(y)
        return where(abs(x) < abs(y), x, where(x < 0, -rest, rest))  # % would lose the sign of -0.0
    rest = x % y  # the lowest integer has no magnitude
    return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@register_composite("remainder_by_fmod")
@real_function
def remainder_by_fmod(x: Tensor, y: Tensor) -> Tensor:
    """x % y, but that a remainder of 0 has the sign of x, as in PyTorch."""
    rest = fmod(x, y)
    return where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@register_composite("trunc_divide")
def trunc_divide(x: Tensor, y: Operand) -> Tensor:
    """x / y rounded towards 0, as in C. An integer divided by 0 gives 0."""
    x, y = promoted(x, y)
    if x.dtype in dtypes.FLOATS:
        return trunc(x / y)
    floored = x // y
    return where((x < 0) != (y < 0), floored + (x % y != 0), floored)


@register_composite("reciprocal")
@real_function
def reciprocal(x: Tensor) -> Tensor:
    """1 / x."""
    return 1 / x


@register_composite("square")
def square(x: Tensor) -> Tensor:
    """x * x."""
    return as_tensor(x) * x


@register_composite("scale")
def scale(x: Tensor, scale: Operand = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Tensor:
    """scale * x + bias, or scale * (x + bias), in the dtype of x."""
    scale, bias = int_if_whole(scale), int_if_whole(bias)
    wide = x.astype(computed_in(x.dtype))
    return (wide * scale + bias if bias_after_scale else (wide + bias) * scale).astype(x.dtype)


@register_composite("add_n")
@rounded_once
def add_n(inputs: Tensor | Sequence[Tensor]) -> Tensor:
    """The sum of tensors of one shape."""
    terms = promoted(*tensor_list([inputs] if isinstance(inputs, Tensor) else inputs, "add_n: inputs"))
    terms = [with_shape(x, terms[0].shape, f"add_n: like the first, tensor {i}") for i, x in enumerate(terms)]
    return functools.reduce(operator.add, terms)


@register_composite("lerp")
@real_function
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """x + weight * (y - x), exactly x at weight 0 and exactly y at 1."""
    gap = y - x
    return where(weight < 0.5, x + weight * gap, y - (1 - weight) * gap)


@register_composite("heaviside")
def heaviside(x: Tensor, y: Operand) -> Tensor:
    """0 below 0, y at 0, and 1 above; NaN for NaN."""
    x, y = promoted(x, y)
    return where(x == 0, y, where(x < 0, 0, sign(x)))


@register_composite("fmax")
def fmax(x: Tensor, y: Operand) -> Tensor:
    """The larger of x and y, ignoring a NaN beside a number."""
    x, y = promoted(x, y)
    return where((x >= y) | isnan(y), x, y)


@register_composite("fmin")
def fmin(x: Tensor, y: Operand) -> Tensor:
    """The smaller of x and y, ignoring a NaN beside a number."""
    x, y = promoted(x, y)
    return where((x <= y) | isnan(y), x, y)


@register_composite("isnan")
def isnan(x: Tensor) -> Tensor:
    """Whether x is NaN."""
    x = as_tensor(x)
    result: Tensor = x != x
    return result


@register_composite("isinf")
def isinf(x: Tensor) -> Tensor:
    """Whether x is infinite."""
    x = as_tensor(x)
    return zeros_like(x, dtypes.BOOL) if x.dtype in dtypes.BITS else abs(x) == math.inf


@register_composite("isfinite")
def isfinite(x: Tensor) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    x = as_tensor(x)
    return ones_like(x, dtypes.BOOL) if x.dtype in dtypes.BITS else abs(x) < math.inf


@register_composite("isclose")
def isclose(x: Tensor, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether |x - y| <= atol + rtol * |y|. An infinity is close to itself alone."""
    x, y = (each.astype(dtypes.promote(each.dtype, dtypes.FLOAT32)) for each in promoted(x, y))
    allowed = number(atol, "isclose: atol", at_least=0) + number(rtol, "isclose: rtol", at_least=0) * abs(y)
    close: Tensor = (x == y) | ((abs(x - y) <= allowed) & isfinite(y))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@register_composite("nan_to_num")
def nan_to_num(x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the ends of the dtype's finite range."""
    dtypes.check_computable(x.dtype)
    if x.dtype not in dtypes.FLOATS:
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    y = where(x == math.inf, largest if posinf is None else number(posinf, "nan_to_num: posinf"), x)
    y = where(x == -math.inf, -largest if neginf is None else number(neginf, "nan_to_num: neginf"), y)
    return where(isnan(x), number(nan, "nan_to_num: nan"), y)


@register_composite("exp2")
@real_function
def exp2(x: Tensor) -> Tensor:
    """2 ** x."""
    return power(2, x)


def _logarithm(x: Tensor, base: int) -> Tensor:
    estimate = log(x) * (1 / math.log(base))
    nearest = round(estimate)
    error = stop_gradient(nearest - estimate)
    return estimate + where((power(base, nearest) == x) & isfinite(error), error, 0)  # exact at powers of the base


@register_composite("log2")
@real_function
def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _logarithm(x, 2)


@register_composite("log10")
@real_function
def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _logarithm(x, 10)


@register_composite("logaddexp")
@real_function
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    """log(exp(x) + exp(y)), without overflow."""
    larger, smaller = where(x > y, x, y), where(x > y, y, x)
    return larger + log1p(exp(where((x == y) & isinf(x), 0, smaller - larger)))


@register_composite("logit")
@real_valued
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    """log(x / (1 - x)), after x is clipped to [eps, 1 - eps]."""
    if eps is not None:
        x = clip(x, number(eps, "logit: eps"), 1 - float(eps))
    is_central = abs(x - 0.5) < 0.25  # where the two logarithms would cancel
    central = where(is_central, x, 0.5)
    return where(is_central, log1p((2 * central - 1) / (1 - central)), log(x) - log1p(-x))


@register_composite("xlogy")
@real_function
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    """x * log(y), and 0 wherever x is 0, unless y is NaN."""
    return x * log(where((x == 0) & ((y <= 0) | isinf(y)), 1, y))


@register_composite("hypot")
@real_function
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """sqrt(x² + y²), without overflow or underflow."""
    unit = usable_scale(maximum(abs(x), abs(y)))
    return where(isinf(x) | isinf(y), math.inf, unit * guarded_sqrt((x / unit) ** 2 + (y / unit) ** 2))


@register_composite("erfc")
@real_function
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x), accurate also in the tail, where that difference cancels."""
    start, depth = (2, 28) if x.dtype == dtypes.FLOAT64 else (1.25, 12)
    far = clip(x, start, 30)  # from 30 on the result underflows
    twice_square = 2 * far * far
    # The even part of Laplace's continued fraction, from its deepest term up.
    denominator = twice_square + (4 * depth + 1)
    for k in range(depth, 0, -1):
        denominator = twice_square + (4 * k - 3) - (2 * k - 1) * 2 * k / denominator
    return where(x > start, exp(-far * far) * (2 / math.sqrt(math.pi) * far / denominator), 1 - erf(x))
