"""The parts and the neighbours of floating-point numbers."""

from __future__ import annotations

import math

import ml_dtypes

from pir import Tensor, dtypes, register_composite
from pir.ops import abs, floor, log, maximum, minimum, stop_gradient, where
from pir.ops.operands import promoted
from prim_rules.arguments import has_dtype

__all__ = ["frexp", "ldexp", "nextafter"]


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """In float64, and in three steps, since 2 ** exponent may overflow where the product does not."""
    exponent = minimum(maximum(exponent.astype(dtypes.FLOAT64), -3000), 3000)
    third = stop_gradient(floor(exponent / 3 + 0.5))
    return x.astype(dtypes.FLOAT64) * 2**third * 2**third * 2 ** (exponent - 2 * third)


def _exponent(x: Tensor) -> Tensor:
    """That of `frexp`, in float64. The logarithm may be off by one."""
    size = stop_gradient(abs(x)).astype(dtypes.FLOAT64)
    size = where((size > 0) & (size < math.inf), size, 0.5)
    estimate = floor(log(size) / math.log(2) + 0.5)
    return where(_scaled(size, -estimate) >= 1, estimate + 1, estimate)


@register_composite("ldexp")
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2 ** exponent."""
    has_dtype(x, dtypes.FLOATS, "ldexp: x")
    return _scaled(x, promoted(exponent)[0]).astype(x.dtype)


@register_composite("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mantissa, of a magnitude from 0.5 to below 1, and the int32 exponent of x = mantissa * 2 ** exponent."""
    has_dtype(x, dtypes.FLOATS, "frexp: x")
    exponent = _exponent(x)
    return ldexp(x, -exponent), exponent.astype("int32")


@register_composite("nextafter")
def nextafter(x: Tensor, y: Tensor) -> Tensor:
    """The next number of their dtype after x, in the direction of y."""
    x, y = promoted(x, y, floating=True)
    limits, wide = ml_dtypes.finfo(x.dtype), x.astype(dtypes.FLOAT64)
    exponent, is_inward = _exponent(x), (y < x) == (x > 0)
    # The numbers below a power of 2 lie twice as close.
    exponent = where(is_inward & (abs(_scaled(x, -exponent)) == 0.5), exponent - 1, exponent)
    gap = 2 ** maximum(where(x == 0, -math.inf, exponent) - 1 - limits.nmant, limits.minexp - limits.nmant)
    moved = where(x < 0, -(where(y < x, gap, -gap) - wide), wide + where(y < x, -gap, gap))
    moved = where(abs(x) == math.inf, minimum(maximum(wide, -float(limits.max)), float(limits.max)), moved)
    return where((x == y) | (y != y), y, moved.astype(x.dtype))
