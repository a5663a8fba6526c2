"""Conditions on sizes: refuted when an op is built if they can be, else checked when the sizes are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pir import dims
from pir.dims import Dim, SymDim
from pir.errors import OutOfRangeError, PirError, ShapeError

Relation = Literal["==", ">=", "indexes"]


class Requirement(NamedTuple):
    """`left == right`, `left >= right`, or `left` is a position, maybe from the end, in an axis of size `right`."""

    left: Dim
    relation: Relation
    right: Dim
    message: str

    @property
    def margins(self) -> tuple[Dim, ...]:
        """Sizes that are all at least 0 exactly when the requirement holds."""
        if self.relation == "indexes":
            return self.right - 1 - self.left, self.left + self.right
        difference = self.left - self.right
        return (difference, -difference) if self.relation == "==" else (difference,)

    def is_open(self) -> bool:
        """Whether it has to be checked at run time. Raises if it can never hold."""
        margins = self.margins
        if any(dims.is_nonnegative(-margin - 1) for margin in margins):
            raise self._error({})
        return not all(map(dims.is_nonnegative, margins))

    def check(self, sizes: Mapping[SymDim, int]) -> None:
        if any(dims.evaluate(margin, sizes) < 0 for margin in self.margins):
            raise self._error(sizes)

    def _error(self, sizes: Mapping[SymDim, int]) -> PirError:
        left, right = dims.substitute(self.left, sizes), dims.substitute(self.right, sizes)
        bound = sorted(f"{s} = {sizes[s]}" for s in dims.symbols(self.left) | dims.symbols(self.right) if s in sizes)
        given = f" ({', '.join(bound)})" if bound else ""
        if self.relation == "indexes":
            return OutOfRangeError(f"{self.message}: index {left} is out of range for size {right}{given}")
        verdict = "is not" if self.relation == "==" else "is less than"
        return ShapeError(f"{self.message}: {left} {verdict} {right}{given}")
