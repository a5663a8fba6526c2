"""The process in which one library is measured. It answers requests from `processes.Worker`."""

from __future__ import annotations

import gc
import re
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from bench.harness.case import Call, cases_of

_WARM_UP_CALLS = 3
_ROUND_SECONDS = 0.04
_LONG_CALL_SECONDS = 0.1


class Session:
    """Each public method is a request."""

    _call: Call
    _call_seconds: float

    def fetch(self, module: str, name: str) -> None:
        if fetch := cases_of(module)[name].fetch:
            fetch()

    def warm_up(self, module: str, name: str, library: str) -> list[np.ndarray]:
        """Set a case up for `time_calls`, and return the arrays to compare."""
        self._call = list  # let go of the last case
        gc.collect()
        case = cases_of(module)[name]
        self._call = case.setups[library]()
        for _ in range(_WARM_UP_CALLS):
            start = time.perf_counter()
            results = self._call()
            self._call_seconds = time.perf_counter() - start
        return [np.asarray(array) for array in case.digest(results)]

    def time_calls(self) -> float:
        """The seconds that a call takes in one round."""
        call = self._call
        if self._call_seconds < _LONG_CALL_SECONDS:
            call()  # wakes the threads, and takes the CPU's caches back from the other libraries
        count = max(1, round(_ROUND_SECONDS / self._call_seconds))
        start = time.perf_counter()
        for _ in range(count):
            call()
        self._call_seconds = (time.perf_counter() - start) / count
        return self._call_seconds

    def measure_once(self, module: str, name: str, library: str) -> tuple[float, list[np.ndarray]]:
        """The time or the memory of this process's first call, and the arrays to compare."""
        case = cases_of(module)[name]
        call = case.setups[library]()
        baseline = process_memory("VmRSS") if case.measure == "peak memory" else None
        start = time.perf_counter()
        results = call()
        figure = time.perf_counter() - start if baseline is None else process_memory("VmHWM") - baseline
        return figure, [np.asarray(array) for array in case.digest(results)]


def process_memory(field: str) -> int:
    """Bytes, from Linux's status file. getrusage would count the peak of the parent process too."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def serve(connection: Connection) -> None:
    session = Session()
    while True:
        try:
            request, *arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((None, getattr(session, request)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send((f"{type(error).__name__}: {error}".splitlines()[0], None))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
