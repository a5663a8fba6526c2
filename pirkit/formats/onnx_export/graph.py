"""The ONNX graph while it is being chosen. Only what the outputs reach is written, so a failed try needs no undoing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pir import Operation
from pir.dims import Shape
from pir.dtypes import Array, DType
from pir.errors import Location
from pir.types import TensorType
from pirkit.formats.onnx_export.gaps import Gap

_serial_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class Wire:
    """One ONNX value: a node's output, a graph's input, or an initializer."""

    dtype: DType
    """As written; `data` may still be wider."""
    node: Node | None = None
    data: Array | None = None
    name: str | None = None
    """Of an input, a parameter or a buffer. Data with a name is a weight, and is not folded without need."""
    is_fed: bool = False
    """Its data is only a default, which a run may replace."""
    location: Location = field(default_factory=Location)


class Term(NamedTuple):
    """A program's value as the graph holds it. A broadcast stays implicit until an op needs it spelt out."""

    wire: Wire
    type: TensorType
    stored: Shape
    """The wire's own shape, which broadcasts to that of `type`."""


def as_term(wire: Wire, value_type: TensorType) -> Term:
    return Term(wire, value_type, value_type.shape)


@dataclass(eq=False)
class Graph:
    """The main graph, or the body of an If, a Loop or a Scan."""

    inputs: list[Term] = field(default_factory=list)
    outputs: list[Term] = field(default_factory=list)
    returned: set[Wire] = field(default_factory=set)
    """The wires of the outputs."""

    def add_output(self, term: Term) -> None:
        self.outputs.append(term)
        self.returned.add(term.wire)


class Node:
    __slots__ = (
        "attributes",
        "foreign",
        "gap",
        "graph",
        "inputs",
        "location",
        "name",
        "op_type",
        "outputs",
        "serial",
        "types",
    )

    def __init__(
        self,
        op_type: str,
        inputs: Sequence[Wire | None],
        output_dtypes: Iterable[DType],
        attributes: Mapping[str, Any],
        graph: Graph,
        location: Location,
    ) -> None:
        self.op_type, self.inputs, self.attributes = op_type, inputs, attributes
        self.graph, self.location = graph, location
        self.outputs = [Wire(dtype, self) for dtype in output_dtypes]
        self.serial = next(_serial_numbers)
        self.name = ""
        self.foreign: Operation | None = None
        """The op of the source model that this node passes through."""
        self.gap: Gap | None = None
        """Why the target cannot have this node, which then only holds a place."""
        self.types: Sequence[TensorType] = ()
        """Of the outputs, where ONNX could not infer them."""

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


def reached(wires: Iterable[Wire]) -> tuple[list[Node], list[Wire]]:
    """The nodes that these wires need, in the order in which they were made, and the initializers that those use."""
    nodes: set[Node] = set()
    initializers: dict[Wire, None] = {}
    pending: list[Wire | None] = list(wires)
    while pending:
        wire = pending.pop()
        if wire and wire.data is not None:
            initializers[wire] = None
        elif wire and wire.node and wire.node not in nodes:
            nodes.add(wire.node)
            pending += wire.node.inputs
            pending += [term.wire for graph in wire.node.subgraphs for term in graph.outputs]
    return sorted(nodes, key=lambda node: node.serial), list(reversed(initializers))
