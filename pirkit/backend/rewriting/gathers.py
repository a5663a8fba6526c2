"""Gathers in one pass, and with the channels last, where an index fetches a run of memory and not one element."""

from __future__ import annotations

from typing import Any

from passes.built import Built
from passes.layout import Layouts, Permuted
from pir import Operation, Tensor, Value, dims
from pir.ops import expand_dims, gather_axes
from pir.ops.movement import reshaped, swapaxes
from pir.primitives.indexing import gathered
from pir.rewrite import Rewrite, peephole
from pir.tensor import emit
from pirkit.backend.fusion.storage import is_elementwise
from prim_rules.rewrites.axes import sliced

_MANY_CHANNELS = 16
_MANY_GATHERS = 4  # as for the corners of a bilinear sample


@peephole("gather", keeps_requirements=True)
def rows_and_columns_at_once(op: Operation, x: Tensor, *indices: Tensor, axes: Any, batch: int, wrap: bool) -> Any:
    """As in padding by reflection, or resizing to the nearest pixel."""
    inner = x.value.op
    if inner is None or inner.name != "gather" or x.value.user_count != 1 or len(axes) != 1 or batch:
        return None
    source, *lists = map(Tensor, inner.operands)
    if inner.attributes != {"axes": (axes[0] - 1,), "batch": 0, "wrap": wrap} or inner.block is not op.block:
        return None
    (rows,), (columns,) = lists, indices
    if rows.ndim != 1 or columns.ndim != 1:
        return None
    return gather_axes(source, [expand_dims(rows, 1), columns], (axes[0] - 1, axes[0]), wrap=wrap)


@peephole("gather", "scatter", keeps_requirements=True)
def whole_rows(op: Operation, *operands: Tensor, axes: Any, batch: int, **options: Any) -> Tensor | None:
    """`take_along_axis` and its mirror image, by an index that is expanded over the last axis, move runs of memory."""
    *data, index = operands
    row = batch - 1
    if batch == 0 or axes != (batch,) or any(each.ndim != batch + 1 for each in operands):
        return None
    turns = (each.value.op for each in operands)
    was_last = any(turn and turn.name == "transpose" and turn.attributes["axes"][row] == batch for turn in turns)
    if not was_last or not dims.is_nonnegative(index.shape[row] - 2) or not _is_repeated(index.value, row):
        return None
    first = reshaped(sliced(index, row, 0, 1, 1), [*index.shape[:row], index.shape[batch]])
    data = [swapaxes(each, row, batch) for each in data]
    return swapaxes(emit(op.name, *data, first, axes=(row,), batch=row, **options), row, batch)


def _is_repeated(value: Value, axis: int, depth: int = 8) -> bool:
    op = value.op
    if op is None or depth == 0:
        return False
    if op.name == "broadcast":
        own = axis - (value.ndim - op.operands[0].ndim)
        return own < 0 or op.operands[0].shape[own] == 1 or _is_repeated(op.operands[0], own, depth - 1)
    axis = op.attributes["axes"][axis] if op.name == "transpose" else axis
    keeps_axes = op.name in ("transpose", "slice") or is_elementwise(op)
    return keeps_axes and all(_is_repeated(operand, axis, depth - 1) for operand in op.operands)


def gathers_in_layout(layouts: Layouts) -> Rewrite:
    """A gather follows the order that its operand has, or starts a better one."""
    chosen: dict[Value, tuple[int, ...] | None] = {}
    built = Built()

    @peephole("gather", keeps_requirements=True)
    def in_layout(op: Operation, x: Tensor, *indices: Tensor, axes: Any, batch: int, wrap: bool) -> Tensor | None:
        if x.value not in chosen:
            chosen[x.value] = layouts.order_of(x.value) or _channels_last(op)
        order = chosen[x.value]
        if order is None or order[-1] in axes or order[:batch] != tuple(range(batch)):
            return None
        moved = tuple(map(order.index, axes))
        if list(moved) != sorted(moved):
            return None
        listed = [*range(batch), *range(x.ndim, x.ndim + indices[0].ndim - batch)]
        wanted, found = gathered(range(x.ndim), listed, axes, batch), gathered(order, listed, moved, batch)
        source = layouts.in_order(x.value, order)
        if layouts.order_of(x.value) is None:
            source = built.once(x.value, lambda: emit("barrier", source))
        result = emit("gather", source, *indices, axes=moved, batch=batch, wrap=wrap)
        return layouts.restored(Permuted(result, tuple(map(wanted.index, found))))

    return in_layout


def _channels_last(op: Operation) -> tuple[int, ...] | None:
    """If the gathers of this operand read enough to repay its transpose."""
    x, axes, batch = op.operands[0], op.attributes["axes"], op.attributes["batch"]
    channels = [axis for axis in range(batch, x.ndim) if axis not in axes]
    count = dims.product(x.shape[axis] for axis in channels)
    readers = [user for user in x.users if user.name == "gather" and user.attributes == op.attributes]
    if len(axes) < 2 or axes[-1] != x.ndim - 1 or len(readers) < _MANY_GATHERS:
        return None
    surplus = len(readers) * op.result.type.size - 2 * x.type.size
    if not dims.is_nonnegative(count - _MANY_CHANNELS) or (isinstance(surplus, int) and surplus < 0):
        return None
    return (*range(batch), *axes, *channels)
