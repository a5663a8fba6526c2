"""Arithmetic as polynomials, in which neither the order of operands nor the place of a constant matters."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from passes.raising.canonical import ARITHMETIC, NUMBER, Node
from passes.raising.terms import cone

Monomial = tuple[int, ...]
"""Its variables in order, each as often as its power says."""
Polynomial = dict[Monomial, float]

MOST_LEAVES = 6
_MOST_MONOMIALS = 48
_MOST_CUTS = 300
_MOST_OPENED = 40
_CANCELLED = 1e-12
_CANCELLING = 2
"""How many leaves a quotient that cancels may add."""


class TooLarge(Exception):
    """The polynomial has more monomials than any rule is worth."""


def expanded(node: Node, known: dict[Node, Polynomial], leaf: Callable[[Node], Polynomial] | None = None) -> Polynomial:
    """Multiply out, as far as what is `known` and what is no arithmetic. `known` grows."""
    if node not in known:
        if node.kind == NUMBER:
            known[node] = {(): node.number} if node.number else {}
        elif node.kind in ARITHMETIC:
            a, b = (expanded(x, known, leaf) for x in node.operands)
            if node.kind == "add":
                known[node] = _collected([*a.items(), *b.items()])
            else:
                known[node] = _collected([(tuple(sorted(m + n)), c * d) for m, c in a.items() for n, d in b.items()])
        else:
            assert leaf is not None
            known[node] = leaf(node)
    return known[node]


def _collected(terms: Sequence[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
        if abs(total[monomial]) < _CANCELLED * abs(coefficient):
            del total[monomial]
    if len(total) > _MOST_MONOMIALS or any(len(monomial) > _MOST_MONOMIALS for monomial in total):
        raise TooLarge
    return total


class Cut(NamedTuple):
    """A node as a polynomial of some nodes above it, without the coefficients."""

    leaves: tuple[Node, ...]
    monomials: frozenset[Monomial]
    """Of the leaves' positions."""
    signature: Hashable
    """Equal for cuts that may be the same but for the order of their leaves."""


def _cut(root: Node, leaves: tuple[Node, ...]) -> Cut:
    polynomial = expanded(root, {leaf: {(place,): 1.0} for place, leaf in enumerate(leaves)})
    if len(used := sorted({place for monomial in polynomial for place in monomial})) < len(leaves):
        # What cancels is a correction for rounding, as in log1p by way of log.
        polynomial = {tuple(map(used.index, monomial)): coefficient for monomial, coefficient in polynomial.items()}
        leaves = tuple(leaves[place] for place in used)
    powers = (sorted(filter(None, (each.count(place) for each in polynomial))) for place in range(len(leaves)))
    return Cut(leaves, frozenset(polynomial), (*sorted(map(len, polynomial)), *sorted(map(tuple, powers))))


def whole_cut(root: Node) -> Cut:
    """The cut that leaves no arithmetic above it."""
    reached = cone([root], lambda node: node.operands if node.kind in ARITHMETIC else ())
    return _cut(root, tuple(node for node in reached if node.kind not in ARITHMETIC and node.kind != NUMBER))


def cuts(root: Node, most_leaves: int) -> dict[Hashable, list[Cut]]:
    """The ways to see `root` as a polynomial, by signature, nearest first.

    Leaves are opened from the last to the first, so each cut is reached once, and none has a leaf inside it.
    """
    found: dict[Hashable, list[Cut]] = {}
    pending: deque[tuple[tuple[Node, ...], tuple[Node, ...]]] = deque([((root,), ())])
    for _ in range(_MOST_CUTS):
        if not pending:
            break
        leaves, opened = pending.popleft()
        if len(leaves) <= most_leaves + _CANCELLING * any(leaf.kind == "inverse" for leaf in leaves):
            try:
                cut = _cut(root, leaves)
            except TooLarge:
                continue
            found.setdefault(cut.signature, []).append(cut)
        for leaf in leaves if len(opened) < _MOST_OPENED else ():
            if leaf.kind in ARITHMETIC and (not opened or leaf.serial < opened[-1].serial):
                others = [x for x in dict.fromkeys((*leaves, *leaf.operands)) if x is not leaf and x.kind != NUMBER]
                if len(others) <= most_leaves + _CANCELLING + 1:
                    pending.append((tuple(others), (*opened, leaf)))
    return found
