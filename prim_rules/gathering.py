"""Reading and writing elements at positions that tensors give. A negative position counts from the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dtypes, register_composite
from pir.errors import ArgumentError, ShapeError
from pir.ops import (
    broadcast_to,
    cast,
    expand_dims,
    full,
    gather_axes,
    iota,
    maximum,
    moveaxis,
    ones_like,
    require,
    scatter_axes,
    slice_axes,
    take,
    take_along_axis,
    where,
    with_shape,
    zeros,
    zeros_like,
)
from pir.ops.operands import broadcast_shapes
from pir.tensor import emit
from pir.types import as_axes, as_axis
from prim_rules.arguments import has_rank, in_range, one_of, static_int
from prim_rules.precision import computed_in, summed_in

__all__ = ["gather", "gather_nd", "index_add", "put_along_axis", "scatter", "scatter_nd", "scatter_nd_add"]

_COMBINERS = {"assign": "set", "add": "add", "mul": "mul", "multiply": "mul", "amax": "maximum", "amin": "minimum"}
_REDUCTIONS = (*_COMBINERS, "mean")
_ON_BOOLS = {"add": "maximum", "mul": "minimum"}


def gather(x: Tensor, index: Tensor, axis: int | None = None) -> Tensor:
    """The slices at `index` along `axis`, by default the first."""
    return take(x, index, axis or 0)


def _covered_part(x: Tensor, indices: Tensor, axis: int, name: str) -> Tensor:
    """As much of `x` as `indices` spans on the axes other than `axis`."""
    if x.ndim != indices.ndim:
        raise ShapeError(f"{name}: the data and the indices must have one rank, but are {x.type} and {indices.type}")
    sizes = [*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]]
    for each, (extent, size) in enumerate(zip(x.shape, sizes, strict=True)):
        require(extent, ">=", size, f"{name}: the data must span the indices on axis {each}")
    return slice_axes(x, [0] * x.ndim, sizes)


@register_composite("gather_elements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`take_along_axis` without broadcasting: the result has the shape of `indices`, which may span less than `x`."""
    axis = as_axis(axis, x.ndim)
    return take_along_axis(_covered_part(x, indices, axis, "gather_elements"), indices, axis)


def _combined(
    x: Tensor, updates: Tensor, indices: Sequence[Tensor], axes: Sequence[int], reduce: str, batch: int = 0
) -> Tensor:
    def scattered(into: Tensor, items: Tensor, combine: str) -> Tensor:
        return scatter_axes(into, cast(items, into.dtype), indices, axes, batch, combine=combine)

    if reduce == "mean":
        total = scattered(_summable(x), updates, "add")
        return _mean(total, scattered(ones_like(total), ones_like(updates), "add"), x.dtype)
    combine = _COMBINERS[reduce]
    if x.dtype == dtypes.BOOL:
        return scattered(x, updates, _ON_BOOLS.get(combine, combine))
    wide = computed_in(x.dtype) if combine in ("add", "mul") else x.dtype
    return cast(scattered(cast(x, wide), updates, combine), x.dtype)


def _summable(x: Tensor) -> Tensor:
    """`x` in 64 bits, so that a sum cannot overflow where the mean does not."""
    dtypes.check_computable(x.dtype)
    return cast(x, dtypes.FLOAT64 if x.dtype in dtypes.FLOATS else summed_in(x.dtype))


