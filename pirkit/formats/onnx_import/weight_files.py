"""The files that a model's weights are read from: its own, and those that it names as external data."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from onnx import ModelProto

from pir.errors import FormatError
from pirkit.formats.onnx_parsing import data_locations, parse_model

_HUB_BLOB_FOLDER = re.compile(r"blobs/[0-9a-f]{2}|\w+--[^/]+/blobs")  # shared by all repositories, or one's own


class WeightFiles:
    """They are held open, so a save that replaces the model meanwhile changes nothing of what is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._own: BufferedReader | None = None
        self._latest: tuple[str, BufferedReader] | None = None  # some models have more files than a process may open

    def open_model(self) -> ModelProto:
        while True:
            self.close()
            try:
                self._own = self._path.open("rb")
                model = parse_model(self._own, self._path.name)
                if not (external := data_locations(model) - {self._path.name}):
                    return model
                with suppress(OSError, ValueError, RuntimeError, FormatError):  # reading the tensor reports these
                    self.opened(min(external), "")
                # Otherwise a save has come between, and may have removed the data.
                if os.path.samestat(os.fstat(self._own.fileno()), self._path.stat()):
                    return model
            except OSError as error:
                raise FormatError(f"the file cannot be read: {error.strerror}") from None

    def opened(self, location: str, what: str) -> BufferedReader:
        """The file that the model calls `location`, valid until the next call."""
        if location == self._path.name and self._own:
            return self._own
        if self._latest is None or self._latest[0] != location:
            previous, self._latest = self._latest, (location, self.find(location, what).open("rb"))
            if previous:
                previous[1].close()
        return self._latest[1]

    def close(self) -> None:
        for file in (self._own, self._latest and self._latest[1]):
            if file:
                file.close()
        self._own = self._latest = None

    def find(self, location: str, what: str) -> Path:
        """Beside the model's name; or, if that is a link, beside the file that it leads to."""
        relative, real_model = Path(location), self._path.resolve()
        cache = _hub_cache_of(real_model)
        folders = [self._path.parent.resolve(), *([] if cache else [real_model.parent])]
        candidates = [(folder / relative).resolve() for folder in folders]
        path = next(filter(Path.is_file, candidates), candidates[0])
        # In a download cache the model and its data are both links to blobs.
        is_linked_blob = path.parent == real_model.parent or (cache is not None and _hub_cache_of(path) == cache)
        is_inside = is_linked_blob or any(map(path.is_relative_to, folders))
        if relative.is_absolute() or ".." in relative.parts or not is_inside:
            raise FormatError(f"{what} is stored in {location!r}, which is outside the model's folder")
        if not path.is_file():
            raise FormatError(f"{what} is stored in {location!r}, but the model's folder has no such file")
        return path


def _hub_cache_of(file: Path) -> Path | None:
    """The Hugging Face cache of which this is a blob."""
    return file.parents[2] if _HUB_BLOB_FOLDER.fullmatch("/".join(file.parts[-3:-1])) else None
