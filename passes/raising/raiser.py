"""Choosing among the proposals of each block, largest first."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from passes.lowering import composite_names
from passes.raising.canonical import NUMBER, VIEWS, Node
from passes.raising.graph import Graph
from passes.raising.matching import Matcher, Proposal
from passes.raising.replacing import Replacer, is_worthwhile
from passes.raising.sites import Site
from passes.raising.solving import Solution, Solver
from passes.raising.templates import Arguments, Formula, Template, Trace, traced
from passes.raising.terms import OPAQUE, Literals, Term
from pir import Block, Operation, Value
from pir.attributes import attribute_key
from pir.composite import COMPOSITE_TABLE
from pir.primitives.reductions import REDUCTIONS
from pir.types import TensorType

_MOST_SOLUTIONS = 12
_MOST_ROUNDS = 3
_HEAVY = frozenset({*REDUCTIONS, "matmul", "conv", "unfold", "fold", "gather", "scatter", "argsort", "cumsum"})


class Raiser:
    def __init__(
        self, formulas: Sequence[Formula], is_wanted: Callable[[Template], bool], literals: Literals, replacer: Replacer
    ) -> None:
        self._order = {formula: place for place, formula in enumerate(formulas)}
        self._is_wanted, self._literals, self.replacer = is_wanted, literals, replacer
        self._raised: dict[Operation, Formula] = {}
        self._traces: dict[Hashable, Trace | None] = {}
        self._solutions: dict[Hashable, Iterator[Solution]] = {}

    def run(self, entry: Block, stops: Callable[[], bool] = lambda: False) -> list[Operation]:
        """Gives the composites that it made."""
        for block in entry.nested_blocks():
            if not any(each.parent and each.parent.name == "custom_vjp" for each in block.ancestors()):
                for _ in range(_MOST_ROUNDS):
                    if not self._round(Graph(block, self._literals), stops):
                        break
        return [op for op in self._raised if op.block]

    def _round(self, graph: Graph, stops: Callable[[], bool]) -> bool:
        """Says whether another could find more: a rule may hold a composite that was spelt in another way."""
        kinds = {node.kind for node in graph.canonical.all_nodes()}
        tried = list(self._templates(kinds))
        templates = [each for each in tried if each.outline.kinds <= kinds]
        matcher, groups = Matcher(templates, graph.canonical.all_nodes()), dict[tuple[int, Node], list[Proposal]]()
        for node in graph.values if templates else ():
            for proposal in matcher.proposals(node) if node.kind not in (NUMBER, OPAQUE) else ():
                groups.setdefault((proposal.size, node), []).append(proposal)
        for size, node in sorted(groups, key=lambda group: (-group[0], -group[1].serial)):
            if stops():
                return False
            proposals, values = groups[size, node], graph.values[node]
            for value in reversed(values):
                self._raise_at(graph, value, proposals, False)
            self._raise_at(graph, values[0], [x for x in proposals if "reshape" in x.template.last_views], True)
        respelt = {op.name for op in graph.raised if self._raised[op].is_spelling}
        bodies = (each.outline.trace.body.block for each in tried if respelt and not each.formula.build)
        return not respelt.isdisjoint(composite_names(bodies))

    def _templates(self, kinds: set[str]) -> Iterator[Template]:
        """Finding a rule's templates takes many traces. A flag of a built-in one changes at most one light op."""
        for formula in self._order:
            missing = (outline.kinds - kinds for _, outline in formula.bases)
            if not formula.rule.is_built_in or any(len(each) < 2 and not each & _HEAVY for each in missing):
                yield from filter(self._is_wanted, formula.templates)

    def _raise_at(self, graph: Graph, value: Value, proposals: Sequence[Proposal], is_reshaped: bool) -> None:
        if not value.op or not value.block or not value.user_count:
            return
        *views, _ = terms = graph.last_views(value)
        if any(term.type.dtype.itemsize < value.dtype.itemsize for term in terms):
            return  # the result is rounded before its last cast
        # The result of a composite is taken as it is, whatever views its body ends with.
        ending = set() if value.op.body and not graph.is_view(value) else {x.name for x in views} - {"identity", "cast"}

        @functools.cache
        def site_of(*holes: tuple[str, Node]) -> Site | None:
            site = Site(graph, value, dict(holes), is_reshaped)
            return site if site.is_closed and graph.raised.isdisjoint(site.ops) and is_worthwhile(site) else None

        fitting = (each for each in proposals if ending <= each.template.last_views)
        viable = [(site, each) for each in fitting if (site := site_of(*each.holes.items()))]
        for site, proposal in sorted(viable, key=lambda each: self._rank(*each)):
            for solution in itertools.islice(self._solved(site, proposal.template), _MOST_SOLUTIONS):
                if op := self.replacer.replace(site, proposal.template, solution):
                    graph.raised.add(op)
                    self._raised[op] = proposal.template.formula
                    return

    def _rank(self, site: Site, proposal: Proposal) -> tuple[int, ...]:
        """Among proposals of one size: a user's rule, one in the site's own primitives, one with few parameters."""
        formula = proposal.template.formula
        composite = COMPOSITE_TABLE[formula.name]
        is_other = _primitives(proposal.template.outline.trace.terms) != _primitives(site.covered)
        count = len(composite.signature.parameters)
        return proposal.absorbed, composite.is_built_in, is_other, count, self._order[formula]

    def _solved(self, site: Site, template: Template) -> Iterator[Solution]:
        """Layers are alike, so the search for one serves them all."""
        key = template, site.key
        if key not in self._solutions:
            solver = Solver(site, template, functools.partial(self._trace, template.formula))
            self._solutions[key] = itertools.tee(solver.solutions(), 1)[0]
        return copy.copy(self._solutions[key])

    def _trace(self, formula: Formula, arguments: Arguments) -> Trace | None:
        key = formula, *(x if isinstance(x, TensorType) else attribute_key(x) for x in arguments.values())
        if key not in self._traces:
            self._traces[key] = traced(formula.rule, arguments)
        return self._traces[key]


def _primitives(terms: Iterable[Term]) -> set[str]:
    return {term.name for term in terms if term.operands} - {*VIEWS, "cast"}
