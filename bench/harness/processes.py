"""Starting, pausing and ending worker processes."""

from __future__ import annotations

import compileall
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

ROOT = Path(__file__).parents[2]


def compile_bytecode() -> None:
    """As pip did for the peers. Under PYTHONDONTWRITEBYTECODE each timed process would compile pirkit's source anew."""
    for package in ("pir", "prim_rules", "passes", "pirkit"):
        compileall.compile_dir(ROOT / package, quiet=1)


class WorkerError(Exception):
    """A library could not run a case."""


class Worker:
    """A process that is stopped between requests, so that its idle threads cannot spin while another is timed."""

    def __init__(self, log: IO[str]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="pirkit-bench-", ignore_cleanup_errors=True)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "bench.harness.worker", str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | {"BENCH_SCRATCH": self._scratch.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # a signal to the group reaches the library's own children too
            )

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def send(self, *request: str) -> None:
        self._signal(signal.SIGCONT)
        with suppress(ConnectionError):  # `receive` reports it
            self._connection.send(request)

    def receive(self) -> Any:
        try:
            failure, reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"the process ended with status {self._process.wait()}") from None
        self._signal(signal.SIGSTOP)
        if failure:
            raise WorkerError(failure)
        return reply

    def ask(self, *request: str) -> Any:
        self.send(*request)
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._scratch.cleanup()

    def _signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def scratch_folder() -> Path:
    """Inside a worker: an empty folder that is removed when the worker ends."""
    return Path(os.environ["BENCH_SCRATCH"])
