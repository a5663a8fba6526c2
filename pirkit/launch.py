"""What a process can tell from how it was started, without MPI."""

from __future__ import annotations

import atexit
import os
import signal
import stat
import sys
from contextlib import suppress
from typing import Any

from passes.sharding.mesh import ProcessMesh
from pir.errors import ArgumentError
from pirkit.system import allowed_cores

EXIT_NOTICE = "pirkit-rank-exited"
"""The name under which a rank that exits tells MPI's name service its number."""

_RANK_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_OTHER_PROCESS_COUNTS = ("SLURM_STEP_NUM_TASKS", "MV2_COMM_WORLD_SIZE", "WORLD_SIZE")  # srun, mpirun_rsh, torchrun
_OTHER_RANKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")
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
    return (mpi := _running_mpi()) is not None and mpi.COMM_WORLD.size > 1


def check_alone() -> None:
    """For a process that is about to take its shard for the whole: the others would never hear of it."""
    if announced_ranks() is not None:
        return
    if (count := _count(_OTHER_PROCESS_COUNTS)) is not None:
        is_one_of_several = count > 1
    else:
        is_one_of_several = _running_mpi() is None and _count(_OTHER_RANKS) is not None
    if is_one_of_several:
        raise ArgumentError(
            "compile: local=True, and a launcher has started this process, but MPI knows of no other rank; start it "
            "with mpiexec, or under an MPI launcher such as srun import mpi4py.MPI first. To run the whole program "
            "in each process, leave local out"
        )


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def is_cut_off() -> bool:
    """Whether the descriptor through which MPI would reach the launcher was not inherited."""
    descriptor = _count(("PMI_FD",))
    try:
        return descriptor is not None and not stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except OSError:
        return True


def check_mesh(mesh: ProcessMesh, started: int) -> None:
    count = len(mesh.process_ids)
    if count != started:
        script = "script.py" if sys.argv[0] in ("", "-", "-c") else sys.argv[0]
        raise ArgumentError(
            f"{mesh} has {count} rank{'s' * (count != 1)}, but the job has {started}; launch with "
            f"`mpiexec -n {count} python {script}`, or with plain `python` for one process, "
            "or pass another mesh to pk.compile"
        )
    if max(mesh.process_ids) >= count:
        raise ArgumentError(f"{mesh} must hold the ranks 0 to {count - 1}, which `mpiexec -n {count}` starts")


def ranks_on_host() -> int:
    return _count(_HOST_RANK_COUNTS) or 1


def share_of_cores(usable: int) -> int:
    """This rank's share of the `usable` cores that it may run on: all of them if the launcher bound it to its own."""
    host = usable
    if ranks_on_host() > 1 and len(own := allowed_cores()) == usable:
        with suppress(OSError):
            host = len(own | allowed_cores(os.getppid()))
    return max(1, min(usable, host // ranks_on_host()))


def uncaught_error() -> BaseException | None:
    """At exit: the error that ended the script."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _at_exit(pid: int) -> None:
    """The other ranks may be waiting for this one to compile its first sharded program."""
    if os.getpid() != pid:
        return
    if uncaught_error():  # mpiexec ends a job when a rank is killed, but not when one exits
        flush_output()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    if has_name_service() and (mpi := _running_mpi()):
        # Unlike a message or a collective, this disturbs no rank that has no sharded program.
        with suppress(mpi.Exception):  # another rank was first
            mpi.Publish_name(EXIT_NOTICE, str(mpi.COMM_WORLD.rank))


def has_name_service() -> bool:
    """Whether the launcher is MPICH's or Open MPI's, which keep published names for the job."""
    return _count(_HOST_RANK_COUNTS) is not None


if (announced_ranks() or 1) > 1 and not is_cut_off():
    atexit.register(_at_exit, os.getpid())
