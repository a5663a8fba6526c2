"""Sorting, and what follows from it. Equal elements keep their order, and NaN counts as largest."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DTypeLike
from pir.errors import ShapeError
from pir.ops import (
    arange,
    argsort,
    cast,
    concatenate,
    cumsum,
    full,
    gather_axes,
    maximum,
    minimum,
    moveaxis,
    nonzero,
    pad_constant,
    require,
    scan,
    scatter_axes,
    take,
    take_along_axis,
    where,
    with_shape,
    zeros,
    zeros_like,
)
from pir.ops.operands import promoted
from pir.types import as_axis, reduction_axes
from prim_rules.arguments import has_rank, index_dtype, whole
from prim_rules.shapes import narrow

__all__ = ["searchsorted", "sort", "topk", "unique"]

_MOST_BITS = 40  # of a length


@register_composite("sort")
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in order along `axis`."""
    return take_along_axis(x, argsort(x, axis, descending), axis) if reduction_axes(axis, x.ndim) else x.copy()


@register_composite("topk")
def topk(
    x: Tensor, k: Dim, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, by default the last, and their positions, always in order."""
    count, axis = whole(k, "topk: k", at_least=0), as_axis(-1 if axis is None else axis, x.ndim)
    require(x.shape[axis], ">=", count, f"topk: axis {axis} must have at least k elements")
    positions = narrow(argsort(x, axis, descending=largest), axis, 0, count)
    return take_along_axis(x, positions, axis), positions


@register_composite("searchsorted")
def searchsorted(sorted_sequence: Tensor, values: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    """Where each value would go in the sequence's last axis: before its equals, or with `right` after them.

    A sequence of several axes has a row for each row of `values`. NaN goes last.
    """
    steps, x = promoted(sorted_sequence, values)
    if steps.ndim == 0:
        raise ShapeError(f"searchsorted: the sequence must have an axis, but is {steps.type}")
    if steps.ndim > 1:
        has_rank(x, [steps.ndim], "searchsorted: values")
        steps = with_shape(steps, [*x.shape[:-1], steps.shape[-1]], "searchsorted: for these values, the sequence")
    count, batch = steps.shape[-1], steps.ndim - 1
    steps = pad_constant(steps, [0] * batch + [1], [0] * steps.ndim)  # so that even an empty one can be read

    def advance(found: Tensor, width: Any) -> tuple[Tensor, None]:
        probe = minimum(found + width, count)
        step = gather_axes(steps, [probe], [batch], batch)
        return where((step <= x if right else step < x) | (x != x), probe, found), None

    found = zeros(x.shape, dtypes.INT64)
    if isinstance(count, int):
        for bit in reversed(range(count.bit_length())):
            found = advance(found, 1 << bit)[0]
    else:
        found = scan(advance, found, 1 << arange(_MOST_BITS), reverse=True)[0]
    return cast(found, "int32") if out_int32 else found


def lexical_order(rows: Tensor) -> Tensor:
    if rows.shape[1] == 1:
        return argsort(rows[:, 0])

    def refine(order: Tensor, column: Tensor) -> tuple[Tensor, None]:
        return take(order, argsort(take(column, order))), None

    order: Tensor = scan(refine, arange(rows.shape[0]), rows.T, reverse=True)[0]
    return order


def ranks(order: Tensor) -> Tensor:
    """The inverse of a permutation."""
    return scatter_axes(zeros_like(order), arange(order.shape[0]), [order], [0])


@register_composite("unique")
def unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike = "int64",
) -> Any:
    """The distinct elements, or slices along `axis`, in order. All NaNs count as one.

    On request also: where each first occurs, which of them each of `x` is, and how often each occurs.
    """
    dtype = index_dtype(dtype, "unique: dtype")
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    slices = moveaxis(x, axis, 0)
    size = slices.shape[0]
    rows = slices.reshape([size, dims.product(slices.shape[1:])])
    order, place = lexical_order(rows), arange(size)
    this = take(rows, order, 0)
    previous = take(this, maximum(place - 1, 0), 0)
    is_new = ((this != previous) & ((this == this) | (previous == previous))).any(1) | (place == 0)
    (starts,) = nonzero(is_new)
    first = take(order, starts)
    extras = []
    if return_index:
        extras.append(first)
    if return_inverse:
        extras.append(take(cumsum(is_new) - 1, ranks(order)))
    if return_counts:
        extras.append(narrow(concatenate([starts, full([1], size, dtypes.INT64)]), 0, 1, starts.shape[0]) - starts)
    values = take(x, first, axis)
    return (values, *(cast(extra, dtype) for extra in extras)) if extras else values
