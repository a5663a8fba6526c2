"""The part of a program that a proposal covers, and the tensors that could be its operands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from passes.raising.canonical import GRADIENT_MARKS, LARGE, NUMBER, Node
from passes.raising.graph import Graph
from passes.raising.templates import Template
from passes.raising.terms import OPAQUE, Term, cone, fingerprint
from pir import Operation, Tensor, Value, dtypes
from pir.dims import Dim
from pir.ops import swapaxes
from pir.ops.movement import reshaped
from pir.requirement import Requirement
from pir.rewrite.replacement import requirements_of
from pir.tensor import emit
from pir.types import TensorType


class Choice(NamedTuple):
    """A tensor for an operand: a term, or a view of it that undoes one which the rule takes."""

    term: Term
    type: TensorType
    is_swapped: bool = False


class Site:
    def __init__(self, graph: Graph, value: Value, holes: Mapping[str, Node], is_reshaped: bool) -> None:
        """If it `is_reshaped`, a reshape with which the rule begins or ends may have merged with its neighbour's."""
        self.is_reshaped = is_reshaped
        self.graph, self.value, self.holes = graph, value, holes
        self.terms, self.canonical = graph.terms, graph.canonical
        self.root, canonical = self.terms[value], self.canonical
        bound = set(holes.values())

        def inside(term: Term) -> Sequence[Term]:
            node = canonical.nodes[term]
            if node in bound or node.kind == NUMBER:
                return ()
            return [viewed] if (viewed := canonical.viewed(term)) else term.operands

        reached = cone([self.root], inside)
        self.uses = {node: [term for term in reached if canonical.nodes[term] is node] for node in bound}
        """The views through which each hole is read."""
        self.covered = [x for x in reached if canonical.nodes[x] not in bound and canonical.nodes[x].kind != NUMBER]
        self.numbers = [x for x in reached if canonical.nodes[x].kind == NUMBER]
        self.chains = {use: self._chain(use) for uses in self.uses.values() for use in uses}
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
                self.computing += [value.op] * (value.op not in self.ops and not self.graph.is_view(value))
                self.ops[value.op] = None
            for operand in value.op.operands if value.op and term.name != OPAQUE else ():
                if operand not in seen and (self.terms[operand] in covered or self.terms[operand] in chained):
                    seen.add(operand)
                    pending.append(operand)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for sites at which a template has the same solutions."""
        chained = [term for name in self.holes for use in self.uses[self.holes[name]] for term in self.chains[use]]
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

    def marks(self) -> list[Term]:
        """What says more than the canonical graph keeps: where a gradient differs, and where a formula is careful."""
        own = [x for name in self.holes for x in self._chained(name) if x not in self._common(name)]
        return [x for x in (*self.covered, *own) if x.name in GRADIENT_MARKS or x.name in ("log1p", "expm1")]

    def _chained(self, name: str) -> list[Term]:
        return list(dict.fromkeys(term for use in self.uses[self.holes[name]] for term in self.chains[use]))

    def _common(self, name: str) -> list[Term]:
        first, *others = (self.chains[use] for use in self.uses[self.holes[name]])
        return [term for term in first if all(term in chain for chain in others)]

    def choices(self, template: Template, name: str) -> list[Choice]:
        """Likeliest first: before any broadcast, at the rank that the template has, and near the use."""
        found: dict[Hashable, Choice] = {}
        chained, common = self._chained(name), self._common(name)
        marked = [term for term in chained if term.name in GRADIENT_MARKS and term not in common]
        swaps = _is_swapped(template, name)
        for use in self.uses[self.holes[name]]:
            chain, turns = self.chains[use], 0
            for place, term in enumerate(chain):
                is_at_hand = any(each in self.values for each in chain[place:])
                if is_at_hand and (term in common or not marked):
                    for choice in (*_views_of(term, swaps), *self._reshapes_of(term)):
                        found.setdefault((choice.type, choice.is_swapped, turns), choice)
                if term.name in GRADIENT_MARKS and term in common:
                    break
                turns += term.name == "transpose"
        ranks = [x.ndim for x in template.arguments.values() if isinstance(x, TensorType)]
        is_vector = template.arguments[name].ndim == 1 < max(ranks)
        used = self.uses[self.holes[name]][0].type

        def unlikeliness(choice: Choice) -> tuple[int, ...]:
            rank = choice.type.ndim if is_vector else choice.type.ndim != used.ndim
            is_foreign = choice.type.dtype in dtypes.FLOATS and choice.type.dtype != self.root.type.dtype
            is_turned = choice.is_swapped or any(x.name == "transpose" for x in chained[: chained.index(choice.term)])
            return LARGE(choice.type.size), is_foreign, rank, is_turned != swaps

        # A batch that is stretched on the way to the result is stretched beforehand.
        stretches = [(x.operands[0].type.shape[0], x.type.shape[0]) for x in self.covered if x.name == "stretch"]
        batches = {own: wide for own, wide in stretches if own != wide and wide in self.root.type.shape[:1]}
        listed = [_with_batch(choice, batches) for choice in sorted(found.values(), key=unlikeliness)]
        tiers = itertools.groupby(listed, lambda choice: choice.term.type.size)
        turns_taken = itertools.zip_longest(*(list(tier) for _, tier in tiers))  # the best of each size come first
        return [choice for each in turns_taken for choice in each if choice]

    def _reshapes_of(self, term: Term) -> list[Choice]:
        """To the shapes that the site's own tensors suggest."""
        shapes = [x.type.shape for x in reversed(self.covered)] if self.is_reshaped else []
        shapes += [(*shape[:-1], *term.type.shape[-1:]) for shape in shapes]
        shapes += [(*shape[:-2], shape[-2] * shape[-1]) for shape in shapes if len(shape) > 2]
        types = (term.type.with_shape(shape) for shape in dict.fromkeys(shapes) if 1 not in shape)
        return [Choice(term, each) for each in types if each.size == term.type.size]

    def tensor(self, choice: Choice) -> Tensor:
        """Build the operand. A view that only the body of a composite has is taken again."""
        x = self._viewed(choice.term)
        x = swapaxes(x, -1, -2) if choice.is_swapped else x
        if x.size != choice.type.size:
            return emit("stretch", x, shape=choice.type.shape)
        return reshaped(x, choice.type.shape)

    def _viewed(self, term: Term) -> Tensor:
        if term in self.values:
            return Tensor(self.values[term])
        x = self._viewed(term.operands[0])
        return emit("stop_gradient", x) if term.name == "custom_vjp" else emit(term.name, x, **term.attributes)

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
        is_edge = any(term is chain[-1] for chain in self.chains.values()) or any(
            term in x.operands for x in self.computed
        )
        return is_edge and term not in self.computed and self.canonical[term].kind != NUMBER

    def is_regrouped(self, op: Operation) -> bool:
        """Whether the op works on other axes than the site's result has, as an instance norm of groups does."""
        return op.results[0].ndim != self.value.ndim and op.results[0].ndim == op.operands[0].ndim


def _is_swapped(template: Template, name: str) -> bool:
    """Whether the rule transposes the operand as a matrix."""
    trace = template.outline.trace
    views = {trace.operands[name]}
    for term in trace.terms:
        if len(term.operands) == 1 and term.operands[0] in views and term.name in ("cast", "reshape", "identity"):
            views.add(term)
        elif term.name == "transpose" and term.operands[0] in views:
            rank = term.type.ndim
            if term.attributes["axes"] == (*range(rank - 2), rank - 1, rank - 2):
                return True
    return False


def _with_batch(choice: Choice, batches: Mapping[Dim, Dim]) -> Choice:
    shape = choice.type.shape
    if not shape or shape[0] not in batches or len(shape) != choice.term.type.ndim:
        return choice
    return choice._replace(type=choice.type.with_shape((batches[shape[0]], *shape[1:])))


def _views_of(term: Term, swaps: bool) -> list[Choice]:
    shape = term.type.shape
    views = [Choice(term, term.type)]
    if 1 in shape:
        views.append(Choice(term, term.type.with_shape(size for size in shape if size != 1)))
    if swaps and len(shape) > 1:
        views.append(Choice(term, term.type.with_shape((*shape[:-2], shape[-1], shape[-2])), True))
    return views
