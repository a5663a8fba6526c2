"""model.pdiparams: a record for each parameter, in the order of their names, which the file does not hold."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.errors import FormatError
from pir.types import TensorType
from pirkit.formats.file_errors import accessing

_DTYPES = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8", 21: "int8",
    22: "bfloat16",
}  # fmt: skip
_DTYPE_TAG, _SIZE_TAG = 0x08, 0x10
_MAX_DESCRIPTOR_BYTES = 1024
_MAX_LOD_LEVELS = 32


def read_weights(path: Path, types: Mapping[str, TensorType]) -> dict[str, Array]:
    """The arrays, if the file holds exactly these types. Nothing is allocated that the file is too short for."""
    if not types and not path.exists():
        return {}
    with accessing(path, "read"), path.open("rb") as file:
        records = _Records(file, path)
        arrays = {name: records.read(name, types[name]) for name in sorted(types)}
        if records.left:
            raise FormatError(
                f"{path} does not match the model: {records.left:,} bytes follow its {len(types)} parameters"
            )
    return arrays


class _Records:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._name = file, path, ""
        self.left = os.fstat(file.fileno()).st_size

    def read(self, name: str, wanted: TensorType) -> Array:
        self._name = name
        found = self._header()
        if found != str(wanted):
            raise FormatError(f"{self._path} does not match the model: {name!r} must be {wanted}, but is {found}")
        array = self._bytes(int(wanted.size) * wanted.dtype.itemsize)
        array = array != 0 if wanted.dtype == dtypes.BOOL else array.view(wanted.dtype)
        return array.reshape(tuple(map(int, wanted.shape)))

    def _header(self) -> str:
        """The record's type, as text, since a corrupt one may be no type at all."""
        version, levels = self._fields("<IQ")
        if version or levels > _MAX_LOD_LEVELS:
            raise self._corrupt()
        for _ in range(levels):
            self._bytes(*self._fields("<Q"))
        version, length = self._fields("<II")
        if version or length > _MAX_DESCRIPTOR_BYTES:
            raise self._corrupt()
        numbers = list(_varints(self._bytes(length).tobytes()))
        tags, values = numbers[::2], numbers[1::2]
        if tags != [_DTYPE_TAG] + [_SIZE_TAG] * (len(values) - 1) or not values or values[0] not in _DTYPES:
            raise self._corrupt()
        return f"{_DTYPES[values[0]]}{values[1:]}"

    def _fields(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)).tobytes())

    def _bytes(self, count: int) -> Array:
        content = np.fromfile(self._file, np.uint8, count) if count <= self.left else None
        if content is None or content.size != count:
            raise FormatError(f"{self._path} is truncated: it ends before the parameter {self._name!r} does")
        self.left -= count
        return content

    def _corrupt(self) -> FormatError:
        return FormatError(f"{self._path} is corrupt, or no .pdiparams file: the record of {self._name!r} is not valid")


def _varints(content: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in content:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
