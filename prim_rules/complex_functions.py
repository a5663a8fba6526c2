"""Functions of complex numbers. Each rule takes and gives a real and an imaginary part.

The branch cuts are C's: the sign of a zero part chooses the side. The inverse functions follow Kahan's "Branch cuts
for complex elementary functions". A rule's gradient is its complex derivative, so no branch needs a harmless argument.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from pir import Tensor, ops, register_composite
from pir.ops import (
    abs,
    arctan2,
    broadcast_together,
    maximum,
    minimum,
    moveaxis,
    ones,
    scan,
    where,
    with_shape,
    zeros,
)
from prim_rules import trigonometry
from prim_rules.complex_numbers import Complex, chosen
from prim_rules.elementwise import copysign, isinf, sign
from prim_rules.factorizations import solve_with_status
from prim_rules.precision import real_function, real_valued
from prim_rules.shapes import stack, unflatten

Function = Callable[[Complex], Complex]
Parts = tuple[Tensor, Tensor]

RULES: dict[str, Callable[[Tensor, Tensor], Parts]] = {}
"""The rules of one operand, by the function's name."""

_FAR = 20  # from here on exp(-x) is nothing beside exp(x)
_HUGE = 2.0**30  # from here on 1 is nothing beside z²


def _holomorphic(derivative: Callable[[Complex, Complex], Complex]) -> Callable[[Function], Function]:
    """Register a function as a rule on parts. `derivative` takes its argument and its result."""

    def register(function: Function) -> Function:
        def rule(real: Tensor, imag: Tensor) -> Parts:
            y = function(Complex(real, with_shape(imag, real.shape, f"{name}: imag, like real,")))
            return y.real, y.imag

        def vjp(g: Parts, y: Parts, real: Tensor, imag: Tensor) -> Parts:
            back = Complex(*g) * derivative(Complex(real, imag), Complex(*y)).conj()
            return back.real, back.imag

        rule.__name__ = name = f"complex_{function.__name__}"
        rule.__doc__ = function.__doc__
        emit = RULES[function.__name__] = register_composite(name, vjp=vjp)(real_function(rule))
        return functools.wraps(function)(lambda z: Complex(*emit(z.real, z.imag)))

    return register


def _times_exp(factor: Tensor, x: Tensor, share: float = 1) -> Tensor:
    """factor * share * exp(x), which overflows only with its result."""
    root = ops.exp(x / 4)
    return where(factor == 0, factor, factor * root * root * root * (root * share))


def _sizes(z: Complex) -> Parts:
    """Of the larger part and of the smaller one."""
    return maximum(abs(z.real), abs(z.imag)), minimum(abs(z.real), abs(z.imag))


@_holomorphic(lambda z, y: (y + y).reciprocal())
def sqrt(z: Complex) -> Complex:
    """The square root whose real part is not negative."""
    unit = where(_sizes(z)[0] > 1, ops.constant(0.5, z.real.dtype), 2.0**27)
    scaled = z.map(lambda part: part * (unit * unit))
    larger = where(isinf(z.imag), math.inf, ops.sqrt((abs(scaled.real) + scaled.__abs__()) / 2) / unit)
    smaller = where(isinf(z.imag), math.inf, abs(z.imag) / where(larger == 0, 1, 2 * larger))
    return Complex(where(z.real < 0, smaller, larger), copysign(where(z.real < 0, larger, smaller), z.imag))


@_holomorphic(lambda z, y: y)
def exp(z: Complex) -> Complex:
    """The exponential."""
    size, turn = ops.exp(z.real), Complex(ops.cos(z.imag), ops.sin(z.imag))
    return turn.map(lambda part: where(isinf(size), _times_exp(part, z.real), where(part == 0, part, part * size)))


@_holomorphic(lambda z, y: exp(z))
def expm1(z: Complex) -> Complex:
    """exp(z) - 1, accurate also near 0."""
    y, near = exp(z), ops.expm1(z.real) * ops.cos(z.imag) - 2 * ops.sin(z.imag / 2) ** 2
    return Complex(where(z.real > 1, y.real - 1, near), y.imag)


