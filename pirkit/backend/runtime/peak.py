"""The most memory that a plan holds at one time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from pir import Operation, Value, dims
from pir.dims import Dim, Sizes, SymDim
from pirkit.backend.runtime.memory import bytes_of
from pirkit.backend.runtime.runner import HostOp, Runner
from pirkit.backend.runtime.segment import Segment


class LargestSizes(dict[SymDim, int]):
    """Sizes that remember the most that each symbol has been, for a loop binds some anew in each round.

    `on_growth` is given those maxima whenever one rises, before the run allocates anything of that size.
    """

    def __init__(self, sizes: Sizes, seen: Sizes, on_growth: Callable[[Sizes], None]) -> None:
        super().__init__(sizes)
        self.seen, self._on_growth = seen, on_growth
        self._note(sizes)

    def __setitem__(self, symbol: SymDim, size: int) -> None:
        super().__setitem__(symbol, size)
        self._note({symbol: size})

    def _note(self, sizes: Sizes) -> None:
        if grown := {symbol: size for symbol, size in sizes.items() if size > self.seen.get(symbol, -1)}:
            self.seen = self.seen | grown
            self._on_growth(self.seen)


class Peak(NamedTuple):
    """Bytes of each sort of memory. They add up, since none serves as another."""

    arena: int = 0
    """All segments share it."""
    pooled: int = 0
    """The arrays that pass from step to step or are returned."""
    fresh: int = 0
    """What ops on the host allocate for themselves."""
    backups: int = 0
    """What the run has overwritten in the state."""

    def joined(self, other: Peak) -> Peak:
        """The most of each sort."""
        return Peak(*map(max, self, other))


class OverBudget(Exception):
    """A size that depends on data would take a run past its budget."""

    def __init__(self, peak: Peak) -> None:
        self.peak = peak


def planned_peak(runner: Runner, sizes: Sizes, threads: int) -> Peak:
    arena = max((segment.arena_bytes(sizes, threads) for segment in runner.segments()), default=0)
    return _array_peak(runner, dims.evaluator(sizes))._replace(arena=arena)


def _array_peak(runner: Runner, size_of: Callable[[Dim], int]) -> Peak:
    in_pool: dict[Value, int] = {}
    outside: dict[Value, int] = {}
    pooled = fresh = backups = 0
    peak = Peak()
    for step, dead in runner.steps:
        if isinstance(step, Segment):
            backups += sum(size_of(bytes_of(value)) for value in step.saved)
        for value in step.created:
            if not isinstance(step, HostOp) or _is_pooled(step.op, value):
                pooled += in_pool.setdefault(value, size_of(bytes_of(value)))
            else:
                fresh += outside.setdefault(value, size_of(bytes_of(value)))
        inner = _host_peak(step, size_of) if isinstance(step, HostOp) else Peak()
        backups += inner.backups
        peak = peak.joined(Peak(pooled=pooled + inner.pooled, fresh=fresh + inner.fresh))
        pooled -= sum(in_pool.pop(value, 0) for value in dead)
        fresh -= sum(outside.pop(value, 0) for value in dead)
    copies = sum(size_of(bytes_of(value)) for value in runner.copied)
    return peak.joined(Peak(pooled=pooled + copies, backups=backups))


def _is_pooled(op: Operation, result: Value) -> bool:
    if op.name == "scan":  # it stacks its ys by itself
        return op.results.index(result) < op.attributes["carried"]
    return bool(op.regions)


def _host_peak(step: HostOp, size_of: Callable[[Dim], int]) -> Peak:
    """What the op holds while it runs, besides its results."""
    op = step.op
    if op.name == "nonzero":  # NumPy gives the indices first for each axis apart
        return Peak(fresh=size_of(bytes_of(op.result)))
    return functools.reduce(Peak.joined, (_array_peak(region, size_of) for region in step.regions), Peak())
