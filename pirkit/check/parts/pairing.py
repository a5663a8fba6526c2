"""Cutting two models at the tensors that they both name, into pairs of parts that should compute the same."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pirkit.check.model import Model
from pirkit.check.parts.graph import Cut, Graph
from pirkit.check.parts.onnx_graph import OnnxGraph
from pirkit.check.parts.program_graph import ProgramGraph

_MOST_WIDENINGS = 8


class Pair(NamedTuple):
    """A node of the source, with any before it that the other model has no result of, and what replaced them.

    Each part reads the tensors that it reads in its own model, so one that is wired wrongly gives other results.
    """

    label: str
    source: Cut
    other: Cut

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.source.inputs + self.other.inputs))


def graph_of(model: Model, role: str) -> Graph:
    return OnnxGraph(model.file, opens_partitions=True) if model.file else ProgramGraph(model.program(), role)


class Pairing:
    def __init__(self, source: Graph, other: Graph, fed: Collection[str], bound: Collection[str]) -> None:
        """`fed` are the inputs that vary, and `bound` those that constants are given for."""
        self.source, self.other = source, other
        self._given = {*fed, *bound}
        needed = set(source.cut(source.outputs, self._given.__contains__).nodes)
        names = other.writers.keys() - source.opaque
        self.shared = {name: at for name, at in source.writers.items() if name in names and at in needed}
        """The tensors that both compute, each with the place of its node in the source."""
        self.varying = source.varying(fed)
        self.pairs = list(self._pairs())

    def closed(self, pair: Pair) -> Pair | None:
        """The pair, grown until both parts read the same varying tensors, which may then be given any values.

        A part may go back further than the other, as where two transposes became one.
        """
        inside: set[str] = set()
        for _ in range(_MOST_WIDENINGS):
            uneven = (self.source.read_by(pair.source) ^ self.other.read_by(pair.other)) & self.varying
            if not uneven:
                return pair
            if uneven.isdisjoint(self.shared):
                return None
            inside.add(max(uneven & self.shared.keys(), key=self.shared.__getitem__))
            pair = self._pair(pair.label, pair.source.outputs, inside)
        return None

    def _pairs(self) -> Iterator[Pair]:
        for node in self.source.nodes:
            if outputs := tuple(name for name in node.writes if name in self.shared):
                yield self._pair(node.label, outputs, ())

    def _pair(self, label: str, outputs: tuple[str, ...], inside: Collection[str]) -> Pair:
        place = self.shared[outputs[0]]

        def is_input(name: str) -> bool:
            return name in self._given or (self.shared.get(name, place) < place and name not in inside)

        return Pair(label, self.source.cut(outputs, is_input), self.other.cut(outputs, is_input))
