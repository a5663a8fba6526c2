"""The tables whose rows an input selects. Each is compared with its twin, and trials go to the rows that differ."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pir.dtypes import Array
from pirkit.check.coverage import Rows
from pirkit.check.hints import Hints
from pirkit.check.model import Model
from pirkit.check.noise import as_real

_BLOCK = 1 << 20


def tables_of(source: Model, other: Model, hints: Hints) -> Iterator[tuple[str, Rows]]:
    for name, weights in hints.tables.items():
        extents = hints.indexed.get(name, set())
        if name in source.inputs and extents and all(isinstance(extent, int) and extent for extent in extents):
            count = min(map(int, extents))
            tables = (source.program().state[weight] for weight in dict.fromkeys(weights))
            distances = [_distances(table, other, count) for table in tables]
            yield name, Rows(np.zeros(count, bool), np.max(distances, axis=0))


def _distances(table: Array, other: Model, count: int) -> Array:
    """How far each row is from that of the nearest weight in the other model; inf if there is none."""
    twins = [*other.weights_like(table), *(twin.T for twin in other.weights_like(table.T) if table.ndim == 2)]
    if not twins or len(table) < count or not table.size:
        return np.full(count, np.inf)
    step = max(1, _BLOCK * len(table) // table.size)
    candidates = (
        np.concatenate([_apart(table[at : at + step], twin[at : at + step]) for at in range(0, len(table), step)])
        for twin in twins
    )
    return min(candidates, key=np.median)[:count]


def _apart(a: Array, b: Array) -> Array:
    is_unlike = (a != b).reshape(len(a), -1).any(1)
    distances = np.zeros(len(a))
    if is_unlike.any():
        with np.errstate(all="ignore"):
            gaps = np.abs(as_real(a[is_unlike]) - as_real(b[is_unlike])).reshape(is_unlike.sum(), -1).max(1)
        distances[is_unlike] = np.where(gaps > 0, gaps, np.inf)
    return distances
