"""Where a template's outline fits the canonical graph. It ignores every number, so a fit is only a proposal."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from passes.raising.canonical import HOLE, NUMBER, Node
from passes.raising.polynomials import Cut, cuts
from passes.raising.templates import Outline, Template
from passes.raising.terms import OPAQUE
from pir.rewrite.sketch import COMMUTATIVE

_Bound = dict[Node, Node]

_MOST_FITS = 12
_MOST_STEPS = 5000
_MOST_COVERED = 500


class Proposal(NamedTuple):
    template: Template
    holes: Mapping[str, Node]
    size: int
    """How many nodes it covers."""
    absorbed: int
    """How many more only scale an operand, for several uses. The operand is better taken after them."""


class Matcher:
    def __init__(self, templates: Iterable[Template], nodes: Iterable[Node]) -> None:
        self._uses = Counter(operand for node in nodes for operand in node.operands)
        self._by_root: dict[Hashable, list[Template]] = {}
        self._most_leaves = 1
        for template in templates:
            cut = template.outline.cuts[template.outline.root]
            kind = max((leaf.kind for leaf in cut.leaves if leaf.kind != HOLE), default=HOLE)
            self._by_root.setdefault((cut.signature, kind), []).append(template)
            self._most_leaves = max(self._most_leaves, *(len(each.leaves) for each in template.outline.cuts.values()))
        self._cuts: dict[Node, dict[Hashable, list[Cut]]] = {}
        self._steps = 0

    def proposals(self, root: Node) -> Iterator[Proposal]:
        for signature, found in self._cuts_of(root).items():
            for kind in dict.fromkeys([HOLE, *(leaf.kind for cut in found for leaf in cut.leaves)]):
                for template in self._by_root.get((signature, kind), ()):
                    outline, self._steps = template.outline, 0
                    fits = itertools.islice(self._expression(outline, outline.root, root, {}), 4 * _MOST_FITS)
                    distinct = dict.fromkeys(tuple(bound[hole] for hole in outline.holes.values()) for bound in fits)
                    for nodes in itertools.islice(distinct, _MOST_FITS):
                        if extent := _extent(root, nodes, self._uses):
                            yield Proposal(template, dict(zip(outline.holes, nodes, strict=True)), *extent)

    def _cuts_of(self, node: Node) -> dict[Hashable, list[Cut]]:
        if node not in self._cuts:
            self._cuts[node] = cuts(node, self._most_leaves)
        return self._cuts[node]

    def _expression(self, outline: Outline, wanted: Node, node: Node, bound: _Bound) -> Iterator[_Bound]:
        own, self._steps = outline.cuts[wanted], self._steps + 1
        if self._steps > _MOST_STEPS:
            return
        if node.kind == NUMBER:
            if wanted.kind in (NUMBER, HOLE):
                yield from self._leaf(outline, wanted, node, bound)
            return
        for cut in self._cuts_of(node).get(own.signature, ()):
            for order in _orders(own, cut, bound):
                pairs = sorted(zip(own.leaves, order, strict=True), key=lambda pair: pair[0].kind != HOLE)
                yield from _all(self._leaf, outline, pairs, bound)

    def _leaf(self, outline: Outline, wanted: Node, node: Node, bound: _Bound) -> Iterator[_Bound]:
        if bound.get(wanted) is node or wanted.kind == NUMBER:
            yield bound
        elif wanted.kind == HOLE:
            if wanted not in bound:
                yield {**bound, wanted: node}
        elif len(wanted.operands) == len(node.operands):
            for operands in (node.operands, node.operands[::-1])[: 1 + (node.kind in COMMUTATIVE)]:
                pairs = list(zip(wanted.operands, operands, strict=True))
                yield from _all(self._expression, outline, pairs, {**bound, wanted: node})


def _all(
    match: Callable[[Outline, Node, Node, _Bound], Iterator[_Bound]],
    outline: Outline,
    pairs: Sequence[tuple[Node, Node]],
    bound: _Bound,
) -> Iterator[_Bound]:
    if not pairs:
        yield bound
        return
    for extended in match(outline, *pairs[0], bound):
        yield from _all(match, outline, pairs[1:], extended)


def _orders(own: Cut, cut: Cut, bound: _Bound) -> Iterator[Sequence[Node]]:
    """The orders of the cut's leaves in which it has the monomials of `own`."""

    def fits(wanted: Node, leaf: Node) -> bool:
        return bound.get(wanted, leaf) is leaf if wanted.kind == HOLE else wanted.kind == leaf.kind

    candidates = [[place for place, leaf in enumerate(cut.leaves) if fits(wanted, leaf)] for wanted in own.leaves]
    for places in itertools.product(*candidates):
        if len(set(places)) == len(places):
            moved = {tuple(sorted(places[place] for place in monomial)) for monomial in own.monomials}
            if moved == cut.monomials:
                yield [cut.leaves[place] for place in places]


def _extent(root: Node, holes: Sequence[Node], uses: Mapping[Node, int]) -> tuple[int, int] | None:
    """A proposal's `size` and `absorbed`. None if a term that cancels leads away from the holes."""
    users: dict[Node, list[Node]] = {root: []}
    covered = [root]
    for node in covered:
        if node.kind == OPAQUE or len(covered) > _MOST_COVERED:
            return None
        for operand in node.operands:
            if operand not in users and operand not in holes and operand.kind != NUMBER:
                covered.append(operand)
            users.setdefault(operand, []).append(node)
    absorbed = 0
    for hole in holes:
        scaled = [hole]
        while len(users.get(scaled[-1], ())) == 1 and (user := users[scaled[-1]][0]).scales and user is not root:
            scaled.append(user)
        absorbed += max((steps for steps, node in enumerate(scaled) if uses[node] > 1), default=0)
    return len(covered) - absorbed, absorbed
