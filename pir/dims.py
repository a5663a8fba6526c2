"""Symbolic sizes.

A `Dim` is an int or a `SymDim`: an interned polynomial in canonical form, so `==` means "provably equal".
Its variables are symbols (never negative), `a // b`, `max(a, 0)` and `broadcast(a, b, ...)`. Remainders, minima and
maxima are written with those, which gives different spellings of one size the same form.
"""

from __future__ import annotations

import itertools
import json
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from pir.errors import ShapeError, TraceError

Dim: TypeAlias = "int | SymDim"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Sizes: TypeAlias = "dict[SymDim, int]"

_PROOF_DEPTH = 6
# A few lines of a corrupt model can describe a formula that no memory holds.
_MOST_TERMS = 2**13
_MOST_EXTRA_STEPS = 256
_fresh_numbers = itertools.count()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _memoised(function: _Function) -> _Function:
    return cast(_Function, lru_cache(1 << 16)(function))


class SymbolicSizeError(TraceError):
    """Python needed the number behind a symbolic size."""

    def __init__(self, dim: Dim, wanted: str, remedy: str = "") -> None:
        problem = f"{wanted} needs the value of the size {dim}, which is known only when the program runs"
        super().__init__(f"{problem}; {remedy}" if remedy else problem)
        self.dim = dim


@dataclass(frozen=True, slots=True, order=True)
class Atom:
    """A variable of a polynomial. `text` identifies it."""

    text: str
    kind: Literal["symbol", "floordiv", "positive_part", "broadcast"]
    operands: tuple[Any, ...]

    def __hash__(self) -> int:
        return hash(self.text)


@dataclass(frozen=True)
class SizeFormula:
    """A real number computed from symbolic sizes, such as `n ** -0.5`. In an op it acts as a Python float."""

    function: Callable[[Any, Any], Any]
    left: Any
    right: Any

    def __neg__(self) -> SizeFormula:
        return SizeFormula(operator.mul, -1.0, self)

    def __float__(self) -> float:
        return float(self.function(float(self.left), float(self.right)))  # raises, naming the size

    def __bool__(self) -> bool:
        return bool(float(self))


def _formula_method(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float | np.number | SymDim | SizeFormula):
            return NotImplemented
        return SizeFormula(function, other, self) if reflected else SizeFormula(function, self, other)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(SizeFormula, f"__{_name}__", _formula_method(getattr(operator, _name)))
    setattr(SizeFormula, f"__r{_name}__", _formula_method(getattr(operator, _name), reflected=True))


def _arithmetic(
    exact: Callable[[Any, Any], Dim], inexact: Callable[[Any, Any], Any] | None
) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator and its reflection: `exact` between whole numbers, else a formula of `inexact`."""

    def make(reflected: bool) -> Callable[[Any, Any], Any]:
        def method(self: SymDim, other: Any) -> Any:
            if isinstance(other, int | np.integer):
                other = int(other)
            elif not isinstance(other, SymDim):
                return _formula_method(inexact, reflected)(self, other) if inexact else NotImplemented
            return exact(other, self) if reflected else exact(self, other)

        return method

    return make(False), make(True)


class SymDim:
    """A size that is known only when the program runs."""

    __slots__ = ("__weakref__", "symbols", "terms", "text")
    __array_ufunc__ = None
    terms: dict[Monomial, int]
    symbols: frozenset[SymDim]
    text: str

    __add__, __radd__ = _arithmetic(lambda a, b: _add(a, b, 1), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _add(a, b, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda a, b: _multiply(a, b), operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _floor_divide(a, b), None)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - _floor_divide(a, b) * b, None)
    __truediv__ = _formula_method(operator.truediv)
    __rtruediv__ = _formula_method(operator.truediv, reflected=True)
    __rpow__ = _formula_method(operator.pow, reflected=True)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int | np.integer) and exponent >= 0:
            return product([self] * int(exponent))
        return _formula_method(operator.pow)(self, exponent)

    def __neg__(self) -> Dim:
        return _add(0, self, -1)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self.name == other
        return self is other if isinstance(other, int | SymDim) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.text)

    def __ge__(self, other: Any) -> bool:
        return _decide(self - other) if isinstance(other, _WHOLE) else NotImplemented

    def __le__(self, other: Any) -> bool:
        return _decide(other - self) if isinstance(other, _WHOLE) else NotImplemented

    def __gt__(self, other: Any) -> bool:
        return _decide(self - other - 1) if isinstance(other, _WHOLE) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return _decide(other - self - 1) if isinstance(other, _WHOLE) else NotImplemented

    def __bool__(self) -> bool:
        if is_nonnegative(self - 1) or is_nonnegative(-self - 1):
            return True
        raise SymbolicSizeError(self, "a truth test")

    def __index__(self) -> NoReturn:
        raise SymbolicSizeError(self, "a Python int")

    def __float__(self) -> NoReturn:
        raise SymbolicSizeError(self, "a Python float")

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return from_terms, (self.terms,)

    @property
    def atom(self) -> Atom | None:
        """The one variable that this dim is, if it is nothing more."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    @property
    def name(self) -> str | None:
        """The symbol's name, if this dim is a bare symbol."""
        atom = self.atom
        return atom.operands[0] if atom and atom.kind == "symbol" else None


