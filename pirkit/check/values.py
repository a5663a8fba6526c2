"""Arrays of numbers, in the styles that show different faults."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from pir import dtypes
from pir.dtypes import Array, DType

Shape = Sequence[int]

HARD_STYLES = ("large", "tiny", "thresholds", "huge", "mixed", "offset", "negative", "whole", "flat", "tens", "small")
"""The most telling first. The tame ones are "ordinary", "unit" (0.1 to 0.9) and "positive" (1.1 to 2)."""

_SCALES = {"ordinary": 1, "tiny": 1e-5, "small": 3e-3, "tens": 8, "large": 100, "huge": 1e4}
_INTERVALS = {"unit": (0.1, 0.9), "positive": (1.1, 2), "offset": (99, 101), "negative": (-120, -90)}
_INTEGER_BITS = {"tens": 5, "large": 16, "mixed": 24, "huge": 30}  # a sum of two still fits in int32
_KEPT_PLACES = {"large": math.inf, "tiny": 1}


def real_values(
    rng: np.random.Generator, style: str, shape: Shape, dtype: DType, thresholds: Sequence[float] = ()
) -> Array:
    if style in _INTERVALS:
        x = rng.uniform(*_INTERVALS[style], shape)
    elif style == "mixed":
        x = rng.choice([-1, 1], shape) * 10 ** rng.uniform(-4, 3, shape)
    elif style == "whole":  # ties, zeros, and the places at which rounding turns
        x = rng.integers(-6, 7, shape) / 2
    elif style == "flat":  # rows of zeros, and of one number, as padding is
        rows = (*shape[:-1], 1)[: len(shape)]
        x = np.broadcast_to(rng.standard_normal(rows) * (np.arange(math.prod(rows)).reshape(rows) % 2), shape)
    elif style == "thresholds":
        centres = rng.choice([0, 1, -1, *thresholds, *thresholds], shape)
        x = centres + np.maximum(np.abs(centres), 0.1) * rng.choice([0, 0, -1e-3, 1e-3, -0.1, 0.1, -1, 1], shape)
    else:
        x = rng.standard_normal(shape) * _SCALES[style]
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.asarray(np.clip(x, -largest, largest)).astype(dtype)


def whole_values(
    rng: np.random.Generator, style: str, shape: Shape, dtype: DType, thresholds: Sequence[float] = ()
) -> Array:
    if dtype == dtypes.BOOL:
        return np.asarray(rng.random(shape) < {"tiny": 0, "huge": 1, "small": 0.1, "large": 0.9}.get(style, 0.5))
    low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
    if style == "thresholds":
        centres = [int(x) for x in (0, *thresholds, *thresholds) if abs(x) < 2**30]
        x = rng.choice(centres, shape) + rng.integers(-1, 2, shape)
    elif style in ("tiny", "small", "whole"):
        x = rng.integers(-3, 4, shape)
    elif dtype.itemsize == 1:  # pixels or quantised numbers
        x = rng.choice([low, high], shape) if style == "huge" else rng.integers(low, high + 1, shape)
    elif style in _INTEGER_BITS:
        bits = min(_INTEGER_BITS[style], int(high).bit_length())
        signs = rng.choice([-1, 1] if low and style != "huge" else [1], shape)
        x = signs * (2 ** rng.uniform(bits / 2 if style == "mixed" else bits - 3, bits, shape)).astype(np.int64)
    else:
        x = rng.integers(*{"offset": (99, 102), "negative": (-120, -90)}.get(style, (1, 5)), shape)
    return np.asarray(np.clip(x if low else np.abs(x), low, min(high, 2**62))).astype(dtype)


def numbers_of(dtype: DType, low: float = -math.inf, high: float = math.inf) -> Array:
    """The finite numbers of a narrow dtype in a range."""
    every = np.arange(1 << dtypes.bits(dtype)).astype(np.uint8).view(dtype)
    real = every.astype(np.float64)
    return np.asarray(every[np.isfinite(real) & (real >= low) & (real <= high)])


def narrow_values(rng: np.random.Generator, shape: Shape, dtype: DType, *bounds: float) -> Array:
    """There are so few that one style has them all."""
    numbers = numbers_of(dtype, *bounds)
    return np.asarray(numbers[rng.integers(numbers.size, size=shape)])


def within(rng: np.random.Generator, x: Array, low: float, high: float, is_ordinary: bool) -> Array:
    """`x`, with other values where it leaves the range. Ordinary ones are spread over it; hard ones meet its ends."""
    if x.dtype in dtypes.FLOATS:
        low, high = _inward(low, 1, x.dtype), _inward(high, -1, x.dtype)
    if not np.isfinite([float(low), float(high)]).all():
        wide = x.astype(np.float64)
        folded = np.where(wide < low, low + np.abs(wide), np.where(wide > high, high - np.abs(wide), wide))
        return dtypes.convert(np.asarray(folded), x.dtype)
    if x.dtype in dtypes.FLOATS:
        share = rng.random(x.shape)
        spread = np.clip(low * (1 - share) + high * share, low, high)
    else:
        spread = rng.integers(int(low), int(high), x.shape, np.uint64 if low >= 0 else np.int64, endpoint=True)
    spread = np.asarray(spread).astype(x.dtype)
    if is_ordinary:
        return spread
    ends = np.array([low, high]).astype(x.dtype)
    others = np.where(rng.random(x.shape) < 0.3, ends[rng.integers(2, size=x.shape)], spread)
    return np.where((x >= ends[0]) & (x <= ends[1]), x, others)


def padding_mask(rng: np.random.Generator, shape: Shape, style: str) -> Array:
    """Each row keeps its first place, or causal attention would have rows that see nothing."""
    length = shape[-1]
    if style in _KEPT_PLACES:
        return np.broadcast_to(np.arange(length) < _KEPT_PLACES[style], shape)
    if style in HARD_STYLES:  # holes
        return np.asarray((rng.random(shape) < 0.6) | (np.arange(length) == 0))
    lengths = rng.integers(1, max(length, 2), (*shape[:-1], 1))
    lengths.flat[: lengths.size > 1 or length > 32] = length  # the first of several rows is whole
    return np.asarray(np.arange(length) < lengths)


def with_non_finite(rng: np.random.Generator, x: Array, specials: Sequence[float], share: float) -> Array:
    """`x`, with `specials` in about this share of its places."""
    return np.where(rng.random(x.shape) < share, rng.choice(specials, x.shape).astype(x.dtype), x)


def _inward(bound: float, direction: int, dtype: DType) -> float:
    """The nearest number of this dtype that is inside the range."""
    if not np.isfinite(float(bound)):
        return bound
    largest = float(ml_dtypes.finfo(dtype).max)
    rounded = dtype.type(min(max(bound, -largest), largest))
    is_outside = (float(rounded) - bound) * direction < 0
    return float(np.nextafter(rounded, dtype.type(direction * largest)) if is_outside else rounded)
