"""Writing sharded state to one file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pir.state import State
from pirkit.distributed import launch

_SAVING = "saving a program that has sharded state"


@contextmanager
def saving_together(state: State, path: Path) -> Iterator[bool]:
    """Whether this process is to write `path`. If not, it must still read each entry whenever the writer does.

    Of the ranks that name one path the first writes it, and all return, or raise, when it has.
    """
    if not launch.has_other_ranks() or not _is_sharded(state):
        yield True
        return
    from pirkit.distributed.job import this_job

    job = this_job()
    with job.lock:
        paths = job.meet(_SAVING, os.path.abspath(path))
        with job.sharing_errors(_SAVING):
            yield paths.index(paths[job.rank]) == job.rank
        job.meet(_SAVING)


def _is_sharded(state: State) -> bool:
    return any(rest is not None and rest.needs_other_ranks for _, rest in map(state.held, state))
