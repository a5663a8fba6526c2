"""A loaded program's way back to its model, for sizes at which the model means another program.

A size of 1 may change a rank, and with it what each later axis means. No edit of the program can follow that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from pir import dims
from pir.attributes import attribute_key
from pir.dims import Dim, Sizes
from pir.ir import Operation
from pir.program import Program, copy_program
from pir.requirement import Requirement
from pir.state import State

Reader = Callable[[Mapping[str, int], State], Program]
"""Reads the model again with some dynamic sizes fixed. A weight has the name and the data that it has in the state."""


def assumed_margins(ops: Iterable[Operation], others: Iterable[Dim] = ()) -> list[Dim]:
    """Sizes that are all at least 0 where these ops mean what their model does, so far as the inputs decide that."""
    stated = (op.attributes for op in ops if op.name == "require" and op.attributes.get("assumed"))
    margins = dict.fromkeys([*others, *(margin for each in stated for margin in Requirement(**each).margins)])
    return [margin for margin in margins if not any(map(dims.is_fresh, dims.symbols(margin)))]


def sizes_that_break(margins: Iterable[Dim], sizes: Sizes) -> dict[str, int]:
    size = dims.evaluator(sizes)
    broken = {symbol for margin in margins if size(margin) < 0 for symbol in dims.symbols(margin)}
    return {str(symbol.name): sizes[symbol] for symbol in broken}


class Variants:
    def __init__(self, prog: Program, margins: Iterable[Dim], read: Reader) -> None:
        self._fingerprint, self._margins, self._read = _fingerprint(prog), list(margins), read

    def stand_for(self, prog: Program) -> bool:
        """False once the program has been edited, since the model knows nothing of that."""
        return _fingerprint(prog) == self._fingerprint

    def sizes_to_fix(self, sizes: Sizes) -> dict[str, int]:
        """Empty if the program itself holds at these sizes."""
        return sizes_that_break(self._margins, sizes)

    def program(self, sizes: Mapping[str, int], state: State) -> Program:
        """The program for these sizes. It runs on `state`, and has any other weight built in."""
        variant = self._read(sizes, state.copy())
        variant.build_in({x for name, x in {**variant.parameters, **variant.buffers}.items() if name not in state})
        return copy_program(variant, state)


def _fingerprint(prog: Program) -> int:
    values = (x for block in prog.blocks for each in (block.arguments, *(op.results for op in block)) for x in each)
    numbers = {value: number for number, value in enumerate(values)}
    ops = tuple(
        (op.name, op.body, attribute_key(op.attributes), *map(numbers.get, op.operands))
        for block in prog.blocks
        for op in (*block, block.terminator)
    )
    return hash((ops, *(x.type for x in numbers), *prog.inputs, *prog.result_names()))
