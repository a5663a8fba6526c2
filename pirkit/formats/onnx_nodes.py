"""What ONNX import and export share: a source's node as one op whose body is its meaning, and walks over protos."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from pir.dims import Shape

SOURCE = "onnx.source"
"""The op's name. Its first operands are the node's inputs; any others only its body reads."""


class SourceNode(NamedTuple):
    op_type: str
    version: int
    """The opset that gave the op the meaning which it has in the model."""
    inputs: tuple[int, ...]
    """The places, among the node's, of the inputs that are not omitted."""
    outputs: tuple[int, ...]
    attributes: Mapping[str, Any]
    draws: bool = False


def coded_shape(old: Shape, new: Shape, unambiguous: bool = False) -> list[int] | None:
    """Reshape's constant for `new`: 0 for a size that `old` has in the same place, and -1 for at most one other.

    Beside a size that may be 0, the -1 is ambiguous.
    """
    coded = [
        size if isinstance(size, int) else 0 if old[axis : axis + 1] == (size,) else -1 for axis, size in enumerate(new)
    ]
    is_ambiguous = unambiguous and 0 in coded and -1 in coded
    return None if coded.count(-1) > 1 or 0 in new or is_ambiguous else coded


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def names_read(node: NodeProto) -> set[str]:
    """The names that a node takes from its graph, for its subgraphs too."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {value.name for value in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Those of subgraphs too, and those of the local functions in place of their calls."""
    functions = {(each.domain, each.name) for each in model.functions}
    pending: list[Any] = [*model.functions, model.graph]
    while pending:
        for node in pending.pop().node:
            pending += subgraphs(node)
            yield from [node] * ((node.domain, node.op_type) not in functions)
