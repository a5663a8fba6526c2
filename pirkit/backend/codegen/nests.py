"""A kernel's loops: over its units, and over the part of each axis that a unit has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from pirkit.backend.codegen.blocks import VECTOR_MULTIPLE
from pirkit.backend.codegen.expressions import UNIT_DEPTH, ExpressionEmitter
from pirkit.backend.codegen.writer import Code, Writer
from pirkit.backend.loops.index import Axis, Start
from pirkit.backend.loops.ir import (
    BLOCK_SIZES,
    Apply,
    Expression,
    Kernel,
    Product,
    divisions_of,
)


class Nest:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.writer = kernel, Writer()
        self.expressions = ExpressionEmitter(self.writer)
        self._ranges: dict[Axis, tuple[Code, Code]] = {}

    @contextmanager
    def units(self) -> Iterator[None]:
        """The last axis varies fastest from unit to unit."""
        writer, blocked = self.writer, self.kernel.blocked
        with writer.scope("for unit in range(begin, end):"):
            axes, rest = [*self.kernel.outer, *blocked], Code("unit", UNIT_DEPTH)
            for axis in reversed(axes):
                extent = count = self.extent(axis)
                if axis in blocked:
                    block = self.size(BLOCK_SIZES[blocked.index(axis)], "block")
                    count = extent if axis is axes[0] else writer.let("n", f"({extent} + {block} - 1) // {block}")
                place = rest if axis is axes[0] else writer.let("i", f"{rest} % {count}", rest)
                rest = rest if axis is axes[0] else writer.let("rest", f"{rest} // {count}", rest)
                if axis in blocked:
                    start = writer.remember(Start(axis), writer.let("start", f"{place} * {block}", place))
                    self._ranges[axis] = start, writer.let("stop", f"min({start} + {block}, {extent})", start)
                else:
                    writer.remember(axis, place)
            if self.kernel.spanned:
                self._narrow_to_span()
            yield

    def _narrow_to_span(self) -> None:
        """In whole vectors and panels, and with some columns left, whose totals then mean what the whole row's do."""
        writer, opening = self.writer, self.kernel.stages[0]
        assert isinstance(opening, Product)
        extent, first, last = self.extent(opening.columns), writer.name("first"), writer.name("last")
        writer.line(f"{first} = max({extent} - 1, 0)")
        writer.line(f"{last} = 0")
        with self.loops([opening.rows]):
            low, high = map(self.expressions.value, opening.span)
            writer.line(f"{first} = min({first}, integer({low}))")
            writer.line(f"{last} = max({last}, integer({high}))")
        start = writer.let("start", f"{first} & -{VECTOR_MULTIPLE}", depth=UNIT_DEPTH)
        stop = writer.let(
            "stop", f"min(max({last}, {start} + 1) + {VECTOR_MULTIPLE - 1} & -{VECTOR_MULTIPLE}, {extent})", start
        )
        self._ranges |= dict.fromkeys(self.kernel.spanned, (start, stop))

    @contextmanager
    def loops(self, axes: Sequence[Axis], expressions: Sequence[Expression] = ()) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                divisions = divisions_of(axis, expressions)
                loop = self._divided_loop(axis, divisions) if divisions else self.loop(axis, *self.bounds(axis), 1)
                stack.enter_context(loop)
            yield

    @contextmanager
    def _divided_loop(self, axis: Axis, divisions: list[Apply]) -> Iterator[None]:
        """A loop over the quotients around one over the remainders, so that no iteration divides."""
        writer, (start, stop), divisor = self.writer, self.bounds(axis), divisions[0].operands[1]
        size = writer.let("n", f"integer({self.expressions.value(divisor)})", depth=UNIT_DEPTH)
        with self.loop(Axis(0), Code(f"{start} // {size}"), Code(f"({stop} - 1) // {size} + 1"), 1) as quotient:
            base = writer.let("o", f"{quotient} * {size}", quotient)
            with self.loop(axis, Code(f"max({start}, {base})"), Code(f"min({stop}, {base} + {size})"), 1) as place:
                known = {"floordiv": quotient, "mod": writer.let("i", f"{place} - {base}", place)}
                for each in divisions:
                    number = known[each.primitive]
                    writer.remember(each, writer.let("v", f"const(int64, {number})", number))
                yield

    @contextmanager
    def loop(self, axis: Axis, start: Code, stop: Code, step: int) -> Iterator[Code]:
        name = self.writer.name("i")
        with self.writer.scope(f"for {name} in range({start}, {stop}{f', {step}' if step > 1 else ''}):"):
            yield self.writer.remember(axis, Code(name, self.writer.depth))

    def bounds(self, axis: Axis) -> tuple[Code, Code]:
        return self._ranges.get(axis) or (Code("0"), self.extent(axis))

    def extent(self, axis: Axis) -> Code:
        return self.size(axis.extent, axis)

    def size(self, size: Any, owner: Any) -> Code:
        return self.writer.argument("size", size, ("size", size, owner))
