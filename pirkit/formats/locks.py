"""Locks on files, which the system releases when their holder dies."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from pirkit import system


@contextmanager
def holding(path: Path, mode: int = 0o666, is_draft: bool = False) -> Iterator[None]:
    """Create `path` if need be, wait until nobody else holds it, and remove it at the end. A draft may be renamed."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | system.NO_FOLLOW, mode)
        except PermissionError:
            if not path.exists():
                raise
            descriptor = os.open(path, os.O_RDONLY)  # another user's
        with open(descriptor, "rb", buffering=0) as file:
            if (is_draft and not system.MOVES_OPEN_FILES) or not system.lock(descriptor, wait=True):
                file.close()
            elif not _is_at(descriptor, path):
                continue  # whoever held it has removed it
            try:
                yield
            finally:
                _release(file, path)
            return


def remove_if_abandoned(path: Path) -> None:
    """Remove a file that `holding` made, if its holder was killed."""
    if not system.MOVES_OPEN_FILES:
        return  # a draft is not held there, so a living one looks the same
    with suppress(OSError), path.open("rb+") as file:
        if system.lock(file.fileno(), wait=False):
            path.unlink()


def _release(file: FileIO, path: Path) -> None:
    """The next holder's file must stay. So remove it first, or last where no open file can be removed."""
    if system.MOVES_OPEN_FILES:
        _remove(path)
    if not file.closed:
        system.unlock(file.fileno())
        file.close()
    if not system.MOVES_OPEN_FILES:
        _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
