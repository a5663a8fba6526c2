"""From any program to the private copy that the backend compiles."""

from __future__ import annotations

from passes import simplify, to_prim
from passes.rewrites import WIDEN_POSITIONS
from pir import Operation, Program, Tensor
from pir.dims import Shape
from pir.ops import arange, gather_axes, minimum
from pir.program import copy_program
from pir.rewrite import Driver, peephole
from pirkit.backend.range_checks import reduce_range_checks


def lowered_copy(prog: Program) -> Program:
    """The program in primitives, without what only gradients and sharding need. It shares its state with `prog`."""
    copy = copy_program(prog, prog.state)
    to_prim(copy)
    for op in copy.walk():
        if op.name in ("custom_vjp", "stop_gradient", "shard"):
            op.replace_with(*op.operands[: len(op.results)])
    Driver([WIDEN_POSITIONS, peephole("stretch", keeps_requirements=True)(_stretch_by_gather)]).run(copy.entry.ops)
    simplify(copy)
    reduce_range_checks(copy.entry)
    return copy


def _stretch_by_gather(op: Operation, x: Tensor, *, shape: Shape) -> Tensor:
    for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
        if have != want:
            x = gather_axes(x, [minimum(arange(want), have - 1)], [axis], wrap=False)
    return x
