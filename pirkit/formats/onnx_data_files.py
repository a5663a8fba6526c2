"""The external data beside a saved model: naming it, writing it, and removing what no model uses any more.

A data file is named after a hash of its content. So the old model keeps its own until the new one is in place, and no
model, nor a copy of one, finds other weights under the name that it holds, in any runtime.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pir.errors import ArgumentError, FormatError
from pirkit.formats.atomic import check_writable, hidden_prefix, is_stream, replacing
from pirkit.formats.file_errors import accessing
from pirkit.formats.locks import holding
from pirkit.formats.onnx_parsing import data_locations, parse_model

_HASH_DIGITS = 16
_LONGEST_PREFIX = 200  # bytes, of the 255 that a name may have
_MODEL_START = b"\x08"  # the tag of ir_version


class DataFiles:
    """Those of the model at `path`. If that is a link, they lie beside the file that it leads to."""

    def __init__(self, path: Path) -> None:
        self._path, self._model = path, Path(os.path.realpath(path))
        self._link_folder = Path(os.path.realpath(path.parent))
        self._prefix = os.fsencode(self._model.name)[:_LONGEST_PREFIX].decode(errors="ignore") + "."
        self._hashed_name = re.compile(rf"{re.escape(self._prefix)}[0-9a-f]{{{_HASH_DIGITS}}}\.data")
        self._superseded: set[str] = set()

    def name_for(self, data: Sequence[bytes | memoryview]) -> str:
        digest = hashlib.sha256()
        for chunk in data:
            digest.update(chunk)
        return f"{self._prefix}{digest.hexdigest()[:_HASH_DIGITS]}.data"

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Saves to one path take turns, or one would remove the data that another is about to use."""
        with accessing(self._path, "write"):
            check_writable(self._path)
            if is_stream(self._path):
                yield
                return
            with holding(self._model.with_name(f"{hidden_prefix(self._model)}.lock")):
                beside = {name for name in _names_in(self._model.parent) if self._is_named_after_model(name)}
                self._superseded = beside and beside & _used_by(self._model)
                try:
                    yield
                finally:
                    self._remove_unused()

    def write(self, name: str, data: Sequence[bytes | memoryview]) -> None:
        if is_stream(self._path):
            raise ArgumentError(f"cannot write {self._path} with external data: it is a pipe or a device")
        path = self._model.with_name(name)
        if path.is_symlink():
            path.unlink()
        like = [self._model, *map(self._model.with_name, self._superseded)]
        with replacing(path, like) as draft, draft.open("wb") as file:
            file.writelines(data)
        if self._link_folder != path.parent:
            with suppress(OSError):  # onnxruntime looks only beside the name that it is given
                (self._link_folder / name).symlink_to(os.path.relpath(path, self._link_folder))

    def _is_named_after_model(self, name: str) -> bool:
        return name.startswith(self._prefix) and name.endswith(".data")

    def _remove_unused(self) -> None:
        """The replaced model's data and what killed saves left, unless a copy of the model in the folder uses it."""
        folder = self._model.parent
        names = _names_in(folder)
        unused = self._superseded | set(filter(self._hashed_name.fullmatch, names))
        for name in [self._model.name, *names]:
            if unused and not name.endswith(".data"):
                unused -= _used_by(folder / name)
        links = filter(self._hashed_name.fullmatch, _names_in(self._link_folder) if self._link_folder != folder else ())
        for name in unused:
            with suppress(OSError):
                (folder / name).unlink()
        for link in map(self._link_folder.joinpath, links):
            with suppress(OSError):
                if not link.exists():
                    link.unlink()


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _used_by(path: Path) -> set[str]:
    """Nothing, if the file is no model."""
    with suppress(OSError, FormatError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(1) == _MODEL_START:
                    file.seek(0)
                    return data_locations(parse_model(file, path.name))
    return set()
