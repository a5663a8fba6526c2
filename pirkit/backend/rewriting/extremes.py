"""The position of a maximum or minimum in one pass: an element's key and position share a number, and the most wins.

The rules find the extreme first and then the least position that holds it, which reads a column from memory twice.
"""

from __future__ import annotations

from pir import Operation, Tensor, Value, dtypes
from pir.ops.operands import cast
from pir.rewrite import peephole, uniform_value
from pir.tensor import emit
from pirkit.backend.rewriting.selection import sort_keys

_LAST_POSITION = (1 << 32) - 1
_LONG_ROW = 64  # the second pass along one finds it in the cache, and takes fewer instructions


@peephole("reduce_min", keeps_requirements=True)
def position_in_one_pass(op: Operation, chosen: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    length = chosen.shape[-1] if chosen.ndim - 1 in axes else 1
    if chosen.dtype != dtypes.INT64 or not isinstance(length, int) or length >= _LONG_ROW:
        return None
    if not (operands := _operands_of(chosen.value, "select")):
        return None
    found, positions, nowhere = operands
    bound, extreme = _bound(positions), _extreme_behind(found, axes)
    beyond = uniform_value(nowhere)
    if bound is None or extreme is None or beyond is None or not bound <= beyond <= _LAST_POSITION:
        return None
    x = Tensor(extreme.operands[0])
    if x.dtype.itemsize > 4 or not all(isinstance(x.shape[axis], int) and x.shape[axis] > 0 for axis in axes):
        return None
    keys = (
        sort_keys(x) if extreme.name == "reduce_max" else sort_keys(-x) if x.dtype in dtypes.FLOATS else ~sort_keys(x)
    )
    packed = (cast(keys, dtypes.INT64) << 32) | (_LAST_POSITION - Tensor(positions))
    return ~emit("reduce_max", packed, axes=axes) & _LAST_POSITION


def _operands_of(value: Value, name: str) -> tuple[Value, ...]:
    return tuple(value.op.operands) if value.op and value.op.name == name else ()


def _extreme_behind(found: Value, axes: tuple[int, ...]) -> Operation | None:
    """The reduction, if `found` marks the elements that equal their extreme over `axes`, or are NaN."""
    equal, is_nan = _operands_of(found, "or") or (found, None)
    if not (compared := _operands_of(equal, "eq")):
        return None
    x, spread = compared
    if (_operands_of(is_nan, "ne") != (x, x)) if is_nan else x.dtype in dtypes.FLOATS:
        return None
    (kept,) = _operands_of(spread, "broadcast") or (spread,)
    if (1,) * (x.ndim - kept.ndim) + kept.shape != tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)):
        return None
    extreme = (_operands_of(kept, "reshape") or (kept,))[0].op
    if extreme is None or extreme.name not in ("reduce_max", "reduce_min"):
        return None
    return extreme if extreme.operands[0] is x and extreme.attributes["axes"] == axes else None


def _bound(positions: Value) -> int | None:
    """The most that these can be, if they only rearrange a count from 0."""
    op = positions.op
    if op is None:
        return None
    if op.name == "iota":
        return op.attributes["size"] if isinstance(op.attributes["size"], int) else None
    if op.name == "pad":
        inner, fill = _bound(op.operands[0]), uniform_value(op.operands[1])
        return None if inner is None or fill is None or fill < 0 else max(inner, int(fill))
    return _bound(op.operands[0]) if op.name in ("reshape", "transpose", "broadcast", "unfold") else None
