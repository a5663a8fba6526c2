"""The error function's kin, Bessel and Airy functions, and orthogonal polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir import Tensor, dtypes, register_composite
from pir.errors import ArgumentError
from pir.ops import (
    abs,
    arange,
    broadcast_together,
    cast,
    concatenate,
    cos,
    exp,
    floor,
    log,
    log1p,
    max,
    ones_like,
    read_dim,
    scan,
    sin,
    sqrt,
    stop_gradient,
    sum,
    where,
    zeros,
    zeros_like,
)
from pir.ops.operands import Operand, as_tensor
from prim_rules.arguments import one_of
from prim_rules.precision import real_function
from prim_rules.series import EULER, LAST_NODE, gamma_mean, gamma_quadrature, in_float64, polynomial, power_series

__all__ = ["airy_ai", "bessel", "erfcx", "erfinv", "log_ndtr", "ndtri", "orthogonal_polynomial", "spherical_bessel_j0"]

_ROOT_PI = math.sqrt(math.pi)

# Minimax fits of erfinv(y) / y, for w = -log(1 - y²): in w - 2 up to w = 4, and over sqrt(w) in 1 / sqrt(w) - 1/4 from
# there to the smallest float64. Their relative errors are 1.5e-8 and 1.4e-7.
_ERFINV_CENTRE = (
    1.37721522, 0.249768159, -0.00196818271, -0.00169245608, 0.000215979283, 7.86772962e-06, -4.88536508e-06,
    2.16231853e-07, 6.84958502e-08,
)  # fmt: skip
_ERFINV_TAIL = (
    0.959945954, -0.198180627, 0.0806189808, 0.561069213, -0.566541766, 6.71204691, 36.5481217, 6.09918691,
    -846.657973, -928.231535, 9283.13826, 8746.71512, -49193.4347,
)  # fmt: skip


def _scaled_erf(x: Tensor) -> Tensor:
    """exp(x ** 2) erf(x), up to 1.5. Few runtimes have `erf` or `atan` in float64."""
    return x * power_series(x * x, [1 / math.gamma(k + 1.5) for k in range(25)])


def _erfcx(x: Tensor) -> Tensor:
    """For an x from 0 up."""
    is_far = x > 1.5
    near, far = where(is_far, 0, x), where(is_far, x, 2)
    tail = gamma_mean(lambda u: 1 / (1 + u / far[..., None] / far[..., None]), -0.5) / far / _ROOT_PI
    return where(is_far, tail, exp(near * near) - _scaled_erf(near))


@register_composite("erfcx")
@in_float64
def erfcx(x: Tensor) -> Tensor:
    """exp(x ** 2) erfc(x), which neither overflows nor underflows for a large x."""
    y, left = _erfcx(where(x < 0, -x, x)), where(x < 0, x, 0)
    return where(x < 0, 2 * exp(left * left) - y, y)


@register_composite("log_ndtr")
@in_float64
def log_ndtr(x: Tensor) -> Tensor:
    """The logarithm of the standard normal distribution function."""
    t = where(x < 0, -x, x) / math.sqrt(2)
    scaled = _erfcx(t) / 2
    return where(x < 0, log(scaled) - t * t, log1p(-scaled * exp(-t * t)))


def _inverse_erf(y: Tensor, rest: Tensor) -> Tensor:
    """`rest` is 1 - |y|, of which the caller may know more digits. In float64, Newton's method improves the fit."""
    w = -log(rest * (2 - rest))
    root = sqrt(w)
    ratio = where(w < 4, polynomial(w - 2, _ERFINV_CENTRE), root * polynomial(1 / root - 0.25, _ERFINV_TAIL))
    if y.dtype != dtypes.FLOAT64:
        return y * ratio

    def improve(x: Tensor, _: None) -> tuple[Tensor, None]:
        scaled = _erfcx(x)
        step = where(rest < 0.5, (log(scaled) - x * x - log(rest)) * scaled, abs(y) * exp(x * x) - _scaled_erf(x))
        return x + step * (_ROOT_PI / 2), None

    size = scan(improve, abs(y) * ratio, None, 2)[0]
    return where((rest == 0) | (y == 0), y * ratio, where(y < 0, -size, size))


