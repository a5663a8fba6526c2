"""Elementary functions as polynomials on whole vectors of float32; `doubles` has those of float64.

The coefficients, lowest degree first, are minimax fits of the final result's relative error (Lawson's iteration,
rounding one coefficient at a time and refitting the rest). A result never depends on the lane count.
"""

import math
from collections.abc import Callable

from . import doubles
from .arithmetic import fma, integer_power, polynomial
from .casts import cast
from .cpu import host_cpu
from .vectors import (
    Vec,
    any_lane,
    either,
    emit,
    float32,
    float64,
    int32,
    int64,
    intrinsic,
    select,
    shuffle,
)

# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
_EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# (log(1 + f) - f) / f**2 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729, -0.0762317)
# log(erfc(a)) / a + 1 for 0 <= a <= 4
_ERF = (-0.12837921, -0.63661623, -0.10281739, 0.01933354, -0.00022703382, -0.0012328629, 0.00037303075, -3.943392e-05)
# (sin(r) - r) / r**3 in powers of r**2, for |r| <= pi / 2
_SIN = (-0.166666595428, 0.00833306603358, -0.000198095862667, 2.6057417471e-06)

# Each high part is short enough for its product with a reduction's integer to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH, _PI_LOW = float.fromhex("0x1.921fb544p+1"), 1.2154201013012384e-10

# Adding it rounds to an integer, which is left in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127

_SQRT_HALF_BITS = 0x3F3504F3


def _at_most(x: Vec, limit: float) -> Vec:
    return select(x > limit, limit, x)  # keeps NaN


def _reduce_by_ln2(x: Vec) -> tuple[Vec, Vec, Vec]:
    """n, n + 127 in the low bits of an int32, and r, such that x = n log(2) + r."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return n, rounded.view(int32), fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def _power_of_two(biased: Vec) -> Vec:
    return (biased << 23).view(float32)


def _scale_avx512(x: Vec, n: Vec) -> Vec:
    if x.lanes > 16:
        low, high = map(_scale_avx512, x.halves(), n.halves())
        return shuffle(low, high, range(x.lanes))
    return emit(float32, 16, f"call {x.type} @llvm.x86.avx512.mask.scalef.ps.512({x}, {n}, {x}, i16 -1, i32 4)")


def _scales_in_one_step(x: Vec) -> bool:
    return host_cpu().vector_bytes == 64 and x.lanes >= 16


def _exp_within_86(x: Vec) -> Vec:
    _, biased, r = _reduce_by_ln2(x)
    return polynomial(r, (1, 1, *_EXP)) * _power_of_two(biased)


def _exp_anywhere(x: Vec) -> Vec:
    n, biased, r = _reduce_by_ln2(_at_most(x, 89))
    mantissa = polynomial(r, (1, 1, *_EXP))
    if _scales_in_one_step(x):
        scaled = _scale_avx512(mantissa, n)
    else:
        # 2**n itself may be out of range. The first product is exact, so a subnormal result rounds once.
        twice_biased = biased + 127
        half = twice_biased >> 1
        scaled = mantissa * _power_of_two(half) * _power_of_two(twice_biased - half)
    # Clamping x instead would make every masked logit underflow, which is very slow on Intel's cores.
    return select(x < -104, 0, scaled)


def _expm1_within_87(x: Vec) -> Vec:
    _, biased, r = _reduce_by_ln2(x)
    scale = _power_of_two(biased)
    return fma(scale, fma(r * r, polynomial(r, _EXP), r), scale - 1)


def exp(x: Vec) -> Vec:
    """Minding the ends of the range takes a third of the work, so it is done only when some lane is near one."""
    if _scales_in_one_step(x) or x.lanes * 4 <= host_cpu().vector_bytes:
        return _exp_anywhere(x)
    largest = abs(x)
    while largest.lanes * 4 > host_cpu().vector_bytes:
        low, high = largest.halves()
        largest = intrinsic("umax", low.view(int32), high.view(int32)).view(float32)
    return either(any_lane(~(largest <= 86)), lambda: _exp_anywhere(x), lambda: _exp_within_86(x))


def expm1(x: Vec) -> Vec:
    _, biased, r = _reduce_by_ln2(select(x < -20, -20, _at_most(x, 89)))
    half_scale = _power_of_two(biased - 1)  # 2**128 would overflow before the result does
    result = 2 * fma(half_scale, fma(r * r, polynomial(r, _EXP), r), half_scale - 0.5)
    return select(abs(x) < 2.0**-25, x, result)


def logistic(x: Vec) -> Vec:
    small = exp(-abs(x)) if x.dtype == float32 else doubles.exp(-abs(x))
    return select(x < 0, small, 1) / (1 + small)


def tanh(x: Vec) -> Vec:
    grown = _expm1_within_87(2 * _at_most(abs(x), 10))
    return intrinsic("copysign", grown / (grown + 2), x)


def erf(x: Vec) -> Vec:
    # erf = -expm1(log(erfc)) is accurate both near 0 and near 1, so one polynomial serves for all x.
    a = _at_most(abs(x), 4.5)
    return intrinsic("copysign", _expm1_within_87(fma(a, polynomial(a, _ERF), -a)), x)


def _split_exponent(x: Vec) -> tuple[Vec, Vec]:
    """n and f such that the normal number x is 2**n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    n = (x.view(int32) - _SQRT_HALF_BITS) >> 23
    return cast(n, float32), (x.view(int32) - (n << 23)).view(float32) - 1


