"""Judging one trial: each element of each output, against the noise that the source's own precision explains."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from pir import PirError, dtypes
from pir.dtypes import Array, DType
from pir.errors import DTypeError, UnsupportedError
from pir.interpreter import Interceptor
from pirkit.check.arbitration import arbitrated
from pirkit.check.arithmetic import epsilon
from pirkit.check.differences import Difference, comparable, difference, largest_magnitude
from pirkit.check.model import Model
from pirkit.check.noise import Arrays, Noise, as_real, last_roundings, typical
from pirkit.check.report import Finding, Trial

_MOST_PAIRS, _MOST_COSTLY_PAIRS, _PAIRS_FOR_JUMPS = 12, 3, 6
_BEYOND_CHANCE = 1e8


def judge(
    source: Model,
    other: Model,
    trial: Trial,
    expected: Arrays | None = None,
    *,
    tolerance: float | None = None,
    narrowed: bool = False,
) -> Finding:
    """Run both models on the trial, or only the other one if the source's outputs are given."""
    expected = source.run(trial.feed) if expected is None else expected
    feed = feed_for(other, source, trial.feed)
    try:
        given = other.run(feed)
    except UnsupportedError:
        raise
    except PirError as error:
        return failure(expected, error)
    narrowed |= any(trial.feed[name].dtype == dtypes.FLOAT64 != feed[name].dtype for name in feed.keys() & trial.feed)
    return judge_outputs(source, other, trial, expected, given, tolerance, narrowed)


def failure(names: Iterable[str], error: PirError) -> Finding:
    return Finding([Difference(name, False, problem=" ".join(str(error).split())) for name in names], has_failed=True)


def feed_for(other: Model, source: Model, feed: Mapping[str, Array]) -> Arrays:
    """The inputs as the other model takes them, which may have been narrowed."""
    arrays = {**feed, **source.constants}
    optional = {name: each for name, each in other.optional_inputs.items() if name in feed}
    fitted = {}
    for name, wanted in (other.inputs | optional).items():
        array = arrays[name]
        fitted[name] = array if array.dtype == wanted.dtype else dtypes.convert(array, wanted.dtype)
        if not comparable(array, fitted[name]) or (array.dtype in dtypes.BITS and (fitted[name] != array).any()):
            raise DTypeError(
                f"the input {name!r} is {array.dtype} in one model, and does not fit the other's {wanted.dtype}"
            )
    return fitted


def judge_outputs(
    source: Model,
    other: Model,
    trial: Trial,
    expected: Arrays,
    given: Arrays,
    tolerance: float | None = None,
    narrowed: bool = False,
) -> Finding:
    narrowed |= any(x.dtype == dtypes.FLOAT64 != given.get(name, x).dtype for name, x in expected.items())
    bounds = Bounds(tolerance, trial.is_hard, narrowed)
    absent = f"{other.name} has no such output"
    finding = Finding([], [f"only {other.name} has the output {name}" for name in given if name not in expected])
    with np.errstate(all="ignore"):
        outputs = {name: bounds.difference(name, expected[name], given[name]) for name in expected if name in given}
        if wrong := [name for name, each in outputs.items() if not each.ok]:
            if not bounds.measure(functools.partial(source.interpret, trial.feed)):
                finding.notes.append(f"pirkit cannot run {source.name} itself, so its noise was estimated")
            outputs |= {name: bounds.settled(name, expected[name], given[name]) for name in wrong}
        finding.outputs = [outputs.get(name) or Difference(name, False, problem=absent) for name in expected]
        if finding.ok or not bounds.noise or outputs.keys() != expected.keys():
            return finding
        feeds = trial.feed, feed_for(other, source, trial.feed)
        results = expected, given, bounds.noise.precise()
        return arbitrated(finding, trial, (source, other), feeds, results, bounds.difference)


class Bounds:
    """How far each element may be off. They start at the last roundings, and widen as noise is measured."""

    def __init__(self, tolerance: float | None, is_hard: bool, narrowed: bool) -> None:
        self._tolerance, self._narrowed = tolerance, narrowed
        self._heeds_noise = tolerance is None or is_hard  # the user chose a tolerance for ordinary values
        self._is_estimated = False
        self.noise: Noise | None = None

    def measure(self, run: Callable[[Interceptor], Mapping[str, Array]]) -> bool:
        """Whether the interpreter could run the source."""
        try:
            self.noise = Noise(run, self._narrowed)
        except PirError:
            self.estimate()
        return self.noise is not None

    def estimate(self) -> None:
        """Allow what is usual for the dtype, where nothing can be measured."""
        self._is_estimated = True

    def settled(self, name: str, expected: Array, given: Array, is_quick: bool = False) -> Difference:
        """Measure until the result is within its noise, or further measuring would not bring it there."""
        while True:
            found = self.difference(name, expected, given)
            if found.ok or not self.noise or not self._heeds_noise or self._is_sure(found.excess, is_quick):
                return found
            self.noise.refine()

    def difference(self, name: str, expected: Array, given: Array) -> Difference:
        if not comparable(expected, given) or expected.dtype not in dtypes.ALL:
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
        precision = self._precision(expected.dtype)
        least = last_roundings(expected, precision)
        if self.noise:
            return least + self.noise.allowed(name, expected, given)
        if self._is_estimated and precision in dtypes.FLOATS:
            magnitudes = np.abs(np.nan_to_num(as_real(expected), posinf=0, neginf=0))
            share = 16 * epsilon(precision) if precision in dtypes.HALVES else 2e-4
            return least + share * np.maximum(magnitudes, typical(magnitudes) + _median(magnitudes) / 16)
        return least

    def _precision(self, dtype: DType) -> DType:
        return dtypes.FLOAT32 if self._narrowed and dtype == dtypes.FLOAT64 else dtype

    def _is_sure(self, excess: float, is_quick: bool) -> bool:
        """Each pair of runs underrates an element's noise by a factor with a chance of about its inverse."""
        assert self.noise
        least = _PAIRS_FOR_JUMPS if self.noise.has_jumps else 2
        most = _MOST_COSTLY_PAIRS if self.noise.is_costly or is_quick else _MOST_PAIRS
        pairs = self.noise.pairs
        return pairs >= least and (pairs >= most or excess > _BEYOND_CHANCE ** (1 / pairs))


def _median(x: Array) -> float:
    return float(np.median(x)) if x.size else 0.0
