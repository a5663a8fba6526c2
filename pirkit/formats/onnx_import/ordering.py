"""The order in which a graph's nodes can run."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from pir.errors import FormatError


def label(node: NodeProto) -> str:
    """How messages and locations name a node."""
    return f"{node.name or next(filter(None, node.output), 'a node')} ({node.op_type})"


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


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes, each after those that it reads. The standard demands that order, but some writers ignore it."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise FormatError(f"{name!r} is defined twice, by {label(nodes[producers[name]])} and {label(node)}")
            producers[name] = position
    sources = [sorted(producers[name] for name in names_read(node) if name in producers) for node in nodes]
    if all(not needed or needed[-1] < position for position, needed in enumerate(sources)):
        return nodes
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(dict(enumerate(sources))).static_order()]
    except graphlib.CycleError as error:
        cycle = [label(nodes[position]) for position in error.args[1]]
        raise FormatError(f"the graph has a cycle: {' -> '.join(cycle[:8])}{' -> ...' * (len(cycle) > 8)}") from None
