"""Roots, exponentials and the other real functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.ops import abs, constant, cos, exp, full, log, maximum, minimum, sin, sqrt, tanh, where
from pir.tensor import emit
from prim_rules.rewrites.arithmetic import is_rounded
from prim_rules.rewrites.registry import replaced_op, rewrite, splat_value, stored
from prim_rules.trigonometry import atan

_Formula = Callable[..., Tensor | None]
_SHORT_RANGE = frozenset({dtypes.FLOAT16})
"""For a formula that goes through a logarithm. In bfloat16 that of a large number has hardly any fraction."""


def _formula(
    name: str,
    label: str,
    formula: _Formula,
    last_resort: bool = False,
    halves: frozenset[dtypes.DType] = dtypes.HALVES,
    **details: Any,
) -> None:
    """Half precision loses too much in a formula of several steps, so it is widened first unless it cannot be."""

    def among(takes: frozenset[dtypes.DType], *operands: Tensor) -> Tensor | None:
        return formula(*operands) if operands[0].dtype in takes else None

    wide, half = (functools.partial(among, takes) for takes in (dtypes.FLOATS - dtypes.HALVES, halves))
    rewrite(name, label=label, last_resort=last_resort, **details)(wide)
    rewrite(name, label=label, last_resort=True, **details)(half)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _power(x: Tensor, exponent: float) -> Tensor:
    return emit("pow", x, full(x.shape, exponent, x.dtype))


def _root_by_logarithm(x: Tensor) -> Tensor | None:
    return None if is_rounded(replaced_op().result) else exp(0.5 * log(x))  # that of 49 is below 7


# A power gives inf at -inf, where a root gives NaN. 0 * inf puts that back.
_formula("sqrt", "max(x, -1) ** 0.5", lambda x: _power(maximum(x, -1), 0.5), needs=["pow"])
_formula("sqrt", "x ** 0.5 + 0 * 0.5 ** x", lambda x: _power(x, 0.5) + 0 * constant(0.5, x.dtype) ** x, needs=["pow"])
_formula("sqrt", "exp(log(x) / 2)", _root_by_logarithm, halves=_SHORT_RANGE)
_formula("sqrt", "x ** 0.5", lambda x: _power(x, 0.5), needs=["pow"], bound="exact unless x is -inf")


def _signed_at_zero(x: Tensor, inverse_root: Tensor) -> Tensor:
    """Neither a power nor a logarithm tells -0.0 from 0."""
    return where(x == 0, 1 / x, inverse_root)


_formula("rsqrt", "1 / sqrt(x)", lambda x: 1 / sqrt(x), needs=["sqrt"])
_formula("rsqrt", "pow and selection", lambda x: _signed_at_zero(x, _power(maximum(x, -1), -0.5)), needs=["pow"])
_formula("rsqrt", "exp, log and selection", lambda x: _signed_at_zero(x, exp(-0.5 * log(x))), halves=_SHORT_RANGE)
_formula("rsqrt", "1 / sqrt(x)", lambda x: 1 / sqrt(x), last_resort=True)  # with the root rewritten in turn
_formula("rsqrt", "x ** -0.5", lambda x: _power(x, -0.5), needs=["pow"], bound="exact unless x is -inf or -0.0")
_formula("rsqrt", "exp(-log(x) / 2)", lambda x: exp(-0.5 * log(x)), halves=_SHORT_RANGE, bound="exact unless x is -0.0")

_formula("exp", "e ** x", lambda x: constant(math.e, x.dtype) ** x, needs=["pow"])

_formula("tanh", "2 sigmoid(2x) - 1", lambda x: 2 * emit("logistic", x + x) - 1, needs=["logistic"])
_formula("tanh", "1 - 2 / (exp(2x) + 1)", lambda x: 1 - 2 / (exp(x + x) + 1))

_formula("logistic", "1 / (1 + exp(-x))", lambda x: 1 / (1 + exp(-x)))
_formula("logistic", "(tanh(x / 2) + 1) / 2", lambda x: 0.5 * tanh(0.5 * x) + 0.5, needs=["tanh"], last_resort=True)


def _expm1_by_logarithm(x: Tensor) -> Tensor:
    """The rounding error of exp(x) cancels between the difference and the logarithm."""
    grown = exp(x)
    return where(grown == 1, x, where(x * x < 1, (grown - 1) * (x / log(grown)), grown - 1))


def expm1_by_series(x: Tensor) -> Tensor:
    terms = 15 if stored(x.dtype) == dtypes.FLOAT64 else 8  # to the last bit, for |x| < 0.5
    series = _polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return where(x * x < 0.25, x * series, exp(x) - 1)


_formula("expm1", "exp and log", _expm1_by_logarithm)
_formula("expm1", "tanh(x / 2) (exp(x) + 1)", lambda x: tanh(0.5 * x) * (exp(x) + 1), needs=["tanh"])
_formula("expm1", "a series near 0", expm1_by_series)
_formula("expm1", "exp(x) - 1", lambda x: exp(x) - 1, bound="absolute error at most 4e-07 near 0 in float32")


def _log1p_corrected(x: Tensor, small: Tensor) -> Tensor:
    """log(1 + x), less what the rounding of 1 + x added. `small` is x, or a number for which that is exact."""
    return log(1 + x) - (1 + small - 1 - small) / (1 + small)


_formula("log1p", "log, corrected by selection", lambda x: _log1p_corrected(x, where(x * x < 0.25, x, 0)))
_formula("log1p", "log, corrected by clipping", lambda x: _log1p_corrected(x, minimum(maximum(x, -0.5), 1)))
_formula("log1p", "log(1 + x)", lambda x: log(1 + x), bound="absolute error at most 1.2e-07 near 0 in float32")

_formula(
    "sin",
    "cos(x - pi / 2)",
    lambda x: cos(x - math.pi / 2),
    needs=["cos"],
    bound="absolute error at most 6e-08 * (abs(x) + 4) in float32",
)
_formula("cos", "1 - 2 sin(x / 2) ** 2", lambda x: 1 - 2 * sin(0.5 * x) ** 2, needs=["sin"])

_ERF_AS_TANH = (
    1.128379705,
    0.1027654815,
    -1.843837337e-4,
    -6.257195318e-4,
    8.971256935e-5,
    -5.985687395e-6,
    1.589600193e-7,
)
"""A minimax fit of artanh(erf(x)) / x, in powers of x². It rises for ever, so large x and inf give ±1."""

_formula(
    "erf",
    "the tanh of a polynomial",
    lambda x: tanh(x * _polynomial(x * x, _ERF_AS_TANH)),
    bound="absolute error at most 6e-08, plus rounding (4e-07 in float32)",
)


def _angle(y: Tensor, x: Tensor, atan: Callable[[Tensor], Tensor] = atan) -> Tensor:
    def is_negative(t: Tensor) -> Tensor:
        return t + 1 / t < 0  # true for -0.0 too

    if splat_value(x) == 1:
        return atan(y)
    one = constant(1, x.dtype)
    slope = where((y == 0) & (x == 0), 0, where((abs(y) == np.inf) & (abs(x) == np.inf), one, abs(y / x)))
    angle = atan(slope)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


_formula("atan2", "atan and the quadrant", _angle, needs=["atan"])


def _atan_by_series(x: Tensor) -> Tensor:
    """The angle is measured from the nearest multiple of 45 degrees, so that its tangent is below 0.42."""
    size, one = abs(x), constant(1, x.dtype)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = where(is_low, size, where(is_high, -one, size - 1) * (1 / where(is_high, size, size + 1)))
    terms = 21 if stored(x.dtype) == dtypes.FLOAT64 else 9  # to the last bit
    angle = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(terms)])
    angle = angle + where(is_low, 0, where(is_high, one * (math.pi / 2), math.pi / 4))
    return where(x < 0, -angle, angle)


_formula("atan2", "a series and the quadrant", functools.partial(_angle, atan=_atan_by_series), last_resort=True)
