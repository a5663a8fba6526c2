"""Print a model's text, then its inputs, outputs, weights and op counts."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterator, Mapping

from pir import PRIMITIVES, Program, Value
from pir.text.printer import program_text
from pirkit.cli._models import add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--summary", action="store_true", help="leave out the program's text")


def run(arguments: argparse.Namespace) -> int:
    prog = load_model(arguments)
    if arguments.summary:
        print("\n".join(_summary(prog)))
        return 0
    # A person is spared the data of large constants. A file gets it all, and the summary as comments, so it loads.
    print(program_text(prog, store=(lambda array: "not shown") if sys.stdout.isatty() else None))
    print("\n".join(f"# {line}" for line in _summary(prog)))
    return 0


def _op_count_lines(prog: Program) -> list[str]:
    counts = prog.op_counts().most_common()
    return [f"{count:>7} {_shown(name)}{'' if name in PRIMITIVES else ' (composite)'}" for name, count in counts]


def _summary(prog: Program) -> Iterator[str]:
    for heading, values in (("inputs", prog.inputs), ("outputs", prog.outputs)):
        yield f"{heading}:"
        yield from (f"  {_shown(name)}: {value.type}" for name, value in values.items())
    yield f"parameters: {_amount(prog.parameters)}"
    yield f"buffers: {_amount(prog.buffers)}"
    yield f"ops: {prog.op_counts().total()}"
    yield from _op_count_lines(prog)


def _amount(values: Mapping[str, Value]) -> str:
    sizes = [(math.prod(value.shape), value.dtype.itemsize) for value in values.values()]
    elements, size = sum(count for count, _ in sizes), sum(count * itemsize for count, itemsize in sizes)
    return f"{len(values)}, with {elements:,} elements in {size:,} bytes" if values else "0"


def _shown(name: str) -> str:
    """A name from a file may hold line breaks or a terminal's control codes."""
    return name if name.isprintable() else json.dumps(name)
