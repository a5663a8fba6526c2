"""Conditions on sizes: refuted when an op is built if they can be, else checked when the sizes are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pir import dims
from pir.dims import Dim, SymDim
from pir.errors import OutOfRangeError, PirError, ShapeError

Relation = Literal["==", ">=", "indexes", "broadcasts"]


class Requirement(NamedTuple):
    """`left == right`, `left >= right`, `left` is a position, maybe from the end, in an axis of size `right`,
    or the size `left` broadcasts to `right`.
    """

    left: Dim
    relation: Relation
    right: Dim
    message: str
    assumed: bool = False
    """Whether it is pirkit's own: the source model runs at other sizes too, but means something else there.

    An export may drop any other requirement, since the source fails where that does not hold. It must keep this one.
    """

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of the `require` op that states it."""
        return {name: value for name, value in self._asdict().items() if name != "assumed" or value}

    @property
    def margins(self) -> tuple[Dim, ...]:
        """Sizes that are all at least 0 exactly when the requirement holds."""
        if self.relation == "indexes":
            return self.right - 1 - self.left, self.left + self.right
        difference = self.left - self.right
        if self.relation == "broadcasts":
            difference *= self.left - 1
        return (difference,) if self.relation == ">=" else (difference, -difference)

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
        # Sizes that do not broadcast have no joint one, so only the number that the margins used makes sense.
        left, right = (
            dims.evaluate(side, sizes) if dims.symbols(side) <= sizes.keys() else side
            for side in (self.left, self.right)
        )
        bound = sorted(f"{s} = {sizes[s]}" for s in dims.symbols(self.left) | dims.symbols(self.right) if s in sizes)
        given = f" ({', '.join(bound)})" if bound else ""
        if self.relation == "indexes":
            return OutOfRangeError(f"{self.message}: index {left} is out of range for size {right}{given}")
        verdict = {"==": "is not", ">=": "is less than", "broadcasts": "is neither 1 nor"}[self.relation]
        return ShapeError(f"{self.message}: {left} {verdict} {right}{given}")
