"""The chosen graph as a ModelProto, with the initializers beside it so that their data is never copied."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from pir import dims, dtypes
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import DTypeError, Location
from pir.types import TensorType
from pirkit.formats.onnx_export.foreign import written_ops
from pirkit.formats.onnx_export.graph import Graph, Node, Wire
from pirkit.formats.onnx_export.target import schema_of

PRODUCER = "pirkit"

_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input


def _origin_text(location: Location) -> str:
    """A node's doc string: its source node or line, and the rules that made it."""
    return "\n".join([" ".join(location.source.splitlines()), *location.rules])


def origin_of(node: NodeProto) -> Location:
    source, *rules = node.doc_string.split("\n")
    return Location(source, tuple(rules))


class ModelWriter:
    def __init__(self, nodes: Sequence[Node], names: Mapping[Wire, str], opset: int, reserved: Iterable[str]) -> None:
        self._names, self._opset = dict(names), opset
        self._taken = {*names.values(), *reserved}
        self._node_names: set[str] = set()
        self._numbers = itertools.count()
        self._domains = {"": opset}
        self._nodes: defaultdict[Graph, list[Node]] = defaultdict(list)
        for node in nodes:
            self._nodes[node.graph].append(node)

    def model(self, graph: Graph, metadata: Mapping[str, str]) -> ModelProto:
        model = ModelProto(producer_name=PRODUCER)
        helper.set_model_props(model, dict(metadata))
        self._fill(model.graph, graph, "main")
        model.opset_import.extend(helper.make_opsetid(*each) for each in self._domains.items())
        model.ir_version = max(helper.find_min_ir_version_for(model.opset_import[:1]), _OLDEST_IR_VERSION)
        return model

    def initializers(self, wires: Iterable[Wire]) -> dict[str, Array]:
        return {self._name(wire): _stored_data(wire) for wire in wires}

    def _name(self, wire: Wire | None) -> str:
        if wire is None:
            return ""
        if wire not in self._names:
            stem = wire.node.op_type.lower() if wire.node else "argument" if wire.data is None else "constant"
            self._names[wire] = self._new_name(stem)
        return self._names[wire]

    def _new_name(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._taken)

    def _fill(self, proto: GraphProto, graph: Graph, name: str) -> None:
        proto.name = name
        proto.input.extend(self._value_info(term.wire, term.type) for term in graph.inputs)
        for node in self._nodes[graph]:
            self._fill_node(proto.node.add(), node)
            typed = zip(node.outputs, node.types, strict=False)
            proto.value_info.extend(self._value_info(*each) for each in typed if each[0] not in graph.returned)
        proto.output.extend(self._value_info(term.wire, term.type) for term in graph.outputs)

    def _fill_node(self, proto: NodeProto, node: Node) -> None:
        inputs, outputs = (list(map(self._name, wires)) for wires in (node.inputs, node.outputs))
        if node.foreign:
            from pirkit.formats.onnx_import.foreign import foreign_node  # slow to import, and seldom needed

            proto.CopyFrom(foreign_node(node.foreign, inputs, outputs))
            proto.name = node.location.source.removesuffix(f" ({node.op_type})")
            for domain, _, version in written_ops(node.foreign):
                self._domains.setdefault(domain, version)
        else:
            proto.op_type, proto.name = node.op_type, node.name
            proto.input.extend(inputs)
            proto.output.extend(outputs)
        if not proto.name or proto.name in self._node_names:
            proto.name = self._new_name(node.op_type)
        self._taken.add(proto.name)
        self._node_names.add(proto.name)
        proto.doc_string = _origin_text(node.location)
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                self._fill(proto.attribute.add(name=name, type=AttributeProto.GRAPH).g, value, self._new_name(name))
            else:
                proto.attribute.append(self._attribute(node.op_type, name, value))

    def _attribute(self, op_type: str, name: str, value: Any) -> AttributeProto:
        kind = _attribute_kind(op_type, self._opset, name)
        if isinstance(value, np.dtype):
            value = element_code(value)
        elif isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        elif kind in (AttributeProto.FLOAT, AttributeProto.INT):
            value = float(value) if kind == AttributeProto.FLOAT else int(value)
        elif kind == AttributeProto.FLOATS:
            value = list(map(float, value))
        return helper.make_attribute(name, value, attr_type=kind)

    def _value_info(self, wire: Wire, value_type: TensorType) -> ValueInfoProto:
        shape = [_dim_spelling(dim) for dim in value_type.shape]
        return helper.make_tensor_value_info(self._name(wire), element_code(wire.dtype), shape)


@functools.cache
def _attribute_kind(op_type: str, opset: int, name: str) -> Any:
    schema: Any = schema_of(op_type, opset)
    return int(schema.attributes[name].type)


def element_code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _dim_spelling(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return None if any(map(dims.is_fresh, dim.symbols)) else dim.name or dim.text


def _stored_data(wire: Wire) -> Array:
    """The data in the wire's dtype, which is narrower after `narrow`."""
    data = wire.data
    assert data is not None
    if data.dtype == wire.dtype:
        return data
    stored = dtypes.convert(data, wire.dtype)
    if data.dtype in dtypes.FLOATS:
        lost = np.isinf(stored) & np.isfinite(data)
        lost |= (data != 0) & (not stored.any())  # among larger numbers, a tiny one may round to 0
    else:
        lost = stored != data
    if lost.any():
        what = f"{wire.name!r} holds" if wire.name else "the model has a constant"
        message = f"cannot narrow: {what} {data[lost].flat[0]}, which does not fit in {wire.dtype}"
        raise DTypeError(message).at(wire.location)
    return stored
