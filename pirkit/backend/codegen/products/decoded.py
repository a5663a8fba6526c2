"""A product with weights that stay narrow in memory.

One row multiplies them as they are decoded, in registers. For more, each panel is decoded just before its use.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache

from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.codegen.expressions import CACHE_LINE, dtype_name, literal_text
from pirkit.backend.codegen.products import tiles
from pirkit.backend.codegen.products.calls import WORDS, Block, call_lines
from pirkit.backend.codegen.writer import Code, Writer
from pirkit.backend.loops.forms import Decoded, Place, Row, Step

_BYTES_AHEAD = 2048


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
            for row, place in _decoded_rows(writer, form):
                writer.line(f"store(room, ({place}) * {width}, {row})")
            words = WORDS.tiles("room", 4 * width, 0, columns=width, result="result + column * 4")
            for line in call_lines("tiled", "call", words):
                writer.line(line)
    return writer.source()


def _one_row(writer: Writer, form: Decoded) -> None:
    totals = [f"total{number}" for number in range(min(len(form.phases[0]), 2))]
    writer.line("left = word(row_starts, 0)")
    for total in totals:
        writer.line(f"{total} = splat(const(float32, 0), {form.width})")
    for number, (row, place) in enumerate(_decoded_rows(writer, form)):
        total = totals[number % len(totals)]
        writer.line(f"{total} = fma(load(float32, 1, left, {place}), {row}, {total})")
    writer.line(f"store(result, column, {' + '.join(totals)})")


def _decoded_rows(writer: Writer, form: Decoded) -> Iterator[tuple[Code, str]]:
    """Yields inside the loops: each row of the present panel, and its number."""
    for phase, rows in enumerate(form.phases):
        with ExitStack() as scopes:
            scopes.enter_context(writer.scope(f"if panel % {len(form.phases)} == {phase}:"))
            emitter = _StepEmitter(writer, form)
            for extent in form.loops:
                name = writer.name("i")
                scopes.enter_context(writer.scope(f"for {name} in range({extent}):"))
                emitter.counters.append(Code(name, writer.depth))
            yield from emitter.rows(rows)


class _StepEmitter:
    """The writer puts each step in the outermost loop that it can, so a block's scale is loaded once."""

    def __init__(self, writer: Writer, form: Decoded) -> None:
        self._writer, self._form, self._depth = writer, form, writer.depth
        self._values: dict[int, Code] = {}
        self.counters: list[Code] = []

    def rows(self, rows: Sequence[Row]) -> Iterator[tuple[Code, str]]:
        for row in rows:
            yield self._value(row.step), self._place(row.place).text

    def _value(self, number: int) -> Code:
        if number not in self._values:
            self._values[number] = self._new_value(self._form.steps[number])
        return self._values[number]

    def _new_value(self, step: Step) -> Code:
        operands, dtype = [self._value(operand) for operand in step.operands], dtype_name(step.dtype)
        if step.name == "literal":
            return self._let(literal_text(step.dtype, step.detail))
        if step.place is None:
            formula = PRIMITIVE_TABLE[step.name].scalar
            assert formula is not None
            return self._let(formula.format(*operands, dtype=dtype), *operands)
        place = self._place(step.place)
        if step.name == "place":
            return self._let(f"const({dtype}, {place})", place)
        if step.name == "scalar":
            return self._let(f"load({dtype}, 1, at{step.detail}, {place})", place)
        if step.name == "lookup":
            number, size = step.detail
            table = f"at{number} + ({place}) * {step.dtype.itemsize}"
            return self._let(f"lookup({dtype}, {size}, {table}, {operands[0]})", place, *operands)
        return self._row(step, place)

    def _row(self, step: Step, place: Code) -> Code:
        width, line = self._form.width, self._form.width * step.dtype.itemsize
        assert step.place
        if step.place.by_loop and step.place.offset * line % CACHE_LINE == 0:
            for ahead in range(_BYTES_AHEAD, _BYTES_AHEAD + line, CACHE_LINE):
                self._writer.line(f"prefetch(at{step.detail}, ({place}) * {line} + {ahead})", place.depth)
        return self._let(f"load({dtype_name(step.dtype)}, {width}, at{step.detail}, ({place}) * {width})", place)

    def _place(self, place: Place) -> Code:
        terms = [(self.counters[loop], f"{self.counters[loop]} * {stride}") for loop, stride in place.by_loop]
        terms += [(self._value(step), f"integer({self._value(step)}) * {stride}") for step, stride in place.by_step]
        depth = max([self._depth, *(code.depth for code, _ in terms)])
        return Code(" + ".join([*(text for _, text in terms), str(place.offset)]), depth)

    def _let(self, text: str, *operands: Code) -> Code:
        return self._writer.let("v", text, *operands, depth=self._depth)
