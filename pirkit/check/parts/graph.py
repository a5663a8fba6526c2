"""A model as nodes that read and write named tensors, from which a part can be cut."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pir.dtypes import Array
from pirkit.check.model import Model


class Node(NamedTuple):
    label: str
    op_types: frozenset[str]
    """Its own, and those of the nodes inside it."""
    reads: tuple[str, ...]
    """The tensors whose elements it reads, in the order of its operands."""
    measures: tuple[str, ...]
    """Those of which it needs only the shape."""
    writes: tuple[str, ...]
    rules: tuple[str, ...] = ()
    """The rules that made it from a node of its source."""
    is_random: bool = False


class Cut(NamedTuple):
    """The nodes that compute `outputs` from `inputs` and `weights`."""

    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    weights: tuple[str, ...]
    outputs: tuple[str, ...]


class Graph(ABC):
    nodes: Sequence[Node]
    """Each comes after those that it reads."""
    outputs: Sequence[str]
    weights: Collection[str]
    """The tensors that the model holds. A feed may replace some."""
    opaque: Collection[str] = ()
    """What its nodes give that is no tensor of numbers."""
    suffix: str
    """Of the file that `save` writes."""

    @abstractmethod
    def weight(self, name: str) -> Array | None:
        """None if NumPy has no such dtype."""

    @abstractmethod
    def structure(self, cut: Cut, names: Mapping[str, str]) -> Hashable:
        """Equal for cuts that compute the same function of the tensors in `names`, once those are renamed."""

    @abstractmethod
    def model(
        self, cut: Cut, names: Mapping[str, str], fed: Mapping[str, Array], constants: Mapping[str, Array], name: str
    ) -> Model:
        """The cut as a model of its own, with an input like each array of `fed`, which may hold more than it needs.

        `names` renames the tensors at its edge, and the other two are keyed by the new names. Weights that are not
        renamed stay weights.
        """

    @abstractmethod
    def save(self, cut: Cut, fed: Mapping[str, Array], known: Mapping[str, Array], path: Path) -> None:
        """Write the cut under its own names. `known` has its outputs, and its inputs that are not `fed`."""

    @functools.cached_property
    def writers(self) -> dict[str, int]:
        return {name: position for position, node in enumerate(self.nodes) for name in node.writes}

    def cut(self, outputs: Iterable[str], is_input: Callable[[str], bool]) -> Cut:
        """Back from `outputs`, as far as the model's own inputs, its weights and the tensors that are to be inputs."""
        outputs = tuple(outputs)
        found = {self.writers[name] for name in outputs if name in self.writers}
        pending = list(found)
        while pending:
            node = self.nodes[pending.pop()]
            for name in (*node.reads, *node.measures):
                if name in self.writers and self.writers[name] not in found and not is_input(name):
                    found.add(self.writers[name])
                    pending.append(self.writers[name])
        nodes = sorted(found)
        used = (name for position in nodes for name in (*self.nodes[position].reads, *self.nodes[position].measures))
        edge = [name for name in dict.fromkeys([*used, *outputs]) if self.writers.get(name) not in found]
        weights = tuple(name for name in edge if name in self.weights and not is_input(name))
        return Cut(tuple(nodes), tuple(name for name in edge if name not in weights), weights, outputs)

    def varying(self, fed: Iterable[str]) -> set[str]:
        """The tensors whose elements depend on those of the fed inputs, or on chance; not only on sizes and weights."""
        found = set(fed)
        for node in self.nodes:
            if node.is_random or not found.isdisjoint(node.reads):
                found.update(node.writes)
        return found

    def op_types(self, cut: Cut) -> frozenset[str]:
        return frozenset().union(*(self.nodes[position].op_types for position in cut.nodes))

    def read_by(self, cut: Cut) -> set[str]:
        """The inputs of a cut whose elements it reads."""
        return {name for position in cut.nodes for name in self.nodes[position].reads}.intersection(cut.inputs)

    def rules(self, cut: Cut) -> list[str]:
        """The chains of rules that made a cut's nodes, but for those that another one continues."""
        chains = [chain for chain in dict.fromkeys(self.nodes[position].rules for position in cut.nodes) if chain]
        return [" > ".join(a) for a in chains if not any(b != a and b[: len(a)] == a for b in chains)]
