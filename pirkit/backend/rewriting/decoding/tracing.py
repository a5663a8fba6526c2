"""The expression for one row of a weight, with as many loops over the rows as make every index affine."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pir import Operation, Value
from pir.dims import Dim, Shape
from pir.rewrite.folding import constant_value
from pirkit.backend.fusion.positions import split_axes
from pirkit.backend.fusion.storage import is_elementwise
from pirkit.backend.fusion.tracing import Guard, MustStore, Tracer
from pirkit.backend.loops.index import ZERO, Axis, Digit, Index, NotAffine, Position, SplitNeeded
from pirkit.backend.loops.ir import Apply, Checked, Expression, Load, Number

MOST_UNROLLED = 32
_LARGEST_TABLE = 4096


class UnrollNeeded(Exception):
    def __init__(self, axis: Axis) -> None:
        self.axis = axis


@dataclass
class Nest:
    """The axes over a weight's rows, and over its columns in runs of `phases`. Unrolled axes become numbers."""

    depth: list[Axis]
    columns: Axis
    phases: int = 1
    unrolled: set[Axis] = field(default_factory=set)

    @property
    def loops(self) -> list[Axis]:
        return [axis for axis in self.depth if axis not in self.unrolled]

    @property
    def copies(self) -> int:
        """How many rows are written out."""
        return self.phases * math.prod(int(axis.extent) for axis in self.unrolled)

    def split(self, needed: SplitNeeded) -> None:
        outer, inner = Axis(needed.axis.extent // needed.inner), Axis(needed.inner)
        if needed.axis is self.columns:
            self.columns, self.phases = outer, self.phases * int(needed.inner)
        else:
            place = self.depth.index(needed.axis)
            self.depth[place : place + 1] = outer, inner

    def rows(self) -> Iterator[Position]:
        ranges = [
            [ZERO + number for number in range(int(axis.extent))] if axis in self.unrolled else [Index.of(axis)]
            for axis in self.depth
        ]
        for places in itertools.product(*ranges):
            yield Position(Digit(place, axis.extent) for place, axis in zip(places, self.depth, strict=True))

    def repeats(self, variable: object) -> int | None:
        """If the variable is the column divided by a number: that number."""
        match variable:
            case Checked(position=Apply(primitive="floordiv", operands=(Number() as column, Number() as size))):
                is_column = column.index == Index.of(self.columns) and not size.index.terms
                return int(size.index.offset) if is_column else None
        return None

    def column(self, phase: int) -> Position:
        return Position.joined([Position.over([self.columns]), Position.at(ZERO + phase, self.phases)])


class _Leaves:
    """Stands for a Storage: the values that a decoder reads from memory."""

    def __init__(self, cuts: Container[Value]) -> None:
        self._cuts = cuts

    def __contains__(self, value: Value) -> bool:
        return value.op is None or value.op.name == "constant" or value in self._cuts

    def home(self, value: Value) -> Value:
        return value


def _block_size(index: Value, extent: Dim) -> int | None:
    """If the index is arange(n) // size, as it is for the scales of blocks, and is in range."""
    numbers = constant_value(index, depth=3) if index.ndim == 1 else None
    if numbers is None or numbers.shape != index.shape or not 0 < numbers[-1] < int(extent):
        return None
    size = int(np.argmax(numbers > 0))
    return size if size and np.array_equal(numbers, np.arange(len(numbers)) // size) else None


def _read(value: Value, index: Index, guard: Guard) -> Expression:
    if guard:
        raise NotAffine
    return Load(value, index)


class RowTracer(Tracer):
    """Also follows concats and short sums, which unrolling resolves. It stops at constants, arguments and `cuts`."""

    def __init__(self, nest: Nest, cuts: Container[Value]) -> None:
        super().__init__(_Leaves(cuts), _read)  # type: ignore[arg-type]
        self._nest = nest
        self.indices: dict[Checked, Value] = {}
        """The tensor that each checked position is an element of."""

    def compute(self, op: Operation, position: Position, guard: Guard = None) -> Expression:
        if not is_elementwise(op) and not hasattr(self, f"_{op.name}"):
            raise MustStore(op.result)
        return super().compute(op, position, guard)

    def _broadcast(self, position: Position, guard: Guard, result: Shape, x: Value, *, shape: Shape) -> Expression:
        try:
            return super()._broadcast(position, guard, result, x, shape=shape)
        except SplitNeeded as split:
            if (
                split.axis is not self._nest.columns
                or split.axis.divided
                or split.inner * self._nest.phases <= MOST_UNROLLED
            ):
                raise
        # So many columns share a number, such as a block's scale, that it is repeated when it is packed.
        self._nest.columns.divided = True
        try:
            return super()._broadcast(position, guard, result, x, shape=shape)
        finally:
            self._nest.columns.divided = False

    def _gather(
        self, position: Position, guard: Guard, result: Shape, x: Value, *indices: Value, **layout: Any
    ) -> Expression:
        axis = layout["axes"][0]
        if len(indices) == 1 and not layout["batch"] and (size := _block_size(indices[0], x.shape[axis])):
            places = split_axes(position, result, [axis])
            places[axis] = Position.at(places[axis].flat.divide(size)[0], x.shape[axis])
            return self.element(x, Position.joined(places), guard)
        if x not in self.storage and x.type.size <= _LARGEST_TABLE:
            raise MustStore(x, is_final=True)  # a table is computed once, not for each entry that is looked up
        return super()._gather(position, guard, result, x, *indices, **layout)

    def indexed_position(
        self, position: Position, guard: Guard, shape: Shape, indices: Sequence[Value], **layout: Any
    ) -> Position:
        found = super().indexed_position(position, guard, shape, indices, **layout)
        checks = [variable for variable in found.flat.terms if isinstance(variable, Checked)]
        fresh = [check for check in checks if check not in position.flat.terms]
        if len(fresh) != len(indices):
            raise NotAffine
        self.indices.update(zip(fresh, indices, strict=True))
        return found

    def _concat(self, position: Position, guard: Guard, result: Shape, *parts: Value, axis: int) -> Expression:
        places = split_axes(position, result, [axis])
        place = places[axis].flat
        for part in parts:
            if place.lies_within(part.shape[axis]):
                places[axis] = Position.at(place, part.shape[axis])
                return self.element(part, Position.joined(places), guard)
            place -= part.shape[axis]
        widest, stride = max(place.terms.items(), key=lambda term: abs(int(term[1])))
        if not isinstance(widest, Axis):
            raise NotAffine
        inner = math.gcd(*(int(part.shape[axis]) for part in parts)) // stride
        if inner > 1 and widest.extent > inner and widest.extent % inner == 0:
            raise SplitNeeded(widest, inner)
        if widest is self._nest.columns or widest.extent > MOST_UNROLLED:
            raise NotAffine
        raise UnrollNeeded(widest)

    def _reduce_sum(self, position: Position, guard: Guard, result: Shape, x: Value, *, axes: Any) -> Expression:
        sizes = [int(x.shape[axis]) for axis in axes]
        if not 0 < math.prod(sizes) <= MOST_UNROLLED or x.dtype.itemsize < 4:
            raise NotAffine
        kept, terms = position.cut(result), []
        for numbers in itertools.product(*map(range, sizes)):
            places = list(kept)
            for axis, number, size in sorted(zip(axes, numbers, sizes, strict=True)):
                places.insert(axis, Position.at(ZERO + number, size))
            terms.append(self.element(x, Position.joined(places), guard))
        return functools.reduce(lambda a, b: Apply("add", (a, b), x.dtype), terms)
