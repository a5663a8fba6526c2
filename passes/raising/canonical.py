"""The canonical graph of terms, in which spellings that differ only in algebra have the same nodes.

It has no views and no casts between floats, so it says what is computed but not on which axes. Its arithmetic is `add`
and `mul`; a quotient is a product with an `inverse`. What depends on no data is one number.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from passes.raising.terms import OPAQUE, Term, cone
from pir import dims, dtypes
from pir.dims import Dim
from pir.dtypes import Array
from pir.rewrite import evaluated
from pir.rewrite.sketch import COMMUTATIVE

NUMBER, HOLE = "number", "hole"
ARITHMETIC = frozenset({"add", "mul"})
VIEWS = frozenset({"reshape", "transpose", "broadcast", "stretch", "identity"})
GRADIENT_MARKS = frozenset({"stop_gradient", "custom_vjp"})

Point = Callable[[Dim], int]
"""Gives each symbolic size a number. Formulas of sizes count as equal if they are at both of the points below."""

_MOST_ELEMENTS = 64
# A comparison of sizes must not be decided at a point, since it may come out otherwise at another.
_SMOOTH = VIEWS | {"add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "cast", "concat", "slice", "gather"}


def _pick(name: object, least: int, spread: int) -> int:
    return least + zlib.crc32(str(name).encode()) % spread


def at_large(dim: Dim) -> int:
    return dims.evaluate(dim, {symbol: _pick(symbol, 1 << 17, 9973) for symbol in dims.symbols(dim)})


def at_small(dim: Dim) -> int:
    """A maximum or a quotient counts as a variable of its own here, or max(n, 1) would pass for n."""

    def number(atom: dims.Atom) -> int:
        return _pick(atom.text, 2, 5) if atom.kind == "symbol" else _pick(atom.text, 11, 7)

    return sum(factor * math.prod(map(number, monomial)) for monomial, factor in dims.terms(dim).items())


class Node:
    __slots__ = ("kind", "number", "operands", "serial", "term")

    def __init__(self, kind: str, operands: tuple[Node, ...], serial: int, number: float, term: Term | None) -> None:
        self.kind, self.operands, self.serial, self.number = kind, operands, serial, number
        self.term = term
        """The primitive whose attributes it has, if it has any."""

    @property
    def scales(self) -> bool:
        return self.kind == "mul" and any(operand.kind == NUMBER for operand in self.operands)


class Canonical:
    def __init__(self, point: Point = at_large) -> None:
        self.point = point
        self.nodes: dict[Term, Node] = {}
        self.sized: set[Term] = set()
        """The constants that depend on symbolic sizes."""
        self._contents: dict[Term, Array] = {}
        self._shared: dict[Hashable, Node] = {}
        self._serials = itertools.count()

    def __getitem__(self, term: Term) -> Node:
        if term not in self.nodes:
            for each in cone([term], lambda x: [y for y in x.operands if y not in self.nodes]):
                self.nodes[each] = self._of_term(each)
        return self.nodes[term]

    def all_nodes(self) -> Iterable[Node]:
        return self._shared.values()

    def hole(self, label: int) -> Node:
        return self._node(HOLE, number=label)

    def viewed(self, term: Term) -> Term | None:
        """The operand that `term` is no more than a view of, if there is one."""
        node = self[term]
        return next((x for x in term.operands if self.nodes.get(x) is node), None)

    def _node(self, kind: str, *operands: Node, number: float = 0, term: Term | None = None) -> Node:
        if kind in COMMUTATIVE and operands[0].serial > operands[1].serial:
            operands = operands[::-1]
        key = (
            kind,
            operands,
            repr(number),
            term and (term if kind == OPAQUE else (term.key, *(x.type for x in term.operands))),
        )
        if key not in self._shared:
            self._shared[key] = Node(kind, operands, next(self._serials), number, term)
        return self._shared[key]

    def _number(self, number: float) -> Node:
        return self._node(NUMBER, number=number + 0.0)

    def _of_term(self, term: Term) -> Node:
        if (content := self._content(term)) is not None:
            if content.size and (content == content.flat[0]).all():
                content = content.reshape(-1)[0, ...]
            if content.size <= _MOST_ELEMENTS:
                self._contents[term] = content
            if content.size == 1:
                return self._number(float(content.item()))
        operands = [self.nodes[x] for x in term.operands]
        if _is_view(term):
            return operands[0]
        if (spell := getattr(self, f"_of_{term.name}", None)) and (node := spell(*operands)):
            return node
        is_plain = not term.attributes and term.name != OPAQUE
        return self._node(term.name, *operands, term=None if is_plain else term)

    def _content(self, term: Term) -> Array | None:
        """An array that broadcasts to the term, if it depends on no data."""
        if term.data:
            # A weight that is a tensor stays an operand, even if it happens to be all ones.
            return term.data() if term.weight is None or term.type.size == 1 else None
        if term.name == "dim_value":
            self.sized.update([term] if dims.symbols(term.attributes["dim"]) else ())
            return np.array(self.point(term.attributes["dim"])).astype(term.type.dtype)
        if not term.operands or not all(x in self._contents for x in term.operands):
            return None
        if not self.sized.isdisjoint(term.operands):
            if term.name not in _SMOOTH or term.type.dtype == dtypes.BOOL:
                return None
            self.sized.add(term)
        arrays = [self._contents[x] for x in term.operands]
        if arrays[0].ndim == 0 and (term.name in VIEWS or term.name in ("slice", "custom_vjp")):
            return arrays[0]
        return evaluated(term.op, arrays) if term.op else None

    def _of_sub(self, x: Node, y: Node) -> Node:
        return self._node("add", x, self._of_neg(y))

    def _of_neg(self, x: Node) -> Node:
        if x.kind == "clamp" and (inner := x.operands[0]).kind == "mul" and self._number(-1) in inner.operands:
            negated = inner.operands[inner.operands[0].kind == NUMBER]  # -max(-x, c) is a minimum
            return self._clamp(negated, -x.operands[2].number, -x.operands[1].number)
        return self._number(-x.number) if x.kind == NUMBER else self._node("mul", self._number(-1), x)

    def _inverse(self, x: Node) -> Node:
        return self._number(1 / x.number) if x.kind == NUMBER and x.number else self._node("inverse", x)

    def _of_div(self, x: Node, y: Node) -> Node:
        return self._node("mul", x, self._inverse(y))

    def _of_rsqrt(self, x: Node) -> Node:
        return self._inverse(self._node("sqrt", x))

    def _of_pow(self, x: Node, exponent: Node) -> Node | None:
        if exponent.kind != NUMBER or (degree := abs(exponent.number)) not in (0.5, 1, 2, 3, 4):
            return None
        power = self._node("sqrt", x) if degree == 0.5 else x
        for _ in range(int(degree) - 1):
            power = self._node("mul", power, x)
        return power if exponent.number > 0 else self._inverse(power)

    def _of_logistic(self, x: Node) -> Node:
        return self._inverse(self._node("add", self._number(1), self._node("exp", self._of_neg(x))))

    def _of_log1p(self, x: Node) -> Node:
        return self._node("log", self._node("add", self._number(1), x))

    def _of_expm1(self, x: Node) -> Node:
        return self._node("add", self._node("exp", x), self._number(-1))

    def _of_or(self, x: Node, y: Node) -> Node | None:
        return next((a for a, b in ((x, y), (y, x)) if b.kind == NUMBER and b.number == 0), None)

    def _of_maximum(self, x: Node, y: Node) -> Node | None:
        return next((self._clamp(a, b.number, math.inf) for a, b in ((x, y), (y, x)) if b.kind == NUMBER), None)

    def _of_minimum(self, x: Node, y: Node) -> Node | None:
        return next((self._clamp(a, -math.inf, b.number) for a, b in ((x, y), (y, x)) if b.kind == NUMBER), None)

    def _clamp(self, x: Node, low: float, high: float) -> Node:
        if x.kind == "clamp":  # a lower and an upper bound make one
            inner_low, inner_high = (bound.number for bound in x.operands[1:])
            if inner_high == math.inf == -low and inner_low < high:
                x, low = x.operands[0], inner_low
            elif inner_low == -math.inf == -high and low < inner_high:
                x, high = x.operands[0], inner_high
        return self._node("clamp", x, self._number(low), self._number(high))

    def _of_select(self, condition: Node, chosen: Node, other: Node) -> Node | None:
        """A bound that is chosen where x is beyond it is a clamp. The other way round, NaN would not pass."""
        if condition.kind == NUMBER:
            return chosen if condition.number else other
        if condition.kind not in ("lt", "le") or chosen.kind != NUMBER:
            return None
        is_lower = condition.operands[1].kind == NUMBER
        x, bound = condition.operands[:: 1 if is_lower else -1]
        # A target that has no `le` compares with the next float instead.
        inward = math.inf if is_lower else -math.inf
        with np.errstate(all="ignore"):
            beside = [np.nextafter(kind(chosen.number), kind(inward)) for kind in (np.float32, np.float64)]
        is_next = condition.kind == "lt" and bound.number in map(float, beside)
        if bound.kind != NUMBER or not (bound is chosen or is_next):
            return None
        is_clamped = other.kind == "clamp" and other.operands[0] is x
        if other is not x and not (
            is_clamped and other.operands[1].number <= chosen.number <= other.operands[2].number
        ):
            return None
        return self._clamp(other, chosen.number, math.inf) if is_lower else self._clamp(other, -math.inf, chosen.number)


def _is_view(term: Term) -> bool:
    if term.name in VIEWS or term.name in GRADIENT_MARKS:
        return True
    if term.name not in ("cast", "slice", "concat", "pad"):
        return False
    source = term.operands[0].type
    if term.name == "cast":
        return source == term.type or {source.dtype, term.type.dtype} <= dtypes.FLOATS
    moves = any(amount != 0 for amount in term.attributes.get("low", ())) or -1 in term.attributes.get("steps", ())
    return source == term.type and not moves
