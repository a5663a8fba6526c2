"""Exact arithmetic with NumPy's answers at the edges, reductions across lanes, and the random generator."""

import functools
import math
from collections.abc import Callable, Sequence

from .casts import cast, widen
from .vectors import (
    UNSIGNED,
    Operand,
    Vec,
    any_lane,
    bool_,
    either,
    float32,
    float64,
    intrinsic,
    repeat,
    require,
    select,
    shuffle,
    uint32,
    uint64,
)

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


def fma(a: Vec, b: Operand, c: Operand) -> Vec:
    return intrinsic("fmuladd", a, b, c) if a.dtype.kind == "float" else a * b + c


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The lowest degree comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def fma_unless_hole(a: Vec, b: Vec, c: Vec) -> Vec:
    """A hole is -0.0, and adds nothing even where b is inf or NaN."""
    return select(a.view(UNSIGNED[a.dtype.bits]) == 1 << a.dtype.bits - 1, c, fma(a, b, c))


def maximum(a: Vec, b: Vec) -> Vec:
    return _nan_where_nan(a, select(a > b, a, b))  # the select gives b if either is NaN, as x86's instruction does


def minimum(a: Vec, b: Vec) -> Vec:
    return _nan_where_nan(a, select(a < b, a, b))


def _nan_where_nan(a: Vec, result: Vec) -> Vec:
    """All ones is a NaN, and setting it is an `or`, where choosing `a` would be a slower blend."""
    if a.dtype.kind != "float":
        return result
    return select(a != a, -1, result.view(UNSIGNED[a.dtype.bits])).view(a.dtype)


def rounding(name: str) -> Callable[[Vec], Vec]:
    """floor, ceil or rint, which leave integers as they are."""
    return lambda x: intrinsic(name, x) if x.dtype.kind == "float" else x


def fmod(a: Vec, b: Vec) -> Vec:
    """For float32 it is exact in float64, unless the quotient is huge. The C library takes the rest, lane by lane."""
    if a.dtype != float32:
        return a.binary("frem", b)
    x, y = cast(a, float64), cast(b, float64)
    quotient = intrinsic("trunc", x / y)
    is_hard = ~(abs(quotient) < 2.0**26) | (abs(b) == math.inf)
    rest = intrinsic("copysign", cast(x - quotient * y, float32), a)
    return either(any_lane(is_hard), lambda: a.binary("frem", b), lambda: rest)


def floor_divide(a: Vec, b: Vec) -> Vec:
    return _divmod(a, b)[0]


def remainder(a: Vec, b: Vec) -> Vec:
    return _divmod(a, b)[1]


def _divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    if a.dtype.kind == "float":
        return _float_divmod(a, b)
    if a.dtype.kind == "unsigned":
        divisor = select(b == 0, 1, b)
        return select(b == 0, 0, a.binary("udiv", divisor)), a.binary("urem", divisor)
    # Dividing by 0 traps, and so can dividing by -1. For both, the quotient is a * b and the remainder 0.
    traps = (b >= -1) & (b <= 0)
    divisor = select(traps, 1, b)
    quotient, rest = a.binary("sdiv", divisor), a.binary("srem", divisor)
    rounded_up = select(b < 0, rest > 0, rest < 0)
    return select(traps, a * b, quotient - cast(rounded_up, a.dtype)), select(rounded_up, rest + b, rest)


def _float_divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    rest = fmod(a, b)
    rounded_up = select(b < 0, rest > 0, rest < 0)
    # A whole number but for the division's rounding error.
    quotient = (a - rest) / b - cast(rounded_up, a.dtype)
    whole = intrinsic("floor", quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    zero = a.like(0)
    return (
        select(b == 0, a / b, select(quotient == 0, intrinsic("copysign", zero, a / b), whole)),
        select(rest == 0, intrinsic("copysign", zero, b), select(rounded_up, rest + b, rest)),
    )


def shift_left(a: Vec, count: Vec) -> Vec:
    return select(_within_width(count), a << count, 0)


def shift_right(a: Vec, count: Vec) -> Vec:
    if a.dtype.kind == "signed":
        return a >> select(_within_width(count), count, a.dtype.bits - 1)
    return select(_within_width(count), a >> count, 0)


def _within_width(count: Vec) -> Vec:
    return count.view(UNSIGNED[count.dtype.bits]) < count.dtype.bits


def integer_power(base: Vec, exponent: Vec) -> Vec:
    def consume_bit(product: Vec, square: Vec, bits: Vec) -> tuple[Vec, list[Vec]]:
        product = select((bits & 1) > 0, product * square, product)
        return any_lane(bits > 1), [product, square * square, bits >> 1]

    magnitude = abs(base.like(exponent)).view(UNSIGNED[base.dtype.bits])
    product, _, _ = repeat(consume_bit, base.like(1), base, magnitude)
    return select(exponent < 0, select(abs(base) == 1, product, 0), product)


def reduction(combine: Callable[[Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
    """Combine the low half of the lanes with the high half until one is left; 16-bit floats round once, at the end."""

    def reduce(v: Vec) -> Vec:
        partial = widen(v)
        while partial.lanes > 1:
            partial = combine(*partial.halves())
        return cast(partial, v.dtype)

    return reduce


def running_sums(total: Vec, v: Vec) -> Vec:
    """In each lane, `total` plus the lanes up to it. A tree adds them, by doubling distances.

    Floats are added in order after all if float32 can tell that a sum is not the one before plus its lane.
    """

    def shifted(first: Vec, sums: Vec, distance: int) -> Vec:
        return shuffle(first, sums, range(v.lanes - distance, 2 * v.lanes - distance))

    def step(sums: Vec) -> Vec:
        return shifted(total, sums, 1) + v

    if v.lanes == 1:
        return total + v
    sums = v
    for bit in range(v.lanes.bit_length() - 1):
        sums = sums + shifted(v.like(-0.0), sums, 1 << bit)
    sums = total + sums
    if v.dtype.kind != "float":
        return sums
    differs = cast(sums, float32).binary("fcmp one", cast(step(sums), float32), bool_)
    return either(any_lane(differs), lambda: functools.reduce(lambda s, _: step(s), range(v.lanes), sums), lambda: sums)


def threefry(key: Vec, counter: Vec) -> Vec:
    """Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""
    k0, k1 = _split(require(key, "the key", uint64))
    x0, x1 = _split(require(counter, "the counter", uint64))
    schedule = (k0, k1, k0 ^ k1 ^ _THREEFRY_PARITY)
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = intrinsic("fshl", x1, x1, rotation) ^ x0
        x0, x1 = x0 + schedule[group % 3], x1 + (schedule[(group + 1) % 3] + group)
    return cast(x0, uint64) | (cast(x1, uint64) << 32)


def _split(v: Vec) -> tuple[Vec, Vec]:
    return cast(v, uint32), cast(v >> 32, uint32)
