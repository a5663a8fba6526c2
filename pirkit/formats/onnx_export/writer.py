"""A legal program as a ModelProto, with the initializers beside it so that their data is never copied."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from passes.legalize.conversion import converted_data
from pir import Block, Operation, Value, dims
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import Location, PirError
from pirkit.formats.onnx_export.edges import before_no_ops
from pirkit.formats.onnx_export.nodes import NODE, Node, node_of
from pirkit.formats.onnx_export.target import OnnxTarget
from pirkit.formats.onnx_foreign import complete_node, inner_names, is_opaque, written_ops
from pirkit.formats.onnx_functions import LocalFunctions
from pirkit.formats.onnx_nodes import PRODUCER, element_code, names_read
from pirkit.formats.onnx_schemas import current_schema
from pirkit.formats.onnxruntime_ops import domain_and_type

_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input
_IR_VERSION_OF_TYPED_FUNCTIONS = 10
_GRAPHS = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}


class ModelWriter:
    def __init__(
        self,
        targets: Mapping[Operation, Any],
        edge: OnnxTarget,
        names: Mapping[Value, str],
        reserved: Iterable[str],
        local: LocalFunctions,
    ) -> None:
        """`targets` says who takes each op, and `edge` whose dtypes the model's inputs and outputs have."""
        self.model = ModelProto(producer_name=PRODUCER)
        self.initializers: dict[str, Array] = {}
        self._targets, self._edge, self._wanted, self._local = targets, edge, dict(names), local
        self._taken, self._node_names = {*reserved, *names.values()}, set[str]()
        self._taken.update(*(inner_names(node.foreign) for op in targets if (node := node_of(op)) and node.foreign))
        self._numbers = itertools.count()
        self._domains = {"": edge.opset}
        self._data: dict[Value, Array] = {}
        self._stored: dict[tuple[Value, DType], str] = {}
        self._tensors: ChainMap[tuple[Value, DType | None], tuple[str, DType]] = ChainMap()
        """The name of each value in each dtype in which the open graphs have it; under None, as its node gives it."""
        self._aliases: dict[Value, Value] = {}
        self._graph: GraphProto | FunctionProto = self.model.graph

    def add_argument(self, value: Value, name: str, data: Array | None, is_fed: bool) -> None:
        dtype = self._edge.stored(value.dtype)
        self._tensors[value, None] = name, dtype
        if data is not None:
            self.initializers[name] = converted_data(data, dtype, f"{name!r} holds")
        if is_fed:
            self.model.graph.input.append(_value_info(name, dtype, value))
        elif data is not None:
            self._data[value] = data

    def write(self, entry: Block, outputs: Sequence[tuple[str, Value]], metadata: Mapping[str, str]) -> ModelProto:
        model = self.model
        helper.set_model_props(model, dict(metadata))
        for op in entry:
            self._aliases.update(zip(op.results, op.body.block.results, strict=True) if op.body else ())
        self._wanted = {self._source(x): name for x, name in reversed(self._wanted.items())}
        self._fill(model.graph, "main", entry, outputs, self._edge)
        self._local.add_to(model)
        model.opset_import.extend(helper.make_opsetid(*each) for each in self._domains.items())
        for function in model.functions:
            function.opset_import.extend(each for each in model.opset_import if each.domain != PRODUCER)
        oldest = _IR_VERSION_OF_TYPED_FUNCTIONS if model.functions else _OLDEST_IR_VERSION
        model.ir_version = max(helper.find_min_ir_version_for(model.opset_import[:1]), oldest)
        return model

    def _fill(
        self, graph: GraphProto, name: str, block: Block, outputs: Sequence[tuple[str, Value]], goal: OnnxTarget
    ) -> None:
        outer, self._graph, self._tensors, graph.name = self._graph, graph, self._tensors.new_child(), name
        named = [(name, self._source(x), goal.stored(x.dtype)) for name, x in outputs]

        @functools.cache
        def given_by(op: Operation) -> dict[Value, DType]:
            return dict(zip((*op.operands, *op.results), self._targets[op].written(op), strict=True))

        for name, x, dtype in named:
            if name and x.op and (not node_of(x.op) or given_by(x.op)[x] == dtype):
                self._wanted[x] = name
        self._write_ops(block)
        graph.output.extend(_value_info(self._read(x, dtype, name), dtype, x) for name, x, dtype in named)
        returned = {each.name for each in graph.output}
        inner = [each for each in graph.value_info if each.name not in returned and each.HasField("type")]
        graph.ClearField("value_info")
        graph.value_info.extend(inner)
        self._graph, self._tensors = outer, self._tensors.parents

    def _write_ops(self, block: Block) -> None:
        for op in block:
            if op.body:
                self._write_partition(op, op.body.block)
            elif node := node_of(op):
                self._write_node(op, node)

    def _write_node(self, op: Operation, node: Node) -> None:
        goal = self._targets[op]
        written = iter(goal.written(op))
        inputs = _in_slots([self._read(x, next(written)) for x in op.operands], node.inputs)
        outputs = _in_slots([self._define(x, next(written), node.op_type) for x in op.results], node.outputs)
        domain, op_type = ("", node.op_type) if node.call else domain_and_type(node.op_type)
        proto = self._add_node(op_type, inputs, outputs, op.location, node)
        if domain:
            proto.domain = domain
            self._domains.setdefault(domain, 1)
        if node.call:
            self._local.bind(proto, node.call, goal.written(op))
            self._domains.setdefault(proto.domain, 1)
            return
        if node.foreign:
            complete_node(proto, node.foreign)
            for domain, _, version in written_ops(node.foreign):
                self._domains.setdefault(domain, version)
        for name, value in op.attributes.items():
            if name not in (NODE, "defines", "opaque"):
                proto.attribute.append(_attribute(node.op_type, name, value, goal))
        for name, region in zip(_GRAPHS.get(node.op_type, ()), op.regions, strict=False):
            graph = proto.attribute.add(name=name, type=AttributeProto.GRAPH).g
            for position, x in enumerate(region.arguments):
                dtype = x.dtype if node.op_type == "Loop" and position < 2 else goal.stored(x.dtype)
                self._tensors[x, None] = self._new_name("argument"), dtype
                graph.input.append(_value_info(*self._tensors[x, None], x))
            self._fill(graph, self._new_name(name), region, [("", x) for x in region.results], goal)

    def _write_partition(self, op: Operation, body: Block) -> None:
        """A local function, whose tensors have the same names inside as outside."""
        self._aliases.update(zip(body.arguments, op.operands, strict=True))
        goal = next((self._targets[each] for each in body if NODE in each.attributes), self._edge)
        for x in op.operands:  # the host casts
            self._read(x, goal.stored(x.dtype))
        function = FunctionProto(name=op.name, domain=PRODUCER)
        outer, self._graph, self._tensors = self._graph, function, self._tensors.new_child()
        self._write_ops(body)
        inside, self._graph, self._tensors = self._tensors, outer, self._tensors.parents
        made = {name for each in function.node for name in each.output}
        results = {self._source(x): None for x in body.results if inside.get((self._source(x), None), ("",))[0] in made}
        self._tensors.update({(x, None): inside[x, None] for x in results})
        function.output.extend(inside[x, None][0] for x in results)
        function.input.extend(dict.fromkeys(name for each in function.node for name in sorted(names_read(each) - made)))
        if results:
            self.model.functions.append(function)
            self._domains[PRODUCER] = 1
            outer.value_info.extend(_value_info(*inside[x, None], x) for x in results)
            self._add_node(op.name, function.input, function.output, op.location).domain = PRODUCER

    def _source(self, value: Value) -> Value:
        while (value := before_no_ops(value)) in self._aliases:
            value = self._aliases[value]
        return value

    def _define(self, value: Value, dtype: DType, stem: str) -> str:
        name = self._wanted.pop(value, "") or self._new_name(stem.lower())
        self._tensors[value, None] = name, dtype
        self._graph.value_info.append(_value_info(name, dtype, value))
        return name

    def _read(self, value: Value, dtype: DType, name: str = "") -> str:
        """The name of the value in this dtype. A cast, if that takes one, gets `name`."""
        value = self._source(value)
        for key in ((value, None), (value, dtype)):
            if key in self._tensors and self._tensors[key][1] == dtype and name in ("", self._tensors[key][0]):
                return self._tensors[key][0]
        if value.op and value.op.name == "constant":
            self._data[value] = value.op.attributes["value"]
        if value in self._data:
            return self._initializer(value, dtype)
        name = name or self._new_name("cast")
        cast = self._add_node("Cast", [self._tensors[value, None][0]], [name], _origin(value))
        cast.attribute.append(helper.make_attribute("to", element_code(dtype)))
        self._graph.value_info.append(_value_info(name, dtype, value))
        self._tensors[value, dtype] = name, dtype
        return name

    def _initializer(self, value: Value, dtype: DType) -> str:
        if (value, dtype) not in self._stored:
            name = self._stored[value, dtype] = self._wanted.pop(value, "") or self._new_name("constant")
            try:
                self.initializers[name] = converted_data(self._data[value], dtype)
            except PirError as error:
                raise error.at(_origin(value)) from None
        return self._stored[value, dtype]

    def _add_node(
        self, op_type: str, inputs: Iterable[str], outputs: Iterable[str], at: Location, node: Node | None = None
    ) -> NodeProto:
        """It has its source's name if it is the same op."""
        stem, is_same_op = at.source.removesuffix(f" ({op_type})"), at.source.endswith(f" ({op_type})")
        name = stem.rpartition(" > ")[2] if is_same_op else ""
        if node and isinstance(node.identity, str):
            name = node.identity
        if not name or name in self._node_names:
            name = self._new_name(op_type)
        self._node_names.add(name)
        origin = "\n".join([" ".join(at.source.splitlines()), *at.rules])
        return self._graph.node.add(op_type=op_type, input=inputs, output=outputs, name=name, doc_string=origin)

    def _new_name(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._taken)


