"""The names by which a user, and a file that a program is written to, know the program's inner values."""

from __future__ import annotations

from collections.abc import Iterator

from pir.ir import Block, Value
from pir.program import Program


def inner_names(program: Program) -> dict[str, Value | None]:
    """The source model's names for values of the entry block, with None for a value that is gone.

    A program that has no such names calls the `%12` of its text after the op, as in `softmax_12`.
    """
    if program.tensor_names:
        return {name: value and value.current() for name, value in program.tensor_names.items()}
    taken = {*program.inputs, *program.outputs, *program.state}
    named = ((f"{x.op.name}_{number}", x) for number, x in numbered_values(program).items() if x.op)
    return {name: value for name, value in named if name not in taken}


def numbered_values(program: Program) -> dict[int, Value]:
    """The values of the entry block, by the numbers that they have in the program's text."""
    arguments = [*program.inputs.values(), *program.parameters.values(), *program.buffers.values()]
    key = [program.random.argument] if program.random.argument else []
    values = enumerate([*arguments, *key, *_results(program.entry)])
    return {number: value for number, value in values if value.block is program.entry}


def _results(block: Block) -> Iterator[Value]:
    for op in block.ops:
        yield from op.results
        for region in op.regions:
            yield from region.arguments
            yield from _results(region)
