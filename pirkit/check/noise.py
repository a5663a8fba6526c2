"""How far the source's own precision lets each element of its results move, measured by running it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from pir import PirError, dtypes
from pir.dtypes import Array, DType
from pir.interpreter import Interceptor
from pirkit.check.arithmetic import Shaken, epsilon, in_float64
from pirkit.check.narrowing import Narrowing

Arrays = dict[str, Array]

_SPREADS = 3
"""The error that is allowed, over the distance between the highest and the lowest value seen."""
COSTLY_ELEMENTS = 2_000_000
_LEAST_LINE = 8


def as_real(x: Array) -> Array:
    return x.astype(np.float32 if x.dtype in dtypes.HALVES or x.dtype == dtypes.FLOAT32 else np.float64, copy=False)


def last_roundings(expected: Array, precision: DType) -> Array:
    """What any runtime may be off by in its last op, where it may also flush subnormal numbers to zero."""
    if precision not in dtypes.FLOATS:
        return np.zeros((), np.float64)
    limits, magnitude = ml_dtypes.finfo(precision), np.abs(np.nan_to_num(as_real(expected), posinf=0, neginf=0))
    if precision == dtypes.FLOAT16:
        return np.asarray(2 * epsilon(precision) * magnitude + 2 * float(limits.smallest_subnormal))
    return np.asarray(
        (2 if precision in dtypes.HALVES else 64) * epsilon(precision) * magnitude + 4 * float(limits.tiny)
    )


def typical(x: Array) -> Array:
    """For each element, the least median of the lines through it: boxes say nothing of the scores beside them."""
    medians = [np.median(x, axis, keepdims=True) for axis, size in enumerate(x.shape) if size >= _LEAST_LINE and x.size]
    least = medians[0] if medians else np.zeros((), x.dtype)
    for median in medians[1:]:
        least = np.minimum(least, median)
    return np.asarray(least)


class _Spread:
    """The values that one result has taken."""

    def __init__(self, first: Array) -> None:
        self.low = self.high = as_real(first)
        self.some_nan = self.all_nan = np.isnan(self.low)
        self.some_finite = self.all_finite = np.isfinite(self.low)
        self.changes_shape = False

    def add(self, array: Array, is_shaken: bool) -> None:
        if array.shape != self.low.shape:
            self.changes_shape = True
            return
        x = as_real(array).astype(self.low.dtype, copy=False)
        self.low, self.high = np.fmin(self.low, x), np.fmax(self.high, x)
        self.some_nan, self.all_nan = self.some_nan | np.isnan(x), self.all_nan & np.isnan(x)
        if is_shaken:
            self.some_finite, self.all_finite = self.some_finite | np.isfinite(x), self.all_finite & np.isfinite(x)

    def width(self) -> Array:
        width = np.where((self.high == self.low) | self.all_nan, 0, self.high - self.low)
        return np.where(self.some_nan & ~self.all_nan, np.inf, width)


class Noise:
    """All its runs are pirkit's own, so a fault in pirkit's reading of the source cannot pass for noise."""

    def __init__(self, run: Callable[[Interceptor], Mapping[str, Array]], narrowed: Narrowing = Narrowing.NONE) -> None:
        """`run` gives the source's results under an arithmetic. Raises if it cannot be run so."""
        self._run, self._narrowed = run, narrowed
        self._spreads: dict[str, _Spread] = {}
        self._precise: Mapping[str, Array] | None = None
        self._left_range = False
        self.pairs = 0
        self.has_jumps = self.is_costly = False
        self.refine()

    def refine(self) -> None:
        """Measure with another pair of runs."""
        for sign in (1, -1):
            shaken = Shaken(self.pairs, sign, self._narrowed)
            self._add(shaken, is_shaken=True)
            self.has_jumps |= shaken.has_jumps
            self.is_costly |= shaken.elements > COSTLY_ELEMENTS
            if shaken.left_range and not self._left_range:
                self._left_range = True
                self._add(Shaken(self.pairs, sign, self._narrowed, saturates=True), is_shaken=False)
        self.pairs += 1
        if self.pairs == 2:
            self.precise()  # it shows what every rounding loses alike, as in (1 + 1e-9) - 1

    def precise(self) -> Mapping[str, Array]:
        """The results in float64."""
        if self._precise is None:
            self._precise = self._add(in_float64, is_shaken=False)
        return self._precise

    def changes_shape(self, name: str) -> bool:
        return name in self._spreads and self._spreads[name].changes_shape

    def allowed(self, name: str, expected: Array, given: Array) -> Array:
        """For each element. It is inf where the source's result is not determined at all."""
        spread = self._spreads.get(name)
        if spread is None or spread.low.shape != expected.shape:
            return np.array(np.inf if self.changes_shape(name) else 0.0)
        width = spread.width()
        if self.is_costly and expected.dtype in dtypes.FLOATS:  # the neighbours stand in for more runs
            width = np.maximum(width, typical(np.where(np.isfinite(width), width, 0)))
        # Where the source's runtime finds a number, only being at the very edge of the range excuses finding none.
        is_lost = np.isfinite(as_real(expected)) & ~np.isfinite(as_real(given))
        return np.where(is_lost & (spread.all_finite | ~spread.some_finite), 0, _SPREADS * width)

    def _add(self, arithmetic: Interceptor, is_shaken: bool) -> Mapping[str, Array]:
        try:
            results = self._run(arithmetic)
        except PirError:
            if not self._spreads:
                raise
            return {}  # a rounding has moved an index or a size too far
        for name, array in results.items():
            if name in self._spreads:
                self._spreads[name].add(array, is_shaken)
            else:
                self._spreads[name] = _Spread(array)
        return results
