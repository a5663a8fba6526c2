"""From any program to the private copy that the backend compiles."""

from __future__ import annotations

from passes import simplify, to_prim
from pir import Program
from pir.program import copy_program
from pirkit.backend.range_checks import reduce_range_checks


def lowered_copy(prog: Program) -> Program:
    """The program in primitives, without what only gradients and sharding need. It shares its state with `prog`."""
    copy = copy_program(prog, prog.state)
    to_prim(copy)
    for op in copy.walk():
        if op.name in ("custom_vjp", "stop_gradient", "shard"):
            op.replace_with(*op.operands[: len(op.results)])
    simplify(copy)
    reduce_range_checks(copy.entry)
    return copy
