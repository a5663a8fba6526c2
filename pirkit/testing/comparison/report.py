"""How far two arrays are apart, and the report of a comparison."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.text.listing import readable

DEFAULT_TOLERANCE = 1e-4
_HALF_TOLERANCES = {dtypes.FLOAT16: 1e-2, dtypes.BFLOAT16: 5e-2}
_NARROWINGS = [{"int64", "int32"}, {"float64", "float32"}]


@dataclass(frozen=True)
class Difference:
    name: str
    ok: bool
    max_abs_error: float | None = None
    error: float | None = None
    """`max_abs_error` over the largest finite magnitude in the reference."""
    tolerance: float | None = None
    problem: str | None = None
    """A mismatch that is no matter of degree."""

    def __str__(self) -> str:
        if self.error is None:
            return f"{readable(self.name)}: {self.problem}: MISMATCH"
        measured = f"error {self.error:.2e} of scale ({self.max_abs_error:.2e} absolute), tolerance {self.tolerance:g}"
        findings = "; ".join(filter(None, (self.problem, measured)))
        return f"{readable(self.name)}: {findings}: {'ok' if self.ok else 'MISMATCH'}"


def comparable(a: Array, b: Array) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or {a.dtype.name, b.dtype.name} in _NARROWINGS)


def difference(name: str, expected: Array, given: Array, tolerance: float | None) -> Difference:
    """By default integers must be equal. NaN and infinities must always stand in the same places."""
    if not comparable(expected, given):
        types = [f"{x.dtype.name}{list(x.shape)}" for x in (expected, given)]
        return Difference(name, False, problem=f"the types differ, {types[0]} and {types[1]}")
    is_real = expected.dtype in dtypes.FLOATS
    if tolerance is None:
        tolerance = _HALF_TOLERANCES.get(expected.dtype, DEFAULT_TOLERANCE) if is_real else 0.0
    a, b = expected.astype(np.float64), given.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    unlike = int(np.count_nonzero(~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))))
    with np.errstate(all="ignore"):
        largest = float(np.abs(a - b).max(where=finite, initial=0))
    if not is_real and not largest and not np.array_equal(expected, given):
        largest = 1.0  # float64 cannot tell large integers apart
    scale = float(np.abs(a).max(where=np.isfinite(a), initial=0))
    error = largest / (scale or 1)
    problem = f"NaN or inf in one model only, in {unlike} of {a.size} places" if unlike else None
    return Difference(name, not unlike and error <= tolerance, largest, error, tolerance, problem)


@dataclass(frozen=True)
class Divergence:
    """The first node of the source whose value the other model does not have."""

    source: str
    rules: list[str]
    """Each chain of rules that made the other model's nodes for it."""
    difference: Difference

    def __str__(self) -> str:
        rules = f"in rule {'; '.join(self.rules)}" if self.rules else "which no rule rewrote"
        return f"values first diverge at {readable(self.source)}, {rules}\n  {self.difference}"


@dataclass(frozen=True)
class Comparison:
    oracle: str
    """What ran the first model."""
    runner: str
    """What ran the second."""
    inputs: dict[str, str]
    outputs: list[Difference]
    divergence: Divergence | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def as_data(self) -> dict[str, Any]:
        """For JSON, which has no infinity."""

        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in fields}

        return {"ok": self.ok, **asdict(self, dict_factory=plain)}

    def __str__(self) -> str:
        lines = [f"oracle: {self.oracle} ran the source; {self.runner} ran the other model"]
        lines.append(f"inputs: {', '.join(readable(f'{name} {text}') for name, text in self.inputs.items()) or 'none'}")
        lines += [f"  {output}" for output in self.outputs]
        lines += [str(self.divergence)] if self.divergence else []
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join([*lines, "the models agree" if self.ok else "the models differ"])
