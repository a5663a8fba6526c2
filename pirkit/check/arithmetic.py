"""Three ways for the interpreter to compute a primitive: as written, in float64, and with its roundings shaken."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from pir import Operation, dtypes
from pir.dtypes import Array, DType
from pir.interpreter import Evaluate
from pirkit.check.narrowing import Narrowing

_PRODUCTS = {"matmul", "conv"}
_SUMS = _PRODUCTS | {"reduce_sum", "reduce_prod", "cumsum", "fold", "scatter"}
_BOUNDED = {"erf", "tanh", "logistic", "sin", "cos", "log1p", "expm1"}
"""Runtimes compute these, or write them with each other, to an absolute error."""
_TRANSCENDENTAL = _BOUNDED | {"exp", "log"}
ROUNDING = _SUMS | _TRANSCENDENTAL | {"add", "sub", "mul", "div", "pow", "sqrt", "rsqrt", "mod", "floordiv", "atan2"}
_JUMPING = {"floor", "round", "floordiv", "mod", "lt", "le", "eq", "ne", "argsort", "atan2"}
_MIXING = {"concat", "select", "pad", "update_slice", "maximum", "minimum", "lt", "le", "eq", "ne"}

_ROUNDINGS = 3
"""How far a float32 or float64 operand moves, in units of its epsilon. One of half precision moves by one."""
_SMALL_WEIGHT = 1 << 16
_HUGE_WEIGHT = 1 << 24  # too large to hold in float64 as well
_POOL = 65537
_SAMPLE = 1024


def as_written(op: Operation, arrays: Sequence[Array], evaluate: Evaluate) -> Sequence[Array]:
    """NumPy's products of integers are a hundred times slower than those of floats, which are exact up to 2**53."""
    if op.name in _PRODUCTS and arrays[0].dtype in dtypes.INTEGERS:
        largest = math.prod(max(-int(x.min(initial=0)), int(x.max(initial=0))) for x in arrays)
        if largest * _terms(op, arrays) < 2**53 and arrays[1].size < _HUGE_WEIGHT:
            return [evaluate([x.astype(np.float64) for x in arrays])[0].astype(np.int64).astype(arrays[0].dtype)]
    return evaluate(arrays)


def in_float64(op: Operation, arrays: Sequence[Array], evaluate: Evaluate) -> Sequence[Array]:
    if op.name == "bitcast":
        return evaluate([arrays[0].astype(op.operands[0].dtype)])
    if op.name == "cast" and op.result.dtype in dtypes.FLOATS:
        return [arrays[0].astype(np.float64 if arrays[0].size < _HUGE_WEIGHT else op.result.dtype)]
    if op.name in ROUNDING or op.name in _MIXING:
        is_huge = any(_compact(x).size >= _HUGE_WEIGHT for x in arrays)
        wide = dtypes.FLOAT32 if is_huge and op.operands[0].dtype != dtypes.FLOAT64 else dtypes.FLOAT64
        arrays = [_cast(x, wide) if x.dtype in dtypes.FLOATS else x for x in arrays]
    return as_written(op, arrays, evaluate)


