"""A block seen as primitives, whatever composites hold them. The program is not edited."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from pir import Operation, Value
from pir.attributes import attribute_key
from pir.dims import SymDim
from pir.dtypes import Array
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import uniform_value
from pir.types import TensorType

OPAQUE = "opaque"
"""The name of a term that raising cannot look into: an argument, an outer value, or a result of control flow."""

Literals = Mapping[Value, Callable[[], Array]]
"""The weights that may be taken for constants, each with what reads it."""

_LARGEST_COMPARED = 64

_Vertex = TypeVar("_Vertex")


class Term:
    """The result of one primitive. Equal ops on equal terms give one term."""

    __slots__ = ("attributes", "data", "key", "name", "op", "operands", "type", "weight")

    def __init__(
        self, name: str, type: TensorType, operands: tuple[Term, ...] = (), op: Operation | None = None
    ) -> None:
        self.name, self.type, self.operands, self.op = name, type, operands, op
        self.attributes = op.attributes if op else {}
        self.data: Callable[[], Array] | None = None
        """For a constant: what reads an array that broadcasts to it."""
        self.weight: Value | None = None
        """The weight, if the constant is one."""
        self.key: Hashable = name, type
        """All that it is, but for its operands."""


class Terms:
    def __init__(self, ops: Iterable[Operation], literals: Literals) -> None:
        self._literals = literals
        self._terms: dict[Value, Term] = {}
        self._shared: dict[Hashable, Term] = {}
        self.add(ops)

    def add(self, ops: Iterable[Operation]) -> None:
        """Each op must come after those of the block that it reads."""
        for op in ops:
            self._terms.update(zip(op.results, self._results(op, [self[x] for x in op.operands]), strict=True))

    def __getitem__(self, value: Value) -> Term:
        if value not in self._terms:
            self._terms[value] = term = Term(OPAQUE, value.type)
            if value in self._literals:
                term.data, term.weight = self._literals[value], value
            elif (splat := uniform_value(value)) is not None:
                term.data = lambda: splat
        return self._terms[value]

    def __contains__(self, value: Value) -> bool:
        return value in self._terms

    def __setitem__(self, value: Value, term: Term) -> None:
        self._terms[value] = term

    def _results(self, op: Operation, operands: Sequence[Term]) -> list[Term]:
        if op.body:
            inside = dict(zip(op.body.block.arguments, operands, strict=True))
            for inner in op.body.block.ops:
                if inner.results:
                    results = self._results(inner, [inside[x] for x in inner.operands])
                    inside.update(zip(inner.results, results, strict=True))
            return [inside[x] for x in op.body.block.results]
        if op.name == "custom_vjp":
            return [Term(op.name, x.type, (x,), op) for x in operands[: len(op.results)]]
        primitive = PRIMITIVE_TABLE.get(op.name)
        if not primitive or not primitive.evaluate or op.defines or len(op.results) != 1 or op.name == "barrier":
            return [Term(OPAQUE, x.type) for x in op.results]
        array = op.attributes["value"] if op.name == "constant" else None
        is_large = array is not None and array.size > _LARGEST_COMPARED
        key = (
            op.name,
            op.results[0].type,
            id(array) if is_large else (op.attributes and attribute_key(op.attributes)) or 0,
        )
        if (term := self._shared.get((key, *operands))) is None:
            term = self._shared[key, *operands] = Term(op.name, op.results[0].type, tuple(operands), op)
            term.key, term.data = key, None if array is None else lambda: array
        return [term]


def cone(roots: Iterable[_Vertex], operands: Callable[[_Vertex], Sequence[_Vertex]]) -> list[_Vertex]:
    """All that the roots reach, each after its operands."""
    ordered: dict[_Vertex, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if earlier := [x for x in operands(pending[-1]) if x not in ordered]:
            pending += earlier[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def symbols_of(terms: Sequence[Term]) -> set[SymDim]:
    mentioned = (term.op.mentioned_symbols() for term in terms if term.op)
    return set[SymDim]().union(*(term.type.symbols for term in terms), *mentioned)


def fingerprint(terms: Sequence[Term]) -> Hashable:
    """Equal for two cones that compute the same function, as two layers of one model do."""
    places = {term: place for place, term in enumerate(terms)}

    def described(term: Term) -> Hashable:
        operands = tuple(places.get(x) for x in term.operands)
        if term.name == OPAQUE and term.data and term.type.size == 1:
            return term.key, term.data().tobytes()
        return term.type if None in operands else (term.key, operands)

    return tuple(map(described, terms))
