"""The gamma function and its kin. Each branch gets an argument of its own domain, or its gradient would be NaN."""

from __future__ import annotations

import functools
import math

from pir import Tensor, dtypes, register_composite
from pir.ops import (
    abs,
    broadcast_together,
    cos,
    exp,
    expm1,
    floor,
    log,
    log1p,
    minimum,
    prod,
    round,
    scan,
    sin,
    sqrt,
    stop_gradient,
    sum,
    where,
)
from pir.ops.operands import promoted
from prim_rules.arguments import static_int
from prim_rules.series import EULER, even_bernoulli_numbers, in_float64, polynomial, power_series, table, unit_integral
from prim_rules.shapes import stack

__all__ = ["digamma", "igamma", "lgamma", "polygamma", "zeta"]

_SHIFT = 10
"""From here on the asymptotic series are exact in float64."""
_LOG_ROOT_TAU = math.log(math.tau) / 2
_DECAY = 38
"""An integrand is cut off where it has fallen by this power of e."""


@functools.cache
def _series_at_two() -> list[float]:
    """Of lgamma(2 + t) / t: (zeta(k) - 1) / k with alternating signs, by Euler and Maclaurin."""

    def zeta_less_one(k: int, end: int = 200) -> float:
        rest = end / (k - 1) + 1 / 2 + k / 12 / end - k * (k + 1) * (k + 2) / 720 / end**3
        return math.fsum([*(n**-k for n in range(2, end)), rest * end**-k])

    return [1 - EULER, *((-1) ** k * zeta_less_one(k) / k for k in range(2, 28))]


def _stirling_rest(x: Tensor) -> Tensor:
    """What Stirling's formula lacks of lgamma(x), from `_SHIFT` on."""
    coefficients = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(even_bernoulli_numbers(), 1)]
    inverse = 1 / x
    return polynomial(inverse * inverse, coefficients) * inverse


def _stirling(x: Tensor) -> Tensor:
    return (x - 0.5) * (log(x) - 1) + (_LOG_ROOT_TAU - 0.5) + _stirling_rest(x)


def _positive_lgamma(x: Tensor) -> Tensor:
    """A small argument moves to within a half of 2, so the zeros at 1 and 2 are exact."""
    is_small = x < _SHIFT
    small, large = where(is_small, x, 2), where(is_small, _SHIFT, x)
    whole = round(small)
    t, steps = small - whole, table(range(2, _SHIFT))
    rising = prod(where(steps < whole[..., None], t[..., None] + steps, 1), -1)
    below_two = log1p(where(whole < 2, t, 0)) + log(where(whole < 1, t, 1))
    near = t * power_series(t, _series_at_two()) + log(rising) - below_two
    return where(is_small, near, _stirling(large))


def _narrow_lgamma(x: Tensor, sine: Tensor) -> Tensor:
    """lgamma(x) + log(sine) to some 1e-15, which for float32 is enough even beside the zeros at 1 and 2."""
    is_small = x < _SHIFT
    small = where(is_small, x, 1)
    rising = functools.reduce(lambda product, k: product * (small + k), range(1, _SHIFT), small)
    y = _stirling(where(is_small, x + _SHIFT, x)) + log(sine / where(is_small, rising, 1))
    return y - where(((x == 1) | (x == 2)) & (sine == 1), stop_gradient(y), 0)


@in_float64
def _lgamma(x: Tensor, is_narrow: bool) -> Tensor:
    is_mirrored = x < 0
    z = where(is_mirrored, 1 - x, abs(x))
    sine = where(is_mirrored, abs(sin(math.pi * where(is_mirrored, x - round(x), 0.5))), 1)
    y = _narrow_lgamma(z, sine) if is_narrow else _positive_lgamma(z) + log(sine)
    return where((abs(x) == math.inf) | (sine == 0), math.inf, where(is_mirrored, math.log(math.pi) - y, y))


@register_composite("lgamma")
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the magnitude of the gamma function."""
    (x,) = promoted(x, floating=True)
    return _lgamma(x, x.dtype != dtypes.FLOAT64)


@register_composite("digamma")
@in_float64
def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`. It is -inf at 0, and NaN at the negative integers."""
    is_mirrored = x < 0
    z = where(is_mirrored, 1 - x, x)
    far = z + _SHIFT
    series = power_series(1 / far / far, [0, *(b / (2 * k) for k, b in enumerate(even_bernoulli_numbers(), 1))])
    y = log(far) - 0.5 / far - series - sum(1 / (z[..., None] + table(range(_SHIFT))), -1)
    angle = math.pi * where(is_mirrored, x - round(x), 0.5)
    y = where(is_mirrored, where(angle == 0, math.nan, y - math.pi * cos(angle) / sin(angle)), y)
    return where(x == 0, -1 / where(x == 0, x, 1), y)


