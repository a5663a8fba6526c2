"""Walking a graph: each node's meaning is emitted into the open program."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, ValueInfoProto

from pir import Program, Tensor, Value, dtypes, scope
from pir.composite import Composite
from pir.dims import Dim
from pir.dtypes import Array
from pir.errors import FormatError, Location, UnsupportedError
from pir.program import ArgumentRole
from pir.tensor import emit
from pir.types import TensorType
from pirkit.formats.dim_arithmetic import MAX_DIMS
from pirkit.formats.limits import check_shape
from pirkit.formats.onnx_import.broadcasting import stretched_operands
from pirkit.formats.onnx_import.foreign import keep_foreign
from pirkit.formats.onnx_import.meanings import Meaning, Meanings, check_depth, check_node_count, opsets_of
from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_import.opaque import makes_opaque
from pirkit.formats.onnx_import.ordering import in_running_order, label
from pirkit.formats.onnx_import.source_nodes import marked, may_keep
from pirkit.formats.onnx_import.standard_bodies import standard_body
from pirkit.formats.onnx_import.tensors import read_sparse_tensor, read_tensor
from pirkit.formats.onnx_import.weight_files import WeightFiles
from pirkit.formats.onnx_nodes import names_read
from pirkit.formats.onnx_schemas import Schema, check_node, full_type, schema_of
from pirkit.formats.onnxruntime_ops import SIGNATURES
from pirkit.formats.source_node import Item, importing
from pirkit.formats.static_values import StaticValues


class Importer:
    """What all the graphs of one model share."""

    def __init__(self, model: ModelProto, files: WeightFiles | None, stored: Mapping[str, Array]) -> None:
        """`stored` has the weights of an earlier import, whose names this one is to keep."""
        self.files = files
        self.stored = dict(stored)
        self.margins: list[Dim] = []
        """Sizes that a node was taken to keep at 0 or more. Its op fails otherwise, but the model has a meaning."""
        self._main = model.graph
        self.keeps_nodes = False
        self.but_nodes: Container[str] = ()
        self.keeps_opaque = False
        """Whether a node may give what the IR has no type for."""
        self.has_opaque = False
        """Whether the model is seen to have such a value. Then all its containers are opaque too."""
        self.opaque: dict[Value, TypeProto] = {}
        """The type that each placeholder stands for."""
        self.program = Program()
        self.static = StaticValues()
        self.meanings = Meanings(model)
        self._nodes_visited = 0
        self._weights: dict[str, Tensor] = {}

    def count_nodes(self, count: int) -> None:
        self._nodes_visited += count
        check_node_count(self._nodes_visited)

    def initializers(self, graph: GraphProto) -> Iterator[tuple[str, Array]]:
        known = self.stored if graph is self._main else {}
        for tensor in graph.initializer:
            if self.has_opaque and graph is self._main and tensor.name in self.program.inputs:
                continue
            yield tensor.name, known[tensor.name] if tensor.name in known else read_tensor(tensor, self.files)
        yield from ((each.values.name, read_sparse_tensor(each, self.files)) for each in graph.sparse_initializer)

    def weight(self, name: str, array: Array, may_be_constant: bool) -> Tensor:
        """Floats become a parameter, a few integers a constant if they may, and others a buffer."""
        if array.dtype not in dtypes.FLOATS and array.size <= MAX_DIMS and may_be_constant:
            return emit("constant", value=array)
        # Subgraphs may reuse a name, and a loop's body is walked more than once.
        candidates = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(1)))
        name = next(candidate for candidate in candidates if self._can_hold(candidate, array))
        if name not in self._weights:
            role: ArgumentRole = "parameter" if array.dtype in dtypes.FLOATS else "buffer"
            self._weights[name] = self.program.declare(role, name, TensorType(array.dtype, array.shape), array)
            self.static.assume(self._weights[name].value, array)
            self.stored[name] = array
        return self._weights[name]

    def _can_hold(self, name: str, array: Array) -> bool:
        """Whether a weight's name is free, or stands for these very bits."""
        if (held := self.stored.get(name)) is None or held is array:
            return name not in self.program.inputs
        return (held.dtype, held.shape) == (array.dtype, array.shape) and held.tobytes() == array.tobytes()


