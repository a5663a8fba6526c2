"""Writing back what an import carried through: the nodes of `foreign` ops, and the types that the IR lacks.

A string tensor, a map or a sequence is *opaque* to an export. In the program it is a placeholder that only `foreign`
ops read and give, so that they keep their order.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto

from pir import Value, dtypes
from pir.types import TensorType
from pirkit.formats.onnx_nodes import graphs_within

PLACEHOLDER = TensorType(dtypes.as_dtype("uint8"), ())

Foreign = Mapping[str, Any]
"""The attributes of a `foreign` op."""


def written_ops(foreign: Foreign) -> list[tuple[str, str, int]]:
    """The domain, type and opset of each node that the op puts in the file, those of its subgraphs too."""
    return [(foreign["domain"], foreign["op_type"], foreign["version"]), *foreign.get("inner_ops", ())]


def is_opaque(value: Value) -> bool:
    """Of the result of a `foreign` op, or of the node that it became."""
    op = value.op
    flags = op.attributes.get("opaque") if op else None
    return bool(op and flags and flags[len(op.operands) + op.results.index(value)])


def _attributes(foreign: Foreign) -> Iterator[AttributeProto]:
    return (AttributeProto.FromString(base64.b64decode(text)) for text in foreign["attributes"])


def inner_names(foreign: Foreign) -> set[str]:
    """Those that its subgraphs define, which no tensor around them may have."""
    graphs = list(graphs_within(_attributes(foreign)))
    names = {each.name for graph in graphs for each in (*graph.input, *graph.initializer)}
    return names.union(*(node.output for graph in graphs for node in graph.node))


def complete_node(node: NodeProto, foreign: Foreign) -> None:
    """`node` has the op's operands as its inputs. The last of them are for its subgraphs to read."""
    node.domain = foreign["domain"]
    node.attribute.extend(_attributes(foreign))
    count = len(node.input) - len(captures := foreign.get("captures", ()))
    renamed = dict(zip(captures, node.input[count:], strict=True))
    del node.input[count:]
    for graph in graphs_within(node.attribute) if renamed else ():
        for inner in graph.node:
            inner.input[:] = [renamed.get(name, name) for name in inner.input]
        for output in graph.output:
            output.name = renamed.get(output.name, output.name)


def restore_edges(graph: GraphProto, source_edges: bytes) -> None:
    """Put the source's opaque inputs, initializers and outputs in the place of their placeholders."""
    if not source_edges:
        return
    source = GraphProto.FromString(source_edges)
    declared = {value.name: value for value in (*source.output, *source.input)}
    stored = {tensor.name for tensor in source.initializer} - {value.name for value in source.input}
    inputs = [declared.get(value.name, value) for value in graph.input if value.name not in stored]
    outputs = [declared.get(value.name, value) for value in graph.output]
    graph.ClearField("input")
    graph.ClearField("output")
    graph.MergeFrom(GraphProto(input=inputs, output=outputs, initializer=source.initializer))
    # A size that a string input names is unknown to the program.
    shapes = {value.name: value.type.tensor_type.shape for value in source.value_info}
    for value in (value for value in graph.output if value.name in shapes):
        for size, given in zip(value.type.tensor_type.shape.dim, shapes[value.name].dim, strict=False):
            if not size.WhichOneof("value"):
                size.CopyFrom(given)
