"""What a compiled program consists of, and where its time goes, for pirkit's own tools."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from pir import Operation, Program, Value
from pir.errors import Location
from pirkit.backend.executable import Executable
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.preparation import lowered_copy


class Timing(NamedTuple):
    """A kernel or an op on the host, with its median seconds in a run."""

    seconds: float
    results: list[Value]
    locations: list[Location]
    """Those of its primitives, each once."""
    primitives: list[str]


def kernels_of(executable: Executable) -> list[Kernel]:
    """The kernels of a run, in order, those of regions included."""
    return [kernel for segment in executable._runner.segments() for kernel in segment.kernels]


def profile(prog: Program, feed: Mapping[str, Any], threads: int | None, runs: int) -> list[Timing]:
    """Time each step by itself, on a copy of the program, whose state stays as it is."""
    executable = Executable(lowered_copy(prog.clone()), threads)
    seconds: dict[Kernel | Operation, list[float]] = defaultdict(list)
    for run in timed_runs(executable, feed, runs):
        for step, total in run.items():
            seconds[step].append(total)
    timings = []
    for step, totals in seconds.items():
        ops, results = (step.ops, step.writes) if isinstance(step, Kernel) else ([step], list(step.results))
        locations = list(dict.fromkeys(op.location for op in ops))
        timings.append(Timing(statistics.median(totals), results, locations, [op.name for op in ops]))
    return timings


def timed_runs(executable: Executable, feed: Mapping[str, Any], runs: int) -> list[dict[Kernel | Operation, float]]:
    """For each of some runs after a first one, the seconds that each step took, over all its iterations."""
    executable(feed)
    workspace, totals = executable._idle[-1], []
    try:
        for _ in range(runs):
            workspace.timings = {}
            executable(feed)
            totals.append({step: sum(seconds) for step, seconds in workspace.timings.items()})
    finally:
        workspace.timings = None
    return totals
