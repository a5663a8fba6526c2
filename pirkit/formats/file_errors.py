"""What goes wrong with a file, as PirErrors that name it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pir.errors import ArgumentError, FormatError, PirError, UnsupportedError

PathLike = str | os.PathLike[str]


class FileError(PirError, OSError):
    """A file cannot be opened, read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file, or the folder for it, does not exist."""


class ForbiddenFileError(FileError, PermissionError):
    """This user may not read or write a file."""


class UnknownOpsError(UnsupportedError):
    """A model has ops that pirkit has no meaning for."""


class UnknownTypeError(UnsupportedError):
    """A model works on a type that the IR lacks, such as strings."""


_LONGEST_MESSAGE = 4000
_ERROR_FOR = {FileNotFoundError: MissingFileError, PermissionError: ForbiddenFileError}


def as_path(path: Any) -> Path:
    try:
        name = os.fsdecode(path)
    except TypeError:
        raise ArgumentError(f"expected the path of a file, but got a {type(path).__name__}") from None
    if not name or "\0" in name:
        raise ArgumentError(f"{name!r} is not the path of a file")
    return Path(name)


@contextmanager
def accessing(path: PathLike, verb: str) -> Iterator[None]:
    """Turn an OSError into "cannot `verb` `path`: the reason"."""
    try:
        yield
    except (PirError, BrokenPipeError):
        raise
    except OSError as error:
        refusal = _ERROR_FOR.get(type(error), FileError)(f"cannot {verb} {path}: {error.strerror or error}")
        refusal.errno = error.errno
        raise refusal from None


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Begin the message of any PirError with `path`."""
    try:
        yield
    except PirError as error:
        error.args = (f"{path}: {error.args[0]}", *error.args[1:])
        raise


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Whatever a file's content makes go wrong is an error that names it, and fits on a screen."""
    try:
        yield
    except PirError as error:
        error.args, error.operands = (_shortened(str(error.args[0])), *error.args[1:]), _shortened(error.operands)
        raise
    except MemoryError:
        raise FormatError(f"{path}: there is not enough memory to load it") from None
    except RecursionError:
        raise FormatError(f"{path}: it is nested too deeply") from None


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[: _LONGEST_MESSAGE - 500]} ... {text[-400:]}"
