"""Packing a product's right matrix in panels, by ordinary movement ops, and the product that reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pir import Operation, Tensor, dims, dtypes, scope
from pir.dims import Dim
from pir.ops import concatenate, gather_axes
from pir.ops.movement import pad_constant, reshaped, transposed
from pir.ops.operands import broadcast, cast, constant
from pir.tensor import emit
from pir.types import TensorType
from pirkit.backend.loops.forms import PANEL_PRODUCT, Form
from pirkit.backend.rewriting.decoding.ranges import stored_dtype
from pirkit.backend.rewriting.decoding.steps import Source, table_dtype, table_length
from pirkit.backend.rewriting.sub_bytes import sharing_bytes


class Right(NamedTuple):
    """A right matrix in one of the forms. There is one matrix for each point of the `batch`."""

    form: Form
    operands: Sequence[Tensor]
    columns: Dim
    batch: Sequence[Dim] = ()


def panel_product(x: Tensor, right: Right, rows: Sequence[Dim], *tables: Tensor, **attributes: Any) -> Tensor:
    """A conv has `tables` and a `depth`: row r of its left matrix is so many elements of x from row_offsets[r] +
    taps[t], for each t in turn, so no patch is ever copied. In a `pass` that `has_span`, they are that span.
    """
    result = TensorType(table_dtype(x.dtype) if x.dtype.itemsize < 4 else x.dtype, (*rows, right.columns))
    operands = [x, *right.operands, *tables]
    return backend_op(PANEL_PRODUCT, operands, result, form=right.form, batch_rank=len(right.batch), **attributes)


def backend_op(name: str, operands: Sequence[Tensor], result: TensorType, **attributes: Any) -> Tensor:
    values = [operand.value for operand in operands]
    return Tensor(scope.append(name, values, lambda at: Operation(name, values, [result], attributes, (), at)).result)


def widened(x: Tensor) -> Tensor:
    """Narrow integers wrap to the same result from 32 bits."""
    return x if x.dtype.itemsize >= 4 else cast(x, table_dtype(x.dtype))


def padded(x: Tensor, axis: int, multiple: int) -> Tensor:
    """With zeros at the end of `axis`, up to a multiple."""
    high: list[Dim] = [0] * x.ndim
    high[axis] = dims.ceil_divide(x.shape[axis], multiple) * multiple - x.shape[axis]
    return x if high[axis] == 0 else pad_constant(x, [0] * x.ndim, high)


def in_panels(y: Tensor, axis: int, width: int, first: int) -> Tensor:
    """`axis` is cut into panels. Their number stands at `first`, and their width where the last axis stood."""
    y = padded(y, axis, width)
    y = reshaped(y, [*y.shape[:axis], y.shape[axis] // width, width, *y.shape[axis + 1 :]])
    others = [other for other in range(y.ndim) if other not in (axis, axis + 1)]
    return transposed(y, [*others[:first], axis, *others[first:], axis + 1])


def in_groups(y: Tensor, width: int, group: int) -> Tensor:
    """y[..., depth, columns] as [..., count, depth / group, width, group]."""
    y = padded(padded(y, -1, width), -2, group)
    *batch, depth, columns = y.shape
    y, rank = reshaped(y, [*batch, depth // group, group, columns // width, width]), len(batch)
    return transposed(y, [*range(rank), rank + 2, rank, rank + 3, rank + 1])


def packed_source(source: Source, width: int) -> Tensor:
    x = Tensor(source.leaf)
    if source.kind == "scalars":
        return x
    if source.kind == "tables":
        x, width = cast(x, table_dtype(x.dtype)), table_length(source.extent)
    else:
        x = cast(x, stored_dtype(x.value))
    outer = x.size // (source.extent * source.inner)
    if source.repeats > 1:
        shape = (outer, source.extent, source.repeats, source.inner)
        x = broadcast(reshaped(x, [outer, source.extent, 1, source.inner]), shape, "matmul")
    panels = in_panels(reshaped(x, [outer, source.extent * source.repeats, source.inner]), 1, width, 0)
    return sharing_bytes(panels) if x.dtype in dtypes.NARROW_INTEGERS else panels


def range_check(index: Tensor, extent: int, wrap: bool) -> Tensor:
    """A tiny tensor that can be computed only if every index is in range."""
    ends = [reshaped(emit(name, index, axes=tuple(range(index.ndim))), [1]) for name in ("reduce_min", "reduce_max")]
    return gather_axes(broadcast(constant(0, dtypes.FLOAT32), (extent,), "gather"), [concatenate(ends)], [0], wrap=wrap)
