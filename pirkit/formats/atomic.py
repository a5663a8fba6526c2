"""Writing a file so that a kill, a full disk or an error leaves the old one whole."""

from __future__ import annotations

import errno
import functools
import glob
import operator
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pirkit.formats.file_errors import PathLike, accessing, as_path
from pirkit.formats.locks import holding, remove_if_abandoned
from pirkit.system import copy_owner, flush_to_disk


@contextmanager
def replacing(path: PathLike, like: Sequence[Path] = ()) -> Iterator[Path]:
    """Give the path of an empty draft, which takes the place of `path` if the block ends without an error.

    The draft has the same suffix. A link at `path` is followed, and the old file's owner and permissions are kept.
    For one of several files that belong together, `like` names the main file and then others: it gets the permissions
    that they all have, and its draft counts as the main file's.
    """
    target = as_path(path)
    with accessing(target, "write"):
        check_writable(target)
        with _streamed_to(target) if is_stream(target) else _renamed_to(target, like or [target]) as draft:
            yield draft


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def hidden_prefix(file: Path) -> str:
    """How the names of a file's drafts and of its lock begin. It is short, as the file's own name may not be."""
    return f".{file.stem[:40]}.{zlib.crc32(os.fsencode(file.name)):08x}"


@contextmanager
def _renamed_to(path: Path, like: Sequence[Path]) -> Iterator[Path]:
    target, prefix = Path(os.path.realpath(path)), hidden_prefix(Path(os.path.realpath(like[0])))
    for left in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.draft*"):
        remove_if_abandoned(left)
    draft = target.with_name(f"{prefix}{os.urandom(4).hex()}.draft{path.suffix[:16]}")
    old = _statuses(like)
    with holding(draft, 0o600 if old else 0o666, is_draft=True):  # the data may be private
        yield draft
        with draft.open("rb+") as file:
            if old:
                _copy_permissions(old, draft)
            flush_to_disk(file.fileno())  # or a power cut could keep the rename and lose the data
        os.replace(draft, target)


@contextmanager
def _streamed_to(path: Path) -> Iterator[Path]:
    """A device or a pipe must be written to: a rename would remove it."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, path.name)
        draft.touch()
        yield draft
        with draft.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)


def _statuses(paths: Sequence[Path]) -> list[os.stat_result]:
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(path.stat())
    return found


def _copy_permissions(old: Sequence[os.stat_result], draft: Path) -> None:
    """As far as this user may, and the file system has them."""
    copy_owner(old[0], draft)
    with suppress(OSError):
        draft.chmod(functools.reduce(operator.and_, (stat.S_IMODE(status.st_mode) for status in old)))
