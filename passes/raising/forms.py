"""The normal form of a computation between fixed operands: a shape, and the numbers in it.

Two forms of one shape compute the same if their numbers are equal. Constant factors are moved out of every op that
allows it, so `(q * s) @ k` and `(q @ k) * s` have one form.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from passes.raising.canonical import HOLE, Canonical, Node
from passes.raising.polynomials import Polynomial, expanded
from pir.attributes import nested_items
from pir.rewrite.sketch import COMMUTATIVE


class _Scaling(NamedTuple):
    """f(c * x) is c ** degree * f(x), where x is all of the operands `together`."""

    together: slice
    degree: float = 1
    is_positive: bool = False
    """Whether that holds only for c > 0."""


_ALL, _FIRST = slice(None), slice(0, 1)
_SCALINGS: dict[str, Sequence[_Scaling]] = {
    **dict.fromkeys(("reduce_sum", "cumsum", "slice", "concat", "pad", "unfold", "fold"), (_Scaling(_ALL),)),
    **dict.fromkeys(("clamp", "abs", "maximum", "minimum", "reduce_max", "reduce_min"), (_Scaling(_ALL, 1, True),)),
    **dict.fromkeys(("matmul", "conv"), (_Scaling(_FIRST), _Scaling(slice(1, 2)))),
    "gather": [_Scaling(_FIRST)],
    "select": [_Scaling(slice(1, 3))],
    "inverse": [_Scaling(_ALL, -1)],
    "sqrt": [_Scaling(_ALL, 0.5, True)],
}
_AXES_ALONE = ("reduce_", "slice", "concat", "iota")
"""Ops whose attributes change with the views around them. Only the numerical check can compare those."""
_LARGEST_TABLE = 1024


class Form(NamedTuple):
    shape: int
    digest: float
    """Of the numbers. It orders forms of one shape."""
    monomials: tuple[tuple[tuple[Atom, ...], float], ...]


class Atom(NamedTuple):
    shape: int
    digest: float
    serial: int
    operands: tuple[Form, ...]


class Forms:
    def __init__(self, canonical: Canonical) -> None:
        self.canonical = canonical
        self._polynomials: dict[Node, Polynomial] = {}
        self._atoms: list[Atom] = []
        self._shared: dict[Hashable, Atom] = {}

    def __getitem__(self, node: Node) -> Form:
        return self._form(expanded(node, self._polynomials, self._of_op))

    def _form(self, polynomial: Polynomial) -> Form:
        monomials = [
            (tuple(sorted((self._atoms[serial] for serial in monomial), key=lambda atom: atom[:3])), coefficient)
            for monomial, coefficient in polynomial.items()
        ] or [((), 0.0)]
        monomials.sort(key=lambda each: (not each[0], [a.shape for a in each[0]], [a.digest for a in each[0]]))
        shape = hash(tuple(tuple(atom.shape for atom in atoms) for atoms, _ in monomials))
        numbers = (number for atoms, coefficient in monomials for number in (coefficient, *(a.digest for a in atoms)))
        return Form(shape, _digest(numbers), tuple(monomials))

    def _of_op(self, node: Node) -> Polynomial:
        operands, factor = [self[x] for x in node.operands], 1.0
        if node.kind in COMMUTATIVE:
            operands.sort(key=lambda form: form[:2])
        for together, degree, is_positive in _SCALINGS.get(node.kind, ()):
            leading = next((c for x in operands[together] for atoms, c in x.monomials if atoms and math.isfinite(c)), 1)
            leading = abs(leading) if is_positive else leading
            operands[together] = [self._divided(form, leading) for form in operands[together]]
            factor *= leading**degree
        if node.kind == "constant" and node.term and node.term.data and node.term.type.size <= _LARGEST_TABLE:
            operands = [self._form({(): float(number)}) for number in np.ravel(node.term.data())]
        key = node.kind, node.number, node.term and node.term.key, *map(_exactly, operands)
        if key not in self._shared:
            head, place = self._head(node)
            shape = hash((zlib.crc32(repr(head).encode()), *(form.shape for form in operands)))
            digest = _digest([place, *(form.digest for form in operands)])
            self._atoms.append(Atom(shape, digest, len(self._atoms), tuple(operands)))
            self._shared[key] = self._atoms[-1]
        return {(self._shared[key].serial,): factor}

    def _divided(self, form: Form, divisor: float) -> Form:
        return form if divisor == 1 else self._form({m: c / divisor for m, c in _exactly(form)})

    def _head(self, node: Node) -> tuple[object, float]:
        """What the shape says of the op, and a number that orders the slices of one tensor."""
        term, point = node.term, self.canonical.point
        if term is None:
            return (node.kind, node.number if node.kind == HOLE else None), 0
        if node.kind.startswith(_AXES_ALONE):
            size = term.type.size if node.kind == "iota" else 0
            axes = term.attributes.get("axes", ())
            counted = math.prod(point(term.operands[0].type.shape[axis]) for axis in axes)
            return (node.kind, size, counted), sum(map(point, nested_items(term.attributes.get("starts", ()))))
        if node.kind == "constant" and term.data:
            is_listed = term.type.size <= _LARGEST_TABLE
            return (node.kind, 0 if is_listed else zlib.crc32(np.ascontiguousarray(term.data()).tobytes())), 0
        attributes = {} if node.kind == "cast" and term.type.dtype.kind not in "biu" else term.attributes
        return (node.kind, sorted(attributes.items())), 0


def _exactly(form: Form) -> tuple[tuple[tuple[int, ...], float], ...]:
    return tuple((tuple(sorted(atom.serial for atom in atoms)), coefficient) for atoms, coefficient in form.monomials)


def _digest(numbers: Iterable[float]) -> float:
    return sum(math.atan(number) / place for place, number in enumerate(numbers, 1) if number == number)


def paired_numbers(a: Form, b: Form) -> list[tuple[float, float]] | None:
    """The numbers of two forms side by side; None if their shapes differ."""
    if a.shape != b.shape:
        return None
    pairs, pending, seen = [], [(a, b)], set()
    for first, second in pending:
        for (atoms, x), (others, y) in zip(first.monomials, second.monomials, strict=True):
            pairs.append((x, y))
            for atom, other in zip(atoms, others, strict=True):
                if (atom.serial, other.serial) not in seen:
                    seen.add((atom.serial, other.serial))
                    pending += zip(atom.operands, other.operands, strict=True)
    return pairs