@real_function
def _over_density(g: Tensor, quantile: Tensor) -> Tensor:
    return g * (_ROOT_PI / 2) * exp(quantile * quantile)


@register_composite("erfinv", vjp=lambda g, y, x: _over_density(g, y))
@real_function
def erfinv(x: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return _inverse_erf(x, 1 - abs(x))


@register_composite("ndtri", vjp=lambda g, y, p: _over_density(g * math.sqrt(8), y / math.sqrt(2)))
@real_function
def ndtri(p: Tensor) -> Tensor:
    """The quantile of the standard normal distribution."""
    return math.sqrt(2) * _inverse_erf(2 * p - 1, 2 * where(p < 0.5, p, 1 - p))


def _hankel(x: Tensor, order: float, side: int) -> Tensor:
    """Hankel's integral: what K (side 1) or I (side -1) is, over its leading term for a large x."""
    return gamma_mean(lambda u: (1 + side / 2 * u / x[..., None]) ** (order - 0.5), order - 0.5)


def _hankel_wave(x: Tensor, order: float, lag: float) -> Tensor:
    """cos(x - lag), with the amplitude and phase that Hankel's integral adds. The lag is never subtracted from x."""
    nodes, weights = gamma_quadrature(order - 0.5)
    tangent = w = nodes / 2 / x[..., None]
    for _ in range(4):  # halve the angle
        tangent = tangent / (1 + sqrt(1 + tangent * tangent))
    angle = (order - 0.5) * 16 * tangent * power_series(-tangent * tangent, [1 / k for k in range(1, 16, 2)]) - lag
    size = weights * (1 + w * w) ** (order / 2 - 0.25)
    return cos(x) * sum(size * cos(angle), -1) - sin(x) * sum(size * sin(angle), -1)


def _bessel_series(x: Tensor, kind: str, order: int) -> Tensor:
    side = 1 if kind in "ik" else -1
    terms = [side**k / (math.factorial(k) * math.factorial(k + order)) for k in range(44 if kind == "i" else 18)]
    half = x / 2 if order else 1
    regular = half * power_series(x * x / 4, terms)
    if kind in "ij":
        return regular
    digammas = [math.fsum(1 / n for n in range(1, k + 1)) - EULER for k in range(len(terms) + 1)]
    weighted = [term * (digammas[k] + digammas[k + order]) / 2 for k, term in enumerate(terms)]
    y = (log(x) - math.log(2)) * regular - half * power_series(x * x / 4, weighted)
    y = where(x == 0, side * math.inf, y + side / x) if order else y
    return y * (2 / math.pi) if kind == "y" else y if order else -y


@register_composite("bessel")
@in_float64
def bessel(x: Tensor, kind: str = "j", order: int = 0, scaled: bool = False) -> Tensor:
    """The Bessel function "j" or "y", or the modified one "i" or "k", of order 0 or 1.

    `scaled` multiplies "i" by exp(-|x|), and "k" by exp(x).
    """
    one_of(kind, ("j", "y", "i", "k"), "bessel: kind")
    one_of(order, (0, 1), "bessel: order")
    if scaled and kind in "jy":
        raise ArgumentError(f"bessel: only the kinds 'i' and 'k' can be scaled, but kind is {kind!r}")
    size = abs(x) if kind in "ij" else where(x < 0, math.nan, x)
    start = {"j": 4, "y": 4, "k": 2, "i": LAST_NODE / 2 + 1}[kind]
    is_far = size > start
    near, far = where(is_far, 1, x if kind in "ij" else size), where(is_far, size, start)
    series = _bessel_series(near, kind, order)
    if kind in "jy":
        wave = _hankel_wave(far, order, (2 * order + (1 if kind == "j" else 3)) * math.pi / 4)
        tail = where(far == math.inf, 0, math.sqrt(2 / math.pi) * wave / sqrt(far))
    elif kind == "k":
        tail = math.sqrt(math.pi / 2) * _hankel(far, order, 1) / sqrt(far)
        series, tail = (series * exp(near), tail) if scaled else (series, tail * exp(-far))
    else:
        tail, root = _hankel(far, order, -1) / math.sqrt(math.tau) / sqrt(far), exp(far / 2)
        grown = where(far == math.inf, far, tail * root * root)
        series, tail = (series * exp(-abs(near)), tail) if scaled else (series, grown)
    return where(is_far, where(x < 0, -tail, tail) if order else tail, series)


@register_composite("spherical_bessel_j0")
@in_float64
def spherical_bessel_j0(x: Tensor) -> Tensor:
    """sin(x) / x, and its limits at 0 and at infinity."""
    is_near, is_infinite = abs(x) < 1e-3, abs(x) == math.inf
    near, far = where(is_near, x, 0), where(is_near | is_infinite, 1, x)
    return where(is_near, 1 - near * near / 6 * (1 - near * near / 20), where(is_infinite, 0, sin(far) / far))


@register_composite("airy_ai")
@in_float64
def airy_ai(x: Tensor) -> Tensor:
    """Airy's function of the first kind."""
    is_far = (x > 2.1) | (x < -3.3)
    near, far = where(is_far, 0, x), where(is_far, abs(x), 4)
    terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0]
    for k in range(3, 51):  # from y'' = x y
        terms.append(terms[k - 3] / (k * (k - 1)))
    phase = 2 / 3 * far * sqrt(far)
    tail = where(x > 0, exp(-phase) / 2 * _hankel(phase, 1 / 3, 1), _hankel_wave(phase, 1 / 3, math.pi / 4))
    return where(is_far, tail / sqrt(sqrt(far)) / _ROOT_PI, power_series(near, terms))


