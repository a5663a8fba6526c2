"""Where a compiled program's time goes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pir import Operation, Program
from pirkit.backend.executable import Executable
from pirkit.backend.inspection import Lineage, Step
from pirkit.backend.loops.ir import Kernel

_FEWEST_RUNS, _MOST_RUNS = 3, 50
_ENOUGH_SECONDS = 1.0


class Profile(NamedTuple):
    steps: dict[Step, float]
    """The median seconds of each in a run. A branch or a loop has none of its own, nor has a step that did not run."""
    seconds: float
    """The median of a whole call whose steps are not timed."""
    runs: int
    threads: int


def profile(prog: Program, feed: Mapping[str, Any], threads: int | None = None) -> Profile:
    """Time each step by itself. Every run starts from the program's state, which stays as it is."""
    copy = prog.clone()
    lineage = Lineage(copy, threads, feed)
    executable = lineage.executable

    def restore_state() -> None:
        for name in prog.updates:
            copy.state[name] = prog.state[name]

    executable(feed)
    whole: list[float] = []
    while len(whole) < _FEWEST_RUNS or (len(whole) < _MOST_RUNS and sum(whole) < _ENOUGH_SECONDS):
        restore_state()
        start = time.perf_counter()
        executable(feed)
        whole.append(time.perf_counter() - start)
    runs = _timed_runs(executable, feed, len(whole), restore_state)
    steps = {
        step: statistics.median(totals)
        for step in lineage.steps
        if (totals := [run[step.work] for run in runs if step.work in run])
    }
    return Profile(steps, statistics.median(whole), len(runs), executable.threads)


def _timed_runs(
    executable: Executable, feed: Mapping[str, Any], runs: int, before_each: Callable[[], None]
) -> list[dict[Kernel | Operation, float]]:
    """For each of some runs after a first one, the seconds that each step took, over all its iterations."""
    before_each()
    executable(feed)
    workspace, totals = executable._idle[-1], []
    try:
        for _ in range(runs):
            before_each()
            workspace.timings = {}
            executable(feed)
            totals.append({step: sum(seconds) for step, seconds in workspace.timings.items()})
    finally:
        workspace.timings = None
    return totals
