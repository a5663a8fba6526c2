"""Reductions, movement and indexing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Shape
from pir.dtypes import BOOL, FLOATS
from pir.ops import concatenate, full, pad_constant, slice_axes, where
from pir.ops.movement import reshaped, transposed
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.tensor import emit
from pir.types import TensorType, as_axis
from pirkit.formats.mlir.tosa.integers import may_overflow
from pirkit.formats.mlir.tosa.limits import MAX_PARTS
from pirkit.formats.mlir.tosa.ops import INT32, KEEPS_NAN, constant_value, converts, i32, sizes, tosa
from prim_rules.rewrites.axes import replaced, with_rank
from prim_rules.rewrites.indexing import Table
from prim_rules.rewrites.movement import cropped
from prim_rules.rewrites.reductions import count_along
from prim_rules.rewrites.registry import replaced_op, result_type, stored

_OF_BOOLS = {"reduce_max": "reduce_any", "reduce_min": "reduce_all"}


@converts(*REDUCTIONS)
def _reduction(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    """One axis at a time. A sum or a product of float16 would be rounded at each step, so it is widened."""
    primitive, count, shape = replaced_op().name, int(count_along(x, axes)), result_type().shape
    if count == 0:
        return full(shape, identity_of(REDUCTIONS[primitive], stored(x.dtype)), x.dtype)
    is_extreme = primitive in _OF_BOOLS
    if not is_extreme and (x.dtype == dtypes.FLOAT16 or may_overflow(x, count=count)):
        return None
    name = _OF_BOOLS[primitive] if x.dtype == BOOL else primitive.replace("prod", "product")
    nan_mode = KEEPS_NAN if is_extreme and x.dtype != BOOL else None
    for axis in axes:
        if x.shape[axis] != 1:
            x = tosa(name, x, gives=x.type.with_shape(replaced(x.shape, axis, 1)), axis=i32(axis), nan_mode=nan_mode)
    return reshaped(x, shape)


@converts("argmax", "argmin")
def _position_of_extreme(x: Tensor, axis: int | None, keepdim: bool, dtype: Any) -> Tensor | None:
    if axis is None or not x.ndim:
        x, axis = reshaped(x, [x.size]), 0
    if replaced_op().name == "argmin":
        x = -x if x.dtype in FLOATS else ~x
    axis, wanted = as_axis(axis, x.ndim), result_type()
    gives = TensorType(INT32, (*x.shape[:axis], *x.shape[axis + 1 :]))
    found = tosa("argmax", x, gives=gives, axis=i32(axis), nan_mode=KEEPS_NAN)
    return reshaped(found, wanted.shape).astype(wanted.dtype)


@converts("slice")
def _backwards(x: Tensor, *, starts: Shape, steps: Sequence[int], **window: Shape) -> Tensor | None:
    if min(steps) > 0:
        return None
    for axis in (axis for axis, step in enumerate(steps) if step < 0):
        x = tosa("reverse", x, gives=x.type, axis=i32(axis))
        starts = replaced(starts, axis, x.shape[axis] - 1 - starts[axis])
    return slice_axes(x, starts, window["sizes"], [abs(step) for step in steps])


@converts("pad")
def _cropping(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    if x.size == 0:
        return full(result_type().shape, value)
    return pad_constant(*cropped(x, low, high), value) if min(*low, *high) < 0 else None


@converts("concat")
def _in_batches(*parts: Tensor, axis: int) -> Tensor | None:
    if len(parts) <= MAX_PARTS:
        return None
    return concatenate([concatenate(parts[at : at + MAX_PARTS], axis) for at in range(0, len(parts), MAX_PARTS)], axis)


converts("stretch")(lambda x, *, shape: full(shape, with_rank(x, len(shape))))


def _tables(table: Table) -> tuple[Tensor, Tensor]:
    """[batch, rows, elements], and the row numbers as [batch, count]."""
    x, batch = table.x, dims.product(table.x.shape[: table.batch])
    numbers: Any = None
    for index, axis in zip(table.indices, table.axes, strict=True):
        index = where(index < 0, index + x.shape[axis], index) if table.wrap else index
        numbers = index if numbers is None else numbers * x.shape[axis] + index
    rows = reshaped(transposed(x, table.order), [batch, table.row_count // batch, dims.product(table.row_shape)])
    return rows, reshaped(numbers, [batch, numbers.size // batch])


@converts("gather")
def _gather(x: Tensor, *indices: Tensor, **layout: Any) -> Tensor | None:
    if x.size == 0 or (indices[0].size == 1 == len(indices) and constant_value(indices[0]) is not None):
        return None  # that is a slice
    table = Table(x, indices, **layout)
    rows, numbers = _tables(table)
    return table.result(tosa("gather", rows, numbers, gives=x.type.with_shape((*numbers.shape, rows.shape[2]))))


def _are_distinct(table: Table) -> bool:
    """Whether no row can be named twice, which TOSA leaves undefined."""
    shape = sizes(table.indices[0])
    count = int(dims.product(shape[table.batch :]))
    arrays = [constant_value(index) for index in table.indices]
    numbers = np.zeros(shape, np.int64)
    for array, axis in zip(arrays, table.axes, strict=True):
        if array is None:
            return count == 1
        numbers = numbers * table.x.shape[axis] + array % table.x.shape[axis]
    return bool(np.diff(np.sort(numbers.reshape(-1, count))).all())


@converts("scatter")
def _scatter(x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any) -> Tensor | None:
    table = Table(x, indices, **layout)
    if updates.size == 0:
        return x
    if not _are_distinct(table):
        return None
    rows, numbers = _tables(table)
    new = reshaped(table.updated_rows(updates), (*numbers.shape, rows.shape[2]))
    if combine != "set":
        new = emit(combine, tosa("gather", rows, numbers, gives=new.type), new)
    return table.from_rows(tosa("scatter", rows, numbers, new, gives=rows.type))
