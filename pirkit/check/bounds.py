"""How far each element of a result may be off."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pir import PirError, dtypes
from pir.dtypes import Array
from pir.interpreter import Interceptor
from pirkit.check.arithmetic import Shaken, epsilon
from pirkit.check.differences import Difference, comparable, difference, largest_magnitude
from pirkit.check.model import Model
from pirkit.check.narrowing import Narrowing
from pirkit.check.noise import Arrays, Noise, as_real, last_roundings, typical

_LEAST_PAIRS, _PAIRS_FOR_JUMPS, _MOST_PAIRS = 2, 6, 12
_GROSS = 0.01


class Bounds:
    """They start at the last roundings, and widen as noise is measured."""

    def __init__(self, tolerance: float | None, is_hard: bool, narrowed: Narrowing) -> None:
        self._tolerance, self._narrowed = tolerance, narrowed
        self._heeds_noise = tolerance is None or is_hard  # the user chose a tolerance for ordinary values
        self._is_estimated = False
        self.noise: Noise | None = None
        self._runtime_noise: Noise | None = None

    def measure(self, run: Callable[[Interceptor], Mapping[str, Array]]) -> PirError | None:
        """Returns why the interpreter could not run the source, if it could not."""
        try:
            self.noise = Noise(run, self._narrowed)
        except PirError as error:
            self.estimate()
            return error
        return None

    def measure_runtime(self, source: Model, feed: Mapping[str, Array]) -> None:
        """Also allow what the source's own runtime makes of a rounding of the inputs: its formulas may be unstable."""

        def run(arithmetic: Interceptor) -> Arrays:
            if not isinstance(arithmetic, Shaken):
                return {}
            outputs = source.run({name: arithmetic.input(x) for name, x in feed.items()})
            return {name: x for name, x in outputs.items() if x.dtype in dtypes.STORABLE}

        if any(x.dtype in dtypes.FLOATS for x in feed.values()) and not source.draws_freely:
            with suppress(PirError):
                self._runtime_noise = Noise(run, self._narrowed)
                while self._runtime_noise.pairs < _PAIRS_FOR_JUMPS:
                    self._runtime_noise.refine()

    def estimate(self) -> None:
        """Allow what is usual for the dtype, where nothing can be measured."""
        self._is_estimated = True

    def measured_difference(self, name: str, expected: Array, given: Array) -> Difference:
        """Measure until the result is within its noise, or further measuring would not bring it there."""
        while True:
            found = self.difference(name, expected, given)
            if found.ok or not self.noise or not self._heeds_noise or self._is_sure(found):
                return found
            self.noise.refine()

    def difference(self, name: str, expected: Array, given: Array) -> Difference:
        if not comparable(expected, given) or expected.dtype not in dtypes.STORABLE:
            found = difference(name, expected, given, np.zeros(()))
            is_unsteady = self.noise and self.noise.changes_shape(name) and expected.ndim == given.ndim
            if is_unsteady and expected.shape != given.shape:
                return replace(found, ok=True, problem="its shape turns on a rounding", drowned=max(expected.size, 1))
            return found
        allowed = np.array((self._tolerance or 0) * (largest_magnitude(expected) or 1))
        if self._heeds_noise:
            allowed = np.maximum(allowed, self._noise_of(name, expected, given))
        return difference(name, expected, given, allowed, self._tolerance)

    def _noise_of(self, name: str, expected: Array, given: Array) -> Array:
        precision = self._narrowed.precision(expected.dtype)
        least = last_roundings(expected, precision)
        if self._runtime_noise:
            least = least + self._runtime_noise.allowed(name, expected, given)
        if self.noise:
            return least + self.noise.allowed(name, expected, given)
        if self._is_estimated and precision in dtypes.FLOATS:
            magnitudes = np.abs(np.nan_to_num(as_real(expected), posinf=0, neginf=0))
            share = 16 * epsilon(precision) if precision in dtypes.HALVES else 2e-4
            return least + share * np.maximum(magnitudes, typical(magnitudes) + _median(magnitudes) / 16)
        return least

    def _is_sure(self, found: Difference) -> bool:
        """A pair of runs may miss an element's noise, or a jump nearby. A gross error needs fewer to be believed."""
        assert self.noise
        if self.noise.is_costly or found.error is None or (found.error > _GROSS and found.wrong > found.compared / 4):
            return self.noise.pairs >= (_PAIRS_FOR_JUMPS if self.noise.has_jumps else _LEAST_PAIRS)
        return self.noise.pairs >= _MOST_PAIRS


def _median(x: Array) -> float:
    return float(np.median(x)) if x.size else 0.0
