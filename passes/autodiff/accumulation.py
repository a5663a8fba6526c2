"""Adding up cotangents inside a loop. The gradient of `x[i]` is zero but for one row, so only that row is added."""

from __future__ import annotations

from pir import Tensor, Value, dims
from pir.ops.indexing import slice_axes
from pir.ops.movement import reshaped
from pir.rewrite import uniform_value
from pir.tensor import emit


def added(total: Tensor, term: Tensor, *, is_carried: bool) -> Tensor:
    """`total + term`. A window is added in place only to a total that `is_carried`: pads fuse, and writes do not."""
    if _is_sparse(term.value, is_carried):
        return _written_into(total, term.value)
    return _written_into(term, total.value) if _is_sparse(total.value, False) else total + term


def _is_sparse(value: Value, with_windows: bool) -> bool:
    """Whether it is zeros, to which some elements were added."""
    while (op := value.op) and (op.name == "reshape" or (op.name == "scatter" and op.attributes["combine"] == "add")):
        value = op.operands[0]
    if op and op.name == "pad" and with_windows:
        amounts = (*op.attributes["low"], *op.attributes["high"])
        return bool(uniform_value(op.operands[1]) == 0) and all(map(dims.is_nonnegative, amounts))
    return bool(uniform_value(value) == 0)


def _written_into(total: Tensor, term: Value) -> Tensor:
    steps = []
    while (op := term.op) and op.name in ("reshape", "scatter"):
        steps.append(op)
        term = op.operands[0]
    total = reshaped(total, term.shape)
    if op and op.name == "pad":
        part, starts = Tensor(op.operands[0]), op.attributes["low"]
        window = added(slice_axes(total, starts, part.shape), part, is_carried=False)
        total = emit("update_slice", total, window, starts=starts, steps=(1,) * part.ndim)
    for op in reversed(steps):
        total = emit(op.name, total, *map(Tensor, op.operands[1:]), **op.attributes)
    return total
