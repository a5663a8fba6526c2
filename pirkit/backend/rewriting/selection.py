"""argsort as an op of the backend's own, which orders only as many elements as are used.

selection(keys) gives, for each row of signed integers, the positions of the least in order. Ties keep their order.
"""

from __future__ import annotations

import numpy as np

from pir import Operation, Tensor, Value, dims, dtypes, scope
from pir.dims import Dim, Shape
from pir.ops import where, zeros
from pir.ops.movement import inverse_permutation, transposed
from pir.ops.operands import cast
from pir.rewrite import peephole
from pir.tensor import emit

SELECTION = "selection"


@peephole("argsort", "slice", keeps_requirements=True)
def by_selection(op: Operation, x: Tensor, **attributes: object) -> Tensor | None:
    if op.name == "argsort":
        return None if _used_count(op.result) is not None else _least(op, op.result.shape[op.attributes["axis"]])
    if (count := _used_count(x.value)) is None:
        return None
    assert x.value.op
    return emit("slice", _least(x.value.op, count), **attributes)


def _used_count(order: Value) -> Dim | None:
    """If this is an argsort's result that only one slice reads: where along the sorted axis that slice ends."""
    if order.op is None or order.op.name != "argsort" or order.user_count != 1:
        return None
    (user,), axis = order.users, order.op.attributes["axis"]
    if user.name != "slice" or user.block is not order.block or user.attributes["steps"][axis] != 1:
        return None
    count: Dim = user.attributes["starts"][axis] + user.attributes["sizes"][axis]
    return count if dims.is_nonnegative(count) else None


def _least(argsort: Operation, count: Dim) -> Tensor:
    x, axis = Tensor(argsort.operands[0]), argsort.attributes["axis"]
    order = [*range(axis), *range(axis + 1, x.ndim), axis]
    shape: Shape = (*x.shape[:axis], *x.shape[axis + 1 :], count)
    if x.shape[axis] in (0, 1):
        return transposed(zeros(shape, dtypes.INT64), inverse_permutation(order))
    keys = sort_keys(transposed(x, order))
    values = [(~keys if argsort.attributes["descending"] else keys).value]
    result = argsort.result.type.with_shape(shape)
    op = scope.append(SELECTION, values, lambda at: Operation(SELECTION, values, [result], {}, (), at))
    return transposed(Tensor(op.result), inverse_permutation(order))


def sort_keys(x: Tensor) -> Tensor:
    """Integers in the order of `x`. Both zeros have one key, and every NaN has the largest."""
    signed = dtypes.as_dtype("int64" if x.dtype.itemsize == 8 else "int32")
    if x.dtype in dtypes.FLOATS:
        wide = dtypes.promote(x.dtype, dtypes.FLOAT32)
        bits, infinity = emit("bitcast", cast(x, wide), dtype=signed), int(np.array(np.inf, wide).view(signed))
        magnitude = bits & dtypes.highest(signed)
        return where(magnitude > infinity, dtypes.highest(signed), where(bits < 0, -magnitude, magnitude))
    if x.dtype.kind == "u" and x.dtype.itemsize == signed.itemsize:
        return emit("bitcast", x, dtype=signed) ^ dtypes.lowest(signed)
    return cast(x, signed)
