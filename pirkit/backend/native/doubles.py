"""Elementary functions on whole vectors of float64, by Taylor series after the usual reductions."""

import math
from collections.abc import Callable
from fractions import Fraction

from .arithmetic import fma, polynomial
from .casts import cast
from .vectors import Vec, any_lane, declare, either, emit, float64, int64, intrinsic, select

_EXP = [1 / math.factorial(n) for n in range(2, 14)]  # (exp(r) - 1 - r) / r**2
_ATANH = [2 / n for n in range(3, 23, 2)]  # (2 atanh(s) - 2 s) / s**3 in powers of s**2
_SIN = [(-1) ** (n // 2) / math.factorial(n) for n in range(3, 19, 2)]  # (sin(r) - r) / r**3 in powers of r**2
_COS = [(-1) ** (n // 2) / math.factorial(n) for n in range(0, 18, 2)]

ROUNDER = 1.5 * 2**52
"""Adding it rounds to an integer, which is left in the low bits."""
LARGEST_ANGLE = 2.0**20
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def _in_parts(digits: str, count: int) -> list[float]:
    """Numbers that add up to it. All but the last have 32 bits, so their product with a small integer is exact."""
    parts, rest = [], Fraction(digits)
    for place in range(1, count):
        parts.append(round(rest * 2 ** (31 * place)) / 2 ** (31 * place))
        rest -= Fraction(parts[-1])
    return [*parts, float(rest)]


_LN2_HIGH, _LN2_LOW = _in_parts("0.6931471805599453094172321214581765680755", 2)
_HALF_PI = _in_parts("1.5707963267948966192313216916397514420985846996876", 3)


def _grown(x: Vec, least: float) -> tuple[Vec, Vec]:
    """n and g such that exp(x) = 2**n (1 + g)."""
    x = select(x < least, least, select(x > 710, 710, x))  # keeps NaN
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return rounded.view(int64) - x.like(ROUNDER).view(int64), fma(r * r, polynomial(r, _EXP), r)


def _power_of_two(n: Vec) -> Vec:
    return ((n + 1023) << 52).view(float64)


def exp(x: Vec) -> Vec:
    # 2**n itself may be out of range. The first product is exact, so a subnormal result rounds once.
    n, grown = _grown(x, -746)
    return (1 + grown) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def expm1(x: Vec) -> Vec:
    n, grown = _grown(x, -40)
    half_scale = _power_of_two(n - 1)
    return select(abs(x) < 2.0**-54, x, 2 * fma(half_scale, grown, half_scale - 0.5))


def tanh(x: Vec) -> Vec:
    grown = expm1(2 * select(abs(x) > 20, 20, abs(x)))
    return intrinsic("copysign", grown / (grown + 2), x)


def log(x: Vec, correction: Vec | float = 0) -> Vec:
    """log(x) + correction, for one that is tiny."""
    subnormal = x < 2.0**-1022
    bits = select(subnormal, x * 2.0**52, x).view(int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    f = (bits - (exponent << 52)).view(float64) - 1
    n = cast(select(subnormal, exponent - 52, exponent), float64)
    s = f / (2 + f)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    low = fma(s, fma(s * s, polynomial(s * s, _ATANH), -f), fma(n, _LN2_LOW, correction))
    result = fma(n, _LN2_HIGH, f + low)
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, x.like(-math.inf), math.nan))


def log1p(x: Vec) -> Vec:
    total = 1 + x
    return select(abs(x) < 2.0**-54, x, log(total, (x - (total - 1)) / total))


def erf(x: Vec) -> Vec:
    """By the C library, lane by lane."""
    declare("double @erf(double) nounwind willreturn memory(none)")
    result = Vec(float64, x.lanes, "poison")
    for lane in range(x.lanes):
        value = emit(float64, 1, f"call double @erf({x.lane(lane)})")
        if x.lanes == 1:
            return value
        result = emit(float64, x.lanes, f"insertelement {result}, {value}, i32 {lane}")
    return result


def sinusoid(name: str, quarter_turns: int) -> Callable[[Vec], Vec]:
    """sin(x + quarter_turns pi / 2). Only huge angles branch, to the C library."""

    def formula(x: Vec) -> Vec:
        rounded, r = fma(x, 2 / math.pi, ROUNDER), x
        for part in _HALF_PI:
            r = r - (rounded - ROUNDER) * part
        quadrant, square = rounded.view(int64) + quarter_turns, r * r
        sine = intrinsic("copysign", fma(r * square, polynomial(square, _SIN), r), r)
        value = select((quadrant & 1) == 0, sine, polynomial(square, _COS))
        result = select((quadrant & 2) == 0, value, -value)
        huge = abs(x) > LARGEST_ANGLE
        return either(any_lane(huge), lambda: select(huge, intrinsic(name, x), result), lambda: result)

    return formula