def _positive_zeta(s: Tensor, q: Tensor) -> Tensor:
    """Some terms, and the rest by Euler and Maclaurin."""
    far = q + _SHIFT
    edge = far**-s
    rows = [(2 * k, b / math.factorial(2 * k)) for k, b in enumerate(even_bernoulli_numbers(), 1)]

    def step(state: tuple[Tensor, Tensor], row: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        total, term = state
        return (total + row[1] * term, term * ((s + row[0] - 1) / far) * ((s + row[0]) / far)), None

    rest: Tensor = scan(step, (far ** (1 - s) / (s - 1) + edge / 2, edge * s / far), table(rows))[0][0]
    return sum((q[..., None] + table(range(_SHIFT))) ** -s[..., None], -1) + rest


@register_composite("zeta")
@in_float64
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function: the sum of (q + k) ** -s over k = 0, 1, ... A negative q needs an integer s."""
    s, q = broadcast_together(s, q, name="zeta")
    is_mirrored, share, other = q < 0, q - floor(q), -q - floor(-q)
    # The negative terms are the difference of two sums of positive ones.
    starts = stack([where(is_mirrored, share, q), where(is_mirrored, other, 1), where(is_mirrored, 1 - q, 1)])
    sums = _positive_zeta(s, starts)
    parity = where(s % 2 == 0, 1, -1)
    y = where(is_mirrored, sums[0] + parity * sums[1] - parity * sums[2], sums[0])
    y = where((q <= 0) & (share == 0), math.inf, where(is_mirrored & (s != floor(s)), math.nan, y))
    return where(s == 1, math.inf, where(s < 1, math.nan, y))


@register_composite("polygamma")
@in_float64
def polygamma(x: Tensor, n: int) -> Tensor:
    """The `n`th derivative of `digamma`."""
    n = static_int(n, "polygamma: n", at_least=0)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return (-1) ** (n + 1) * factorial * zeta(table(n + 1), x) if n else digamma(x)


def _igamma_series(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both tails, for x up to 2."""
    k = table(range(1, 26))
    terms = table([(-1) ** k / math.factorial(k) for k in range(1, 26)]) * x[..., None] ** k / (a[..., None] + k)
    tiny = where(a < 1e-5, a, 0)  # 1 + a would round it
    lead = a * log(x) - where(a < 1e-5, tiny * (math.pi**2 / 12 * tiny - EULER), _positive_lgamma(1 + a))
    rest = exp(lead) * a * sum(terms, -1)
    return exp(lead) + rest, -expm1(lead) - rest


def _igamma_tail(a: Tensor, x: Tensor) -> Tensor:
    """The tail that leads from x away from a, for x from 2 on, as an integral over the logarithm of the variable."""
    side, gap = where(x < a, -1.0, 1.0).astype(x.dtype), abs(x - a)
    width = sqrt(2 * _DECAY / x)
    reach = stop_gradient(minimum(_DECAY / gap, where(x < a, width + _DECAY / x, log1p(width + _DECAY / x))))

    def integrand(u: Tensor) -> Tensor:
        step = u * (side * reach)[..., None]
        return exp((a - x)[..., None] * step - x[..., None] * (expm1(step) - step))

    # For a large a, the density's three terms would cancel.
    is_small = a < _SHIFT
    small, large = where(is_small, a, 1), where(is_small, _SHIFT, a)
    excess = (x - large) / large
    log_ratio = where(excess < -0.5, log(x / large), log1p(where(excess < -0.5, 0, excess)))
    centred = large * (log_ratio - excess) + log(large) / 2 - _LOG_ROOT_TAU - _stirling_rest(large)
    density = where(is_small, small * log(x) - x - _positive_lgamma(small), centred)
    return exp(density) * reach * unit_integral(integrand)


@register_composite("igamma")
@in_float64
def igamma(a: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    """The regularised incomplete gamma function: the share of gamma(a)'s integral below x, or with `upper` above."""
    a, x = broadcast_together(a, x, name="igamma")
    is_empty, is_full = (x == 0) | (a == math.inf), (a == 0) | (x == math.inf)
    is_invalid = ~((a >= 0) & (x >= 0)) | (is_empty & is_full)
    a, x = (where(is_empty | is_full | is_invalid, 1, each) for each in (a, x))
    is_near = x < 2
    tail = _igamma_tail(a, where(is_near, 2, x))
    y = where(is_near, _igamma_series(a, where(is_near, x, 1))[upper], where((x >= a) == upper, tail, 1 - tail))
    return where(is_invalid, math.nan, where(is_empty, float(upper), where(is_full, float(not upper), y)))
