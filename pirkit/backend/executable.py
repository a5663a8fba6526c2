"""A compiled program: checking a call's arrays, reading and updating the state, and running the plan."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from pir import Program
from pir.collector import collector_paused
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.primitives.printing import muted
from pirkit.backend import progress
from pirkit.backend.loops.printer import kernel_text
from pirkit.backend.native import DRIVER_SOURCES, MAX_THREADS, host_cpu, load_kernels
from pirkit.backend.pickling import Recompilable
from pirkit.backend.plan_cache import cached_plan
from pirkit.backend.planning import planned
from pirkit.backend.runtime.inputs import Inputs
from pirkit.backend.runtime.memory import ArrayPool, Workspace
from pirkit.backend.runtime.peak import LargestSizes, OverBudget, Peak, planned_peak
from pirkit.backend.runtime.runner import Values
from pirkit.backend.runtime.weights import Weights
from pirkit.launch import share_of_cores
from pirkit.system import default_threads


@cache
def _default_threads() -> int:
    return share_of_cores(default_threads())


class Executable(Recompilable):
    """Call it with a mapping of input arrays; it returns a dict of output arrays. Threads may call it at once.

    `lowered` is a result of `lowered_copy`. Kernels are compiled at the first call. With a `budget`, a run raises
    OverBudget as soon as the sizes that it finds in its data would exceed it.
    """

    def __init__(
        self, lowered: Program, threads: int | None = None, budget: float | None = None, *, plans_anew: bool = False
    ) -> None:
        self.threads = _checked_threads(threads)
        with collector_paused():
            plan = (planned if plans_anew else cached_plan)(lowered, host_cpu())
        self._state, self._key, self._runner, state = lowered.state, plan.key, plan.runner, plan.state
        self._inputs = Inputs(plan.inputs)
        self._outputs, self._updates = list(lowered.outputs), list(lowered.updates)
        self._weights = Weights(self._state, state, set(self._updates), plan.preludes)
        self._changing = [(state[name], name, state[name] in self._runner.overwritten) for name in self._updates]
        self._unknown_sizes = dict.fromkeys(plan.unknown_sizes, 0)
        self._budget = budget if self._unknown_sizes else None
        self._fitting_sizes = self._unknown_sizes
        self._takes_turns = bool(self._updates or self._key)
        self._idle: list[Workspace] = []
        self.spare_bytes: int | None = None
        """If set, a run holds at most this much more than it plans to."""
        self._is_linked = False

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        values, sizes = self._inputs.bind(feed)
        if self._budget is not None:
            sizes = LargestSizes(sizes, self._fitting_sizes, self._admit)
        idle = self._idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(self.threads, ArrayPool())
        try:
            workspace.pool.begin_run(self.spare_bytes)
            if self._takes_turns:
                results = self._run_and_update(values, sizes, workspace)
            else:
                results = self._run(values, sizes, workspace)
        finally:
            idle.append(workspace)
        return dict(zip(self._outputs, results, strict=False))

    def source(self) -> str:
        """The generated kernels of a run, each after its loop IR. Their text may change between releases."""
        listed: dict[str, str] = {}
        for segment in self._runner.segments():
            for kernel, generated in zip(segment.kernels, segment.generated, strict=True):
                if generated.text not in listed:
                    listed[generated.text] = "".join(f"# {line}\n" for line in kernel_text(kernel).splitlines())
        return "\n\n".join(comment + text for text, comment in listed.items())

    def peak_bytes(self, feed: Mapping[str, Any]) -> int:
        """The most memory that a run on `feed` plans to hold, besides its inputs, the state and packed weights.

        If some sizes depend on data, it finds them by a run that leaves the state as it is.
        """
        return sum(self.planned(feed))

    def release_memory(self) -> None:
        """Let go of what earlier runs worked in."""
        self._idle, self._fitting_sizes = [], self._unknown_sizes

    def planned(self, feed: Mapping[str, Any]) -> Peak:
        """If it is over the budget, it may be only the part that was known by then."""
        values, sizes = self._inputs.bind(feed)
        if self._unknown_sizes:
            with self._state.lock:
                values |= {value: self._state.peek(name).copy() for value, name, _ in self._changing if value.users}
                values |= {self._key: self._state.random_key()} if self._key else {}
            workspace = Workspace(self.threads, ArrayPool())
            workspace.pool.begin_run(spare_bytes=0)
            try:
                largest = LargestSizes(sizes, self._unknown_sizes, self._check_budget)
                with muted():
                    self._run(values, largest, workspace)
            except OverBudget as error:
                return error.peak
            sizes = largest.seen
        return planned_peak(self._runner, sizes, self.threads)

    def _check_budget(self, sizes: Sizes) -> None:
        if self._budget is not None and sum(peak := planned_peak(self._runner, sizes, self.threads)) > self._budget:
            raise OverBudget(peak)

    def _admit(self, sizes: Sizes) -> None:
        """The sizes are the largest of all runs so far, since their memory is still held."""
        self._check_budget(sizes)
        self._fitting_sizes = sizes

    def _run(self, values: Values, sizes: Sizes, workspace: Workspace) -> list[Array]:
        version, weights = self._weights.current
        if version != self._state.version:
            self._link()
            weights = self._weights.refreshed(self.threads)
        values.update(weights)
        return self._runner.run(values, sizes, workspace)

    def _run_and_update(self, values: Values, sizes: Sizes, workspace: Workspace) -> list[Array]:
        state = self._state
        with state.lock:
            for value, name, is_overwritten in self._changing:
                if is_overwritten or value.users:
                    values[value] = state.writable(name) if is_overwritten else state.peek(name)
            if self._key:
                values[self._key] = state.random_key()
            try:
                workspace.undo = state.undo
                results = self._run(values, sizes, workspace)
                updates = dict(zip(self._updates, results[len(self._outputs) :], strict=True))
                state.commit(updates, advance_random=self._key is not None)
            except BaseException:
                state.roll_back()
                raise
            finally:
                workspace.undo = []
            self._weights.current = state.version, self._weights.current[1]  # the run changed none of them
        return results

    def _link(self) -> None:
        if self._is_linked:
            return
        segments = [
            segment for runner in (*self._weights.runners.values(), self._runner) for segment in runner.segments()
        ]
        sources = [*DRIVER_SOURCES, *dict.fromkeys(source for segment in segments for source in segment.sources)]
        cores = min(self.threads, _default_threads())
        addresses = dict(zip(sources, load_kernels(sources, progress.listener.get(), cores), strict=True))
        for segment in segments:
            segment.link(addresses)
        self._is_linked = True


def _checked_threads(threads: Any) -> int:
    if threads is None:
        return _default_threads()
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise ArgumentError(f"threads must be None or a whole number from 1 to {MAX_THREADS}, but is {threads!r}")
    return int(threads)
