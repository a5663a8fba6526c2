"""The work that a kernel leaves to hand-written routines: products, transpositions and selection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import dtypes
from pir.dtypes import DType
from pirkit.backend.codegen import products, selection, transposition
from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.codegen.lookahead import dense_result, times_too_large
from pirkit.backend.codegen.nests import Nest
from pirkit.backend.codegen.products.calls import Block, Routine, call_lines
from pirkit.backend.codegen.writer import Code
from pirkit.backend.loops.index import Axis, Index
from pirkit.backend.loops.ir import (
    BLOCK_SIZES,
    Buffer,
    Product,
    Select,
    Temporary,
    Transposition,
    margins_of,
)
from pirkit.backend.native import Cpu


class RoutineEmitter:
    def __init__(self, nest: Nest, cpu: Cpu) -> None:
        self.nest, self.cpu = nest, cpu
        self.kernel, self.writer, self.expressions = nest.kernel, nest.writer, nest.expressions

    def product(self, stage: Product) -> None:
        """List where the block's rows start, and leave the rest to the routine of the product's form."""
        writer, expressions = self.writer, self.expressions
        (first_row, last_row), (first_column, last_column) = (
            self.nest.bounds(stage.rows),
            self.nest.bounds(stage.columns),
        )
        starts = expressions.pointer(Temporary(dtypes.INT64, BLOCK_SIZES[0]))
        depth, result = self.nest.size(stage.depth, (stage, "depth")), expressions.pointer(stage.result)
        low, high = self.nest.bounds(self.kernel.spanned[0]) if stage.is_depth_spanned else (Code("0"), depth)
        with self.nest.loops([stage.rows]):
            row, left = writer.recall(stage.rows), self._byte_address(stage.left.buffer, stage.left.index)
            writer.line(f"set_word({starts}, {row} - {first_row}, {left} + {low} * 4)")
        block = Block(
            row_starts=starts,
            rows=f"({last_row} - {first_row})",
            taps=expressions.pointer(stage.taps) if stage.taps else 0,
            tap_count=self.nest.size(stage.tap_count, (stage, "taps")),
            depth=f"({high} - {low})",
            result=f"{result} + {first_column} * 4" if stage.columns in self.kernel.spanned else result,
            row_stride=self.nest.size(stage.row_stride, (stage, "stride")),
            columns=f"({last_column} - {first_column})",
            first_row=first_row,
            first_column=first_column,
            all_rows=self.nest.size(stage.all_rows, (stage, "rows")),
            room=expressions.pointer(Temporary(stage.result.dtype, stage.room)) if stage.room != 0 else 0,
            stride=self.nest.size(stage.stride, (stage, "right")),
            destination=self._destination(stage),
        )
        rights = [self._byte_address(load.buffer, load.index) for load in stage.right]
        product = stage.form, stage.result.dtype, block, rights, (low, depth), self.cpu
        self._call(*products.call_for(*product))
        if stage.has_holes:  # skipping them is slower, and changes only what came out NaN
            with writer.scope(f"if {self._has_nan(block, stage.result.dtype)}:"):
                self._call(*products.call_for(*product, skips_holes=True))

    def _destination(self, stage: Product) -> str:
        store, width = dense_result(self.kernel), self.nest.extent(stage.columns)
        if store is None:
            return "0"
        (first_row, _), (first_column, last_column) = self.nest.bounds(stage.rows), self.nest.bounds(stage.columns)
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
        source, stride = stage.source, self.nest.size(stage.source.index.stride(stage.columns), stage)
        (top, bottom), (left, right) = (self._guarded_range(axis, stage) for axis in (stage.rows, stage.columns))
        (first_row, _), (first_column, _) = self.nest.bounds(stage.rows), self.nest.bounds(stage.columns)
        row_stride = self.nest.size(BLOCK_SIZES[1], "block")
        corner = f"({top} - {first_row}) * {row_stride} + {left} - {first_column}"
        words = transposition.Arguments(
            source=f"{self._byte_address(source.buffer, source.index)} + ({left} * {stride} + {top}) * 4",
            column_stride=stride,
            rows=f"{bottom} - {top}",
            columns=f"{right} - {left}",
            result=f"{self.expressions.pointer(stage.result)} + ({corner}) * 4",
            row_stride=row_stride,
            prefetches=self.nest.size(times_too_large(source.buffer), (stage, "large")),
        )
        self._call(Routine(transposition.SOURCE), words)

    def _guarded_range(self, axis: Axis, stage: Transposition) -> tuple[str, str]:
        """The part of the block along one of the stage's axes in which its source exists."""
        start, stop = map(str, self.nest.bounds(axis))
        for margin in margins_of(stage.source.guard):
            first = self._first(margin)
            if margin.stride(axis) == 1:
                start = f"max({start}, -{first})"
            elif margin.stride(axis) == -1:
                stop = f"min({stop}, {first} + 1)"
            elif margin.terms.keys().isdisjoint(self.kernel.blocked):
                stop = f"({stop} * ({first} >= 0))"
        return start, stop

    def select(self, select: Select) -> None:
        words = selection.Arguments(
            keys=self._byte_address(select.value.buffer, select.value.index),
            length=self.nest.size(select.length, (select, "length")),
            count=self.nest.size(select.count, (select, "count")),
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
