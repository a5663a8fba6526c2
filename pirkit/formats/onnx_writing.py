"""Writing a model and its weights to disk.

Protobuf would copy each weight twice on its way to the file, so the few fields around them are encoded here.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from pir import dtypes
from pir.dtypes import Array
from pir.errors import ArgumentError
from pirkit.formats.atomic import replacing
from pirkit.formats.onnx_data_files import DataFiles
from pirkit.formats.onnx_nodes import element_code
from pirkit.formats.onnx_packing import packed, packed_size

LARGEST_MESSAGE = 2**31 - 1
"""Protobuf's limit. A larger model keeps its weights in a second file."""

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096  # lets a runtime map the weights
_LENGTH_DELIMITED = 2

_Chunks = list[bytes | memoryview]


def write_model(
    model: ModelProto, initializers: Mapping[str, Array], path: Path, external_data: bool | None = None
) -> None:
    """Write `model`, which has no initializers yet, with these. On any failure the old files stay as they were.

    By default the weights go to a second file only if they do not fit in the first.
    """
    chunks = _model_chunks(model, [_inline_tensor(name, array) for name, array in initializers.items()])
    if external_data is None:
        external_data = _size(chunks) > LARGEST_MESSAGE
    data = _data_chunks(filter(_is_large, initializers.values())) if external_data else []
    files = DataFiles(path)
    if data:
        location = files.name_for(data)
        chunks = _model_chunks(model, _external_tensors(initializers, location))
    if _size(chunks) > LARGEST_MESSAGE:
        raise ArgumentError(
            f"cannot write {path}: an ONNX file holds at most 2 GB, but the model takes {_size(chunks):,} bytes "
            + ("even without its large weights" if external_data else "with its weights; allow external data")
        )
    with files.saving():
        if data:
            files.write(location, data)
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(chunks)


def _is_large(array: Array) -> bool:
    """Shape inference reads small tensors, and only in the model's own file."""
    return _length(array) >= _SMALLEST_EXTERNAL


def _length(array: Array) -> int:
    return packed_size(array.size, array.dtype)


def _data_chunks(arrays: Iterable[Array]) -> _Chunks:
    return [chunk for array in arrays for chunk in (_raw(array), bytes(-_length(array) % _ALIGNMENT))]


def _external_tensors(initializers: Mapping[str, Array], location: str) -> list[_Chunks]:
    tensors, offset = [], 0
    for name, array in initializers.items():
        if not _is_large(array):
            tensors.append(_inline_tensor(name, array))
            continue
        header = _header(name, array)
        header.data_location = TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", _length(array))):
            header.external_data.add(key=key, value=str(value))
        tensors.append([header.SerializeToString()])
        offset += _length(array) + -_length(array) % _ALIGNMENT
    return tensors


def _size(chunks: _Chunks) -> int:
    return sum(map(len, chunks))


def _model_chunks(model: ModelProto, tensors: list[_Chunks]) -> _Chunks:
    rest = ModelProto(ir_version=model.ir_version, producer_name=model.producer_name, opset_import=model.opset_import)
    rest.metadata_props.extend(model.metadata_props)
    rest.functions.extend(model.functions)
    graph: _Chunks = [model.graph.SerializeToString()]
    for tensor in tensors:
        graph += _field(GraphProto.INITIALIZER_FIELD_NUMBER, tensor)
    return [rest.SerializeToString(), *_field(ModelProto.GRAPH_FIELD_NUMBER, graph)]


def _header(name: str, array: Array) -> TensorProto:
    return TensorProto(name=name, dims=array.shape, data_type=element_code(array.dtype))


def _inline_tensor(name: str, array: Array) -> _Chunks:
    return [_header(name, array).SerializeToString(), *_field(TensorProto.RAW_DATA_FIELD_NUMBER, [_raw(array)])]


def _raw(array: Array) -> memoryview:
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = packed(flat) if dtypes.bits(flat.dtype) < 8 else flat
    return (flat if np.little_endian else flat.byteswap()).view(np.uint8).data


def _field(number: int, content: _Chunks) -> _Chunks:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(_size(content)), *content]


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