@dataclass
class Frame:
    """The names and opsets in force in one graph or function."""

    importer: Importer
    opsets: Mapping[str, int]
    names: ChainMap[str, Item] = field(default_factory=ChainMap)
    declared: Mapping[str, ValueInfoProto] = field(default_factory=dict)
    """The types that the graph states for its names."""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """In a function: the attributes of the call."""
    caller: str = ""
    """What precedes a node's name in its location."""
    location: Location | None = None
    """Replaces the location of each node."""
    depth: int = 0
    iterations: tuple[Tensor, ...] = ()
    """The counter of each loop around it."""

    def run_subgraph(self, graph: GraphProto, inputs: Sequence[Item], *iteration: Tensor) -> list[Item]:
        """Emit a graph that sees this one's names."""
        if len(inputs) != len(graph.input):
            raise FormatError(f"the subgraph {graph.name!r} must take {len(inputs)} inputs, not {len(graph.input)}")
        inner = replace(
            self, names=self.names.new_child(), depth=self.depth + 1, iterations=self.iterations + iteration
        )
        inner.add_initializers(graph, {})
        inner.names.update(zip((value.name for value in graph.input), inputs, strict=True))
        results = inner.run_graph(graph)
        if any(map(self._is_opaque, results)):
            raise UnsupportedError(f"the subgraph {graph.name!r} must declare the types and ranks of its outputs")
        return results

    def _is_opaque(self, item: Item) -> bool:
        return isinstance(item, Tensor) and item.value in self.importer.opaque

    def _works_on_opaque(self, proto: NodeProto, attributes: Mapping[str, AttributeProto]) -> bool:
        if self.importer.has_opaque and makes_opaque(proto, attributes.values()):
            return True
        return bool(self.importer.opaque) and any(self._is_opaque(self.names.get(x)) for x in names_read(proto))

    def add_initializers(self, graph: GraphProto, replaced: Mapping[str, Any], feedable: Container[str] = ()) -> None:
        read = {value.name for value in graph.output}.union(*map(names_read, graph.node))
        for name, array in self.importer.initializers(graph):
            if name not in replaced:
                self._define(name, self.importer.weight(name, array, name in read and name not in feedable))
                if name in feedable:
                    self.importer.program.feedable.add(name)

    def run_graph(self, graph: GraphProto) -> list[Item]:
        self.declared = {value.name: value for value in (*graph.output, *graph.value_info)}
        self._run_nodes(graph.node)
        return [self.look_up(value.name) for value in graph.output]

    def _run_nodes(self, nodes: Sequence[NodeProto]) -> None:
        check_depth(self.depth)
        self.importer.count_nodes(len(nodes))
        for proto in in_running_order(nodes):
            with importing(proto.op_type, self.location or Location(self.caller + label(proto))):
                self._define_outputs(proto, self._emit(proto))

    def _emit(self, proto: NodeProto) -> list[Item]:
        meaning = self.importer.meanings.find(proto, self.opsets)
        is_standard = meaning and not isinstance(meaning, Composite | FunctionProto)
        has_schema = is_standard or full_type(proto) not in SIGNATURES
        schema = schema_of(proto, self.opsets.get("", 0)) if has_schema else None
        attributes = self._attributes(proto)
        if schema:
            check_node(proto, attributes, schema)
        items = [self.look_up(name) if name else None for name in proto.input]
        node, results = Node(proto, attributes, schema, items, self), list[Item]()
        if meaning is None or (not isinstance(meaning, FunctionProto) and self._works_on_opaque(proto, attributes)):
            return [*keep_foreign(node, is_known=meaning is not None)]
        if schema:
            _check_narrow_inputs(proto, items, schema)
        is_kept = self.importer.keeps_nodes and label(proto) not in self.importer.but_nodes
        is_kept = is_kept and bool(is_standard) and not self.location and may_keep(node, items)
        with marked(node, items, results) if is_kept else nullcontext():
            node.items = stretched_operands(node.op_type, items) if schema else items
            given = self._meant(node, meaning)
            results += given if isinstance(given, tuple | list) else [given]
        return results

    def _meant(self, node: Node, meaning: Meaning) -> Any:
        if isinstance(meaning, Composite):
            return meaning(*node.inputs, **{name: node[name] for name in node.attributes})
        if isinstance(meaning, Schema):
            return self._call(standard_body(node, meaning), node, meaning.defaults, scope.current_location())
        if isinstance(meaning, FunctionProto):
            return self._call(meaning, node, {each.name: each for each in meaning.attribute_proto}, self.location)
        assert meaning is not None
        return meaning(node)

    def _attributes(self, proto: NodeProto) -> dict[str, AttributeProto]:
        found = {
            each.name: self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in proto.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _call(
        self, function: FunctionProto, node: Node, defaults: Mapping[str, AttributeProto], location: Location | None
    ) -> list[Item]:
        if len(node.items) > len(function.input):
            raise node.invalid(f"it takes {len(function.input)} inputs, but has {len(node.items)}")
        inner = Frame(
            self.importer,
            {**self.opsets, **opsets_of(function.opset_import)},
            ChainMap(dict(itertools.zip_longest(function.input, node.items))),
            {value.name: value for value in function.value_info},
            {**defaults, **node.attributes},
            f"{self.caller}{label(node.proto)} > ",
            location,
            self.depth + 1,
            self.iterations,
        )
        inner._run_nodes(function.node)
        return [inner.look_up(name) if node.wants(i) else None for i, name in enumerate(function.output)]

    def look_up(self, name: str) -> Item:
        try:
            return self.names[name]
        except KeyError:
            raise FormatError(f"no input, initializer or node gives {name!r}") from None

    def _define(self, name: str, item: Item) -> None:
        if name in self.names.maps[0]:
            raise FormatError(f"{name!r} is defined twice")
        self.names[name] = item

    def _define_outputs(self, proto: NodeProto, results: Sequence[Item]) -> None:
        for position, name in enumerate(proto.output):
            if not name:
                continue
            if position >= len(results):
                raise FormatError(f"{proto.op_type} gives {len(results)} outputs here, but the node has more")
            result = results[position]
            if isinstance(result, Tensor):
                check_shape(result.shape, f"the output {name!r}")
                result = result.copy()
            self._define(name, result)


def _check_narrow_inputs(proto: NodeProto, items: Sequence[Item], schema: Schema) -> None:
    """A converter may cast its inputs, and would so compute on what is only storage."""
    for position, x in enumerate(items):
        if isinstance(x, Tensor) and x.dtype in dtypes.NARROW:
            (formal,) = schema.formals([position], [])
            if x.dtype not in formal.dtypes:
                remedy = "it is only for storage, so cast or dequantise it first"
                raise FormatError(f"{proto.op_type}-{schema.definition.since_version} takes no {x.dtype}; {remedy}")
