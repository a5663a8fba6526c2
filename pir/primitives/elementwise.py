"""Elementwise primitives: one row each."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pir import dtypes
from pir.dtypes import ALL, BITS, BOOL, FLOATS, INTEGERS, NUMBERS, STORABLE, Array, DType
from pir.errors import DTypeError
from pir.ops import cos, exp, floor_divide, log, sin, where
from pir.primitive import Sample, define, same_axes
from pir.primitives.checks import expect, expect_dtype
from pir.tensor import Tensor
from pir.types import TensorType

_SAMPLE_SHAPE = (3, 7)


def _expect_one_shape(name: str, *operands: TensorType) -> None:
    expect(all(x.shape == operands[0].shape for x in operands), name, "operands must have one shape", *operands)


def _sample_array(rng: np.random.Generator, dtype: DType, low: float) -> Array:
    if dtype in FLOATS:
        return rng.uniform(low, 3, _SAMPLE_SHAPE).astype(dtype)
    return rng.integers(0 if dtype == BOOL else math.ceil(low), 2 if dtype == BOOL else 6, _SAMPLE_SHAPE).astype(dtype)


def _row(
    name: str,
    takes: frozenset[DType],
    function: Callable[..., Any],
    scalar: str,
    vjp: Callable[..., Any] | None = None,
    *,
    gives: DType | None = None,
    cost: int = 1,
    low: float = -3,
) -> None:
    """`low` bounds the samples from below. Half precision is computed in float32 and rounded once."""
    arity = 2 if "{1}" in scalar else 1

    def infer(*operands: TensorType) -> TensorType:
        expect(len(operands) == arity, name, f"it takes {arity} operands", len(operands))
        expect_dtype(name, takes, *operands)
        _expect_one_shape(name, *operands)
        return operands[0] if gives is None else TensorType(gives, operands[0].shape)

    def evaluate(*arrays: Array) -> Array:
        dtype = arrays[0].dtype
        wide = [array.astype(np.float32) for array in arrays] if dtype in dtypes.HALVES else arrays
        return np.asarray(function(*wide)).astype(dtype if gives is None else gives, copy=False)

    def samples(rng: np.random.Generator) -> Iterator[Sample]:
        for dtype in sorted(takes & ALL, key=str):
            yield Sample([_sample_array(rng, dtype, low) for _ in range(arity)])

    define(name, infer, evaluate, vjp=vjp, axes=same_axes, scalar=scalar, cost=cost, samples=samples)


def _special(name: str) -> Callable[[Array], Array]:
    """A function of scipy.special, which is slow to import and seldom needed."""
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


def _power(x: Array, y: Array) -> Array:
    if x.dtype in FLOATS:
        return np.asarray(np.power(x.reshape(-1), y.reshape(-1).copy())).reshape(x.shape)  # no scalar shortcuts
    inverse = np.where((x == 1) | (x + 1 == 0), np.power(x, y & 1), 0)  # 1 / x**-y, truncated
    return np.where(y < 0, inverse, np.power(x, np.where(y < 0, 0, y)))


def _threefry(key: Array, counter: Array) -> Array:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). Word 0 is the low half of each number."""
    words: list[Array] = [(number >> shift).astype(np.uint32) for number in (key, counter) for shift in (0, 32)]
    k0, k1, x0, x1 = words
    keys = (k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + k0, x1 + k1
    for block in range(5):
        for rotation in ((13, 15, 26, 6), (17, 29, 16, 24))[block % 2]:
            x0 = x0 + x1
            x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0
        x0, x1 = x0 + keys[(block + 1) % 3], x1 + keys[(block + 2) % 3] + np.uint32(block + 1)
    return np.asarray(x0.astype(np.uint64) | (x1.astype(np.uint64) << 32))


def _power_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # At x = 0 the plain formulas would give 0 * inf.
    slope = y * x ** where((y == 0) & (x == 0), 1, y - 1)
    return g * slope, g * out * log(where(x == 0, 1, x))


def _chosen_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    share = where(x == y, g * 0.5, g)
    lost = [(operand != out) & (out == out) for operand in (x, y)]
    return where(lost[0], 0, share), where(lost[1], 0, share)


def _atan2_vjp(g: Tensor, out: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    squared = x * x + y * y
    scale = g / where(squared == 0, 1, squared)
    return scale * x, -scale * y


# fmt: off
_row("identity", STORABLE, lambda x: x, "{0}", lambda g, y, x: g, cost=0)
_row("stop_gradient", STORABLE, lambda x: x, "{0}", cost=0)
_row("neg", NUMBERS, np.negative, "-{0}", lambda g, y, x: -g)
_row("abs", ALL, np.abs, "absolute({0})", lambda g, y, x: where(x == 0, 0, where(x < 0, -g, g)))
_row("not", BITS, np.invert, "~{0}")
_row("floor", FLOATS, np.floor, "floor({0})")
_row("round", FLOATS, np.rint, "rint({0})")
_row("exp", FLOATS, np.exp, "exp({0})", lambda g, y, x: g * y, cost=14)
_row("expm1", FLOATS, np.expm1, "expm1({0})", lambda g, y, x: g * exp(x), cost=20)
_row("log", FLOATS, np.log, "log({0})", lambda g, y, x: g / x, cost=22, low=0.1)
_row("log1p", FLOATS, np.log1p, "log1p({0})", lambda g, y, x: g / (1 + x), cost=26, low=-0.9)
_row("sqrt", FLOATS, np.sqrt, "sqrt({0})", lambda g, y, x: g / (2 * y), cost=12, low=0.1)
_row("rsqrt", FLOATS, lambda x: 1 / np.sqrt(x), "rsqrt({0})", lambda g, y, x: g * (-0.5 * y * y * y), cost=22, low=0.1)
_row("tanh", FLOATS, np.tanh, "tanh({0})", lambda g, y, x: g * (1 - y * y), cost=24)
_row("logistic", FLOATS, _special("expit"), "logistic({0})", lambda g, y, x: g * (y * (1 - y)), cost=24)
_row("erf", FLOATS, _special("erf"), "erf({0})", lambda g, y, x: g * (exp(-x * x) * (2 / math.sqrt(math.pi))), cost=26)
_row("sin", FLOATS, np.sin, "sin({0})", lambda g, y, x: g * cos(x), cost=30)
_row("cos", FLOATS, np.cos, "cos({0})", lambda g, y, x: -g * sin(x), cost=30)

_row("add", NUMBERS, np.add, "{0} + {1}", lambda g, out, x, y: (g, g))
_row("sub", NUMBERS, np.subtract, "{0} - {1}", lambda g, out, x, y: (g, -g))
_row("mul", NUMBERS, np.multiply, "{0} * {1}", lambda g, out, x, y: (g * y, g * x))
_row("div", FLOATS, np.divide, "{0} / {1}", lambda g, out, x, y: (g / y, -(g / y) * out), cost=10, low=0.3)
_row("floordiv", NUMBERS, np.floor_divide, "{0} // {1}", cost=100)
_row("mod", NUMBERS, np.remainder, "{0} % {1}", lambda g, out, x, y: (g, -g * floor_divide(x, y)), cost=100)
_row("pow", NUMBERS, _power, "power({0}, {1})", _power_vjp, cost=90, low=0.3)
_row("atan2", FLOATS, np.arctan2, "atan2({0}, {1})", _atan2_vjp, cost=50)
_row("maximum", ALL, np.maximum, "maximum({0}, {1})", _chosen_vjp, cost=2)
_row("minimum", ALL, np.minimum, "minimum({0}, {1})", _chosen_vjp, cost=2)
_row("and", BITS, np.bitwise_and, "{0} & {1}")
_row("or", BITS, np.bitwise_or, "{0} | {1}")
_row("xor", BITS, np.bitwise_xor, "{0} ^ {1}")
_row("shift_left", INTEGERS, np.left_shift, "{0} << {1}")
_row("shift_right", INTEGERS, np.right_shift, "{0} >> {1}")
_row("eq", ALL, np.equal, "{0} == {1}", gives=BOOL)
_row("ne", ALL, np.not_equal, "{0} != {1}", gives=BOOL)
_row("lt", ALL, np.less, "{0} < {1}", gives=BOOL)
_row("le", ALL, np.less_equal, "{0} <= {1}", gives=BOOL)
_row("random_bits", frozenset({dtypes.UINT64}), _threefry, "threefry({0}, {1})", cost=80)
# fmt: on


def _select_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    expect_dtype("select", frozenset({BOOL}), condition)
    expect_dtype("select", STORABLE, x, y)
    _expect_one_shape("select", condition, x, y)
    return x


def _cast_type(x: TensorType, *, dtype: DType) -> TensorType:
    expect(isinstance(dtype, np.dtype) and dtype in STORABLE, "cast", "dtype must be a supported dtype", dtype)
    return TensorType(dtype, x.shape)


def _bitcast_type(x: TensorType, *, dtype: DType) -> TensorType:
    result = _cast_type(x, dtype=dtype)
    expect_dtype("bitcast", NUMBERS | dtypes.NARROW, x)
    if dtype == BOOL or dtypes.bits(dtype) != dtypes.bits(x.dtype):
        raise DTypeError(f"bitcast: dtype must be a number of {dtypes.bits(x.dtype)} bits, as {x} has, but is {dtype}")
    return result


def _conversions(*pairs: str) -> Callable[[np.random.Generator], list[Sample]]:
    ends = [[dtypes.as_dtype(name) for name in pair.split(">")] for pair in pairs]
    return lambda rng: [Sample([_sample_array(rng, source, -3)], {"dtype": target}) for source, target in ends]


define(
    "select",
    _select_type,
    np.where,
    vjp=lambda g, out, condition, x, y: (None, where(condition, g, 0), where(condition, 0, g)),
    axes=same_axes,
    scalar="select({0}, {1}, {2})",
    samples=lambda rng: [Sample([_sample_array(rng, dtype, -3) for dtype in (BOOL, dtypes.FLOAT64, dtypes.FLOAT64)])],
)
define(
    "cast",
    _cast_type,
    lambda x, *, dtype: dtypes.convert(x, dtype),
    vjp=lambda g, y, x, *, dtype: g.astype(x.dtype),
    axes=same_axes,
    scalar="cast({0}, {dtype})",
    samples=_conversions("float64>float64", "float32>uint8", "int64>bfloat16", "float16>bool", "int32>int8"),
)
define(
    "bitcast",
    _bitcast_type,
    lambda x, *, dtype: x.view(dtype),
    axes=same_axes,
    scalar="bitcast({0}, {dtype})",
    cost=0,
    samples=_conversions("float32>int32", "float16>uint16"),
)
