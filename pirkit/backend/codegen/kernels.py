"""A kernel's loops in the kernel language: over its units, then those of each stage, the innermost in vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from pir import dims, dtypes
from pir.dtypes import DType
from pir.primitives.reductions import accumulator_dtype, identity_of
from pirkit.backend.codegen import products, selection, transposition
from pirkit.backend.codegen.blocks import VECTOR_MULTIPLE
from pirkit.backend.codegen.expressions import UNIT_DEPTH, ExpressionEmitter, Lanes, dtype_name
from pirkit.backend.codegen.lookahead import dense_result, lookahead, streamed, times_too_large
from pirkit.backend.codegen.products.calls import Block, Routine, call_lines
from pirkit.backend.codegen.vectors import VectorPass, vector_passes
from pirkit.backend.codegen.writer import Code, Writer
from pirkit.backend.loops.index import Axis, Index, Start
from pirkit.backend.loops.ir import (
    BLOCK_SIZES,
    Accumulate,
    Apply,
    AtLeastZero,
    Buffer,
    Expression,
    Kernel,
    Load,
    Product,
    Reduce,
    Select,
    Stage,
    Store,
    Temporary,
    Transposition,
    data_in,
    divisions_of,
    expressions_in,
    margins_of,
)
from pirkit.backend.native import Cpu

_NARROW_RECURRENCE = 64
_ACROSS_LANES = {"add": "reduce_add", "mul": "reduce_mul", "maximum": "reduce_max", "minimum": "reduce_min"}


_Totals = dict[Reduce | Accumulate, Code]


class KernelSource(NamedTuple):
    text: str
    arguments: list[Any]
    """What each argument is: a Value's address, a Temporary's offset in the scratch, a Routine's address or a size."""


def generate(kernel: Kernel, cpu: Cpu) -> KernelSource:
    emitter = _KernelEmitter(kernel, cpu)
    with emitter.units():
        for stage in kernel.stages:
            if isinstance(stage, Product):
                emitter.product(stage)
            elif isinstance(stage, Transposition):
                emitter.transposition(stage)
            else:
                emitter.stage(stage)
    return KernelSource(emitter.writer.source(), emitter.writer.arguments)