@_holomorphic(lambda z, y: z.reciprocal())
def log(z: Complex) -> Complex:
    """The logarithm whose imaginary part lies from -pi to pi."""
    larger, smaller = _sizes(z)
    size = ops.log(larger) + ops.log1p(where(smaller == larger, 1, smaller / larger) ** 2) / 2
    return Complex(where(isinf(z.real) | isinf(z.imag), math.inf, size), arctan2(z.imag, z.real))


@_holomorphic(lambda z, y: z.plus(1).reciprocal())
def log1p(z: Complex) -> Complex:
    """log(1 + z), accurate also near 0."""
    y, near = log(z.plus(1)), ops.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    return Complex(where(_sizes(z)[0] < 0.5, near, y.real), y.imag)


def _hyperbolic(x: Tensor, of_sinh: Tensor, of_cosh: Tensor) -> Parts:
    """of_sinh * sinh(x) and of_cosh * cosh(x)."""
    far = [_times_exp(factor, abs(x), 0.5) for factor in (where(x < 0, -of_sinh, of_sinh), of_cosh)]
    near = of_sinh * trigonometry.sinh(x), of_cosh * trigonometry.cosh(x)
    return where(abs(x) > _FAR, far[0], near[0]), where(abs(x) > _FAR, far[1], near[1])


@_holomorphic(lambda z, y: cosh(z))
def sinh(z: Complex) -> Complex:
    """The hyperbolic sine."""
    return Complex(*_hyperbolic(z.real, ops.cos(z.imag), ops.sin(z.imag)))


@_holomorphic(lambda z, y: sinh(z))
def cosh(z: Complex) -> Complex:
    """The hyperbolic cosine."""
    imag, real = _hyperbolic(z.real, ops.sin(z.imag), ops.cos(z.imag))
    return Complex(real, imag)


@_holomorphic(lambda z, y: (-(y * y)).plus(1))
def tanh(z: Complex) -> Complex:
    """The hyperbolic tangent."""
    sine, cosine, growth = ops.sin(z.imag), ops.cos(z.imag), trigonometry.sinh(z.real)
    size, decay = growth * growth + cosine * cosine, ops.exp(-abs(z.real))
    near = Complex(growth * trigonometry.cosh(z.real) / size, sine * cosine / size)
    return chosen(abs(z.real) > _FAR, Complex(sign(z.real), 4 * sine * cosine * decay * decay), near)


def _legs(z: Complex) -> tuple[Complex, Complex]:
    """The roots of 1 - z and of 1 + z."""
    return sqrt((-z).plus(1)), sqrt(z.plus(1))


def _asin_derivative(z: Complex) -> Complex:
    below, above = _legs(z)
    return (below * above).reciprocal()


def _asin_imag(z: Complex, below: Complex, above: Complex) -> Tensor:
    near = trigonometry.asinh((below.conj() * above).imag)
    return copysign(where(_sizes(z)[0] > _HUGE, log(z).real + math.log(2), near), z.imag)


@_holomorphic(lambda z, y: _asin_derivative(z))
def asin(z: Complex) -> Complex:
    """The inverse sine."""
    below, above = _legs(z)
    other_leg = where(_sizes(z)[0] > _HUGE, z.imag, (below * above).real)
    return Complex(arctan2(z.real, abs(other_leg)), _asin_imag(z, below, above))


@_holomorphic(lambda z, y: -_asin_derivative(z))
def acos(z: Complex) -> Complex:
    """The inverse cosine."""
    below, above = _legs(z)
    angle = where(_sizes(z)[0] > _HUGE, arctan2(abs(z.imag), z.real), 2 * arctan2(below.real, above.real))
    return Complex(angle, -_asin_imag(z, below, above))


@_holomorphic(lambda z, y: (sqrt(z.plus(-1)) * sqrt(z.plus(1))).reciprocal())
def acosh(z: Complex) -> Complex:
    """The inverse hyperbolic cosine."""
    y = acos(z)
    return Complex(abs(y.imag), copysign(y.real, z.imag))