class Shaken:
    """Moves each operand of each op that rounds, by what a few roundings might: another order, or another formula.

    An array of numbers with few significant bits, such as 6 or 0.5, is taken to be exact, so sizes stay sharp.
    Two runs with one seed and opposite signs move all the opposite way, so one crosses any threshold that is near.
    """

    def __init__(self, seed: int, sign: int, narrowed: Narrowing = Narrowing.NONE, saturates: bool = False) -> None:
        """With `saturates`, what is out of a dtype's range comes out differently, to show what depends on it."""
        self._rng, self._sign = np.random.default_rng(seed), sign
        self._narrowed, self._saturates = narrowed, saturates
        self.elements = 0
        """How many it has computed."""
        self.has_jumps = False
        """Whether a real number met a function that is not continuous."""
        self.left_range = False

    def __call__(self, op: Operation, arrays: Sequence[Array], evaluate: Evaluate) -> Sequence[Array]:
        if not arrays or arrays[0].dtype not in dtypes.FLOATS:
            return as_written(op, arrays, evaluate)
        if op.name == "cast":
            return [self._cast(arrays[0], op.result.dtype)]
        self.has_jumps |= op.name in _JUMPING
        if op.name not in ROUNDING or (op.name == "scatter" and op.attributes["combine"] not in ("add", "mul")):
            return evaluate(arrays)
        dtype = self._narrowed.precision(arrays[0].dtype)
        growth = max(1, math.sqrt(_terms(op, arrays)) / 4) if op.name in _SUMS else 1
        operands = self._operands(op, arrays, dtype, growth)
        (result,) = evaluate(operands)
        self.elements += result.size
        if op.name in _BOUNDED:
            result = result + self._noise(result.shape, _amplitude(dtype, 1), result.dtype)
            result = np.abs(result) if op.name == "logistic" else result
        elif op.name == "exp":
            result = self._moved(result, _amplitude(dtype, 1), even_if_exact=True)
        elif op.name in _SUMS or op.name == "pow":
            result = self._moved(result, _amplitude(dtype, 8 if op.name == "pow" else growth))
        result = np.asarray(result).astype(dtype, copy=False)
        return [self._in_range(result, operands).astype(arrays[0].dtype, copy=False)]

    def input(self, x: Array) -> Array:
        """For a runtime whose ops are out of reach."""
        if x.dtype not in dtypes.FLOATS:
            return x
        precision = self._narrowed.precision(x.dtype)
        return np.array(self._moved(_cast(x, precision), _amplitude(precision, 1)), x.dtype)

    def _operands(self, op: Operation, arrays: Sequence[Array], dtype: DType, growth: float) -> list[Array]:
        moved: dict[int, Array] = {}  # x / x is 1 however x was rounded
        # A sum of fine numbers rounds even if each is exact, and a large weight leaves its noise to the other operand.
        even_if_exact = op.name in _TRANSCENDENTAL or (op.name in _SUMS and any(map(_is_fine, arrays)))
        for position, x in enumerate(arrays):
            stays = position and (op.name == "pow" or (op.name in _PRODUCTS and x.size > _SMALL_WEIGHT))
            stays = stays or (op.name in _PRODUCTS and x.size >= max(_HUGE_WEIGHT, arrays[1].size))
            if x.dtype not in dtypes.FLOATS or id(x) in moved:
                moved.setdefault(id(x), x)
            elif stays:
                moved[id(x)] = _cast(x, dtypes.promote(dtype, dtypes.FLOAT32))
            else:
                moved[id(x)] = self._moved(_cast(x, dtype), _amplitude(dtype, growth), even_if_exact)
                if x.dtype == dtypes.FLOAT64 and not even_if_exact:
                    moved[id(x)] = _with_exact_elements(moved[id(x)], x)
        return [moved[id(x)] for x in arrays]

    def _cast(self, x: Array, dtype: DType) -> Array:
        if dtype in dtypes.FLOATS and x.size >= _HUGE_WEIGHT and dtype.itemsize > x.itemsize:
            return x.astype(dtype)
        if dtype in dtypes.FLOATS:
            precision = self._narrowed.precision(x.dtype)
            moved = self._moved(_cast(x, precision), _amplitude(precision, 1))
            return self._in_range(dtypes.convert(moved, dtype), [x])
        self.has_jumps = True
        if dtype in dtypes.NARROW_FLOATS:  # it rounds, so a number near a tie may go either way
            return dtypes.convert(self._moved(x, _amplitude(self._narrowed.precision(x.dtype), 1)), dtype)
        result = dtypes.convert(x, dtype)
        if dtype == dtypes.BOOL or dtype in dtypes.NARROW:
            return result
        wide = x.astype(np.float64)
        undefined = ~((wide > dtypes.lowest(dtype) - 1) & (wide < dtypes.highest(dtype) + 1))
        self.left_range |= bool(undefined.any())
        if not self._saturates:
            return result
        return np.where(undefined, np.where(result > 0, ~result, dtype.type(dtypes.highest(dtype))), result)

    def _in_range(self, result: Array, operands: Sequence[Array]) -> Array:
        overflowed = np.isinf(result)
        if not overflowed.any():
            return result
        for x in operands:
            if x.shape == result.shape:
                overflowed = overflowed & np.isfinite(x) & (x != 0)  # 1 / 0 and log(0) are truly infinite
        self.left_range |= bool(overflowed.any())
        if not self._saturates:
            return result
        largest = ml_dtypes.finfo(result.dtype).max
        return np.where(overflowed, np.where(result > 0, largest, -largest), result).astype(result.dtype)

    def _moved(self, x: Array, amplitude: float, even_if_exact: bool = False) -> Array:
        """In float32 at least."""
        shape, x = x.shape, _compact(x)
        wide = x.astype(dtypes.promote(x.dtype, dtypes.FLOAT32), copy=False)
        noise = self._noise(x.shape, amplitude, wide.dtype)  # drawn in any case, so that a pair stays in step
        if not even_if_exact and _is_exact(x):
            return np.broadcast_to(wide, shape)
        if x.dtype == dtypes.FLOAT16:  # its subnormal numbers are common, and are spaced evenly
            wide = wide + np.where(np.abs(wide) < 2**-14, noise * (wide != 0) * 2**-14, 0)
        noise += 1
        try:
            with np.errstate(over="raise"):
                moved = wide * noise
        except FloatingPointError:  # masks are made of the lowest finite number
            moved = np.where(np.isinf(wide * noise), wide, wide * noise)
        return np.broadcast_to(moved, shape)

    def _noise(self, shape: tuple[int, ...], amplitude: float, dtype: DType) -> Array:
        start, count = int(self._rng.integers(_POOL)), math.prod(shape)
        factors = _pool()[start : start + min(count, _POOL)] * dtype.type(self._sign * amplitude)
        return (np.resize(factors, count) if count > _POOL else factors).reshape(shape)


