"""Writing a model and its weights to disk.

Protobuf would copy each weight twice on its way to the file, so the few fields around them are encoded here.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from pir.dtypes import Array
from pirkit.formats.atomic import replacing
from pirkit.formats.onnx_export.protos import element_code

LARGEST_MESSAGE = 2**31 - 1
"""Protobuf's limit. A larger model keeps its weights in a second file."""

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096  # lets a runtime map the weights
_LENGTH_DELIMITED = 2

_Chunks = list[bytes | memoryview]


def write_model(model: ModelProto, initializers: Mapping[str, Array], path: Path) -> None:
    """Write `model`, which has no initializers yet, with these. On any failure the old files stay as they were."""
    chunks = _model_chunks(model, [_inline_tensor(name, array) for name, array in initializers.items()])
    if sum(map(len, chunks)) > LARGEST_MESSAGE:
        _write_with_external_data(model, initializers, path)
    else:
        _write(chunks, path)


def _write_with_external_data(model: ModelProto, initializers: Mapping[str, Array], path: Path) -> None:
    """The data gets a name that is free, so the old model has its own until the new one replaces it."""
    data_path = _free_data_path(path)
    tensors, data, offset = [], [], 0
    for name, array in initializers.items():
        if array.nbytes < _SMALLEST_EXTERNAL:
            tensors.append(_inline_tensor(name, array))
            continue
        header = _header(name, array)
        header.data_location = TensorProto.EXTERNAL
        for key, value in (("location", data_path.name), ("offset", offset), ("length", array.nbytes)):
            header.external_data.add(key=key, value=str(value))
        tensors.append([header.SerializeToString()])
        data += [_raw(array), memoryview(bytes(-array.nbytes % _ALIGNMENT))]
        offset += array.nbytes + len(data[-1])
    superseded = _own_data_files(path)
    _write(list(data), data_path)
    try:
        _write(_model_chunks(model, tensors), path)
    except BaseException:
        data_path.unlink(missing_ok=True)
        raise
    for old in superseded:
        with suppress(OSError):
            old.unlink()


def _free_data_path(path: Path) -> Path:
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    return next(free for suffix in suffixes if not (free := path.with_name(path.name + suffix)).exists())


def _own_data_files(path: Path) -> list[Path]:
    """The data files that are named after the model at `path`, and that it uses."""
    try:
        beside = [file for file in path.parent.iterdir() if file.name.startswith(f"{path.name}.")]
        content = path.read_bytes() if beside and path.is_file() else b""
    except OSError:
        return []
    return [file for file in beside if file.suffix == ".data" and file.name.encode() in content]


def _write(chunks: _Chunks, path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(chunks)


def _model_chunks(model: ModelProto, tensors: list[_Chunks]) -> _Chunks:
    rest = ModelProto(ir_version=model.ir_version, producer_name=model.producer_name, opset_import=model.opset_import)
    rest.metadata_props.extend(model.metadata_props)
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
    return (flat if np.little_endian else flat.byteswap()).view(np.uint8).data


def _field(number: int, content: _Chunks) -> _Chunks:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, content))), *content]


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
