"""gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import SymDim
from pir.ops import (
    broadcast_to,
    concatenate,
    constant,
    cumsum,
    expand_dims,
    iota,
    maximum,
    scatter_axes,
    take,
    where,
    zeros,
)
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.primitives.indexing import gathered
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.tensor import emit
from prim_rules.gathering import gather_elements
from prim_rules.rewrites.axes import replaced, sliced
from prim_rules.rewrites.registry import (
    approximation,
    result_type,
    rewrite,
    splat_value,
)


class Table:
    """x seen as a table of rows, and the indices as row numbers. Every gather and scatter is one of these."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor], axes: Sequence[int], batch: int, wrap: bool) -> None:
        self.x, self.indices, self.axes, self.batch, self.wrap = x, indices, axes, batch, wrap
        others = [axis for axis in range(batch, x.ndim) if axis not in axes]
        self.order = [*range(batch), *axes, *others]
        self.row_shape = tuple(x.shape[axis] for axis in others)
        self.row_count = dims.product(x.shape[axis] for axis in (*range(batch), *axes))
        rank = indices[0].ndim
        places = [rank + others.index(axis) if axis in others else axis for axis in range(x.ndim)]
        self.result_order = gathered(places, range(rank), axes, batch)
        """From [*index, *row] to the primitive's own layout."""

    def rows(self, flat: bool = False) -> Tensor:
        row_shape = (dims.product(self.row_shape),) if flat else self.row_shape
        return reshaped(transposed(self.x, self.order), (self.row_count, *row_shape))

    def from_rows(self, rows: Tensor) -> Tensor:
        return transposed(reshaped(rows, [self.x.shape[axis] for axis in self.order]), inverse_permutation(self.order))

    def numbers(self, may_be_negative: bool = True) -> Tensor:
        shape = self.indices[0].shape
        if self.batch == 0 and len(self.axes) == 1 and may_be_negative:
            return self.indices[0]
        total = reshaped(
            iota([dims.product(shape[: self.batch])], 0), shape[: self.batch] + (1,) * (len(shape) - self.batch)
        )
        for index, axis in zip(self.indices, self.axes, strict=True):
            extent = self.x.shape[axis]
            total = total * extent + (where(index < 0, index + extent, index) if self.wrap else index)
        return total

    def result(self, picked: Tensor) -> Tensor:
        return transposed(reshaped(picked, self.indices[0].shape + self.row_shape), self.result_order)

    def updated_rows(self, updates: Tensor) -> Tensor:
        in_order = transposed(updates, inverse_permutation(self.result_order))
        return reshaped(in_order, [self.indices[0].size, dims.product(self.row_shape)])


@rewrite("gather", needs=["gather"], label="a gather of rows")
def _gather_rows(x: Tensor, *indices: Tensor, **layout: Any) -> Tensor | None:
    if tuple(layout["axes"]) == (0,):
        return None
    table = Table(x, indices, **layout)
    return table.result(take(table.rows(), table.numbers(), 0))


@rewrite("gather", label="slice, for a constant index")
def _gather_by_slice(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor | None:
    position, axis = splat_value(indices[0]), axes[0]
    if len(axes) > 1 or batch or position is None:
        return None
    item = sliced(x, axis, position if position >= 0 else x.shape[axis] + position, 1)
    return broadcast_to(reshaped(item, gathered(x.shape, [1] * indices[0].ndim, axes, 0)), result_type().shape)


@rewrite("gather", needs=["gather_elements"], label="gather_elements")
def _gather_row_elements(x: Tensor, *indices: Tensor, **layout: Any) -> Tensor:
    table = Table(x, indices, **layout)
    rows = table.rows(flat=True)
    numbers = broadcast_to(reshaped(table.numbers(), [indices[0].size, 1]), replaced(rows.shape, 0, indices[0].size))
    return table.result(gather_elements(rows, numbers, 0))


def _one_hot(table: Table) -> Tensor:
    """[indices, rows]: which row each index names."""
    numbers = reshaped(table.numbers(may_be_negative=False), [table.indices[0].size, 1])
    return numbers == iota([1, table.row_count], 1)


@approximation("gather", "a one-hot matrix product", "exact unless the table holds inf or NaN")
def _gather_by_product(x: Tensor, *indices: Tensor, **layout: Any) -> Tensor | None:
    table = Table(x, indices, **layout)
    if x.dtype not in dtypes.NUMBERS:
        return None
    return table.result(_one_hot(table).astype(x.dtype) @ table.rows(flat=True))


@rewrite("nonzero", label="a cumsum, a scatter and a slice")
def _nonzero_by_compaction(x: Tensor, *, defines: tuple[SymDim, ...]) -> Tensor:
    """Each position that is found goes to the next free slot, and the others go to a spare one."""
    found, total = reshaped(x, [x.size]), x.size
    emit("read_dim", found.astype(dtypes.INT64).sum(), defines=defines)
    slots = where(found, cumsum(found.astype(dtypes.INT64), 0) - 1, total)
    packed = scatter_axes(zeros([total + 1], dtypes.INT64), iota([total], 0), [slots], [0], wrap=False, combine="add")
    flat, rows = reshaped(sliced(packed, 0, 0, defines[0]), [1, defines[0]]), list[Tensor]()
    for extent in reversed(x.shape[1:]):
        rows, flat = [flat % extent, *rows], flat // extent
    return concatenate([flat, *rows])


@rewrite("scatter", label="comparing each index with each row")
def _scatter_by_comparison(x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any) -> Tensor | None:
    """Compare every index with every row. It needs no scatter op, but memory for all those pairs."""
    if x.dtype in dtypes.HALVES and combine != "set":
        return None
    table = Table(x, indices, **layout)
    rows, new = table.rows(flat=True), table.updated_rows(updates)
    hits = _one_hot(table)
    if combine == "set":
        last = where(hits, iota([new.shape[0], 1], 0) + table.row_count, iota([1, table.row_count], 1)).max(0)
        return table.from_rows(take(concatenate([rows, new]), maximum(last, iota([table.row_count], 0)), 0))
    spread = where(expand_dims(hits, -1), expand_dims(new, 1), constant(identity_of(combine, x.dtype), x.dtype))
    (reduction,) = (name for name, combines_by in REDUCTIONS.items() if combines_by == combine)
    return table.from_rows(emit(combine, rows, emit(reduction, spread, axes=(0,))))
