"""From any program to the private copy that the backend compiles."""

from __future__ import annotations

from passes import simplify, to_prim
from pir import Operation, Program, Tensor, insert_before, scope
from pir.ops import arange, gather_axes, minimum
from pir.primitive import requirements
from pir.program import copy_program
from pirkit.backend.range_checks import reduce_range_checks


def lowered_copy(prog: Program) -> Program:
    """The program in primitives, without what only gradients and sharding need. It shares its state with `prog`."""
    copy = copy_program(prog, prog.state)
    to_prim(copy)
    for op in copy.walk():
        if op.name in ("custom_vjp", "stop_gradient", "shard"):
            op.replace_with(*op.operands[: len(op.results)])
        elif op.name == "stretch":
            _stretch_by_gather(op)
    simplify(copy)
    reduce_range_checks(copy.entry)
    return copy


def _stretch_by_gather(op: Operation) -> None:
    with insert_before(op):
        for requirement in requirements(op):
            scope.append_primitive("require", [], requirement.attributes)
        x = Tensor(op.operands[0])
        for axis, (have, want) in enumerate(zip(x.shape, op.result.shape, strict=True)):
            if have != want:
                x = gather_axes(x, [minimum(arange(want), have - 1)], [axis], wrap=False)
        op.replace_with(x)
