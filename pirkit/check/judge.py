"""Judging one trial: each element of each output, against the noise that the source's own precision explains."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from pir import PirError, dtypes
from pir.dtypes import Array
from pir.errors import DTypeError, UnsupportedError
from pirkit.check.arbitration import Arbitration
from pirkit.check.bounds import Bounds
from pirkit.check.differences import Difference, comparable, difference
from pirkit.check.model import Model
from pirkit.check.narrowing import Narrowing
from pirkit.check.noise import Arrays
from pirkit.check.report import Finding, Trial

_FAR = 0.01
"""Of an output's scale."""

_MOST_NAMED = 3

Excuse = Callable[[Trial, list[str]], bool]
"""Says whether these outputs of a trial differ only because roundings have grown."""


def judge(
    source: Model,
    other: Model,
    trial: Trial,
    expected: Arrays | None = None,
    *,
    tolerance: float | None = None,
    narrowed: Narrowing = Narrowing.NONE,
    excuse: Excuse | None = None,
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
    for name in feed.keys() & trial.feed:
        narrowed |= Narrowing.between(trial.feed[name].dtype, feed[name].dtype)
    grown = _as_grown_roundings(expected, given) if excuse else None
    if grown and excuse and any(output.error is None or output.error > _FAR for output in grown.outputs):
        unlike = [name for name, x in expected.items() if not np.array_equal(x, given[name])]
        if excuse(trial, unlike):  # measuring so much noise would cost more, and tell less
            return grown
    finding = judge_outputs(source, other, trial, expected, given, tolerance, narrowed)
    finding.notes += _of_changed_dtypes({**trial.feed, **expected}, {**feed, **given}, other.name)
    wrong = [output.name for output in finding.outputs if not output.ok]
    return grown if grown and excuse and wrong and excuse(trial, wrong) else finding


def _of_changed_dtypes(own: Mapping[str, Array], others: Mapping[str, Array], other: str) -> list[str]:
    """A note, since "agree" then means less than it seems to."""
    pairs = {name: (own[name].dtype, x.dtype) for name, x in others.items() if name in own and comparable(own[name], x)}
    changes = [f"{name} as {new}, not {old}" for name, (old, new) in pairs.items() if old != new]
    is_half = any(Narrowing.between(*pair) & Narrowing.FLOAT16 for pair in pairs.values())
    held = "; so all of it is held to the precision of float16" * is_half
    return [f"{other} has {'; '.join(changes[:_MOST_NAMED])}{held}"] if changes else []


def _as_grown_roundings(expected: Arrays, given: Arrays) -> Finding | None:
    """The finding if the trial is excused. None if an output is missing, or no rounding could change its type so."""
    outputs = []
    for name, x in expected.items():
        if name not in given or x.ndim != given[name].ndim or not comparable(x.ravel()[:0], given[name].ravel()[:0]):
            return None
        found = difference(name, x, given[name], np.array(np.inf))
        outputs.append(replace(found, ok=True, compared=x.size, drowned=0))
    note = "the outputs differ, but each node agrees by itself: the model magnifies differences in rounding"
    return Finding(outputs, [note])


def failure(names: Iterable[str], error: PirError) -> Finding:
    return Finding([Difference(name, False, problem=" ".join(str(error).split())) for name in names], has_failed=True)


def feed_for(other: Model, source: Model, feed: Mapping[str, Array]) -> Arrays:
    """The inputs as the other model takes them, which may have been narrowed."""
    arrays = {**feed, **source.constants}
    optional = {name: each for name, each in other.optional_inputs.items() if name in feed}
    fitted = {}
    for name, wanted in (other.inputs | optional).items():
        if name not in arrays and name in other.omissible_inputs:
            continue
        array = arrays[name]
        if name in other.string_inputs and name in source.string_inputs:
            fitted[name] = array
            continue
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
    narrowed: Narrowing = Narrowing.NONE,
) -> Finding:
    for name, x in expected.items():
        narrowed |= Narrowing.between(x.dtype, given.get(name, x).dtype)
    if source.file and not source.file.has_float64():  # pirkit's rules may use it all the same
        narrowed |= Narrowing.FLOAT32
    bounds = Bounds(tolerance, trial.is_hard, narrowed)
    giver = other.backend.name if other.backend else other.name
    absent = f"{giver} has no such output"
    finding = Finding([], [f"only {giver} has the output {name}" for name in given if name not in expected])
    with np.errstate(all="ignore"), ExitStack() as stack:
        outputs = {name: bounds.difference(name, expected[name], given[name]) for name in expected if name in given}
        if wrong := [name for name, each in outputs.items() if not each.ok]:
            source.release()
            other.release()
            stack.callback(source.release)
            if error := bounds.measure(functools.partial(source.interpret, trial.feed)):
                bounds.measure_runtime(source, trial.feed)
                why = str(error).partition("\n")[0]
                finding.notes.append(f"pirkit cannot run {source.name} itself, so its noise was estimated ({why})")
            outputs |= {name: bounds.measured_difference(name, expected[name], given[name]) for name in wrong}
        finding.outputs = [outputs.get(name) or Difference(name, False, problem=absent) for name in expected]
        if finding.ok or not bounds.noise or outputs.keys() != expected.keys():
            return finding
        feeds = trial.feed, feed_for(other, source, trial.feed)
        return Arbitration(finding, trial, (source, other), feeds, (expected, given), bounds).decide()