_RECURRENCES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Any]] = {
    "chebyshev_t": lambda k, x, p, before: where(k == 0, x, 2 * x * p - before),
    "chebyshev_u": lambda k, x, p, before: 2 * x * p - before,
    "chebyshev_v": lambda k, x, p, before: 2 * x * p - where(k == 0, 1, before),
    "chebyshev_w": lambda k, x, p, before: 2 * x * p - where(k == 0, -1, before),
    "hermite_h": lambda k, x, p, before: 2 * (x * p - k * before),
    "hermite_he": lambda k, x, p, before: x * p - k * before,
    "laguerre_l": lambda k, x, p, before: ((2 * k + 1 - x) * p - k * before) / (k + 1),
    "legendre_p": lambda k, x, p, before: ((2 * k + 1) * x * p - k * before) / (k + 1),
}
"""The polynomial of degree k + 1, from those of degrees k and k - 1."""


@register_composite("orthogonal_polynomial")
@in_float64
def orthogonal_polynomial(x: Tensor, n: Operand, kind: str, shifted: bool = False) -> Tensor:
    """The polynomial of degree `n`, in as many steps as the largest. `n` is truncated, and a negative one gives 0.

    `kind` is "chebyshev_t", "chebyshev_u", "chebyshev_v", "chebyshev_w", "hermite_h", "hermite_he", "laguerre_l" or
    "legendre_p". A `shifted` one is evaluated at 2 x - 1.
    """
    one_of(kind, _RECURRENCES, "orthogonal_polynomial: kind")
    x, n = broadcast_together(2 * x - 1 if shifted else x, cast(as_tensor(n), x.dtype), name="orthogonal_polynomial")
    is_degree = (n > -1) & (n < 2**63)
    degree = stop_gradient(floor(where(is_degree & (n > 0), n, 0)))
    steps = read_dim(max(concatenate([degree.reshape([n.size]), zeros([1], n.dtype)])).astype(dtypes.INT64))

    def step(state: tuple[Tensor, Tensor], k: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        p, before = state
        return (where(k < degree, _RECURRENCES[kind](k, x, p, before), p), p), None

    return where(is_degree, scan(step, (ones_like(x), zeros_like(x)), arange(steps).astype(x.dtype))[0][0], 0)
