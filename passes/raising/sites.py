"""The part of a program that a proposal covers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

from passes.raising.canonical import NUMBER, Node
from passes.raising.graph import Graph
from passes.raising.terms import OPAQUE, Term, cone, fingerprint
from pir import Operation, Tensor, Value
from pir.requirement import Requirement
from pir.rewrite.replacement import requirements_of
from pir.types import TensorType


class Site:
    def __init__(self, graph: Graph, value: Value, holes: Mapping[str, Node], is_reshaped: bool) -> None:
        """If it `is_reshaped`, a reshape with which the rule begins or ends may have merged with its neighbour's."""
        self.is_reshaped = is_reshaped
        self.graph, self.value, self.holes = graph, value, holes
        self.terms, self.canonical = graph.terms, graph.canonical
        self.root, canonical = self.terms[value], self.canonical
        bound = set(holes.values())

        def operands(term: Term) -> Sequence[Term]:
            node = canonical.nodes[term]
            if node in bound or node.kind == NUMBER:
                return ()
            return [viewed] if (viewed := canonical.viewed(term)) else term.operands

        reached = cone([self.root], operands)
        self.uses = {node: [term for term in reached if canonical.nodes[term] is node] for node in bound}
        """The views through which each hole is read."""
        self.covered = [x for x in reached if canonical.nodes[x] not in bound and canonical.nodes[x].kind != NUMBER]
        self.numbers = [x for x in reached if canonical.nodes[x].kind == NUMBER]
        self.chains = {use: self._chain(use) for uses in self.uses.values() for use in uses}
        """From each of those back to what it is a view of."""
        self.values: dict[Term, Value] = {}
        """Those of the terms that the program has as values."""
        self.ops: dict[Operation, None] = {}
        self.computing: list[Operation] = []
        """The covered ops that are no views."""
        self._find_ops()
        self.computed: set[Term] = set()
        """The terms beyond the operands on which a spelling relies. The numerical check computes them too."""

    def _chain(self, use: Term) -> list[Term]:
        chain = [use]
        while len(chain[-1].operands) == 1 and self.canonical.viewed(chain[-1]):
            chain.append(chain[-1].operands[0])
        return chain

    def _find_ops(self) -> None:
        covered, chained = set(self.covered), {term for chain in self.chains.values() for term in chain}
        seen, pending = {self.value}, [self.value]
        for value in pending:
            term = self.terms[value]
            self.values.setdefault(term, value)
            if value.op and term in covered:
                if value.op not in self.ops and not self.graph.is_view(value):
                    self.computing.append(value.op)
                self.ops[value.op] = None
            for operand in value.op.operands if value.op and term.name != OPAQUE else ():
                if operand not in seen and (self.terms[operand] in covered or self.terms[operand] in chained):
                    seen.add(operand)
                    pending.append(operand)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for sites at which a template has the same solutions."""
        chained = [term for name in self.holes for chain in self.chains_of(name) for term in chain]
        numbers = [(self.canonical.nodes[term].number, term.type) for term in self.numbers]
        listed = list(dict.fromkeys([*self.numbers, *chained, *self.covered]))
        firsts = [listed.index(self.uses[node][0]) for node in self.holes.values()]
        return self.is_reshaped, fingerprint(listed), *numbers, *firsts, *(term in self.values for term in chained)

    def fits(self, result: TensorType) -> bool:
        own = self.root.type
        return result == own or (self.is_reshaped and (result.dtype, result.size) == (own.dtype, own.size))

    def implies(self, ops: Iterable[Operation]) -> bool:
        """Whether the program already requires of the sizes all that these ops do."""
        return all(each in self._required or each in self.graph.required for each in requirements_of(ops))

    @functools.cached_property
    def _required(self) -> Container[Requirement]:
        terms = (*self.covered, *itertools.chain(*self.chains.values()), *cone(self.numbers, lambda x: x.operands))
        return requirements_of([*self.ops, *(term.op for term in terms if term.op)])

    @property
    def is_closed(self) -> bool:
        """Whether every operand is read, and nothing else is."""
        return all(self.uses.values()) and all(term.name != OPAQUE for term in self.covered)

    def chains_of(self, name: str) -> list[list[Term]]:
        return [self.chains[use] for use in self.uses[self.holes[name]]]

    def views(self, name: str) -> list[Term]:
        """Of the operand, nearest to its first use first."""
        return list(dict.fromkeys(itertools.chain(*self.chains_of(name))))

    def shared_views(self, name: str) -> list[Term]:
        """Those through which every use reads the operand."""
        first, *others = self.chains_of(name)
        return [term for term in first if all(term in chain for chain in others)]

    @functools.cached_property
    def inside(self) -> list[Term]:
        """What the composite stands for: the covered terms, and the views that only some uses of an operand have."""
        own = [x for name in self.holes for x in self.views(name) if x not in self.shared_views(name)]
        return [*self.covered, *own]

    def term_of(self, x: Tensor) -> Term:
        """For a tensor that a spelling is given, or has made."""
        if x.value not in self.terms and x.value.op and x.value.block is self.value.block:
            for operand in x.value.op.operands:
                self.term_of(Tensor(operand))
            self.terms.add([x.value.op])
        return self.terms[x.value]

    def number_of(self, x: Tensor) -> float | None:
        node = self.canonical[term := self.term_of(x)]
        return node.number if node.kind == NUMBER and term not in self.canonical.sized else None

    def is_operand(self, term: Term) -> bool:
        """Whether the numerical check draws it."""
        if term in self.computed or self.canonical[term].kind == NUMBER:
            return False
        is_source = any(term is chain[-1] for chain in self.chains.values())
        return is_source or any(term in x.operands for x in self.computed)

    def is_regrouped(self, op: Operation) -> bool:
        """Whether the op works on other axes than the site's result has, as an instance norm of groups does."""
        return op.results[0].ndim != self.value.ndim and op.results[0].ndim == op.operands[0].ndim
