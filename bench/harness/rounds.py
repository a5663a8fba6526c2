"""Measuring a case: the libraries take turns, round after round, so that a noisy moment hits them alike."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np

from bench.harness.case import OURS, Case
from bench.harness.processes import Worker, WorkerError
from bench.harness.results import Result

_PATIENCE_SECONDS = 12
"""A library that has spent this long on a case's rounds sits out the rest."""


class Referee(ExitStack):
    """Keeps one worker for each library, until its `with` block ends."""

    def __init__(self, rounds: int, log: IO[str]) -> None:
        super().__init__()
        self._rounds, self._log = rounds, log
        self._workers: dict[str, Worker] = {}
        self._fetched: set[Callable[[], Any] | None] = {None}

    def measure(self, module: str, case: Case, libraries: Sequence[str]) -> Result:
        result = Result(case.name, case.group, "bytes" if case.measure == "peak memory" else "seconds", case.must_reach)
        if case.fetch not in self._fetched:
            with _recording_failure(result, "fetching the model"), Worker(self._log) as worker:
                worker.ask("fetch", module, case.name)
                self._fetched.add(case.fetch)
        if not result.failures:
            method = self._in_warm_processes if case.measure == "steady time" else self._in_new_processes
            compare_outputs(method(module, case, libraries, result), case.tolerance, result, case.norm)
        result.samples = {name: samples for name, samples in result.samples.items() if name not in result.failures}
        return result

    def _in_warm_processes(self, module: str, case: Case, libraries: Sequence[str], result: Result) -> dict[str, Any]:
        for library in libraries:  # all compile at once, which is not timed
            if library not in self._workers or not self._workers[library].alive:
                self._workers[library] = self.enter_context(Worker(self._log))
            self._workers[library].send("warm_up", module, case.name, library)
        outputs = {}
        for library in libraries:
            with _recording_failure(result, library):
                outputs[library] = self._workers[library].receive()
        self._take_turns(libraries, lambda library: self._workers[library].ask("time_calls"), result)
        return outputs

    def _in_new_processes(self, module: str, case: Case, libraries: Sequence[str], result: Result) -> dict[str, Any]:
        outputs = {}

        def sample(library: str) -> float:
            with Worker(self._log) as worker:
                figure, outputs[library] = worker.ask("measure_once", module, case.name, library)
            return figure

        for library in libraries if case.primed else ():
            with _recording_failure(result, library):
                sample(library)
        self._take_turns(libraries, sample, result)
        return outputs

    def _take_turns(self, libraries: Sequence[str], sample: Callable[[str], float], result: Result) -> None:
        spent: Counter[str] = Counter()
        for round_number in range(self._rounds):
            first = round_number % len(libraries)
            for library in (*libraries[first:], *libraries[:first]):
                if library not in result.failures and spent[library] < _PATIENCE_SECONDS:
                    start = time.perf_counter()
                    with _recording_failure(result, library):
                        result.samples.setdefault(library, []).append(sample(library))
                    spent[library] += time.perf_counter() - start


@contextmanager
def _recording_failure(result: Result, who: str) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        result.failures[who] = str(error)


def compare_outputs(
    outputs: dict[str, list[np.ndarray]], tolerance: float, result: Result, norm: str = "largest"
) -> None:
    judge = next((library for library in outputs if library != OURS), None)
    for library in outputs.keys() - {judge} if judge else ():
        share = result.differences[library] = difference(outputs[library], outputs[judge], norm)
        if not share <= tolerance:
            result.failures[library] = f"its outputs differ from {judge}'s by {share:.1e}, over {tolerance:.0e}"


def difference(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], norm: str = "largest") -> float:
    """The largest difference, as a share of its array's scale. A NaN anywhere makes it NaN."""
    if [array.shape for array in found] != [array.shape for array in expected]:
        return float("inf")
    size = (lambda x: np.abs(x).max()) if norm == "largest" else np.linalg.norm
    shares = [size(a - b) / (size(b) or 1) for a, b in zip(found, expected, strict=True)]
    return float(np.max(shares))
