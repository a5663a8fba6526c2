"""A product with weights that stay narrow in memory.

One row multiplies them as they are decoded, in registers. For more, each panel is decoded just before its use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np

from pir.dtypes import DType
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.codegen.expressions import CACHE_LINE, dtype_name, literal_text
from pirkit.backend.codegen.products import tiles
from pirkit.backend.codegen.products.calls import WORDS, Block, call_lines
from pirkit.backend.codegen.writer import Code, Writer
from pirkit.backend.loops.forms import Decoded, Place, Row, Step

_ROWS_AHEAD, _FARTHEST = 64, 8192  # how far prefetches run ahead, in rows and at most in bytes


@cache
def source(form: Decoded) -> str:
    writer, width = Writer(), form.width
    for word, name in enumerate([*Block._fields, "tiled", *(f"source{n}" for n in range(len(form.panel_bytes)))]):
        writer.line(f"{name} = word(args, {word})")
    writer.line(f"call = stack_words({len(tiles.Arguments._fields)})")
    with writer.scope(f"for column in range(0, columns, {width}):"):
        writer.line(f"panel = (first_column + column) // {width}")
        for number, size in enumerate(form.panel_bytes):
            writer.line(f"at{number} = source{number} + panel // {len(form.phases)} * {size}")
        with writer.scope("if all_rows == 1 and taps == 0:"):
            _one_row(writer, form)
        with writer.scope("else:"):
            for emitter, rows in _in_loops(writer, form):
                for row in rows:
                    value = f"splat({emitter.value(row.step)}, {width})"  # a row may be the same in every column
                    writer.line(f"store(room, ({emitter.place(row.place)}) * {width}, {value})")
            largest = max(range(len(form.panel_bytes)), key=form.panel_bytes.__getitem__)
            own = {"result": "result + column * 4", "following": f"at{largest} + {form.panel_bytes[largest]}"}
            words = WORDS.tiles("room", 4 * width, f"tap_count * depth * {4 * width}", columns=width, **own)
            for line in call_lines("tiled", "call", words):
                writer.line(line)
    return writer.source()


def _one_row(writer: Writer, form: Decoded) -> None:
    writer.line("left = word(row_starts, 0)")
    writer.line(f"zero = total = splat(const(float32, 0), {form.width})")
    for emitter, rows in _in_loops(writer, form):
        for scale, terms in _by_scale(form, rows).items():
            writer.line("part = zero")
            for step, place in terms:
                writer.line(f"part = fma(load(float32, 1, left, {emitter.place(place)}), {emitter.value(step)}, part)")
            writer.line("total += part" if scale is None else f"total = fma(part, {emitter.value(scale)}, total)")
    writer.line("store(result, column, total)")


def _by_scale(form: Decoded, rows: Sequence[Row]) -> dict[int | None, list[Row]]:
    """A factor that several rows share multiplies their sum instead."""
    factors = {row: form.steps[row.step].operands if form.steps[row.step].name == "mul" else () for row in rows}
    uses = Counter(factor for pair in factors.values() for factor in pair)
    groups: dict[int | None, list[Row]] = {}
    for row, pair in factors.items():
        level, scale = sorted(pair, key=uses.__getitem__) if pair else (row.step, None)
        if scale is None or uses[scale] == 1:
            groups.setdefault(None, []).append(row)
        else:
            groups.setdefault(scale, []).append(Row(level, row.place))
    return groups


def _in_loops(writer: Writer, form: Decoded) -> Iterator[tuple[_StepEmitter, Sequence[Row]]]:
    """Yields inside the loops of each phase."""
    for phase, rows in enumerate(form.phases):
        with ExitStack() as scopes:
            scopes.enter_context(writer.scope(f"if panel % {len(form.phases)} == {phase}:"))
            emitter = _StepEmitter(writer, form)
            for extent in form.loops:
                name = writer.name("i")
                scopes.enter_context(writer.scope(f"for {name} in range({extent}):"))
                emitter.counters.append(Code(name, writer.depth))
            yield emitter, rows


class _StepEmitter:
    """The writer puts each step in the outermost loop that it can, so a block's scale is loaded once."""

    def __init__(self, writer: Writer, form: Decoded) -> None:
        self._writer, self._form, self._depth = writer, form, writer.depth
        self._values: dict[int, Code] = {}
        self.counters: list[Code] = []

    def value(self, number: int) -> Code:
        if number not in self._values:
            self._values[number] = self._new_value(self._form.steps[number])
        return self._values[number]

    def _new_value(self, step: Step) -> Code:
        operands, dtype = [self.value(operand) for operand in step.operands], dtype_name(step.dtype)
        if step.name == "literal":
            return self._let(literal_text(step.dtype, step.detail))
        if step.name == "table":
            return self._let(f"lookup({dtype}, {len(step.detail)}, {self._table(step)}, {operands[0]})", *operands)
        if step.place is None:
            formula = PRIMITIVE_TABLE[step.name].scalar
            assert formula is not None
            return self._let(formula.format(*operands, dtype=dtype), *operands)
        place = self.place(step.place)
        if step.name == "place":
            return self._let(f"const({dtype}, {place})", place)
        if step.name == "scalar":
            return self._let(f"load({dtype}, 1, at{step.detail}, {place})", place)
        if step.name == "lookup":
            number, size = step.detail
            table = f"at{number} + ({place}) * {step.dtype.itemsize}"
            return self._let(f"lookup({dtype}, {size}, {table}, {operands[0]})", place, *operands)
        if step.name == "row":
            return self._row(step.dtype, self._form.width, step.detail, step.place)
        number, bits = step.detail
        shared = self._row(np.dtype("uint8"), self._form.width * bits // 8, number, step.place)
        runs = [f"cast({shared}, int32) >> const(int32, {shift})" for shift in range(0, 8, bits)]
        while len(runs) > 1:
            runs = [f"joined({low}, {high})" for low, high in zip(runs[::2], runs[1::2], strict=True)]
        return self._let(runs[0], shared)

    def _table(self, step: Step) -> Code:
        writer, key = self._writer, repr(step.detail)
        if (table := writer.recall(key)) is None:
            table = writer.remember(key, Code(writer.name("table")))
            writer.line(f"{table} = stack_words({len(step.detail)})", depth=0)
            for place, entry in enumerate(step.detail):
                writer.line(f"store({table}, {place}, {literal_text(step.dtype, entry)})", depth=0)
        return table

    def _row(self, dtype: DType, lanes: int, number: int, row: Place) -> Code:
        place, line = self.place(row), lanes * dtype.itemsize
        if row.by_loop and row.offset * line % CACHE_LINE == 0:
            distance = min(_ROWS_AHEAD * max(line, CACHE_LINE), _FARTHEST)
            for ahead in range(distance, distance + line, CACHE_LINE):
                self._writer.line(f"prefetch(at{number}, ({place}) * {line} + {ahead})", place.depth)
        return self._let(f"load({dtype_name(dtype)}, {lanes}, at{number}, ({place}) * {lanes})", place)

    def place(self, place: Place) -> Code:
        terms = [(self.counters[loop], f"{self.counters[loop]} * {stride}") for loop, stride in place.by_loop]
        terms += [(self.value(step), f"integer({self.value(step)}) * {stride}") for step, stride in place.by_step]
        depth = max([self._depth, *(code.depth for code, _ in terms)])
        return Code(" + ".join([*(text for _, text in terms), str(place.offset)]), depth)

    def _let(self, text: str, *operands: Code) -> Code:
        return self._writer.let("v", text, *operands, depth=self._depth)
