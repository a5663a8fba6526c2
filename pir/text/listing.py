"""A program as rows of short texts, for tables and pictures. Unlike its text form, it cannot be read back."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from pir.ir import Block, Operation, Value
from pir.text.printer import attribute_text

if TYPE_CHECKING:
    from pir.program import Program

_LONGEST_TEXT = 400


class Row(NamedTuple):
    op: Operation
    depth: int
    """How many regions it is inside."""
    name: str
    results: str
    operands: str
    attributes: str
    types: str
    location: str


def rows_of(program: Program) -> Iterator[Row]:
    """Each op, before those of its regions. Arguments go by their names, other values by their numbers in the text."""
    declared = {**program.inputs, **program.parameters, **program.buffers}
    names = {value: readable(name) for name, value in declared.items()}
    if program.random.argument:
        names[program.random.argument] = "key"
    numbers = itertools.count(len(names))

    def named(values: Iterable[Value]) -> str:
        return _shortened(", ".join(names[value] for value in values))

    def rows(block: Block, depth: int) -> Iterator[Row]:
        for op in block:
            names.update((result, f"%{next(numbers)}") for result in op.results)
            attributes = readable(attribute_text(op.attributes)[1:-1])
            types, source = types_text(op.results), readable(op.location.source)
            yield Row(op, depth, readable(op.name), named(op.results), named(op.operands), attributes, types, source)
            for region in op.regions:
                names.update((argument, f"%{next(numbers)}") for argument in region.arguments)
                yield from rows(region, depth + 1)

    return rows(program.entry, 0)


def types_text(values: Iterable[Value]) -> str:
    return readable(", ".join(str(value.type) for value in values))


def readable(text: str) -> str:
    """One line of bounded length: a name from a file may hold line breaks or a terminal's control codes."""
    return _shortened(text if text.isprintable() else json.dumps(text))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
