"""Locks on files, which the system releases when their holder dies."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextmanager
def holding(path: Path, mode: int = 0o666) -> Iterator[None]:
    """Create `path` if need be, wait until nobody else holds it, and remove it at the end."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), mode)
        except PermissionError:
            if not path.exists():
                raise
            descriptor = os.open(path, os.O_RDONLY)  # another user's
        with open(descriptor, "rb", buffering=0) as file:
            if not _lock(descriptor, wait=True):
                file.close()  # there are no locks here, and Windows renames no open file
            elif not _is_at(descriptor, path):
                continue  # whoever held it has removed it
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
                if not file.closed:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork has copied it
            return


def remove_if_abandoned(path: Path) -> None:
    """Remove a file that `holding` made, if its holder was killed."""
    with suppress(OSError), path.open("rb+") as file:
        if _lock(file.fileno(), wait=False):
            path.unlink()


def _lock(descriptor: int, wait: bool) -> bool:
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
