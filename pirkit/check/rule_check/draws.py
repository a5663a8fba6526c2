"""Checking a random op by its mask and its distribution.

Each argument holds one result's draws, a row for each run. Runs are independent even where a run's elements
are not, so every test is of one number computed from each run.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from pir import dtypes
from pir.dtypes import Array, DType
from pirkit.check.rule_check.call import Mismatch
from pirkit.check.rule_check.values import Tolerance

_MOST_STANDARD_ERRORS = 6  # chance alone exceeds it about once in 10^8


def check_draws(draws: Array, expected: Array, tolerance: Tolerance, what: str) -> None:
    """`expected` holds the draws of a random reference, or the expected value in every row."""
    if not draws.size:
        return
    dtype, shape = draws.dtype, draws.shape[1:]
    have, want = (rows.astype(np.float64).reshape(len(rows), -1) for rows in (draws, expected))
    if _is_constant(want):
        if _is_constant(have):
            tolerance.check_elements(draws[0, ...], expected[0, ...], what)
        else:
            _check_mean(have, want[0], what)
        return
    kept = _kept_values(want)
    if np.array_equal(np.where(want == 0, kept, want), np.broadcast_to(kept, want.shape), equal_nan=True):
        for row in have:
            seen = np.where((row == 0) | (kept == 0), kept, row)
            tolerance.check_elements(seen.astype(dtype).reshape(shape), kept.reshape(shape), f"what {what} keeps")
        _check_alike((have != 0).mean(1), (want != 0).mean(1), f"the share of {what} that its mask keeps")
    _check_ranks(have, want, dtype, what)


def _is_constant(rows: Array) -> bool:
    return bool(np.array_equal(rows, np.broadcast_to(rows[0], rows.shape), equal_nan=True))


def _kept_values(rows: Array) -> Array:
    """For each element, its first draw that is not 0."""
    return np.asarray(np.take_along_axis(rows, (rows != 0).argmax(0)[None], 0)[0])


def _check_mean(have: Array, mean: Array, what: str) -> None:
    finite = np.isfinite(mean)
    have, mean = have[:, finite], mean[finite]
    errors = ((have - mean) * np.where(mean < 0, -1, 1)).sum(1) / max(len(mean), 1)
    allowed = _MOST_STANDARD_ERRORS * errors.std() / np.sqrt(len(errors))
    if not abs(errors.mean()) <= allowed:
        raise Mismatch(
            f"the distribution of {what} is wrong: its mean over {len(have)} runs is off by {errors.mean():.3g}, "
            f"where chance explains {allowed:.3g}\n"
            "  the reference gave the same values at each call, so they were taken as the expected value"
        )


def _check_ranks(have: Array, want: Array, dtype: DType, what: str) -> None:
    """If both draw alike, an element's ranks among all its draws are spread alike."""
    pooled = np.concatenate([have, want])
    ranks = _centred_ranks(pooled, dtype) * np.where((pooled <= 0).all(0), -1, 1)  # a mask moves all the same way
    statistics = {"the mean rank": ranks.mean(1), "the spread of the ranks": (ranks**2).mean(1)}
    if len(have) > 1:
        statistics["how much the elements vary together"] = np.abs(ranks.mean(1))
        statistics["the mean rank of one element"] = ranks
    for name, numbers in statistics.items():
        _check_alike(numbers[: len(have)], numbers[len(have) :], f"in {what}, {name}")


def _centred_ranks(rows: Array, dtype: DType) -> Array:
    """Each draw's rank in its column, from -0.5 to 0.5. Draws that differ only by rounding share one."""
    order = rows.argsort(0)
    ordered = np.take_along_axis(rows, order, 0)
    rounding = 4 * float(ml_dtypes.finfo(dtype).eps) if dtype in dtypes.FLOATS else 0
    tied = np.isclose(ordered[1:], ordered[:-1], rounding, 0, equal_nan=True)
    places = np.arange(len(rows))[:, None]
    first = np.maximum.accumulate(np.where(np.pad(tied, ((1, 0), (0, 0))), 0, places))
    last = np.minimum.accumulate(np.where(np.pad(tied, ((0, 1), (0, 0))), len(rows), places)[::-1])[::-1]
    ranks = np.empty(rows.shape)
    np.put_along_axis(ranks, order, (first + last) / (2 * (len(rows) - 1)) - 0.5, 0)
    return ranks


def _check_alike(have: Array, want: Array, what: str) -> None:
    standard_error = np.concatenate([have, want]).std(0) * np.sqrt(1 / len(have) + 1 / len(want))
    excess = np.abs(have.mean(0) - want.mean(0)) - _MOST_STANDARD_ERRORS * standard_error
    if excess.max() > 1e-12:
        given, wanted = (np.ravel(numbers.mean(0))[excess.argmax()] for numbers in (have, want))
        raise Mismatch(
            f"its distribution is wrong: {what} is {given:.3g} over {len(have)} runs, "
            f"but {wanted:.3g} over {len(want)} of the reference"
        )
