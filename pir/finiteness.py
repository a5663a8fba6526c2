"""Finding the first op that makes a NaN or an inf."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pir import dtypes
from pir.composite import COMPOSITE_TABLE
from pir.copying import inline
from pir.dtypes import Array
from pir.errors import Location, NonFiniteError
from pir.interpreter import Evaluate, run_observed
from pir.ir import Operation
from pir.primitive import PRIMITIVE_TABLE
from pir.program import Program, copy_program


class _Watch:
    """A built-in rule or gradient may make a NaN only to discard it, so there one counts when it comes out."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Array, NonFiniteError]] = {}
        """The arrays that owe a NaN or an inf to such an op, by their id."""
        self._latest: NonFiniteError | None = None

    def intercept(self, op: Operation, operands: Sequence[Array], evaluate: Evaluate) -> Sequence[Array]:
        place = _built_in_place(op.location)
        causes = [self._held[id(x)][1] for x in operands if id(x) in self._held]
        for cause in causes:
            if _built_in_place(cause.location) != place:
                raise cause
        before = self._latest
        results = evaluate(operands)
        for result in (x for x in results if not _is_finite(x)):
            if op.regions:
                inside = self._latest if self._latest is not before else None
                found = self._held[id(result)][1] if id(result) in self._held else inside
            else:
                found = _made(op, operands, result)
            if fault := causes[0] if causes else found:
                if place is None:
                    raise fault
                self._held[id(result)], self._latest = (result, fault), fault
        return results

    def observe(self, op: Operation, arrays: Sequence[Array]) -> None:
        for value, array in zip(op.results, arrays, strict=True):
            if id(array) in self._held and op.block and op.block.terminator in value.users:
                raise self._held[id(array)][1]


def _built_in_place(location: Location) -> Location | None:
    for depth, name in enumerate(location.rules, 1):
        if name.startswith("grad(") or (name in COMPOSITE_TABLE and COMPOSITE_TABLE[name].is_built_in):
            return Location(location.source, location.rules[:depth])
    return None


def _is_real(x: Array) -> bool:
    return x.dtype in dtypes.FLOATS or x.dtype in dtypes.NARROW_FLOATS


def _is_finite(x: Array) -> bool:
    return not _is_real(x) or bool(np.isfinite(x).all())


def _made(op: Operation, operands: Sequence[Array], result: Array) -> NonFiniteError | None:
    """A NaN where no operand has one, or an inf where all are finite. A constant, such as a mask's, is meant."""
    if not operands or not all(x.size for x in operands):
        return None
    by_element = PRIMITIVE_TABLE[op.name].scalar is not None
    had_nan: Any = np.False_
    was_finite: Any = np.True_
    for x in filter(_is_real, operands):
        had_nan = had_nan | (np.isnan(x) if by_element else np.isnan(x).any())
        was_finite = was_finite & (np.isfinite(x) if by_element else np.isfinite(x).all())
    is_new = (np.isnan(result) & ~had_nan) | (np.isinf(result) & was_finite)
    if not is_new.any():
        return None
    first = tuple(map(int, np.unravel_index(np.argmax(is_new), result.shape)))
    made = "NaN" if np.isnan(result[first]) else str(result[first])
    if by_element:
        sources = " and ".join(str(x[first]) for x in operands)
    else:
        sources = "finite values" if was_finite else "values that hold an inf"
    where = f", in {is_new.sum()} of {result.size} elements, first at {list(first)}" if result.ndim else ""
    return NonFiniteError(f"{op.name} makes {made} from {sources}{where}").at(op.location)


def run_checked(prog: Program, feed: Mapping[str, Any]) -> dict[str, Array]:
    lowered = copy_program(prog, prog.state)  # so that each op has its whole location
    while composites := [op for op in lowered.walk() if op.body]:
        for op in composites:
            inline(op)
    watch = _Watch()
    return run_observed(lowered, feed, watch.observe, watch.intercept)