def _mean(total: Tensor, count: Tensor, dtype: dtypes.DType) -> Tensor:
    return cast(total / count if dtype in dtypes.FLOATS else total // count, dtype)


@register_composite("scatter_elements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduce: str = "assign") -> Tensor:
    """The mirror image of `gather_elements`. An integer mean rounds down."""
    one_of(reduce, _REDUCTIONS, "scatter_elements: reduce")
    axis = as_axis(axis, x.ndim)
    part = _covered_part(x, indices, axis, "scatter_elements")
    updates = with_shape(cast(updates, x.dtype), indices.shape, "scatter_elements: like the indices, the updates")
    rows, updates, indices = (moveaxis(each, axis, -1) for each in (part, updates, indices))
    written = moveaxis(_combined(rows, updates, [indices], [x.ndim - 1], reduce, x.ndim - 1), -1, axis).copy()
    if part.shape == x.shape:
        return written
    return emit("update_slice", x, written, starts=(0,) * x.ndim, steps=(1,) * x.ndim)


@register_composite("put_along_axis")
def put_along_axis(
    arr: Tensor,
    indices: Tensor,
    values: Any,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Tensor:
    """`arr` with `values` at `indices` along `axis`, by "assign", "add", "mul", "amax", "amin" or "mean".

    Without `include_self`, an element that is written to takes no part in its own reduction.
    """
    one_of(reduce, _REDUCTIONS, "put_along_axis: reduce")
    axis = as_axis(axis, arr.ndim)
    has_rank(indices, [arr.ndim], "put_along_axis: indices")
    if broadcast:
        spanned = (*arr.shape[:axis], 1, *arr.shape[axis + 1 :])
        indices = broadcast_to(indices, broadcast_shapes([spanned, indices.shape], "put_along_axis"))
    values = broadcast_to(cast(values, arr.dtype), indices.shape)
    if include_self or reduce == "assign":
        return scatter_elements(arr, indices, values, axis, reduce)
    if reduce == "mean":
        total = put_along_axis(_summable(arr), indices, values, axis, "add", include_self=False, broadcast=False)
        count = scatter_elements(zeros_like(total), indices, ones_like(values), axis, "add")
        return _mean(total, maximum(count, 1), arr.dtype)
    neutral = {"add": 0, "mul": 1, "maximum": dtypes.lowest(arr.dtype), "minimum": dtypes.highest(arr.dtype)}
    cleared = scatter_elements(arr, indices, full(values.shape, neutral[_COMBINERS[reduce]], arr.dtype), axis)
    return scatter_elements(cleared, indices, values, axis, reduce)


def _coordinates(index: Tensor, axes_left: int, name: str) -> list[Tensor]:
    depth = index.shape[-1] if index.ndim else None
    if not isinstance(depth, int) or not 1 <= depth <= axes_left:
        raise ShapeError(f"{name}: the index's last size must be fixed, from 1 to {axes_left}, but it is {index.type}")
    return [index[..., position] for position in range(depth)]


@register_composite("gather_nd")
def gather_nd(x: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices whose coordinates lie along the last axis of `index`. The first `batch_dims` axes run together."""
    batch_dims = static_int(batch_dims, "gather_nd: batch_dims")
    if not 0 <= batch_dims < min(x.ndim, index.ndim):
        raise ArgumentError(f"gather_nd: {x.type} and {index.type} cannot have {batch_dims} batch axes and one more")
    index = with_shape(index, (*x.shape[:batch_dims], *index.shape[batch_dims:]), "gather_nd: the index")
    coordinates = _coordinates(index, x.ndim - batch_dims, "gather_nd")
    return gather_axes(x, coordinates, range(batch_dims, batch_dims + len(coordinates)), batch_dims)


@register_composite("put_nd")
def put_nd(x: Tensor, index: Tensor, updates: Tensor, reduce: str = "assign") -> Tensor:
    """The mirror image of `gather_nd`, with the reductions of `put_along_axis`."""
    one_of(reduce, _REDUCTIONS, "put_nd: reduce")
    coordinates = _coordinates(index, x.ndim, "put_nd")
    depth = len(coordinates)
    updates = with_shape(cast(updates, x.dtype), (*index.shape[:-1], *x.shape[depth:]), "put_nd: the updates")
    return _combined(x, updates, coordinates, range(depth), reduce)


@register_composite("scatter_nd_add")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    """`x` with `updates` added to the slices whose coordinates lie along the last axis of `index`."""
    return put_nd(x, index, updates, "add")


@register_composite("scatter_nd")
def scatter_nd(index: Tensor, updates: Tensor, shape: Any) -> Tensor:
    """`scatter_nd_add` into zeros of `shape`."""
    return put_nd(zeros(shape, updates.dtype), index, updates, "add")


@register_composite("scatter_rows")  # "scatter" is the primitive
def scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True) -> Tensor:
    """`x` with the rows at `index` replaced. Of updates to one row the last wins, or without `overwrite` their sum."""
    index = index.reshape([index.size, 1])
    updates = updates if updates.ndim == x.ndim else updates[None]
    if overwrite:
        return put_nd(x, index, updates)
    return put_nd(put_nd(x, index, zeros(updates.shape, x.dtype)), index, updates, "add")


@register_composite("index_add")
def index_add(x: Tensor, index: Tensor, axis: int, value: Tensor) -> Tensor:
    """`x` with the slices of `value` added to those at `index` along `axis`."""
    has_rank(index, [1], "index_add: index")
    axis = as_axis(axis, x.ndim)
    shape = (*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :])
    return _combined(x, with_shape(cast(value, x.dtype), shape, "index_add: value"), [index], [axis], "add")


@register_composite("reverse_sequences")
def reverse_sequences(x: Tensor, lengths: Tensor, time_axis: int = 0, batch_axis: int = 1) -> Tensor:
    """Reverse the first `lengths`[batch] steps of each sequence. Its padding stays where it is."""
    time_axis, batch_axis = as_axes([time_axis, batch_axis], x.ndim)
    lengths = with_shape(lengths, [x.shape[batch_axis]], "reverse_sequences: lengths")
    lengths = in_range(lengths, 0, x.shape[time_axis], "reverse_sequences: each of the lengths")
    lengths, time = expand_dims(lengths, [a for a in range(x.ndim) if a != batch_axis]), iota(x.shape, time_axis)
    return take_along_axis(x, where(time < lengths, lengths - 1 - time, time), time_axis)