@functools.cache
def _pool() -> Array:
    """Numbers of either sign, between 0.5 and 1 in magnitude. Drawing afresh would cost more than the ops."""
    numbers = np.random.default_rng(0).uniform(-0.5, 0.5, 2 * _POOL)
    return (numbers + np.copysign(0.5, numbers)).astype(np.float32)


def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _amplitude(dtype: DType, growth: float) -> float:
    """Half precision accumulates in float32, so a long sum adds little to its one rounding."""
    accumulated = _ROUNDINGS * growth * epsilon(dtypes.promote(dtype, dtypes.FLOAT32))
    return max(accumulated, epsilon(dtype))


def _terms(op: Operation, arrays: Sequence[Array]) -> int:
    """How many numbers are added up for one element of the result."""
    x = arrays[0]
    match op.name:
        case "matmul":
            return int(x.shape[-1])
        case "conv":
            return math.prod(arrays[1].shape[1:])
        case "cumsum":
            return int(x.shape[op.attributes["axis"]])
        case "scatter":
            return arrays[1].size // max(x.size, 1)
        case "fold":
            return 1
    return math.prod(x.shape[axis] for axis in op.attributes["axes"])


def _is_exact(x: Array) -> bool:
    """Whether the last bits of every element are 0."""
    bits = x.view(f"u{x.itemsize}")
    last = {dtypes.FLOAT16: 0x1F, dtypes.BFLOAT16: 0x7}.get(x.dtype, 0xFF)
    return not (bits.flat[:8] & last).any() and not (bits & last).any()


def _is_fine(x: Array) -> bool:
    """Whether a sample of it has a fraction that is no multiple of 1/256."""
    if x.dtype not in dtypes.FLOATS:
        return False
    sample = x.flat[:: x.size // _SAMPLE | 1].astype(np.float64)
    return bool(np.fmod(sample[np.isfinite(sample)], 2.0**-8).any())


def _with_exact_elements(moved: Array, x: Array) -> Array:
    """A float64 with 11 significant bits at most is no accident, so a resized pixel's tie stays a tie."""
    is_exact = _compact(x).view(np.uint64) << np.uint64(22) == 0
    return np.where(is_exact, x, moved).astype(moved.dtype) if is_exact.any() else moved


def _compact(x: Array) -> Array:
    """Without the copies that a broadcast stands for."""
    return x[(..., *(slice(None) if stride else slice(1) for stride in x.strides))]


def _cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else np.broadcast_to(_compact(x).astype(dtype), x.shape)
