"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math

from pir import Tensor, register_composite
from pir.ops import abs, arctan2, cos, exp, expm1, log, log1p, round, sin, sqrt, where
from prim_rules.elementwise import magnitude
from prim_rules.precision import real_function

__all__ = [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "asin", "asinh", "atan", "atan2",
    "atanh", "cosh", "deg2rad", "rad2deg", "sinc", "sinh", "tan",
]  # fmt: skip


@register_composite("tan")
@real_function
def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return sin(x) / cos(x)


def _other_leg(x: Tensor) -> Tensor:
    """sqrt(1 - x²). As two roots it does not cancel near ±1, and its slope there is infinite, not NaN."""
    return sqrt(1 - x) * sqrt(1 + x)


@register_composite("asin")
@real_function
def asin(x: Tensor) -> Tensor:
    """The inverse sine."""
    return arctan2(x, _other_leg(x))


@register_composite("acos")
@real_function
def acos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    return arctan2(_other_leg(x), x)


@register_composite("atan")
@real_function
def atan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return arctan2(x, 1)


@register_composite("sinh")
@real_function
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    # exp(x) would overflow before the result does; u * (u + 2) is expm1(x).
    up, down = expm1(0.5 * x), expm1(-0.5 * x)
    return 0.5 * up * (up + 2) - 0.5 * down * (down + 2)


@register_composite("cosh")
@real_function
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    up, down = exp(0.5 * x), exp(-0.5 * x)  # exp(x) would overflow before the result does
    return 0.5 * up * up + 0.5 * down * down


@register_composite("asinh")
@real_function
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    size = magnitude(x)
    is_huge = size > 2.0**28  # 1 + x² is x² from here on, and might overflow
    modest, huge = where(is_huge, 0, size), where(is_huge, size, 1)
    y = where(is_huge, log(huge) + math.log(2), log1p(modest * (1 + modest / (1 + sqrt(1 + modest**2)))))
    return where(x < 0, -y, y)


@register_composite("acosh")
@real_function
def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return 2 * asinh(sqrt(0.5 * (x - 1)))


@register_composite("atanh")
@real_function
def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return 0.5 * (log1p(x) - log1p(-x))


@register_composite("sinc")
@real_function
def sinc(x: Tensor) -> Tensor:
    """sin(πx) / (πx), and 1 at 0."""
    is_small = abs(x) < 0.01  # where the quotient's gradient would cancel
    square, far = (math.pi * where(is_small, x, 0)) ** 2, where(is_small, 1, x)
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    within_period = far - 2 * round(0.5 * far)  # exact, unlike πx
    return where(is_small, series, sin(math.pi * within_period) / (math.pi * far))


@register_composite("deg2rad")
@real_function
def deg2rad(x: Tensor) -> Tensor:
    """Degrees in radians."""
    return x * (math.pi / 180)


@register_composite("rad2deg")
@real_function
def rad2deg(x: Tensor) -> Tensor:
    """Radians in degrees."""
    return x * (180 / math.pi)


# NumPy and Paddle spell the inverses differently.
arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh
atan2 = arctan2
