"""The most memory that a plan holds at one time."""

from __future__ import annotations

from pir import Value, dims
from pir.dims import Sizes, SymDim
from pirkit.backend.runtime.runner import HostOp, Runner
from pirkit.backend.runtime.segment import Segment


class LargestSizes(dict[SymDim, int]):
    """Sizes that remember the most that each symbol has been, for a loop binds some anew in each round."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.seen = dict(sizes)

    def __setitem__(self, symbol: SymDim, size: int) -> None:
        super().__setitem__(symbol, size)
        self.seen[symbol] = max(size, self.seen.get(symbol, 0))


def planned_peak(runner: Runner, sizes: Sizes, threads: int) -> int:
    """The arena, which all segments share, and the arrays that pass from step to step or are returned."""
    arena = max((segment.bind(sizes, threads).arena_bytes for segment in runner.segments()), default=0)
    return arena + _array_peak(runner, sizes)


def _array_peak(runner: Runner, sizes: Sizes) -> int:
    size_of = dims.evaluator(sizes)
    held: dict[Value, int] = {}
    total = peak = 0
    for step, dead in runner.steps:
        for value in step.created if isinstance(step, Segment | HostOp) else ():
            held[value] = size_of(value.type.size) * value.dtype.itemsize
            total += held[value]
        regions = step.regions if isinstance(step, HostOp) else []
        peak = max(peak, total + max((_array_peak(region, sizes) for region in regions), default=0))
        total -= sum(held.pop(value, 0) for value in dead)
    return peak