def _in_slots(names: Sequence[str], slots: Sequence[int]) -> list[str]:
    given = dict(zip(slots, names, strict=True))
    return [given.get(slot, "") for slot in range(max(slots, default=-1) + 1)]


def _attribute(op_type: str, name: str, value: Any, goal: OnnxTarget) -> AttributeProto:
    schema: Any = current_schema(op_type, goal.opset)
    kind = schema.attribute_types[name]
    if isinstance(value, np.dtype):
        value = element_code(goal.stored(value))
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(converted_data(value, goal.stored(value.dtype)))
    elif kind in (AttributeProto.FLOAT, AttributeProto.INT):
        value = float(value) if kind == AttributeProto.FLOAT else int(value)
    elif kind == AttributeProto.FLOATS:
        value = list(map(float, value))
    return helper.make_attribute(name, value, attr_type=kind)


def _origin(value: Value) -> Location:
    return value.op.location if value.op else Location()


def _value_info(name: str, dtype: DType, value: Value) -> ValueInfoProto:
    if is_opaque(value):
        return ValueInfoProto(name=name)
    return helper.make_tensor_value_info(name, element_code(dtype), [_dim_spelling(dim) for dim in value.shape])


def _dim_spelling(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return None if any(map(dims.is_fresh, dim.symbols)) else dim.name or dim.text