_WHOLE = (int, np.integer, SymDim)
_interned: weakref.WeakValueDictionary[str, SymDim] = weakref.WeakValueDictionary()


def symbol(name: str) -> SymDim:
    """The size called `name`. Names that start with $ belong to sizes that depend on data."""
    bare = name.isascii() and (name.isidentifier() or (name[:1] == "$" and name[1:].isdigit()))
    text = name if bare and name not in ("max", "min") else json.dumps(name)
    return from_atom(Atom(text, "symbol", (name,)))


def fresh_symbol() -> SymDim:
    """A new symbol, for a size that an op finds in its data."""
    return symbol(f"${next(_fresh_numbers)}")


def is_fresh(dim: SymDim) -> bool:
    return dim.text[0] == "$" and dim.name is not None


def as_dim(value: Any) -> Dim:
    """A dim from an int, a symbol's name or a dim."""
    if isinstance(value, SymDim):
        return value
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and value and not value.startswith("$"):
        return symbol(value)
    raise ShapeError(f"a dim must be an int, or for a dynamic size a name such as 'batch', but is {value!r}")


def terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, SymDim) else {(): dim} if dim else {}


def symbols(dim: Dim) -> frozenset[SymDim]:
    return dim.symbols if isinstance(dim, SymDim) else frozenset()


def from_atom(atom: Atom) -> SymDim:
    dim = from_terms({(atom,): 1})
    assert isinstance(dim, SymDim)
    return dim


def from_terms(coefficients: Mapping[Monomial, int]) -> Dim:
    ordered = sorted((term for term in coefficients.items() if term[1]), key=lambda t: (-len(t[0]), t[0]))
    if not ordered or not ordered[0][0]:
        return coefficients.get((), 0)
    text = _polynomial_text(ordered)
    dim = _interned.get(text)
    if dim is None:
        dim = SymDim()
        dim.terms, dim.text = dict(ordered), text
        atoms = {atom for monomial in dim.terms for atom in monomial}
        dim.symbols = frozenset({dim}) if dim.name is not None else frozenset().union(*map(_atom_symbols, atoms))
        dim = _interned.setdefault(text, dim)
    return dim


def _atom_symbols(atom: Atom) -> frozenset[SymDim]:
    if atom.kind == "symbol":
        return frozenset({from_atom(atom)})
    return frozenset().union(*map(symbols, atom.operands))


def _polynomial_text(ordered: list[tuple[Monomial, int]]) -> str:
    text = ""
    for monomial, coefficient in ordered:
        factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
        text += sign + "*".join(factors + [atom.text for atom in monomial])
    return text


@_memoised
def _add(a: Dim, b: Dim, factor: int) -> Dim:
    found = dict(terms(a))
    for monomial, coefficient in terms(b).items():
        found[monomial] = found.get(monomial, 0) + factor * coefficient
    return from_terms(found)


@_memoised
def _multiply(a: Dim, b: Dim) -> Dim:
    if len(terms(a)) * len(terms(b)) > _MOST_TERMS:
        raise _too_complicated()
    found: dict[Monomial, int] = {}
    for (left, c), (right, d) in itertools.product(terms(a).items(), terms(b).items()):
        monomial = tuple(sorted(left + right))
        found[monomial] = found.get(monomial, 0) + c * d
    return from_terms(found)


