"""Roots, exponentials and the other real functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pir import Tensor, dtypes
from pir.ops import abs, constant, exp, log, maximum, minimum, sqrt, tanh, where
from pirkit.formats.onnx_export.forms import approximation, known, node, rewrite, target
from pirkit.formats.onnx_export.rows.arithmetic import same_op


def _rounded_once(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Half precision would lose too much in a formula of several steps."""

    def form(*operands: Tensor) -> Tensor:
        dtype = operands[0].dtype
        wide = dtypes.FLOAT32 if dtype in dtypes.HALVES and target().has("Cast") else dtype
        return formula(*(x.astype(wide) for x in operands)).astype(dtype)

    return form


def _formula(name: str, formula: Callable[..., Tensor]) -> None:
    rewrite(name)(_rounded_once(formula))


def _applied(op_type: str, x: Tensor, *others: float) -> Tensor:
    return node(op_type, x, *(constant(other, x.dtype) for other in others), gives=x.type)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


same_op("sqrt", "Sqrt")
_formula("sqrt", lambda x: _applied("Pow", x, 0.5))
_formula("sqrt", lambda x: exp(0.5 * log(x)))

_formula("rsqrt", lambda x: _applied("Reciprocal", sqrt(x)))
_formula("rsqrt", lambda x: 1 / sqrt(x))
_formula("rsqrt", lambda x: _applied("Pow", x, -0.5))
_formula("rsqrt", lambda x: exp(-0.5 * log(x)))

same_op("exp", "Exp")
_formula("exp", lambda x: node("Pow", constant(math.e, x.dtype), x, gives=x.type))

same_op("log", "Log")

same_op("tanh", "Tanh")
_formula("tanh", lambda x: 2 * _applied("Sigmoid", x + x) - 1)
_formula("tanh", lambda x: 1 - 2 / (exp(x + x) + 1))

same_op("logistic", "Sigmoid")
_formula("logistic", lambda x: 1 / (1 + exp(-x)))
_formula("logistic", lambda x: 0.5 * _applied("Tanh", 0.5 * x) + 0.5)


def _expm1_by_logarithm(x: Tensor) -> Tensor:
    """The rounding error of exp(x) cancels between the difference and the logarithm."""
    grown = exp(x)
    return where(grown == 1, x, where(x * x < 1, (grown - 1) * x / log(grown), grown - 1))


_EXPM1_SERIES = [1 / math.factorial(n) for n in range(1, 12)]  # to the last bit of float64, for |x| < 0.1

same_op("expm1", "Expm1")
_formula("expm1", _expm1_by_logarithm)
_formula("expm1", lambda x: _applied("Tanh", 0.5 * x) * (exp(x) + 1))
_formula("expm1", lambda x: where(x * x < 0.01, x * _polynomial(x, _EXPM1_SERIES), exp(x) - 1))
approximation("expm1", "exp(x) - 1", "absolute error at most 1.2e-07 near 0 in float32")(lambda x: exp(x) - 1)


def _log1p_corrected(x: Tensor, small: Tensor) -> Tensor:
    """log(1 + x), less what the rounding of 1 + x added. `small` is x, or a number for which that is exact."""
    return log(1 + x) - (1 + small - 1 - small) / (1 + small)


same_op("log1p", "Log1p")
_formula("log1p", lambda x: _log1p_corrected(x, where(x * x < 0.25, x, 0)))
_formula("log1p", lambda x: _log1p_corrected(x, minimum(maximum(x, -0.5), 1)))
approximation("log1p", "log(1 + x)", "absolute error at most 6e-08 near 0 in float32")(lambda x: log(1 + x))

same_op("sin", "Sin")
_formula("sin", lambda x: _applied("Cos", x - math.pi / 2))
same_op("cos", "Cos")
_formula("cos", lambda x: 1 - 2 * _applied("Sin", 0.5 * x) ** 2)

same_op("erf", "Erf")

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

approximation("erf", "the tanh of a polynomial", "absolute error at most 6e-08, plus rounding (4e-07 in float32)")(
    _rounded_once(lambda x: tanh(x * _polynomial(x * x, _ERF_AS_TANH)))
)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    def is_negative(t: Tensor) -> Tensor:
        return t + 1 / t < 0  # true for -0.0 too

    one = constant(1, x.dtype)
    slope = where((y == 0) & (x == 0), 0, where((abs(y) == np.inf) & (abs(x) == np.inf), one, abs(y / x)))
    angle = _applied("Atan", slope)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


rewrite("atan2")(lambda y, x: node("Atan", y) if known(x) == 1 else None)
_formula("atan2", _angle)