def _log_of_parts(x: Vec, n: Vec, f: Vec, correction: Vec | None = None) -> Vec:
    low = n * _LN2_LOW if correction is None else fma(n, _LN2_LOW, correction)
    result = fma(n, _LN2_HIGH, f + fma(f * f, polynomial(f, _LOG), low))
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, x.like(-math.inf), math.nan))


def log(x: Vec) -> Vec:
    subnormal = x < 2.0**-126
    n, f = _split_exponent(select(subnormal, x * 2.0**23, x))
    return _log_of_parts(x, select(subnormal, n - 23, n), f)


def log1p(x: Vec) -> Vec:
    total = 1 + x
    lost = x - (total - 1)
    return select(abs(x) < 2.0**-25, x, _log_of_parts(total, *_split_exponent(total), lost / total))


def _sinusoid(name: str, phase: float) -> Callable[[Vec], Vec]:
    """sin(x + phase pi), in float64, where a two-part pi is enough. Only huge angles branch, to the C library."""

    def formula(x: Vec) -> Vec:
        angle = cast(x, float64)
        rounded = fma(angle, 1 / math.pi, phase) + doubles.ROUNDER
        turns = rounded - doubles.ROUNDER - phase
        r = fma(turns, -_PI_LOW, fma(turns, -_PI_HIGH, angle))
        sine = r * polynomial(r * r, (1, *_SIN))
        result = cast((sine.view(int64) ^ (rounded.view(int64) << 63)).view(float64), float32)
        huge = abs(x) > doubles.LARGEST_ANGLE
        return either(any_lane(huge), lambda: select(huge, intrinsic(name, x), result), lambda: result)

    return formula


def atan2(y: Vec, x: Vec) -> Vec:
    """Within an eighth of a turn from an axis or a diagonal, by Taylor's series."""
    is_steep = abs(y) > abs(x)
    ratio = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    ratio = select(abs(x) == abs(y), cast(x != 0, x.dtype), ratio)  # 0 / 0 and inf / inf
    is_far = ratio > math.tan(math.pi / 8)
    t = select(is_far, (ratio - 1) / (ratio + 1), ratio)
    series = [(-1) ** n / (2 * n + 1) for n in range(1, 10 if x.dtype == float32 else 21)]
    angle = fma(t * (t * t), polynomial(t * t, series), t) + select(is_far, x.like(math.pi / 4), 0)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return intrinsic("copysign", select(intrinsic("copysign", x.like(1), x) < 0, math.pi - angle, angle), y)


def power(x: Vec, y: Vec) -> Vec:
    """For float32, through float64. Where y is a constant 2, 0.5 or -1, LLVM drops all but that case."""
    if x.dtype != float32:
        return intrinsic("pow", x, y) if x.dtype == float64 else integer_power(x, y)
    size = cast(doubles.exp(cast(y, float64) * doubles.log(cast(abs(x), float64))), float32)
    size = select((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1, size)
    is_whole, is_even = (intrinsic("floor", each) == each for each in (y, y * 0.5))
    result = select(is_whole & ~is_even, intrinsic("copysign", size, x), size)
    result = select(~is_whole & (x < 0) & (x > -math.inf), math.nan, result)
    root = select(x == -math.inf, math.inf, intrinsic("sqrt", x) + 0)
    return select(y == 2, x * x, select(y == 0.5, root, select(y == -1, 1 / x, result)))


def _by_dtype(single: Callable[[Vec], Vec], double: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    return lambda x: single(x) if x.dtype == float32 else double(x)


FUNCTIONS: dict[str, Callable[..., Vec]] = {
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "logistic": logistic,
    "atan2": atan2,
    "sin": _by_dtype(_sinusoid("sin", 0), doubles.sinusoid("sin", 0)),
    "cos": _by_dtype(_sinusoid("cos", 0.5), doubles.sinusoid("cos", 1)),
    **{each.__name__: _by_dtype(each, getattr(doubles, each.__name__)) for each in (exp, expm1, log, log1p, tanh, erf)},
}
