"""Elementary functions: polynomials on whole vectors for float32, and the C library lane by lane for float64.

The coefficients, lowest degree first, are minimax fits of the final result's relative error (Lawson's iteration,
rounding one coefficient at a time and refitting the rest). A result never depends on the lane count.
"""

import math
from collections.abc import Callable, Sequence

from .arithmetic import fma
from .casts import cast
from .cpu import host_cpu
from .vectors import (
    Vec,
    any_lane,
    declare,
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
_LARGEST_ANGLE = 2.0**20

# Adding one of these rounds to an integer, which is left in the low bits; the first adds the exponent's bias too.
_ROUNDER32 = 1.5 * 2**23 + 127
_ROUNDER64 = 1.5 * 2**52

_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _at_most(x: Vec, limit: float) -> Vec:
    return select(x > limit, limit, x)  # keeps NaN


def _reduce_by_ln2(x: Vec) -> tuple[Vec, Vec, Vec]:
    """n, n + 127 in the low bits of an int32, and r, such that x = n log(2) + r."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER32)
    n = rounded - _ROUNDER32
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
    return _polynomial(r, (1, 1, *_EXP)) * _power_of_two(biased)


def _exp_anywhere(x: Vec) -> Vec:
    n, biased, r = _reduce_by_ln2(_at_most(x, 89))
    mantissa = _polynomial(r, (1, 1, *_EXP))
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
    return fma(scale, fma(r * r, _polynomial(r, _EXP), r), scale - 1)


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
    result = 2 * fma(half_scale, fma(r * r, _polynomial(r, _EXP), r), half_scale - 0.5)
    return select(abs(x) < 2.0**-25, x, result)


def logistic(x: Vec) -> Vec:
    small = exp(-abs(x)) if x.dtype == float32 else intrinsic("exp", -abs(x))
    return select(x < 0, small, 1) / (1 + small)


def tanh(x: Vec) -> Vec:
    grown = _expm1_within_87(2 * _at_most(abs(x), 10))
    return intrinsic("copysign", grown / (grown + 2), x)


def erf(x: Vec) -> Vec:
    # erf = -expm1(log(erfc)) is accurate both near 0 and near 1, so one polynomial serves for all x.
    a = _at_most(abs(x), 4.5)
    return intrinsic("copysign", _expm1_within_87(fma(a, _polynomial(a, _ERF), -a)), x)


def _split_exponent(x: Vec) -> tuple[Vec, Vec]:
    """n and f such that the normal number x is 2**n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    n = (x.view(int32) - _SQRT_HALF_BITS) >> 23
    return cast(n, float32), (x.view(int32) - (n << 23)).view(float32) - 1


def _log_of_parts(x: Vec, n: Vec, f: Vec, correction: Vec | None = None) -> Vec:
    low = n * _LN2_LOW if correction is None else fma(n, _LN2_LOW, correction)
    result = fma(n, _LN2_HIGH, f + fma(f * f, _polynomial(f, _LOG), low))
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
        rounded = fma(angle, 1 / math.pi, phase) + _ROUNDER64
        turns = rounded - _ROUNDER64 - phase
        r = fma(turns, -_PI_LOW, fma(turns, -_PI_HIGH, angle))
        sine = r * _polynomial(r * r, (1, *_SIN))
        result = cast((sine.view(int64) ^ (rounded.view(int64) << 63)).view(float64), float32)
        huge = abs(x) > _LARGEST_ANGLE
        return either(any_lane(huge), lambda: select(huge, intrinsic(name, x), result), lambda: result)

    return formula


def _libm(name: str, *operands: Vec) -> Vec:
    first = operands[0]
    callee = f"{first.dtype.llvm} @{name}{'f' if first.dtype == float32 else ''}"
    declare(f"{callee}({', '.join(v.dtype.llvm for v in operands)}) nounwind willreturn memory(none)")
    result = Vec(first.dtype, first.lanes, "poison")
    for lane in range(first.lanes):
        value = emit(first.dtype, 1, f"call {callee}({', '.join(str(v.lane(lane)) for v in operands)})")
        if first.lanes == 1:
            return value
        result = emit(first.dtype, first.lanes, f"insertelement {result}, {value}, i32 {lane}")
    return result


def _or_libm(name: str, for_float32: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    return lambda x: for_float32(x) if x.dtype == float32 else _libm(name, x)


FUNCTIONS: dict[str, Callable[..., Vec]] = {
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "logistic": logistic,
    "atan2": lambda y, x: _libm("atan2", y, x),
    "sin": _or_libm("sin", _sinusoid("sin", 0)),
    "cos": _or_libm("cos", _sinusoid("cos", 0.5)),
    **{formula.__name__: _or_libm(formula.__name__, formula) for formula in (exp, expm1, log, log1p, tanh, erf)},
}
