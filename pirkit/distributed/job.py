"""The ranks of the job, and what keeps one from waiting for another forever.

Whatever the ranks do together starts with a meeting, where each says what it is about to do, or that it has failed or
is exiting. If they differ, every rank raises. Between meetings an error cannot be passed on, so it aborts the job.
"""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from passes.sharding.mesh import Over, ProcessMesh, Seat
from pir.errors import PirError, UnsupportedError
from pirkit import launch
from pirkit.backend.runtime.memory import ArrayPool
from pirkit.distributed.groups import Group, wait
from pirkit.distributed.watchman import watching
from pirkit.system import default_threads, lists_processes

_EXITING = "exiting"
_NOTE_BYTES = 512
_MEETING_PATIENCE, _COLLECTIVE_PATIENCE = 0.02, 1.0
_FORWARDING_SECONDS = 0.3
_SECONDS_BETWEEN_LOOKUPS = 0.25


class RankError(PirError, RuntimeError):
    """Another rank has failed or has exited, or the ranks disagree."""


class _Note(NamedTuple):
    activity: str
    content: Any
    failure: str | None = None


class Job:
    def __init__(self) -> None:
        self._mpi = _started_mpi()
        self._world = self._joined_world()
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        self.lock = threading.RLock()
        """Held from a meeting to the end of what follows it."""
        self._groups: dict[tuple[ProcessMesh, Over], Group] = {}
        self._pool = ArrayPool()
        self._ending: str | None = None
        self._pid = os.getpid()
        self._is_crowded = launch.ranks_on_host() > max(default_threads(), os.cpu_count() or 1)
        atexit.register(self._leave)
        # MPI drops this attribute first if the user finalises it.
        self._mpi.COMM_SELF.Set_attr(self._mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)

    def seat(self, mesh: ProcessMesh) -> Seat:
        launch.check_mesh(mesh, self.size)
        return Seat(mesh, self.rank)

    def group(self, seat: Seat, over: Over) -> Group:
        """Every rank must ask for its group the first time."""
        if (seat.mesh, over) not in self._groups:
            wait([self._world.Ibarrier()], self._patience(_MEETING_PATIENCE))  # Split would spin until all are here
            comm = self._world.Split(seat.group_number(over), seat.position(over))
            self._groups[seat.mesh, over] = Group(comm, self._patience(_COLLECTIVE_PATIENCE), self._pool)
        return self._groups[seat.mesh, over]

    def meet(self, activity: str, content: Any = None) -> list[Any]:
        """Each rank's `content`, once all are known to be at the same `activity`, such as "saving the program"."""
        notes = self._exchange(_Note(activity, content))
        self._pool.begin_run()
        for rank, note in enumerate(notes):
            if note.failure is not None:
                raise RankError(f"rank {rank} failed while {note.activity}: {note.failure}")
        for rank, note in enumerate(notes):
            if note.activity != activity:
                raise RankError(
                    f"rank {self.rank} is {activity}, but rank {rank} is {note.activity}; every rank must compile "
                    "and run a sharded program, and read or save its sharded state, in the same order"
                )
        return [note.content for note in notes]

    @contextmanager
    def sharing_errors(self, activity: str) -> Iterator[None]:
        """For work that a meeting follows: an error in it is raised on the other ranks too."""
        try:
            yield
        except RankError:
            raise  # they have raised their own
        except Exception as error:
            if self._ending is None:
                self._exchange(_Note(activity, None, f"{type(error).__name__}: {error}"))
            raise

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """For work between meetings, in which the other ranks may be inside a collective."""
        try:
            yield
        except BaseException:
            print(f"rank {self.rank} failed, which ends the job:\n{traceback.format_exc()}", file=sys.stderr, end="")
            self._abort()

    def _joined_world(self) -> Any:
        """A communicator apart from the user's own. A rank that exits instead of joining it leaves a notice."""
        world, request = self._mpi.COMM_WORLD.Idup()
        while not wait([request], _MEETING_PATIENCE, _SECONDS_BETWEEN_LOOKUPS):
            if (gone := self._exit_notice()) is not None:
                sys.stderr.write(
                    f"the job is over, since rank {gone} exited before compiling the sharded program; "
                    "every rank must compile it\n"
                )
                self._abort()
        return world

    def _exit_notice(self) -> str | None:
        with suppress(self._mpi.Exception):
            return self._mpi.Lookup_name(launch.EXIT_NOTICE) if launch.has_name_service() else None
        return None

    def _exchange(self, note: _Note) -> list[_Note]:
        if os.getpid() != self._pid:
            raise RankError("a forked process is no rank, so it cannot run a sharded program or read its state")
        with self.lock:
            if self._ending is not None:
                raise RankError(self._ending)
            with self.aborting_on_error():
                notes = [_Note(*pickle.loads(data)) for data in self._gathered(pickle.dumps(tuple(note)))]
            if gone := [rank for rank, each in enumerate(notes) if each.activity == _EXITING]:
                self._ending = f"the job is over, since rank {gone[0]} has exited"
            return notes

    def _gathered(self, data: bytes, room: int = _NOTE_BYTES) -> list[bytes]:
        """One round if every rank's data fits the room, else two."""
        message = (len(data).to_bytes(8, "little") + data[:room]).ljust(8 + room, b"\0")
        rows = np.empty((self.size, len(message)), np.uint8)
        wait([self._world.Iallgather(message, rows)], self._patience(_MEETING_PATIENCE))
        longest = int(rows[:, :8].view("<u8").max())
        return [row[8:].tobytes() for row in rows] if longest <= room else self._gathered(data, longest)

    def _patience(self, seconds: float) -> float:
        return 0 if self._is_crowded else seconds

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        if launch.uncaught_error():
            self._abort()
        if self._ending is None:
            self._exchange(_Note(_EXITING, None))

    def _abort(self) -> NoReturn:
        launch.flush_output()
        time.sleep(_FORWARDING_SECONDS)  # or mpiexec may end the job before it has passed the error on
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)


@functools.cache
def this_job() -> Job:
    """Every rank must call it; the first call starts MPI."""
    return Job()


def _started_mpi() -> Any:
    if "mpi4py.MPI" not in sys.modules and launch.is_cut_off():
        raise UnsupportedError(
            "this process has a rank's environment but not its connection to mpiexec, as a rank's subprocess does; "
            "let mpiexec start it directly, or remove PMI_SIZE from its environment to run the whole program in it"
        )
    try:
        with watching(launch.ranks_on_host() if lists_processes() else 1):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(f"running on several ranks needs MPI: pip install 'pirkit[mpi]' ({error})") from None
    if MPI.Is_finalized():
        raise RankError("MPI has been finalised, so no sharded program can be compiled")
    if not MPI.Is_initialized():
        raise RankError("mpi4py.rc.initialize is off, so call MPI.Init before compiling a sharded program")
    if launch.announced_ranks() not in (None, MPI.COMM_WORLD.size):
        raise UnsupportedError(
            f"the launcher started {launch.announced_ranks()} ranks, but MPI sees {MPI.COMM_WORLD.size}; "
            "use the mpiexec that belongs to mpi4py's MPI library"
        )
    return MPI
