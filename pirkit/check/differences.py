"""How far two arrays are apart, element by element."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.text.listing import readable
from pirkit.check.noise import as_real

_NARROWINGS = [{"int64", "int32"}, {"float64", "float32"}, {"float64", "float16"}, {"float32", "float16"}]
_NARROWINGS += [{"bfloat16", "float32"}, *({"bool", name} for name in ("int32", "float32", "float16", "int8", "uint8"))]
"""The dtypes that a target may put in each other's place."""


@dataclass(frozen=True)
class Element:
    """The element that is furthest beyond what is allowed."""

    index: list[int]
    expected: float
    given: float
    allowed: float

    def __str__(self) -> str:
        expected, given = (f"{x:.8g}" if isinstance(x, float) else str(x) for x in (self.expected, self.given))
        return f"at {self.index} it is {given}, not {expected} ± {self.allowed:.2g}"


@dataclass(frozen=True)
class Difference:
    name: str
    ok: bool
    max_abs_error: float | None = None
    error: float | None = None
    """`max_abs_error` over the largest finite magnitude in the source's result."""
    tolerance: float | None = None
    """The user's, if there is one."""
    problem: str | None = None
    """A mismatch that is no matter of degree."""
    worst: Element | None = None
    wrong: int = 0
    compared: int = 0
    """The elements that are numbers, and were held to a bound that means something."""
    drowned: int = 0
    """The elements that differ, but within noise that is as large as they are."""

    def __str__(self) -> str:
        findings = [self.problem]
        if self.error is not None:
            bound = "" if self.tolerance is None else f", tolerance {self.tolerance:g}"
            findings.append(f"error {self.error:.2e} of scale ({self.max_abs_error:.2e} absolute){bound}")
        if self.worst:
            findings.append(f"{self.wrong} wrong; {self.worst}")
        text = "; ".join(filter(None, findings)) or "alike"
        return f"{readable(self.name)}: {text}: {'ok' if self.ok else 'MISMATCH'}"


def comparable(a: Array, b: Array) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or {a.dtype.name, b.dtype.name} in _NARROWINGS)


def largest_magnitude(x: Array) -> float:
    real = as_real(x)
    return float(np.abs(real).max(where=np.isfinite(real), initial=0))


def difference(name: str, expected: Array, given: Array, allowed: Array, tolerance: float | None = None) -> Difference:
    """NaN and infinities must stand in the same places, but where `allowed` is infinite."""
    if not comparable(expected, given):
        types = [f"{x.dtype.name}{list(x.shape)}" for x in (expected, given)]
        return Difference(name, False, problem=f"the types differ, {types[0]} and {types[1]}")
    if expected.dtype not in dtypes.STORABLE:  # strings
        unlike = int(np.count_nonzero(expected != given))
        problem = f"{unlike} of {expected.size} elements differ" if unlike else None
        return Difference(name, not unlike, problem=problem, wrong=unlike, compared=expected.size)
    with np.errstate(all="ignore"):
        return _numeric_difference(name, expected, given, np.broadcast_to(allowed, expected.shape), tolerance)


def _numeric_difference(name: str, expected: Array, given: Array, allowed: Array, bound: float | None) -> Difference:
    a, b = as_real(expected), as_real(given)
    errors = np.asarray(np.abs(a - b))
    if expected.dtype in dtypes.BITS:
        errors = np.maximum(errors, expected != given)  # float64 cannot tell large integers apart
    finite = np.isfinite(a) & np.isfinite(b)
    errors = np.where(finite, errors, np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf))
    is_wrong = errors > allowed
    largest = float(errors.max(where=finite, initial=0))
    unlike = int(np.count_nonzero(is_wrong & ~finite))
    worst = None
    if is_wrong.any():
        ratios = np.where(is_wrong, errors / np.maximum(allowed, np.finfo(np.float32).tiny), -1)
        index = np.unravel_index(np.nan_to_num(ratios).argmax(), a.shape)
        numbers = (x[index].item() if x.dtype in dtypes.BITS else float(x[index]) for x in (expected, given, allowed))
        worst = Element(list(map(int, index)), *numbers)
    drowned = _drowned(a, errors, allowed) if bound is None else 0
    return Difference(
        name,
        worst is None,
        largest,
        largest / (largest_magnitude(a) or 1),
        bound,
        f"NaN or inf in one model only, in {unlike} of {a.size} places" if unlike else None,
        worst,
        int(np.count_nonzero(is_wrong)),
        max(int(np.count_nonzero(~np.isnan(a))) - drowned, 0),
        drowned,
    )


def _drowned(a: Array, errors: Array, allowed: Array) -> int:
    magnitudes = np.abs(np.nan_to_num(a, posinf=0, neginf=0))
    suspects = (errors > np.finfo(np.float32).tiny) & (errors <= allowed) & (2 * allowed > magnitudes)
    return int(np.count_nonzero(suspects & (2 * allowed > np.median(magnitudes)))) if suspects.any() else 0