@_holomorphic(lambda z, y: (-z).plus(1).reciprocal() / z.plus(1))
def atanh(z: Complex) -> Complex:
    """The inverse hyperbolic tangent."""
    x, y, size = abs(z.real), z.imag, z.__abs__()
    gap = (1 - x) ** 2 + y * y  # beside the pole it would underflow
    by_pole = (log(Complex(1 + x, y)).real - log(Complex(1 - x, y)).real) / 2
    near = Complex(
        where(gap < 0.01, by_pole, ops.log1p(4 * x / gap) / 4), arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2
    )
    inverse = Complex(x, -y).map(lambda part: where(isinf(size), minimum(abs(part), 0), part / size / size))
    far = Complex(inverse.real, copysign(math.pi / 2 - abs(inverse.imag), y))
    found = chosen(size > _HUGE, far, near)
    return Complex(copysign(found.real, z.real), found.imag)


def _on_the_other_axis(function: Function) -> Function:
    """An odd circular function from the hyperbolic one, or the reverse."""
    return lambda z: function(z.turned(1)).turned(-1)


sin, tan, asinh, atan = map(_on_the_other_axis, (sinh, tanh, asin, atanh))


def cos(z: Complex) -> Complex:
    return cosh(z.turned(1))


def rsqrt(z: Complex) -> Complex:
    return sqrt(z).reciprocal()


def exp2(z: Complex) -> Complex:
    return exp(z.map(lambda part: part * math.log(2)))


def log2(z: Complex) -> Complex:
    return log(z).map(lambda part: part / math.log(2))


def log10(z: Complex) -> Complex:
    return log(z).map(lambda part: part / math.log(10))


@_holomorphic(lambda z, y: y * (-y).plus(1))
def sigmoid(z: Complex) -> Complex:
    """1 / (1 + exp(-z))."""
    small = exp(chosen(z.real < 0, z, -z))
    return chosen(z.real < 0, small, small**0) / small.plus(1)


@register_composite("complex_power")
@real_function
def complex_power(real: Tensor, imag: Tensor, real_exponent: Tensor, imag_exponent: Tensor) -> Parts:
    """exp(exponent * log(z)). At z = 0 it is 1 for an exponent of 0, and 0 for one of positive real part."""
    real, imag, *parts = broadcast_together(real, imag, real_exponent, imag_exponent, name="complex_power")
    exponent, is_zero = Complex(*parts), (real == 0) & (imag == 0)
    y = exp(exponent * log(Complex(where(is_zero, 1, real), imag)))
    is_one = (exponent.real == 0) & (exponent.imag == 0)
    at_zero = where(
        is_one, 1, where(exponent.real > 0, 0, where(exponent.real < 0, math.inf, ops.constant(math.nan, real.dtype)))
    )
    return where(is_zero, at_zero, y.real), where(is_zero, 0 * at_zero, y.imag)


@register_composite("complex_prod")
@real_valued
def complex_prod(real: Tensor, imag: Tensor, axis: int, running: bool = False) -> Parts:
    """The product along `axis`, or with `running` the product up to each place."""

    def multiply(total: Parts, item: Parts) -> tuple[Parts, Any]:
        y = Complex(*total) * Complex(*item)
        return (y.real, y.imag), (y.real, y.imag) if running else None

    items = tuple(moveaxis(part, axis, 0) for part in broadcast_together(real, imag, name="complex_prod"))
    shape = items[0].shape[1:]
    last, totals = scan(multiply, (ones(shape, real.dtype), zeros(shape, real.dtype)), items)
    return (moveaxis(totals[0], 0, axis), moveaxis(totals[1], 0, axis)) if running else (last[0], last[1])


def _interleaved(first: Tensor, second: Tensor, axis: int) -> Tensor:
    shape = list(first.shape)
    shape[axis] *= 2
    return stack([first, second], axis).reshape(shape)


@register_composite("complex_solve")
@real_valued
def complex_solve(x_real: Tensor, x_imag: Tensor, y_real: Tensor, y_imag: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of the z of x @ z = y, and for each column of x whether its pivot is 0.

    It solves the real system in which each element of x is a 2 by 2 block.
    """
    x = _interleaved(_interleaved(x_real, -x_imag, -1), _interleaved(x_imag, x_real, -1), -2)
    z, is_zero = solve_with_status(x, _interleaved(y_real, y_imag, -2))
    pairs = [x_real.shape[-1], 2]
    z = unflatten(z, -2, pairs)
    return z[..., 0, :], z[..., 1, :], unflatten(is_zero, -1, pairs).any(-1)