def _too_complicated() -> ShapeError:
    return ShapeError("the formula of a size has too many terms; fix some of the dynamic dims")


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, in linear time. `sum` would intern every partial result."""
    found: dict[Monomial, int] = {}
    for dim in dims:
        for monomial, coefficient in terms(dim).items():
            found[monomial] = found.get(monomial, 0) + coefficient
    return from_terms(found)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def long_divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Polynomials q and r with a = q*b + r, where b's leading term divides no term of r."""
    leader, scale = next(iter(terms(b).items()))
    needed = Counter(leader)
    quotient: Dim = 0
    for _ in range(len(terms(a)) + _MOST_EXTRA_STEPS):
        for monomial, coefficient in terms(a).items():
            if coefficient % scale == 0 and not needed - Counter(monomial):
                part = from_terms({tuple(sorted((Counter(monomial) - needed).elements())): coefficient // scale})
                quotient, a = quotient + part, a - part * b
                break
        else:
            return quotient, a
    raise _too_complicated()


@_memoised
def _floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ShapeError(f"the size {a} is divided by zero")
    if isinstance(b, int) and b < 0:
        return _floor_divide(-a, -b)
    quotient, rest = long_divide(a, b)
    if isinstance(b, int):
        carried = terms(rest).get((), 0) // b
        quotient, rest = quotient + carried, rest - carried * b
    elif len(b.terms) > 1 and rest != 0:
        quotient, rest = 0, a  # a partial quotient would only obscure the size
    if rest == 0 or (is_nonnegative(rest) and is_nonnegative(b - 1 - rest)):
        return quotient
    common = math.gcd(*terms(rest).values(), *terms(b).values())
    rest, b = long_divide(rest, common)[0], long_divide(b, common)[0]
    offset = terms(rest).get((), 0)
    inner = _lone_atom(rest - offset)
    if inner and inner.kind == "floordiv" and is_nonnegative(b):
        top, bottom = inner.operands
        return quotient + _floor_divide(top + offset * bottom, bottom * b)
    return quotient + from_atom(Atom(f"({_grouped(rest)} // {_grouped(b)})", "floordiv", (rest, b)))


def _lone_atom(dim: Dim) -> Atom | None:
    return dim.atom if isinstance(dim, SymDim) else None


def _grouped(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or dim.atom else f"({dim})"


def _positive_part(dim: Dim) -> Dim:
    if is_nonnegative(dim):
        return dim
    if is_nonnegative(-dim):
        return 0
    if next(iter(terms(dim).values())) < 0:
        return dim + _positive_part(-dim)
    offset = terms(dim).get((), 0)
    inner = _lone_atom(dim - offset)
    if inner and inner.kind == "positive_part" and offset < 0:
        return _positive_part(inner.operands[0] + offset)
    return from_atom(Atom(f"max({dim}, 0)", "positive_part", (dim,)))


def dim_max(a: Dim, b: Dim) -> Dim:
    """The larger of two sizes."""
    return b + _excess(a, b)


def dim_min(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes."""
    return a - _excess(a, b)


def _excess(a: Dim, b: Dim) -> Dim:
    if not (isinstance(a, _WHOLE) and isinstance(b, _WHOLE)):
        raise ShapeError(f"dim_min and dim_max take ints and symbolic sizes, but got {a!r} and {b!r}")
    return _positive_part(as_dim(a - b))


def broadcast_size(sizes: Iterable[Dim]) -> Dim:
    """Of sizes that are each 1 or one and the same number, that number."""
    members = {member for size in sizes for member in broadcast_members(size) or [size]} - {1}
    ordered = sorted(members, key=lambda size: (isinstance(size, SymDim), str(size))) or [1]
    if len(ordered) == 1 or isinstance(ordered[0], int):
        return ordered[0]
    return from_atom(Atom(f"broadcast({', '.join(map(str, ordered))})", "broadcast", tuple(ordered)))


def broadcast_members(dim: Dim) -> tuple[SymDim, ...]:
    """The sizes that `dim` is the `broadcast_size` of; none if it is no such size."""
    atom = _lone_atom(dim)
    return atom.operands if atom and atom.kind == "broadcast" else ()


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved."""
    return dim >= 0 if isinstance(dim, int) else _prove_nonnegative(dim, _PROOF_DEPTH)


@_memoised
def _prove_nonnegative(dim: Dim, depth: int) -> bool:
    if all(c > 0 and all(map(_is_nonnegative_atom, monomial)) for monomial, c in terms(dim).items()):
        return True
    compound = [atom for monomial in terms(dim) for atom in monomial if atom.kind in ("floordiv", "positive_part")]
    if not depth or not compound:
        return False
    # Replace the outermost variable by the bounds that it has.
    atom = max(compound, key=lambda candidate: len(candidate.text))
    factor, rest = long_divide(dim, from_atom(atom))
    rising = _prove_nonnegative(factor, depth - 1)
    if not rising and not _prove_nonnegative(-factor, depth - 1):
        return False
    if atom.kind == "positive_part":
        cases = (_prove_nonnegative(case, depth - 1) for case in (rest, rest + factor * atom.operands[0]))
        return any(cases) if rising else all(cases)
    top, bottom = atom.operands
    if rising and _is_nonnegative_atom(atom) and _prove_nonnegative(rest, depth - 1):
        return True
    # The scaled sum is a multiple of `bottom`, so to exceed -bottom is to be at least 0.
    scaled = rest * bottom + factor * (top - bottom + 1 if rising else top)
    return is_nonnegative(bottom - 1) and _prove_nonnegative(scaled + bottom - 1, depth - 1)


def _is_nonnegative_atom(atom: Atom) -> bool:
    return atom.kind != "floordiv" or all(map(is_nonnegative, atom.operands))


def _decide(difference: Dim) -> bool:
    if is_nonnegative(difference):
        return True
    if is_nonnegative(-difference - 1):
        return False
    raise SymbolicSizeError(difference, "a comparison", "pk.less(a, b) and its kin compare sizes then, for pk.cond")


def substitute(dim: Dim, values: Mapping[SymDim, Any]) -> Dim:
    """`dim` with some symbols, or results of `broadcast_size`, replaced by ints or by other dims."""
    if isinstance(dim, int) or (values.keys().isdisjoint(dim.symbols) and "broadcast(" not in dim.text):
        return dim
    if dim in values:
        replacement: Dim = values[dim]
        return replacement
    return total(
        coefficient * product(_substitute_atom(atom, values) for atom in monomial)
        for monomial, coefficient in dim.terms.items()
    )


def _substitute_atom(atom: Atom, values: Mapping[SymDim, Any]) -> Dim:
    if atom.kind == "symbol":
        return substitute(from_atom(atom), values)
    operands = [substitute(operand, values) for operand in atom.operands]
    if atom.kind == "broadcast":
        whole = from_atom(atom)
        return cast(Dim, values[whole]) if whole in values else broadcast_size(operands)
    if atom.kind == "positive_part":
        return _positive_part(operands[0])
    return 0 if operands[1] == 0 else operands[0] // operands[1]  # only an empty tensor divides by zero


def evaluate(dim: Dim, sizes: Mapping[SymDim, int]) -> int:
    """The number that `dim` is once its symbols are bound."""
    return _evaluate(sizes, {}, dim)


def evaluator(sizes: Mapping[SymDim, int]) -> Callable[[Dim], int]:
    """`evaluate` for many dims at the same sizes: each is worked out once."""
    return partial(_evaluate, sizes, {symbol.text: size for symbol, size in sizes.items()})


def _evaluate(sizes: Mapping[SymDim, int], known: dict[str, int], dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    if dim.text not in known:
        size = 0
        for monomial, term in dim.terms.items():
            for atom in monomial:
                if atom.text not in known:
                    known[atom.text] = _evaluate_atom(sizes, known, atom)
                term *= known[atom.text]
            size += term
        known[dim.text] = size
    return known[dim.text]


def _evaluate_atom(sizes: Mapping[SymDim, int], known: dict[str, int], atom: Atom) -> int:
    if atom.kind == "symbol":
        if (bound := _interned.get(atom.text)) is None or bound not in sizes:
            raise ShapeError(f"the size {atom.text} is unknown: no input or earlier op gives it")
        return sizes[bound]
    operands = [_evaluate(sizes, known, operand) for operand in atom.operands]
    if atom.kind == "broadcast":
        return next((size for size in operands if size != 1), 1)
    if atom.kind == "positive_part":
        return max(operands[0], 0)
    return 0 if operands[1] == 0 else operands[0] // operands[1]
