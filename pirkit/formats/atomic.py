"""Writing a file so that a kill, a full disk or an error leaves the old one whole."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pirkit.formats.file_errors import PathLike, accessing, as_path


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give the path of an empty draft, which takes the place of `path` if the block ends without an error.

    The draft has the same suffix. A link at `path` is followed, and the old file's permissions are kept.
    """
    target = as_path(path)
    with accessing(target, "write"):
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        is_stream = target.exists() and not target.is_file()
        with (_streamed_to if is_stream else _renamed_to)(target) as draft:
            yield draft


@contextmanager
def _renamed_to(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{path.stem[:40]}.{os.urandom(4).hex()}.draft{path.suffix[:16]}")
    draft.touch(exist_ok=False)
    try:
        _copy_mode(target, draft)  # before the data, which may be private
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could keep the rename and lose the data
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _streamed_to(path: Path) -> Iterator[Path]:
    """A device or a pipe must be written to: a rename would remove it."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, path.name)
        draft.touch()
        yield draft
        with draft.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)


def _copy_mode(source: Path, destination: Path) -> None:
    with suppress(OSError):  # there is no old file, or the file system has no modes
        shutil.copymode(source, destination)
