"""An ONNX model whose large weights stay in their files, so that it is cheap to hold, to edit and to run."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from pir import dtypes
from pir.dtypes import Array
from pir.errors import FormatError
from pir.types import TensorType
from pirkit.formats.file_errors import loading, naming
from pirkit.formats.onnx_import.tensors import ELEMENT_TYPES
from pirkit.formats.onnx_import.weight_files import WeightFiles
from pirkit.formats.onnx_nodes import subgraphs
from pirkit.formats.onnx_packing import packed_size, unpacked

_FEW_ELEMENTS = 1024  # onnxruntime must see such a tensor itself, which may be a shape


@dataclass(frozen=True)
class StoredWeight:
    """Where a program's state finds a weight that it does not hold."""

    path: Path
    offset: int
    type: TensorType
    needs_other_ranks = False

    def whole(self, name: str, held: Array | None) -> Array:
        shape = [int(size) for size in self.type.shape]
        return np.fromfile(self.path, self.type.dtype, math.prod(shape), offset=self.offset).reshape(shape)


class OnnxFile:
    def __init__(self, source: Path | ModelProto) -> None:
        self.folder: Path | None = None
        """What the locations of the external tensors are relative to. No link lies between it and their files."""
        if isinstance(source, ModelProto):
            self.model = source
            return
        with loading(source), naming(source), closing(WeightFiles(source)) as files:
            self.model = files.open_model()
            self._resolve_locations(source, files)

    def edited(self, model: ModelProto) -> OnnxFile:
        """Another model that refers to the same weights."""
        twin = copy.copy(self)
        twin.model = model
        return twin

    def nodes(self) -> Iterator[NodeProto]:
        """All of them, with those of subgraphs and functions."""
        return _nodes_of(self.model)

    def has_float64(self) -> bool:
        graph, attributes = self.model.graph, [each for node in self.nodes() for each in node.attribute]
        codes = [x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)]
        codes += [x.data_type for x in (*graph.initializer, *(each.t for each in attributes))]
        return TensorProto.DOUBLE in codes + [each.i for each in attributes if each.name in ("to", "dtype")]

    def array(self, tensor: TensorProto) -> Array:
        """A tensor of one of pirkit's dtypes, mapped from its file if it is in one."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        (path, offset, _), dtype, shape = self._place(tensor), ELEMENT_TYPES[tensor.data_type], tuple(tensor.dims)
        if dtypes.bits(dtype) < 8:
            data = np.memmap(path, np.uint8, "r", offset, packed_size(math.prod(shape), dtype))
            return unpacked(data, math.prod(shape), dtype).reshape(shape)
        return np.asarray(np.memmap(path, dtype, "r", offset, shape))

    def stored_weights(self) -> dict[str, StoredWeight]:
        """Those of the main graph that lie in a file, as an array does."""
        return {
            x.name: StoredWeight(*self._place(x)[:2], TensorType(ELEMENT_TYPES[x.data_type], tuple(x.dims)))
            for x in self.model.graph.initializer
            if x.data_location == TensorProto.EXTERNAL and x.data_type in ELEMENT_TYPES
            if dtypes.bits(ELEMENT_TYPES[x.data_type]) >= 8
        }

    def whole(self) -> ModelProto:
        """A copy that holds its weights."""
        model = copy.deepcopy(self.model)
        for tensor in _external_tensors(model):
            self._read_in(tensor)
        return model

    def _resolve_locations(self, path: Path, files: WeightFiles) -> None:
        entries = [each for x in _external_tensors(self.model) for each in x.external_data if each.key == "location"]
        real = {
            location: path.resolve() if location == path.name else files.find(str(location), "a tensor")
            for location in {entry.value for entry in entries}
        }
        self.folder = Path(os.path.commonpath([file.parent for file in real.values()] or [path.resolve().parent]))
        for entry in entries:
            entry.value = str(real[entry.value].relative_to(self.folder))
        for tensor in _external_tensors(self.model):
            if math.prod(tensor.dims) <= _FEW_ELEMENTS and self._place(tensor)[2] >= 0:
                self._read_in(tensor)

    def _place(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, the offset and the length, which is -1 if it is not given."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = entries.get("offset") or "0", entries.get("length") or ""
        if self.folder is None or "location" not in entries or not str(offset + length).isdecimal():
            raise FormatError(f"the tensor {tensor.name!r} does not say where its external data is")
        return self.folder / entries["location"], int(offset), int(length or -1)

    def _read_in(self, tensor: TensorProto) -> None:
        path, offset, length = self._place(tensor)
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(offset, size))
            tensor.raw_data = file.read(min(length, size))
        del tensor.external_data[:]
        tensor.ClearField("data_location")


def _nodes_of(model: ModelProto) -> Iterator[NodeProto]:
    def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            yield node
            for graph in subgraphs(node):
                yield from nested(graph.node)

    for holder in (model.graph, *model.functions):
        yield from nested(holder.node)


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    tensors = list(model.graph.initializer)
    for node in _nodes_of(model):
        tensors += [attribute.t for attribute in node.attribute if attribute.HasField("t")]
        tensors += [tensor for graph in subgraphs(node) for tensor in graph.initializer]
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]
