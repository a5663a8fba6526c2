"""One block as raising sees it. It stays valid while the block is edited, since a raise changes no value."""

from __future__ import annotations

from passes.raising.canonical import Canonical, Node
from passes.raising.terms import Literals, Term, Terms
from pir import Block, Operation, Value
from pir.rewrite.replacement import requirements_of


class Graph:
    def __init__(self, block: Block, literals: Literals) -> None:
        self.terms, self.canonical = Terms(block.ops, literals), Canonical()
        self.required = requirements_of(op for op in block.ops if op.name == "require")
        self.values: dict[Node, list[Value]] = {}
        """For each node, the results that are it or a view of it, in their order."""
        for op in block.ops:
            for value in op.results:
                self.values.setdefault(self.node(value), []).append(value)
        self.raised: set[Operation] = set()

    def node(self, value: Value) -> Node:
        return self.canonical[self.terms[value]]

    def is_view(self, value: Value) -> bool:
        """Whether its op computes nothing."""
        return value.op is not None and self.node(value) in map(self.node, value.op.operands)

    def last_views(self, value: Value) -> list[Term]:
        """From the value back to what computes it."""
        views = [self.terms[value]]
        while viewed := self.canonical.viewed(views[-1]):
            views.append(viewed)
        return views
