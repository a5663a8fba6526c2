"""Parts of an ONNX model, made of its own nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper, shape_inference

from pir import dtypes
from pir.dtypes import Array
from pirkit.check.model import RANDOM_KEY, RANDOM_OPS, Model
from pirkit.check.onnx_file import OnnxFile
from pirkit.check.parts.graph import Cut, Graph, Node
from pirkit.formats.onnx_import.opaque import has_opaque, is_plain
from pirkit.formats.onnx_import.ordering import in_running_order, label
from pirkit.formats.onnx_import.tensors import ELEMENT_TYPES
from pirkit.formats.onnx_nodes import PRODUCER, names_read, origin_of, subgraphs
from pirkit.formats.onnx_writing import write_model

_READ_ONLY_THE_SHAPE = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike"}
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input


class OnnxGraph(Graph):
    suffix = ".onnx"

    def __init__(self, file: OnnxFile, opens_partitions: bool = False) -> None:
        self._file, graph = file, file.model.graph
        self._is_lowered = file.model.producer_name == PRODUCER
        self._functions = {(each.domain, each.name): each for each in file.model.functions}
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._keys = {x.name: x for x in graph.input if x.name == RANDOM_KEY and self._is_lowered}
        self._protos = []
        protos = [inner for proto in graph.node for inner in (self._opened(proto) if opens_partitions else [proto])]
        for proto in in_running_order(protos):
            if (tensor := _constant_of(proto)) is None:
                self._protos.append(proto)
            else:
                self._tensors[proto.output[0]] = tensor
        self.nodes = list(map(self._node, self._protos))
        self.outputs = [output.name for output in graph.output]
        self.weights = {*self._tensors, *self._sparse, *self._keys}
        self._containers = {x.name: x.type for x in graph.input if not x.type.HasField("tensor_type")}
        if has_opaque(file.model):
            with suppress(shape_inference.InferenceError):
                inferred = shape_inference.infer_shapes(file.model).graph
                self.opaque = {x.name for x in (*inferred.value_info, *inferred.output) if not is_plain(x.type)}

    def _opened(self, proto: NodeProto) -> Sequence[NodeProto]:
        """The nodes of a partition, whose tensors have the same names inside as outside; any other node itself."""
        function = self._functions.get((PRODUCER, proto.op_type)) if proto.domain == PRODUCER else None
        is_alike = function and (function.input, function.output) == (proto.input, proto.output)
        return function.node if function and is_alike else [proto]

    def weight(self, name: str) -> Array | None:
        tensor = None if name in self._keys else self._tensors.get(name)
        return self._file.array(tensor) if tensor and tensor.data_type in ELEMENT_TYPES else None

    def structure(self, cut: Cut, names: Mapping[str, str]) -> Hashable:
        return tuple(node.SerializeToString() for node in self._anonymous_nodes(cut, names))

    def model(
        self, cut: Cut, names: Mapping[str, str], fed: Mapping[str, Array], constants: Mapping[str, Array], name: str
    ) -> Model:
        model = self._frame(cut, [each for each in cut.weights if each not in names], constants)
        model.graph.node.extend(self._anonymous_nodes(cut, names))
        model.graph.input.extend(self._inputs(fed, names))
        model.graph.output.extend(ValueInfoProto(name=names[output]) for output in cut.outputs)
        return Model(self._file.edited(model), name=name, is_part=True)

    def save(self, cut: Cut, fed: Mapping[str, Array], known: Mapping[str, Array], path: Path) -> None:
        constants = {name: known[name] for name in cut.inputs if name not in fed}
        outputs = [value_info(name, known[name]) for name in cut.outputs]
        self.write(cut, self._inputs(fed, {name: name for name in fed}), outputs, constants, path)

    def _inputs(self, fed: Mapping[str, Array], names: Mapping[str, str]) -> list[ValueInfoProto]:
        """A sequence or an optional among the model's own inputs stays one."""
        types = {names[name]: each for name, each in self._containers.items() if name in names}
        return [ValueInfoProto(name=x, type=types[x]) if x in types else value_info(x, fed[x]) for x in fed]

    def write(
        self,
        cut: Cut,
        inputs: list[ValueInfoProto],
        outputs: list[ValueInfoProto],
        constants: Mapping[str, Array],
        path: Path,
    ) -> None:
        """`save`, with these declarations."""
        arrays = {name: array for name in cut.weights if (array := self.weight(name)) is not None}
        model = self._frame(cut, [name for name in cut.weights if name not in arrays], {})
        model.graph.node.extend(self._protos[position] for position in cut.nodes)
        model.graph.input.extend(inputs)
        model.graph.output.extend(outputs)
        write_model(self._file.edited(model).whole(), {**arrays, **constants}, path)

    def op_counts(self, cut: Cut) -> Counter[str]:
        return Counter(self._protos[position].op_type for position in cut.nodes)

    def _frame(self, cut: Cut, weights: list[str], constants: Mapping[str, Array]) -> ModelProto:
        """All of a cut's model but its nodes and its edge."""
        whole = self._file.model
        model = ModelProto(producer_name=whole.producer_name, opset_import=whole.opset_import)
        model.ir_version, model.graph.name = max(whole.ir_version, _OLDEST_IR_VERSION), "part"
        op_types = self.op_types(cut)
        model.functions.extend(function for function in whole.functions if function.name in op_types)
        model.graph.input.extend(self._keys[name] for name in weights if name in self._keys)
        model.graph.sparse_initializer.extend(self._sparse[name] for name in weights if name in self._sparse)
        for name in (name for name in weights if name in self._tensors):
            model.graph.initializer.append(self._tensors[name])
            model.graph.initializer[-1].name = name
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
        return model

    def _anonymous_nodes(self, cut: Cut, names: Mapping[str, str]) -> list[NodeProto]:
        renamed = {"": "", **{name: name for name in cut.weights}, **names}

        def rename(name: str) -> str:
            return renamed.setdefault(name, f"inner {len(renamed)}")

        def strip(node: NodeProto) -> None:
            node.ClearField("name")
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
            node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
            for graph in subgraphs(node):
                graph.name = "body"
                for named in _named_in(graph):
                    named.name = rename(named.name)
                for inner in graph.node:
                    strip(inner)

        nodes = [NodeProto() for _ in cut.nodes]
        for node, position in zip(nodes, cut.nodes, strict=True):
            node.CopyFrom(self._protos[position])
            strip(node)
        return nodes

    def _node(self, proto: NodeProto) -> Node:
        used = tuple(dict.fromkeys([*filter(None, proto.input), *sorted(names_read(proto))]))
        reads, measures = ((), used) if proto.op_type in _READ_ONLY_THE_SHAPE else (used, ())
        if proto.op_type == "CastLike":
            reads, measures = used[:1], used[1:]
        op_types = frozenset(self._op_types(proto, set()))
        is_random = not op_types.isdisjoint(RANDOM_OPS) or not self._keys.keys().isdisjoint(used)
        is_random |= "Dropout" in op_types and (proto.op_type != "Dropout" or len(proto.input) > 2)  # it may train
        rules = origin_of(proto).rules if self._is_lowered else ()
        return Node(label(proto), op_types, reads, measures, tuple(filter(None, proto.output)), rules, is_random)

    def _op_types(self, proto: NodeProto, seen: set[str]) -> Iterator[str]:
        yield proto.op_type
        bodies = [graph.node for graph in subgraphs(proto)]
        if (proto.domain, proto.op_type) in self._functions and proto.op_type not in seen:
            seen.add(proto.op_type)
            bodies.append(self._functions[proto.domain, proto.op_type].node)
        for inner in (inner for body in bodies for inner in body):
            yield from self._op_types(inner, seen)


def value_info(name: str, array: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _named_in(graph: GraphProto) -> list[ValueInfoProto | TensorProto]:
    sparse = [tensor.values for tensor in graph.sparse_initializer]
    return [*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse]


def _constant_of(node: NodeProto) -> TensorProto | None:
    """A Constant node is a weight in all but form."""
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx") or len(node.attribute) != 1:
        return None
    (attribute,) = node.attribute
    dtype = {"value_float": dtypes.FLOAT32, "value_int": dtypes.INT64}.get(attribute.name.removesuffix("s"))
    if dtype is not None:
        return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
    return attribute.t if attribute.name == "value" else None
