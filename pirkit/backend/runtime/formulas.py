"""Symbolic sizes as generated Python functions, for what has to be worked out again at each new size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

from pir import dims
from pir.dims import Atom, SymDim

Formula = Callable[[Sequence[int]], Any]

_LONGEST_CHAIN = 32  # Python's compiler recurses on a chain of additions


def symbols_in(thing: Any) -> frozenset[SymDim]:
    """Those of a dim, or of nested tuples of dims and other things."""
    if isinstance(thing, tuple):
        return frozenset().union(*map(symbols_in, thing))
    return thing.symbols if isinstance(thing, SymDim) else frozenset()


def numbered(symbols: Iterable[SymDim]) -> dict[SymDim, int]:
    return {symbol: place for place, symbol in enumerate(sorted(symbols, key=str))}


def formula(thing: Any, places: Mapping[SymDim, int]) -> Formula:
    """A function from the symbols' sizes, each at its place, to `thing` with a number for each dim in it."""
    writer = _Writer(places)
    result = writer.expression(thing)
    if not writer.lines:
        return _Generated.of("def formula(sizes):\n    return thing", {"thing": thing})
    return _Generated.of("\n    ".join(["def formula(sizes):", *writer.lines, f"return {result}"]), writer.namespace)


class _Generated(functools.partial[Any]):
    """A function that pickles as its source."""

    recipe: tuple[str, dict[str, Any]]

    @staticmethod
    def of(source: str, constants: dict[str, Any]) -> _Generated:
        namespace: dict[str, Any] = {"new_tuple": tuple.__new__, **constants}
        exec(_compiled(source), namespace)
        generated = _Generated(namespace.pop("formula"))
        generated.recipe = source, constants
        return generated

    def __reduce__(self) -> tuple[Any, ...]:
        return _Generated.of, self.recipe


@functools.lru_cache(1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<sizes>", "exec")


class _Writer:
    """Only numbers reach the source, never a symbol's name."""

    def __init__(self, places: Mapping[SymDim, int]) -> None:
        self._places = places
        self._names: dict[SymDim | Atom, str] = {}
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}

    def expression(self, thing: Any) -> str:
        if type(thing) is int:
            return str(thing)
        if isinstance(thing, SymDim):
            return self._names.get(thing) or self._let(thing, self._polynomial(thing))
        if not isinstance(thing, tuple):
            return self._constant(thing)
        members = f"({''.join(f'{self.expression(member)}, ' for member in thing)})"
        return members if type(thing) is tuple else f"new_tuple({self._constant(type(thing))}, {members})"

    def _polynomial(self, dim: SymDim) -> str:
        terms = [
            " * ".join([*([str(factor)] if factor != 1 or not atoms else []), *map(self._atom, atoms)])
            for atoms, factor in dim.terms.items()
        ]
        return " + ".join(terms) if len(terms) <= _LONGEST_CHAIN else f"sum(({', '.join(terms)}))"

    def _atom(self, atom: Atom) -> str:
        if atom in self._names:
            return self._names[atom]
        if atom.kind == "symbol":
            return self._let(atom, f"sizes[{self._places[dims.from_atom(atom)]}]")
        operands = [self.expression(operand) for operand in atom.operands]
        if atom.kind == "broadcast":
            return self._let(atom, f"next((size for size in ({', '.join(operands)}) if size != 1), 1)")
        if atom.kind == "positive_part":
            return self._let(atom, "{0} if {0} > 0 else 0".format(*operands))
        return self._let(atom, "{0} // {1} if {1} else 0".format(*operands))

    def _let(self, thing: SymDim | Atom, text: str) -> str:
        name = self._names[thing] = text if text.isidentifier() else f"v{len(self.lines)}"
        if name != text:
            self.lines.append(f"{name} = {text}")
        return name

    def _constant(self, thing: Any) -> str:
        self.namespace[name := f"c{len(self.namespace)}"] = thing
        return name
