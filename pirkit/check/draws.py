"""Judging models that draw different random numbers, by the distributions of their outputs."""

from __future__ import annotations

import numpy as np

from pir import PirError, dtypes
from pir.dtypes import Array
from pir.errors import UnsupportedError
from pirkit.check.differences import Difference, comparable
from pirkit.check.hints import Hints
from pirkit.check.judge import failure, feed_for, judge_outputs
from pirkit.check.model import Model
from pirkit.check.noise import Arrays
from pirkit.check.report import Doubt, Finding, Trial

RUNS = 200

_FEW_RUNS = 2
_STANDARD_ERRORS = 6.5  # chance alone exceeds it about once in 10^9
_SLACK = 0.01
"""In standard deviations, for what roundings do to a distribution."""
_MOST_ELEMENTS = 4096


def judge_distribution(
    source: Model, other: Model, trial: Trial, tolerance: float | None = None, is_affordable: bool = True
) -> Finding:
    """An output that is the same at every run is judged as usual. If many runs are not affordable, only those are."""
    feed, seeds = feed_for(other, source, trial.feed), range(RUNS if is_affordable else _FEW_RUNS)
    wanted = _Draws([source.run(trial.feed, seed) for seed in seeds])
    try:
        had = _Draws([other.run(feed, RUNS + seed) for seed in seeds])
    except UnsupportedError:
        raise
    except PirError as error:
        return failure(wanted.first, error)
    varying = [name for name in wanted.first if name in had.first and (wanted.varies(name) or had.varies(name))]
    if not is_affordable:  # a few runs may be alike by chance
        prog = source.readable_program()
        suspects = Hints(prog).random_outputs if prog else wanted.first
        varying += [name for name in suspects if name in had.first and name not in varying]
    steady = {name: array for name, array in wanted.first.items() if name not in varying}
    given = {name: array for name, array in had.first.items() if name not in varying}
    finding = judge_outputs(source, other, trial, steady, given, tolerance)
    for name in varying:
        if is_affordable:
            finding.outputs.append(_difference(name, wanted.arrays(name), had.arrays(name)))
            finding.notes.append(f"{name} is random, and was judged by its distribution over {RUNS} runs")
        else:
            finding.outputs.append(Difference(name, True, problem="it is random, and was not compared"))
            reason = f"{name} is random, the models draw different numbers, and {RUNS} runs would cost too much"
            finding.doubts.append(Doubt("random", reason))
    return finding


def draw_alike(source: Model, other: Model, trial: Trial) -> bool:
    """Whether one key gives both models the same numbers: they are then closer than the source is to itself."""
    first, second = (source.run(trial.feed, seed) for seed in (0, 1))
    given = other.run(feed_for(other, source, trial.feed))
    for name, array in first.items():
        if name in given and comparable(array, second[name]) and comparable(array, given[name]):
            apart, off = (_distance(array, x[name]) for x in (second, given))
            if apart and off > apart / 4:
                return False
    return True


def _distance(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(np.nan_to_num(a.astype(np.float64) - b.astype(np.float64), posinf=0, neginf=0)).sum())


class _Draws:
    def __init__(self, runs: list[Arrays]) -> None:
        self._runs, self.first = runs, runs[0]

    def arrays(self, name: str) -> list[Array]:
        return [run[name] for run in self._runs]

    def varies(self, name: str) -> bool:
        first = self.first[name]
        return first.dtype in dtypes.STORABLE and any(x.tobytes() != first.tobytes() for x in self.arrays(name))


def _difference(name: str, expected: list[Array], given: list[Array]) -> Difference:
    has_one_shape = len({x.shape for x in expected}) == 1
    pairs = [(expected[0], x) for x in given] if has_one_shape else [(expected[0].ravel()[:0], given[0].ravel()[:0])]
    if unlike := next((pair for pair in pairs if not comparable(*pair)), None):
        types = [f"{x.dtype.name}{list(x.shape)}" for x in unlike]
        return Difference(name, False, problem=f"the types differ, {types[0]} and {types[1]}")
    with np.errstate(all="ignore"):
        rows = np.array([_elements(x) if has_one_shape else _summary(x) for x in expected + given])
        for what, numbers in _statistics(rows).items():
            want, have = numbers[: len(expected)], numbers[len(expected) :]
            chance = _STANDARD_ERRORS * np.sqrt(want.var(0) / len(want) + have.var(0) / len(have))
            if (np.abs(have.mean(0) - want.mean(0)) > chance + _SLACK).any():
                return Difference(name, False, problem=f"over {len(have)} runs, the distributions differ in {what}")
    return Difference(name, True, problem="the distributions are alike", compared=int(np.isfinite(rows).any(0).sum()))


def _elements(x: Array) -> Array:
    """Where they are many, neighbours are added up."""
    flat = x.astype(np.float64).ravel()
    return (
        flat if flat.size <= _MOST_ELEMENTS else np.add.reduceat(flat, range(0, flat.size, flat.size // _MOST_ELEMENTS))
    )


def _summary(x: Array) -> Array:
    flat = x.astype(np.float64).ravel()
    return np.array([x.ndim, flat.size, *((flat.mean(), flat.std()) if flat.size else (0, 0))])


def _statistics(rows: Array) -> dict[str, Array]:
    """Numbers of the order of 1, for each run. Runs are independent even where a run's elements are not."""
    if not rows.size:
        return {}
    is_finite = np.isfinite(rows)
    x = np.where(is_finite, rows, 0)
    magnitudes = np.abs(x).mean(0)
    z = (x - x.mean(0)) / (x.std(0) + 0.01 * (magnitudes + np.median(magnitudes)) + np.finfo(np.float32).tiny)
    z = np.clip(z, -4, 4) * np.where(x.mean(0) < -x.std(0) / 4, -1, 1)  # a mask moves all the same way
    return {
        "where NaN and inf stand": ~is_finite * 1.0,
        "the mean": z.mean(1),
        "the spread": (z**2).mean(1),
        "the shape": np.stack([np.abs(z).mean(1), (z**3).mean(1), (z**4).mean(1) / 3], 1),
        "how much the elements vary together": np.abs(z.mean(1)),
        "the mean of an element": z,
        "the spread of an element": np.abs(z),
    }
