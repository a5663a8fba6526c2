"""What a process can tell from how it was started, without MPI."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from contextlib import suppress

_RANK_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_HOST_RANK_COUNTS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")


def _count(variables: tuple[str, ...]) -> int | None:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdigit()), None)


def announced_ranks() -> int | None:
    """How many ranks the launcher says that it started."""
    return _count(_RANK_COUNTS)


def has_other_ranks() -> bool:
    if (count := announced_ranks()) is not None:
        return count > 1
    # A launcher that is not known here may have started them; a user who imports mpi4py lets MPI say so.
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1


def ranks_on_host() -> int:
    return _count(_HOST_RANK_COUNTS) or 1


def share_of_cores(usable: int) -> int:
    """This rank's share of the `usable` cores that it may run on: all of them if the launcher bound it to its own."""
    host = usable
    if ranks_on_host() > 1 and hasattr(os, "sched_getaffinity") and len(own := os.sched_getaffinity(0)) == usable:
        with suppress(OSError):
            host = len(own | os.sched_getaffinity(os.getppid()))
    return max(1, min(usable, host // ranks_on_host()))


def uncaught_error() -> BaseException | None:
    """At exit: the error that ended the script."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _end_job_after_error(pid: int) -> None:
    """mpiexec ends a job when a rank is killed. If one just exits before MPI starts, the others wait for it forever."""
    if uncaught_error() and os.getpid() == pid:
        flush_output()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


if (announced_ranks() or 1) > 1:
    atexit.register(_end_job_after_error, os.getpid())
