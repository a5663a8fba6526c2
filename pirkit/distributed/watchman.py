"""Ends a job in which a rank is gone before MPI has started, which mpiexec would leave waiting forever.

Starting MPI holds the interpreter's lock, so this file is run as a process of its own, and imports none of pirkit.
It counts the ranks of its own host, on Linux.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# The names of the ranks' parent. Under other libraries a process called mpiexec is further up, with other children.
_OPEN_MPI = {"prterun", "prte", "prted", "orterun", "orted", "mpiexec", "mpirun"}
_LAUNCHERS = _OPEN_MPI if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ else {"hydra_pmi_proxy"}
_SECONDS_BETWEEN_COUNTS = 0.5


class _Process(NamedTuple):
    name: str
    parent: int


@contextmanager
def watching(ranks_on_host: int) -> Iterator[None]:
    """For a wait that only ends once every rank has come."""
    if ranks_on_host == 1:
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(ranks_on_host)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchman:
        try:
            yield
        finally:
            watchman.kill()


def _watch(rank_pid: int, expected: int) -> None:
    # The pipe closes if the rank dies.
    while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_COUNTS)[0]:
        processes, launcher = _living_processes(), rank_pid
        while launcher in processes and processes[launcher].name not in _LAUNCHERS:
            launcher = processes[launcher].parent
        if launcher not in processes:
            return
        if gone := max(0, expected - sum(each.parent == launcher for each in processes.values())):
            sys.stderr.write(
                f"the job is over, since {gone} of the {expected} ranks on this host exited "
                "before compiling the sharded program; every rank must compile it\n"
            )
            select.select([sys.stdin], [], [], _SECONDS_BETWEEN_COUNTS)  # lets mpiexec pass that on
            if os.getppid() == rank_pid:
                os.kill(rank_pid, signal.SIGKILL)  # mpiexec then ends the others
            return


def _living_processes() -> dict[int, _Process]:
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            head, _, tail = (path / "stat").read_text(errors="replace").rpartition(")")
            state, parent, *_ = tail.split()
            if state != "Z":
                found[int(path.name)] = _Process(head.partition("(")[2], int(parent))
    return found


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
