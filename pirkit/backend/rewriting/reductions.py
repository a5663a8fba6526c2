"""Reducing a large tensor to a few numbers in two steps, so that the first has rows for threads to share."""

from __future__ import annotations

import math

from pir import Operation, Tensor, dims
from pir.ops.movement import reshaped
from pir.ops.operands import cast
from pir.primitives.reductions import REDUCTIONS, accumulator_dtype
from pir.rewrite import peephole
from pir.tensor import emit

_LARGE = 1 << 16
_FEW = 8
_SHORTEST_ROW, _LONGEST_ROW = 256, 4096


@peephole(*REDUCTIONS, keeps_requirements=True)
def in_two_steps(op: Operation, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    results = op.result.type.size
    if not isinstance(results, int) or not 0 < results < _FEW or (isinstance(x.size, int) and x.size < _LARGE):
        return None
    if axes != tuple(range(axes[0], x.ndim)):
        return None
    count = dims.product(x.shape[axes[0] :])
    row = x.shape[-1]
    if isinstance(count, int) and (count == row or row < _SHORTEST_ROW):
        row = math.gcd(count, _LONGEST_ROW)
    if row == count or (isinstance(row, int) and row < _SHORTEST_ROW):
        return None
    rows = reshaped(cast(x, accumulator_dtype(REDUCTIONS[op.name], x.dtype)), [*x.shape[: axes[0]], count // row, row])
    return cast(emit(op.name, emit(op.name, rows, axes=(axes[0] + 1,)), axes=(axes[0],)), x.dtype)
