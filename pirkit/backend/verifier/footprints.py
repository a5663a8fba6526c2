"""The elements that an access touches, in plain integers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple


class Term(NamedTuple):
    stride: int
    extent: int

    @property
    def span(self) -> int:
        return abs(self.stride) * (self.extent - 1)


class Footprint(NamedTuple):
    """`offset`, plus each variable times its stride. Every variable takes at least two values, from 0 up."""

    terms: Mapping[Hashable, Term]
    offset: int

    @property
    def low(self) -> int:
        return self.offset - sum(term.span for term in self.terms.values() if term.stride < 0)

    @property
    def high(self) -> int:
        return self.offset + sum(term.span for term in self.terms.values() if term.stride > 0)

    @property
    def points(self) -> int:
        """How many values its variables take together. Several may name one element."""
        return math.prod(term.extent for term in self.terms.values())

    def stride(self, variable: Hashable) -> int:
        return self.terms[variable].stride if variable in self.terms else 0

    def without(self, variables: Collection[Hashable]) -> Footprint:
        return Footprint({v: term for v, term in self.terms.items() if v not in variables}, self.offset)

    def separated(self) -> set[Hashable]:
        """Variables of which two values never name one element, whatever the other variables are."""
        found = set()
        span, period = self.high - self.low, 0  # the longer strides that overlap are all multiples of `period`
        for variable, term in sorted(self.terms.items(), key=lambda item: -abs(item[1].stride)):
            if span - term.span < abs(term.stride) and (period == 0 or span < period):
                found.add(variable)
            else:
                period = math.gcd(period, term.stride)
            span -= term.span
        return found

    def includes(self, other: Footprint) -> bool:
        """Whether its elements are evenly spaced, and all of `other`'s are among them."""
        step = min((abs(term.stride) for term in self.terms.values()), default=1)
        has_no_gaps = self.separated() == self.terms.keys() and self.high - self.low == step * (self.points - 1)
        strides = [term.stride for term in (*self.terms.values(), *other.terms.values())]
        in_step = math.gcd(other.low - self.low, *strides) % step == 0
        return has_no_gaps and in_step and self.low <= other.low and other.high <= self.high

    def bounds_where(self, margins: Sequence[Footprint]) -> tuple[int, int] | None:
        """The first and the last element among the points at which no margin is negative, if there are any."""
        free = self.without([variable for margin in margins for variable in margin.terms])
        low, high = free.low, free.high
        for linked in _linked(margins):
            if not (ends := list(self._ends_where(linked))):
                return None
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _ends_where(self, margins: Sequence[Footprint]) -> Iterable[int]:
        """What the margins' variables add, at both ends of the longest one's range, for each point of the others."""
        extents = {variable: term.extent for margin in margins for variable, term in margin.terms.items()}
        *others, longest = sorted(extents, key=extents.__getitem__) or [None]
        for point in itertools.product(*(range(extents[variable]) for variable in others)):
            places = list(zip(others, point, strict=True))
            first, last = 0, extents.get(longest, 1) - 1
            for margin in margins:
                rest, stride = margin.offset + sum(margin.stride(v) * at for v, at in places), margin.stride(longest)
                if stride > 0:
                    first = max(first, -(rest // stride))
                elif stride < 0:
                    last = min(last, rest // -stride)
                elif rest < 0:
                    last = -1
            if first <= last:
                added = sum(self.stride(variable) * at for variable, at in places)
                yield from (added + self.stride(longest) * end for end in (first, last))


def _linked(margins: Sequence[Footprint]) -> list[list[Footprint]]:
    """The margins in sets that have no variable in common."""
    sets: list[list[Footprint]] = []
    for margin in margins:
        joined, apart = [margin], []
        for each in sets:
            if any(other.terms.keys() & margin.terms.keys() for other in each):
                joined += each
            else:
                apart.append(each)
        sets = [*apart, joined]
    return sets
