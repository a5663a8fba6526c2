"""The order in which a graph's nodes can run."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

from onnx import NodeProto

from pir.errors import FormatError
from pirkit.formats.onnx_nodes import names_read


def label(node: NodeProto) -> str:
    """How messages and locations name a node."""
    return f"{node.name or next(filter(None, node.output), 'a node')} ({node.op_type})"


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
