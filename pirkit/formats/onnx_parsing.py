"""Parsing an ONNX model's file without its large weights.

protobuf would copy each weight twice. Here the weights stay in the file, described as external data that lies
in the model's own file, so each is read once, into its array.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from pir.errors import FormatError

_MAX_FILE_BYTES = 2**31  # protobuf's own limit
_LARGE_BYTES = 2**16
_MAX_FIELDS = 2**20
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    end: int


def parse_model(file: BinaryIO, file_name: str) -> ModelProto:
    size = os.fstat(file.fileno()).st_size
    if size > _MAX_FILE_BYTES:
        raise FormatError("the file is over 2 GB, which an ONNX model's own file cannot be")
    try:
        if size < _LARGE_BYTES or not file_name.isprintable():
            return ModelProto.FromString(file.read())
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _without_weights(data, file_name)
    except (DecodeError, UnicodeDecodeError):
        raise FormatError("the file is no ONNX model, or is cut short, corrupt or nested too deeply") from None


def data_locations(model: ModelProto) -> set[str]:
    """The names of the files that hold the main graph's initializers."""
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location" and isinstance(entry.value, str)}


def _without_weights(data: mmap.mmap, file_name: str) -> ModelProto:
    """Parsing the pieces of a message one after the other is the same as parsing the whole."""
    model = ModelProto()
    for graph in _merge_around(model, data, 0, len(data), ModelProto.GRAPH_FIELD_NUMBER):
        for weight in _merge_around(model.graph, data, graph.content, graph.end, GraphProto.INITIALIZER_FIELD_NUMBER):
            tensor = model.graph.initializer.add()
            # The rest of the tensor is parsed first, since it may say that the data is not external.
            for raw in list(_merge_around(tensor, data, weight.content, weight.end, TensorProto.RAW_DATA_FIELD_NUMBER)):
                for key, value in (("location", file_name), ("offset", raw.content), ("length", raw.end - raw.content)):
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = TensorProto.EXTERNAL
    return model


def _merge_around(
    message: ModelProto | GraphProto | TensorProto, data: mmap.mmap, start: int, end: int, number: int
) -> Iterator[_Field]:
    """Parse data[start:end] into `message`, but for the large fields of one number, which are given in their turn."""
    for field in _large_fields(data, start, end):
        if field.number == number:
            message.MergeFromString(data[start : field.start])
            start = field.end
            yield field
    message.MergeFromString(data[start:end])


def _large_fields(data: mmap.mmap, position: int, end: int) -> Iterator[_Field]:
    """It stops at anything unusual, and leaves the rest for protobuf to judge."""
    for _ in range(_MAX_FIELDS):
        start = position
        tag, content = _varint(data, start, end)
        if tag is None or tag & 7 not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            return
        if tag & 7 in (_FIXED_64, _FIXED_32):
            position = content + (8 if tag & 7 == _FIXED_64 else 4)
            continue
        value, position = _varint(data, content, end)
        if value is None:
            return
        if tag & 7 == _SIZED:
            content, position = position, position + value
            if value >= _LARGE_BYTES and position <= end:
                yield _Field(tag >> 3, start, content, position)


def _varint(data: mmap.mmap, start: int, end: int) -> tuple[int | None, int]:
    value = 0
    for position in range(start, min(start + 10, end)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    return None, end
