"""Ends a job in which a rank is gone before MPI has started, which mpiexec would leave waiting forever.

Starting MPI holds the interpreter's lock, so this file is run as a process of its own, and imports none of pirkit.
It counts the ranks of its own host, where the system lists its processes.
"""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# The names of the ranks' parent. Under other libraries a process called mpiexec is further up, with other children.
_OPEN_MPI = {"prterun", "prte", "prted", "orterun", "orted", "mpiexec", "mpirun"}
_LAUNCHERS = _OPEN_MPI if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ else {"hydra_pmi_proxy"}
_SECONDS_BETWEEN_COUNTS = 0.5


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


def _watch(rank_pid: int, expected: int, system: Any) -> None:
    is_over = threading.Event()
    threading.Thread(target=_set_at_end_of_input, args=[is_over], daemon=True).start()
    while not is_over.wait(_SECONDS_BETWEEN_COUNTS):
        processes, launcher = system.living_processes(), rank_pid
        while launcher in processes and processes[launcher].name not in _LAUNCHERS:
            launcher = processes[launcher].parent
        if launcher not in processes:
            return
        if gone := max(0, expected - sum(each.parent == launcher for each in processes.values())):
            sys.stderr.write(
                f"the job is over, since {gone} of the {expected} ranks on this host exited "
                "before compiling the sharded program; every rank must compile it\n"
            )
            is_over.wait(_SECONDS_BETWEEN_COUNTS)  # lets mpiexec pass that on
            if os.getppid() == rank_pid:
                system.kill(rank_pid)  # mpiexec then ends the others
            return


def _set_at_end_of_input(event: threading.Event) -> None:
    """The pipe closes if the rank dies."""
    os.read(sys.stdin.fileno(), 1)
    event.set()


if __name__ == "__main__":
    _system = runpy.run_path(str(Path(__file__).parents[1] / "system.py"))  # an import would load all of pirkit
    _watch(int(sys.argv[1]), int(sys.argv[2]), SimpleNamespace(**_system))
