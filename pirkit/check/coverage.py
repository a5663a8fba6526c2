"""What the trials of a comparison reached."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pir.dtypes import Array
from pir.text.listing import readable
from pirkit.check.noise import as_real

_MOST_LINES, _MOST_LABELS = 12, 5


@dataclass
class Rows:
    """The rows of the table that an input indexes."""

    tried: Array
    distances: Array
    """From each to the row that the other model holds."""

    @property
    def open(self) -> Array:
        return np.asarray(~self.tried & (self.distances > 0))

    def as_data(self) -> dict[str, int]:
        return {"rows": self.tried.size, "tried": int(self.tried.sum()), "unchecked": int(self.open.sum())}

    def __str__(self) -> str:
        tried, unchecked = int(self.tried.sum()), int(self.open.sum())
        if tried == self.tried.size:
            return f"all {tried} rows of its table"
        rest = f"{unchecked} unchecked" if unchecked else "the others are stored alike in both models"
        return f"{tried} of {self.tried.size} rows of its table; {rest}"


@dataclass
class Coverage:
    trials: list[str] = field(default_factory=list)
    sizes: dict[str, Counter[int]] = field(default_factory=dict)
    """For each dim, how many trials had each size."""
    values: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each input, the lowest and the highest."""
    tables: dict[str, Rows] = field(default_factory=dict)
    branches: dict[str, bool] = field(default_factory=dict)
    """Whether a trial reached each."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The trials that were not judged, and why."""

    def add(self, label: str, feed: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        self.trials.append(label)
        for name, size in sizes.items():
            self.sizes.setdefault(name, Counter())[size] += 1
        for name, array in feed.items():
            if array.size and array.dtype.kind != "U":
                numbers = np.append(as_real(array), self.values.get(name, ()))
                self.values[name] = float(np.fmin.reduce(numbers)), float(np.fmax.reduce(numbers))
            if rows := self.tables.get(name):
                rows.tried[array[(array >= 0) & (array < rows.tried.size)]] = True

    def skip(self, label: str, reason: str, sizes: Mapping[str, int]) -> None:
        """Take back a trial that the source ran, but that was not judged."""
        self.trials.remove(label)
        self.skipped[label] = reason
        for name, size in sizes.items():
            self.sizes[name] -= Counter([size])

    def as_data(self) -> dict[str, Any]:
        return {
            "trials": self.trials,
            "sizes": {name: sorted(sizes) for name, sizes in self.sizes.items()},
            "values": self.values,
            "tables": {name: rows.as_data() for name, rows in self.tables.items()},
            "branches": self.branches,
            "skipped": self.skipped,
        }

    def lines(self) -> list[str]:
        details = [f"{name}: sizes {', '.join(map(str, sorted(sizes)))}" for name, sizes in self.sizes.items()]
        for name, (low, high) in self.values.items():
            details.append(f"{name}: {self.tables.get(name) or f'values from {low:.3g} to {high:.3g}'}")
        if len(details) > _MOST_LINES:
            details[_MOST_LINES - 1 :] = [f"and {len(details) - _MOST_LINES + 1} more inputs and dims"]
        if self.branches:
            details.append(f"branches: {sum(self.branches.values())} of {len(self.branches)}")
        details += [f"not reached: {name}" for name, is_reached in self.branches.items() if not is_reached]
        for reason in dict.fromkeys(self.skipped.values()):
            labels = [label for label, why in self.skipped.items() if why == reason]
            more = f"; and {len(labels) - _MOST_LABELS} more" * (len(labels) > _MOST_LABELS)
            details.append(f"skipped, as {reason}: {'; '.join(labels[:_MOST_LABELS])}{more}")
        count = len(self.trials)
        return [f"covered: {count} trial{'' if count == 1 else 's'}", *(f"  {readable(line)}" for line in details)]
