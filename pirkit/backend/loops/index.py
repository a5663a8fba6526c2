"""Index arithmetic. Every index is affine: where a reshape would need a division, an axis is split instead."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from pir import dims
from pir.dims import Dim


@dataclass(eq=False)
class Axis:
    """A loop's variable, from 0 to `extent`. A `rigid` one cannot be split.

    For a broadcast's sake one that is `divided` is not split either: each iteration divides instead.
    """

    extent: Dim
    rigid: bool = False
    divided: bool = False


class Start(NamedTuple):
    """Where the present block of an axis begins."""

    axis: Axis


class SplitNeeded(Exception):
    """An index would be affine if `axis` were two axes, the second of extent `inner`."""

    def __init__(self, axis: Axis, inner: Dim) -> None:
        self.axis, self.inner = axis, inner


class NotAffine(Exception):
    """No split makes an index affine."""


class Index:
    """A sum of variables times sizes, plus a size. A variable is an axis, a block's start or a value from data."""

    __slots__ = ("offset", "terms")

    def __init__(self, terms: Mapping[Any, Dim], offset: Dim = 0) -> None:
        self.terms, self.offset = terms, offset

    @staticmethod
    def of(variable: Hashable) -> Index:
        return Index({variable: 1})

    def __add__(self, other: Index | Dim) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        terms = dict(self.terms)
        for variable, stride in other.terms.items():
            terms[variable] = terms[variable] + stride if variable in terms else stride
            if terms[variable] == 0:
                del terms[variable]
        return Index(terms, self.offset + other.offset)

    def __mul__(self, factor: Dim) -> Index:
        if factor == 1:
            return self
        if factor == 0:
            return ZERO
        return Index({variable: stride * factor for variable, stride in self.terms.items()}, self.offset * factor)

    def __sub__(self, other: Index | Dim) -> Index:
        return self + other * -1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((frozenset(self.terms), self.offset))

    def stride(self, axis: Axis) -> Dim:
        return self.terms.get(axis, 0)

    def bounds(self) -> tuple[Dim, Dim] | None:
        """The least and the greatest value, if the sign of every stride is known."""
        if self.offset == 0 and (count := self._dense_count()) is not None:
            return 0, count - 1
        low = high = self.offset
        for variable, stride in self.terms.items():
            if dims.is_nonnegative(stride):
                high += stride * (variable.extent - 1)
            elif dims.is_nonnegative(-stride):
                low += stride * (variable.extent - 1)
            else:
                return None
        return low, high

    def lies_within(self, size: Dim) -> bool:
        bounds = self.bounds()
        return bounds is not None and dims.is_nonnegative(bounds[0]) and dims.is_nonnegative(size - 1 - bounds[1])

    def _dense_count(self) -> Dim | None:
        """How many values the index takes, if its variables count through them as the digits of a number do."""
        by_stride = {stride: variable for variable, stride in self.terms.items()}
        count: Dim = 1
        for _ in self.terms:
            if count not in by_stride:
                return None
            count = count * by_stride.pop(count).extent
        return count

    def divide(self, size: Dim) -> tuple[Index, Index]:
        """The quotient and the remainder."""
        if size == 1:
            return self, ZERO
        whole, rest = {}, {}
        for variable, stride in self.terms.items():
            if (ratio := exact_quotient(stride, size)) is None:
                rest[variable] = stride
            else:
                whole[variable] = ratio
        carried, left = _divide_offset(self.offset, size)
        remainder = Index(rest, left)
        if remainder == ZERO or remainder.lies_within(size):
            return Index(whole, carried), remainder
        for variable, stride in rest.items():
            inner = exact_quotient(size, -stride if dims.is_nonnegative(-stride) else stride)
            can_split = isinstance(variable, Axis) and not variable.rigid
            if can_split and inner is not None and exact_quotient(variable.extent, inner) not in (None, 1):
                raise SplitNeeded(variable, inner)
        raise NotAffine


ZERO = Index({})


def _divide_offset(offset: Dim, size: Dim) -> tuple[Dim, Dim]:
    if isinstance(offset, int) and isinstance(size, int):
        return divmod(offset, size)
    quotient, rest = dims.long_divide(offset, size)
    return (quotient - 1, rest + size) if isinstance(rest, int) and rest < 0 else (quotient, rest)


@lru_cache(1 << 14)
def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if that is provably a whole number."""
    if b == 0:
        return None
    quotient, rest = divmod(a, b) if isinstance(a, int) and isinstance(b, int) else dims.long_divide(a, b)
    return quotient if rest == 0 else None


class Digit(NamedTuple):
    place: Index
    size: Dim


class Position:
    """An element of a tensor, as the digits of its row-major number. So a reshape leaves a position as it is."""

    __slots__ = ("digits",)

    def __init__(self, digits: Iterable[Digit]) -> None:
        self.digits = tuple([digit for digit in digits if digit.size != 1])

    @staticmethod
    def at(place: Index, size: Dim) -> Position:
        return Position([Digit(place, size)])

    @staticmethod
    def over(axes: Iterable[Axis]) -> Position:
        return Position([Digit(Index.of(axis), axis.extent) for axis in axes])

    @staticmethod
    def joined(parts: Iterable[Position]) -> Position:
        return Position([digit for part in parts for digit in part.digits])

    @property
    def flat(self) -> Index:
        return _flatten(self.digits).place

    def cut(self, sizes: Sequence[Dim]) -> list[Position]:
        """The position along each axis of a tensor of shape `sizes`."""
        digits, parts = list(self.digits), []
        leading = next((axis for axis, size in enumerate(sizes) if size != 1), len(sizes))
        for axis in reversed(range(len(sizes))):
            parts.append(Position(digits if axis == leading else _take_digits(digits, sizes[axis])))
        return parts[::-1]


def _flatten(digits: Sequence[Digit]) -> Digit:
    place, size = digits[0] if digits else (ZERO, 1)
    for digit in digits[1:]:
        place, size = place * digit.size + digit.place, size * digit.size
    return Digit(place, size)


def _take_digits(digits: list[Digit], size: Dim) -> list[Digit]:
    """Remove and return the last digits, as many as count to `size`."""
    taken: list[Digit] = []
    count: Dim = 1
    while count != size and digits and exact_quotient(count, size) is None:
        taken.insert(0, digits.pop())
        count = count * taken[0].size
    if count == size:
        return taken
    quotient, remainder = _flatten(taken).place.divide(size)
    digits.append(Digit(quotient, count // size))
    return [Digit(remainder, size)]
