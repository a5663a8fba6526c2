"""gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims
from pir.ops import broadcast_to, concatenate, constant, expand_dims, full, gather_axes, iota, scatter_axes, where
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.primitives.indexing import gathered
from pirkit.formats.exporting import emitted
from pirkit.formats.mlir.attributes import i64s
from pirkit.formats.mlir.stablehlo.ops import combiner, converts, fields, hlo
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.indexing import Table
from prim_rules.rewrites.registry import before_broadcast, result_type


def _from_the_front(x: Tensor, indices: Sequence[Tensor], axes: Sequence[int], wrap: bool) -> list[Tensor]:
    return [where(i < 0, i + x.shape[axis], i) if wrap else i for i, axis in zip(indices, axes, strict=True)]


@converts("gather")
def _dynamic_slice(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor | None:
    """For one position that is repeated, or that gives one element. IREE fails on those as a gather."""
    if indices[0].size == 1 and result_type().size != 1:
        return None
    scalars = [before_broadcast(each) for each in indices]
    if any(each.size != 1 for each in scalars) or not is_static(x.shape) or 0 in x.shape:
        return None
    positions = dict(zip(axes, _from_the_front(x, [reshaped(each, ()) for each in scalars], axes, wrap), strict=True))
    starts = [positions[axis] if axis in axes else constant(0, indices[0].dtype) for axis in range(x.ndim)]
    window = x.type.with_shape(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    item = hlo("dynamic_slice", x, *starts, gives=window, slice_sizes=i64s(window.shape))
    return broadcast_to(reshaped(item, gathered(x.shape, [1] * indices[0].ndim, axes, batch)), result_type().shape)


@converts("gather")
def _gather(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor:
    """A slice has static sizes, so a dynamic axis that is not indexed becomes a batch axis."""
    if 0 in x.shape:  # no index is in range, so the result is empty
        return full(result_type().shape, np.zeros((), x.dtype))
    of_index = [("own", axis) if axis >= batch else axis for axis in range(indices[0].ndim)]
    labels = gathered(range(x.ndim), of_index, axes, batch)
    sliced = [axis for axis in range(batch, x.ndim) if axis not in axes and is_static([x.shape[axis]])]
    grid = {label: extent for label, extent in zip(labels, result_type().shape, strict=True) if label not in sliced}
    batched = [axis for axis in range(x.ndim) if axis not in sliced and axis not in axes]
    spread = [extent if label in of_index else 1 for label, extent in grid.items()]
    vector = [len(axes)] if len(axes) > 1 else []
    positions = [reshaped(each, spread + [1] * len(vector)) for each in _from_the_front(x, indices, axes, wrap)]
    numbers = fields(
        "gather",
        offset_dims=map(labels.index, sliced),
        collapsed_slice_dims=axes,
        operand_batching_dims=batched,
        start_indices_batching_dims=map(list(grid).index, batched),
        start_index_map=axes,
        index_vector_dim=len(grid),
    )
    extents = i64s(x.shape[axis] if axis in sliced else 1 for axis in range(x.ndim))
    coordinates = broadcast_to(concatenate(positions, -1) if vector else positions[0], [*grid.values(), *vector])
    return hlo("gather", x, coordinates, dimension_numbers=numbers, slice_sizes=extents)


@converts("scatter")
def _scatter(x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any) -> Tensor:
    """Into the rows of a table, which is the one form that every compiler has."""
    table, count = Table(x, indices, **layout), indices[0].size
    if count == 0:
        return x
    rows, numbers = table.rows(), reshaped(table.numbers(may_be_negative=False), [count])
    new = reshaped(transposed(updates, inverse_permutation(table.result_order)), [count, *table.row_shape])
    if combine == "set" and not _are_distinct(table):
        # The last update of a row wins. StableHLO leaves the order open, so each gets the last one's value.
        board = scatter_axes(full([table.row_count], 0), iota([count], 0), [numbers], [0], 0, False, "maximum")
        new = gather_axes(new, [gather_axes(board, [numbers], [0], wrap=False)], [0], wrap=False)
    if isinstance(table.row_count, int) and table.row_count < 2**31:
        numbers = numbers.astype("int32")
    form = fields(
        "scatter",
        update_window_dims=range(1, rows.ndim + 1),
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    operands = [rows, expand_dims(numbers, 1), expand_dims(new, 1)]
    (written,) = emitted(
        "stablehlo.scatter", operands, [rows.type], combiner(combine, x.dtype), scatter_dimension_numbers=form
    )
    return table.from_rows(written)


def _are_distinct(table: Table) -> bool:
    return dims.product(table.indices[0].shape[table.batch :]) == 1
