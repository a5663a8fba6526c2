"""The expression for one element of a value. Movement ops vanish into the indices of its loads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pir import Operation, Value, dims
from pir.dims import Dim, Shape
from pir.dtypes import BOOL
from pirkit.backend.fusion.positions import divided, split_axes, split_runs, unfolded_position, window_position
from pirkit.backend.fusion.storage import Storage, is_elementwise
from pirkit.backend.loops.index import ZERO, Digit, Index, NotAffine, Position, SplitNeeded
from pirkit.backend.loops.ir import Apply, AtLeastZero, Checked, Expression, Literal, Number

Guard = Expression | None
Reader = Callable[[Value, Index, Guard], Expression]


class MustStore(Exception):
    """`value` cannot be computed where it is used. Unless that `is_final`, a reshape may name a cheaper one."""

    def __init__(self, value: Value, is_final: bool = False) -> None:
        self.value, self.is_final = value, is_final


class Tracer:
    """Follows values back to those that are stored, which it asks `read` for.

    A guard says whether a position lies in the tensor at all, as it need not beneath a pad.
    """

    def __init__(self, storage: Storage, read: Reader) -> None:
        self.storage, self.read = storage, read
        self.checks: list[Checked] = []
        self.ops: dict[Operation, None] = {}
        self._known: dict[Any, Expression] = {}

    def element(self, value: Value, position: Position, guard: Guard = None) -> Expression:
        op = value.op
        if 0 in value.shape:
            return Literal(value.dtype, 0)  # never evaluated
        if op and op.name == "constant" and value.type.size == 1:
            return Literal(value.dtype, op.attributes["value"].item())
        if op is None or value in self.storage:
            return self.read(self.storage.home(value), position.flat, guard)
        key = (value, position.digits, guard)
        if key not in self._known:
            try:
                self._known[key] = self.compute(op, position, guard)
            except NotAffine:
                raise MustStore(value) from None
        return self._known[key]

    def compute(self, op: Operation, position: Position, guard: Guard = None) -> Expression:
        """The element by the op's own formula, even if the result is stored."""
        self.ops[op] = None
        if is_elementwise(op):
            operands = tuple([self.element(operand, position, guard) for operand in op.operands])
            return Apply(op.name, operands, op.result.dtype)
        rule: Callable[..., Expression] = getattr(self, f"_{op.name}")
        return rule(position, guard, op.result.shape, *op.operands, **op.attributes)

    def _iota(self, position: Position, guard: Guard, result: Shape, *, size: Dim) -> Expression:
        return Number(position.flat)

    def _dim_value(self, position: Position, guard: Guard, result: Shape, *, dim: Dim) -> Expression:
        return Number(ZERO + dim)

    def _reshape(self, position: Position, guard: Guard, result: Shape, x: Value, *, shape: Shape) -> Expression:
        if x.type.size != dims.product(result) and self.storage.home(x) not in self.storage:
            raise MustStore(x, is_final=True)  # only a run shows that the sizes agree, so x's axes cannot be cut out
        try:
            return self.element(x, position, guard)
        except MustStore as failure:
            # Storing what is reshaped costs less than storing, say, a broadcast inside it.
            raise (failure if failure.is_final else MustStore(x, is_final=True)) from None

    def _transpose(self, position: Position, guard: Guard, result: Shape, x: Value, *, axes: Any) -> Expression:
        moved = [axis for axis in axes if x.shape[axis] != 1]
        successors = dict(itertools.pairwise(sorted(moved)))
        runs: list[list[int]] = []
        for axis in moved:
            if runs and successors.get(runs[-1][-1]) == axis:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        parts = position.cut([dims.product(x.shape[axis] for axis in run) for run in runs])
        in_order = sorted(zip(runs, parts, strict=True), key=lambda pair: pair[0])
        return self.element(x, Position.joined(part for _, part in in_order), guard)

    def _broadcast(self, position: Position, guard: Guard, result: Shape, x: Value, *, shape: Shape) -> Expression:
        own = (1,) * (len(shape) - x.ndim) + x.shape
        new = [axis for axis, size in enumerate(own) if size != shape[axis]]
        try:
            runs = split_runs(position, shape, new)
        except SplitNeeded as split:
            runs = split_runs(_divided(position, split), shape, new)
        return self.element(x, Position.joined(part for is_new, part in runs if not is_new), guard)

    def _slice(
        self, position: Position, guard: Guard, result: Shape, x: Value, *, starts: Shape, sizes: Shape, steps: Any
    ) -> Expression:
        return self.element(x, window_position(position, sizes, x.shape, starts, steps), guard)

    def _pad(
        self, position: Position, guard: Guard, result: Shape, x: Value, fill: Value, *, low: Shape, high: Shape
    ) -> Expression:
        padded = [axis for axis in range(x.ndim) if (low[axis], high[axis]) != (0, 0)]
        parts = split_axes(position, result, padded)
        inside: Guard = None
        for axis in padded:
            place = parts[axis].flat - low[axis]
            parts[axis] = Position.at(place, x.shape[axis])
            for amount, margin in ((low[axis], place), (high[axis], place * -1 + (x.shape[axis] - 1))):
                bounds = margin.bounds()
                if not dims.is_nonnegative(-amount) and not (bounds and dims.is_nonnegative(bounds[0])):
                    inside = _both(inside, AtLeastZero(margin))
        element = self.element(x, Position.joined(parts), _both(guard, inside))
        if inside is None:
            return element
        return Apply("select", (inside, element, self.element(fill, Position(()), guard)), x.dtype)

    def _unfold(self, position: Position, guard: Guard, result: Shape, x: Value, **geometry: Any) -> Expression:
        return self.element(x, unfolded_position(position, result, x.shape, **geometry), guard)

    def _gather(
        self, position: Position, guard: Guard, result: Shape, x: Value, *indices: Value, **layout: Any
    ) -> Expression:
        return self.element(x, self.indexed_position(position, guard, x.shape, indices, **layout), guard)

    def indexed_position(
        self, position: Position, guard: Guard, shape: Shape, indices: Sequence[Value], **layout: Any
    ) -> Position:
        """Where in a tensor of `shape` the element at `position` of a gather's result comes from."""
        axes, batch = layout["axes"], layout["batch"]
        gaps = [shape[start + 1 : stop] for start, stop in itertools.pairwise([*axes, len(shape)])]
        runs = [shape[:batch], shape[batch : axes[0]], indices[0].shape[batch:], *gaps]
        shared, leading, listed, *trailing = position.cut([dims.product(run) for run in runs])
        parts = [shared, leading]
        for axis, index, gap in zip(axes, indices, trailing, strict=True):
            wanted = self.element(index, Position.joined([shared, listed]), guard)
            self.checks.append(Checked(wanted, shape[axis], layout["wrap"], guard))
            parts += [Position.at(Index.of(self.checks[-1]), shape[axis]), gap]
        return Position.joined(parts)


def _divided(position: Position, split: SplitNeeded) -> Position:
    """With a quotient and a remainder in place of the axis, if it is one that is `divided`."""
    whole, digits = Digit(Index.of(split.axis), split.axis.extent), list(position.digits)
    if not split.axis.divided or whole not in digits:
        raise split
    place = digits.index(whole)
    digits[place : place + 1] = divided(split.axis, (whole.size // split.inner, split.inner)).digits
    return Position(digits)


def _both(a: Guard, b: Guard) -> Guard:
    return Apply("and", (a, b), BOOL) if a and b else a or b