class _KernelEmitter:
    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        self.kernel, self.cpu = kernel, cpu
        self.writer = Writer()
        self.expressions = ExpressionEmitter(self.writer)
        self._streamed = streamed(kernel)
        self._lookahead = lookahead(kernel, self._streamed)
        self._ranges: dict[Axis, tuple[Code, Code]] = {}

    @contextmanager
    def units(self) -> Iterator[None]:
        """The last axis varies fastest from unit to unit."""
        writer, blocked = self.writer, self.kernel.blocked
        with writer.scope("for unit in range(begin, end):"):
            axes, rest = [*self.kernel.outer, *blocked], Code("unit", UNIT_DEPTH)
            for axis in reversed(axes):
                extent = count = self._extent(axis)
                if axis in blocked:
                    block = self._size(BLOCK_SIZES[blocked.index(axis)], "block")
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
        if self._streamed:
            flags = dict.fromkeys(self.expressions.flag(flag).text for flag in self._streamed.values())
            with writer.scope(f"if {' | '.join(flags)}:"):
                writer.line("fence()")

    def _narrow_to_span(self) -> None:
        """In whole vectors and panels, and with some columns left, whose totals then mean what the whole row's do."""
        writer, opening = self.writer, self.kernel.stages[0]
        assert isinstance(opening, Product)
        extent, first, last = self._extent(opening.columns), writer.name("first"), writer.name("last")
        writer.line(f"{first} = max({extent} - 1, 0)")
        writer.line(f"{last} = 0")
        with self._loops([opening.rows]):
            low, high = map(self.expressions.value, opening.span)
            writer.line(f"{first} = min({first}, integer({low}))")
            writer.line(f"{last} = max({last}, integer({high}))")
        start = writer.let("start", f"{first} & -{VECTOR_MULTIPLE}", depth=UNIT_DEPTH)
        stop = writer.let(
            "stop", f"min(max({last}, {start} + 1) + {VECTOR_MULTIPLE - 1} & -{VECTOR_MULTIPLE}, {extent})", start
        )
        self._ranges |= dict.fromkeys(self.kernel.spanned, (start, stop))

    def stage(self, stage: Stage) -> None:
        passes = vector_passes(stage, self.kernel, self.cpu)
        if stage.inside:
            self._stage_in_vectors(stage, passes)
            return
        if stage.variables:
            self._recurrence(stage, passes)
            return
        kept, lanes = len(stage.loops) - stage.reduced, self.cpu.vector_bytes // 4 if passes else 1
        with self._loops(stage.loops[: min(kept, len(stage.loops) - 1)], expressions_in(stage.statements)):
            totals = self._start_totals(stage, lanes)
            with self._loops(stage.loops[kept:-1]):
                for _ in self._versions(stage, stage.loops[-1:]):
                    for _ in self._vector_loops(stage, passes):
                        self._iteration(stage, totals, lanes)
            for reduction, total in totals.items():
                if isinstance(reduction, Reduce):
                    self._store_total(reduction, Code(f"{_ACROSS_LANES[reduction.combine]}({total})", total.depth))

    def _stage_in_vectors(self, stage: Stage, passes: list[VectorPass]) -> None:
        """Each lane has totals of its own, and what depends only on the lane is computed before the loops inside."""
        with self._loops(stage.loops[: -1 - stage.inside]):
            for _ in self._vector_loops(stage, passes):
                lanes = self.expressions.lanes.width
                totals = self._start_totals(stage, lanes)
                with self._loops(stage.loops[-stage.inside :]):
                    for _ in self._versions(stage, [stage.vectorised]):
                        self._iteration(stage, totals, lanes)
                for reduction, total in totals.items():
                    self._store_total(reduction, total)

    def _recurrence(self, stage: Stage, passes: list[VectorPass]) -> None:
        """Few vectors each take all the steps in registers. Many take a step together, and so read memory in order."""
        writer, width = self.writer, stage.vectorised.extent if passes else 1
        is_narrow = f"{self._size(width, stage)} <= {_NARROW_RECURRENCE}"
        if not isinstance(width, int) or width > _NARROW_RECURRENCE:
            with writer.scope(f"if not {is_narrow}:"):
                self.stage(replace(stage, variables=()))
        if not isinstance(width, int) or width <= _NARROW_RECURRENCE:
            with writer.scope(f"if {is_narrow}:"):
                for _ in self._vector_loops(stage, passes) if passes else [None]:
                    self._steps_in_registers(stage)

    def _steps_in_registers(self, stage: Stage) -> None:
        writer, expressions, time = self.writer, self.expressions, stage.loops[0]
        writer.remember(time, Code("0", writer.depth))  # or a later stage would take these first loads for its own
        held = {}
        for load in stage.variables:
            first = expressions.value(load)
            held[load.buffer] = first._replace(text=writer.name("held"))
            writer.line(f"{held[load.buffer]} = {first}")
        updates = [each for each in stage.statements if isinstance(each, Store) and each.buffer in held]
        with self._loop(time, *self._range(time), 1) as step:
            for load in stage.variables:
                writer.remember(load, writer.let("v", held[load.buffer].text, held[load.buffer], step))
            self._iteration(
                replace(stage, statements=[each for each in stage.statements if each not in updates]), {}, 1
            )
            for update in updates:
                writer.line(f"{held[update.buffer]} = {expressions.all_lanes(expressions.value(update.value))}")
        for update in updates:
            expressions.store(update, held[update.buffer])

    def _iteration(self, stage: Stage, totals: _Totals, lanes: int) -> None:
        if self.expressions.lanes.axis and (stage.inside or not self.expressions.lanes.live):
            for buffer, index in self._lookahead.get(stage, ()):
                self.expressions.prefetch(buffer, index)
        for statement in stage.statements:
            if isinstance(statement, Select):
                self._select(statement)
                continue
            self.expressions.evaluate(expressions_in([statement]))
            if isinstance(statement, Accumulate):
                self._accumulate(statement, totals[statement])
            elif isinstance(statement, Reduce):
                self._add_to_total(statement, totals[statement], lanes, are_lanes_apart=stage.inside > 0)
            elif isinstance(statement, Store):
                value = self.expressions.value(statement.value)
                self.expressions.store(statement, value, self._streamed.get(statement.buffer, 0))

    def product(self, stage: Product) -> None:
        """List where the block's rows start, and leave the rest to the routine of the product's form."""
        writer, expressions = self.writer, self.expressions
        (first_row, last_row), (first_column, last_column) = self._range(stage.rows), self._range(stage.columns)
        starts = expressions.pointer(Temporary(dtypes.INT64, BLOCK_SIZES[0]))
        depth, result = self._size(stage.depth, (stage, "depth")), expressions.pointer(stage.result)
        low, high = self._range(self.kernel.spanned[0]) if stage.is_depth_spanned else (Code("0"), depth)
        with self._loops([stage.rows]):
            row, left = writer.recall(stage.rows), self._byte_address(stage.left.buffer, stage.left.index)
            writer.line(f"set_word({starts}, {row} - {first_row}, {left} + {low} * 4)")
        block = Block(
            row_starts=starts,
            rows=f"({last_row} - {first_row})",
            taps=expressions.pointer(stage.taps) if stage.taps else 0,
            tap_count=self._size(stage.tap_count, (stage, "taps")),
            depth=f"({high} - {low})",
            result=f"{result} + {first_column} * 4" if stage.columns in self.kernel.spanned else result,
            row_stride=self._size(stage.row_stride, (stage, "stride")),
            columns=f"({last_column} - {first_column})",
            first_row=first_row,
            first_column=first_column,
            all_rows=self._size(stage.all_rows, (stage, "rows")),
            room=expressions.pointer(Temporary(stage.result.dtype, stage.room)) if stage.room != 0 else 0,
            stride=self._size(stage.stride, (stage, "right")),
            destination=self._destination(stage),
        )
        rights = [self._byte_address(load.buffer, load.index) for load in stage.right]
        product = stage.form, stage.result.dtype, block, rights, (low, depth), self.cpu
        self._call(*products.call_for(*product))
        if stage.has_holes:  # skipping them is slower, and changes only what came out NaN
            with writer.scope(f"if {self._has_nan(block, stage.result.dtype)}:"):
                self._call(*products.call_for(*product, skips_holes=True))

    def _destination(self, stage: Product) -> str:
        store, width = dense_result(self.kernel), self._extent(stage.columns)
        if store is None:
            return "0"
        (first_row, _), (first_column, last_column) = self._range(stage.rows), self._range(stage.columns)
        start = f"{self._byte_address(store.buffer, store.index)} + {first_row} * {width} * 4"
        return f"({start} if {last_column} - {first_column} == {width} else 0)"

    def _has_nan(self, block: Block, dtype: DType) -> str:
        writer, lanes = self.writer, self.cpu.vector_bytes // dtype.itemsize
        found, row, column, y = map(writer.name, ("found", "i", "i", "v"))
        writer.line(f"{found} = first_lanes(0, {lanes})")
        rows, columns = f"for {row} in range({block.rows}):", f"for {column} in range(0, {block.columns}, {lanes}):"
        with writer.scope(rows), writer.scope(columns):
            place = f"{block.result}, {row} * {block.row_stride} + {column}"
            writer.line(f"{y} = load({dtype_name(dtype)}, {lanes}, {place})")
            writer.line(f"{found} = {found} | ({y} != {y})")
        return f"lane_bits({found})"

    def transposition(self, stage: Transposition) -> None:
        source, stride = stage.source, self._size(stage.source.index.stride(stage.columns), stage)
        (top, bottom), (left, right) = (self._guarded_range(axis, stage) for axis in (stage.rows, stage.columns))
        (first_row, _), (first_column, _) = self._range(stage.rows), self._range(stage.columns)
        row_stride = self._size(BLOCK_SIZES[1], "block")
        corner = f"({top} - {first_row}) * {row_stride} + {left} - {first_column}"
        words = transposition.Arguments(
            source=f"{self._byte_address(source.buffer, source.index)} + ({left} * {stride} + {top}) * 4",
            column_stride=stride,
            rows=f"{bottom} - {top}",
            columns=f"{right} - {left}",
            result=f"{self.expressions.pointer(stage.result)} + ({corner}) * 4",
            row_stride=row_stride,
            prefetches=self._size(times_too_large(source.buffer), (stage, "large")),
        )
        self._call(Routine(transposition.SOURCE), words)

    def _guarded_range(self, axis: Axis, stage: Transposition) -> tuple[str, str]:
        """The part of the block along one of the stage's axes in which its source exists."""
        start, stop = map(str, self._range(axis))
        for margin in margins_of(stage.source.guard):
            first = self._first(margin)
            if margin.stride(axis) == 1:
                start = f"max({start}, -{first})"
            elif margin.stride(axis) == -1:
                stop = f"min({stop}, {first} + 1)"
            elif margin.terms.keys().isdisjoint(self.kernel.blocked):
                stop = f"({stop} * ({first} >= 0))"
        return start, stop

    def _select(self, select: Select) -> None:
        words = selection.Arguments(
            keys=self._byte_address(select.value.buffer, select.value.index),
            length=self._size(select.length, (select, "length")),
            count=self._size(select.count, (select, "count")),
            result=self._byte_address(select.buffer, select.index),
            room=self.expressions.pointer(select.room),
        )
        self._call(Routine(selection.routine_source(select.value.dtype, self.cpu)), words)

    def _call(self, routine: Routine, words: Sequence[Any]) -> None:
        writer = self.writer
        callee, *words = (writer.argument("routine", w, w) if isinstance(w, Routine) else w for w in (routine, *words))
        for line in call_lines(callee, writer.let("call", f"stack_words({len(words)})"), words):
            writer.line(line)

    def _byte_address(self, buffer: Buffer, index: Index) -> str:
        return f"{self.expressions.pointer(buffer)} + {self._first(index)} * {buffer.dtype.itemsize}"

    def _first(self, index: Index) -> Code:
        """An axis that no loop here runs over is a routine's, and starts at 0."""
        terms = {v: by for v, by in index.terms.items() if not isinstance(v, Axis) or self.writer.recall(v)}
        return self.expressions.address(Index(terms, index.offset)).first

    def _versions(self, stage: Stage, varying: list[Axis]) -> Iterator[None]:
        """A stencil is written twice: away from the edges of a pad, it needs no masks."""
        writer, expressions = self.writer, expressions_in(stage.statements)
        bounds = [
            bound
            for bound in expressions
            if isinstance(bound, AtLeastZero) and not data_in(bound.index)
            if varying and bound.index.terms.keys().isdisjoint(varying)
        ]
        if not bounds or sum(isinstance(load, Load) and load.guard is not None for load in expressions) < 2:
            yield
            return
        inside = " & ".join(dict.fromkeys(self.expressions.value(bound).text for bound in bounds))
        with writer.scope(f"if {inside}:"):
            for bound in bounds:
                writer.remember(bound, writer.let("c", "const(bool_, True)", depth=writer.depth))
            yield
        with writer.scope(f"if not ({inside}):"):
            yield

    def _vector_loops(self, stage: Stage, passes: list[VectorPass]) -> Iterator[None]:
        """Yields inside each of the loops that together run over the stage's vectorised axis."""
        if not passes:
            with self._loops([stage.vectorised] if stage.loops else []):
                yield
            return
        writer, axis = self.writer, stage.vectorised
        start, stop = self._range(axis)
        repeats = dims.product(inner.extent for inner in stage.loops[len(stage.loops) - stage.inside :])
        for number, (lanes, is_masked) in enumerate(passes, 1):
            end = stop
            if number < len(passes):
                end = writer.let("whole", f"{stop} - (({stop} - {start}) & {lanes - 1})", start, stop)
            with self._loop(axis, start, end, lanes) as place:
                live = f"first_lanes({stop} - {place}, {lanes})"
                mask = writer.let("live", live, place, is_vector=True) if is_masked else None
                self.expressions.lanes = Lanes(axis, lanes, mask, repeats)
                yield
            start = end
        self.expressions.lanes = Lanes()

    def _start_totals(self, stage: Stage, lanes: int) -> _Totals:
        totals: _Totals = {}
        for statement in stage.statements:
            if isinstance(statement, Reduce | Accumulate):
                dtype = accumulator_dtype(statement.combine, statement.buffer.dtype)
                identity = self.expressions.literal(dtype, identity_of(statement.combine, dtype))
                totals[statement] = Code(self.writer.name("total"), self.writer.depth, lanes > 1)
                self.writer.line(f"{totals[statement]} = splat({identity}, {lanes})")
        return totals

    def _accumulate(self, statement: Accumulate, total: Code) -> None:
        """The total is the same in all lanes."""
        expressions, writer, dtype = self.expressions, self.writer, statement.value.dtype
        value, wide = expressions.all_lanes(expressions.value(statement.value)), accumulator_dtype("add", dtype)
        if live := expressions.lanes.live:
            value = expressions.apply("select", [live, value, expressions.literal(dtype, 0)], dtype)
        sums = writer.let("v", f"running_sums({total}, cast({value}, {dtype_name(wide)}))", value, depth=writer.depth)
        self._store_total(statement, sums)
        writer.line(f"{total} = spread_last({sums})")

    def _add_to_total(self, reduction: Reduce, total: Code, total_lanes: int, are_lanes_apart: bool) -> None:
        """The registers of one iteration are combined first, so that only one is widened and waits for the total."""
        expressions, combine, dtype = self.expressions, reduction.combine, reduction.value.dtype
        value, lanes = expressions.all_lanes(expressions.value(reduction.value)), expressions.lanes.width
        if (live := expressions.lanes.live) and not are_lanes_apart:
            value = expressions.apply(
                "select", [live, value, expressions.literal(dtype, identity_of(combine, dtype))], dtype
            )
        while lanes > total_lanes:
            halves = [value._replace(text=f"{half}({value})") for half in ("low_half", "high_half")]
            value, lanes = expressions.apply(combine, halves, dtype), lanes // 2
        if (wide := accumulator_dtype(combine, dtype)) != dtype:
            value = expressions.apply("cast", [value], wide)
        so_far = total._replace(depth=self.writer.depth)
        self.writer.line(f"{total} = {expressions.apply(combine, [value, so_far], wide)}")

    def _store_total(self, statement: Store, total: Code) -> None:
        self.expressions.store(statement, total._replace(text=f"cast({total}, {dtype_name(statement.buffer.dtype)})"))

    @contextmanager
    def _loops(self, axes: Sequence[Axis], expressions: Sequence[Expression] = ()) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                divisions = divisions_of(axis, expressions)
                loop = self._divided_loop(axis, divisions) if divisions else self._loop(axis, *self._range(axis), 1)
                stack.enter_context(loop)
            yield

    @contextmanager
    def _divided_loop(self, axis: Axis, divisions: list[Apply]) -> Iterator[None]:
        """A loop over the quotients around one over the remainders, so that no iteration divides."""
        writer, (start, stop), divisor = self.writer, self._range(axis), divisions[0].operands[1]
        size = writer.let("n", f"integer({self.expressions.value(divisor)})", depth=UNIT_DEPTH)
        with self._loop(Axis(0), Code(f"{start} // {size}"), Code(f"({stop} - 1) // {size} + 1"), 1) as quotient:
            base = writer.let("o", f"{quotient} * {size}", quotient)
            with self._loop(axis, Code(f"max({start}, {base})"), Code(f"min({stop}, {base} + {size})"), 1) as place:
                known = {"floordiv": quotient, "mod": writer.let("i", f"{place} - {base}", place)}
                for each in divisions:
                    number = known[each.primitive]
                    writer.remember(each, writer.let("v", f"const(int64, {number})", number))
                yield

    @contextmanager
    def _loop(self, axis: Axis, start: Code, stop: Code, step: int) -> Iterator[Code]:
        name = self.writer.name("i")
        with self.writer.scope(f"for {name} in range({start}, {stop}{f', {step}' if step > 1 else ''}):"):
            yield self.writer.remember(axis, Code(name, self.writer.depth))

    def _range(self, axis: Axis) -> tuple[Code, Code]:
        return self._ranges.get(axis) or (Code("0"), self._extent(axis))

    def _extent(self, axis: Axis) -> Code:
        return self._size(axis.extent, axis)

    def _size(self, size: Any, owner: Any) -> Code:
        return self.writer.argument("size", size, ("size", size, owner))
