"""Embeddings that are pooled over runs of ids."""

from __future__ import annotations

from pir import Tensor, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError
from pir.ops import (
    arange,
    expand_dims,
    full,
    maximum,
    ones,
    pad_constant,
    scatter_axes,
    take,
    take_along_axis,
    where,
    with_shape,
)
from prim_rules.arguments import has_dtype, has_rank, one_of
from prim_rules.dense import embedding, is_padding
from prim_rules.precision import computed_in
from prim_rules.shapes import marks_reached

__all__ = ["embedding_bag"]


def bag_numbers(offsets: Tensor, count: Dim) -> Tensor:
    """For each of `count` ids, the last bag that starts at or before it."""
    return marks_reached(offsets, count) - 1


def _pooled(rows: Tensor, offsets: Tensor, combine: str, neutral: Dim | float) -> Tensor:
    blank = full([offsets.shape[0], rows.shape[1]], neutral, rows.dtype)
    return scatter_axes(blank, rows, [bag_numbers(offsets, rows.shape[0])], [0], wrap=False, combine=combine)


def _counted(x: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    if padding_idx is None:
        return ones([x.shape[0], 1], dtypes.BOOL)
    return expand_dims(~is_padding(x, weight, padding_idx, "embedding_bag"), 1)


def bag_winners(x: Tensor, weight: Tensor, offsets: Tensor, padding_idx: int | None) -> Tensor:
    """For each bag and column, the first id that has the largest value; 0 in an empty bag."""
    count, counted, lowest = x.shape[0], _counted(x, weight, padding_idx), dtypes.lowest(weight.dtype)
    rows = where(counted, embedding(x, weight), lowest)
    largest = take(_pooled(rows, offsets, "maximum", lowest), bag_numbers(offsets, count), 0)
    places = where(counted & ((rows == largest) | (rows != rows)), expand_dims(arange(count), 1), count)
    return take(pad_constant(x, [0], [1]), _pooled(places, offsets, "minimum", count))


@register_composite("embedding_bag")
def embedding_bag(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows of `weight` that each bag of the ids `x` names. An empty bag gives 0.

    `offsets` says where each bag starts in `x`, in order and the first at 0; others raise IndexError.
    The id `padding_idx` belongs to no bag.
    """
    one_of(mode, ("sum", "mean", "max"), "embedding_bag: mode")
    has_rank(x, (1,), "embedding_bag: x")
    has_rank(offsets, (1,), "embedding_bag: offsets")
    has_dtype(offsets, dtypes.INTEGERS, "embedding_bag: offsets")
    has_dtype(weight, dtypes.FLOATS, "embedding_bag: weight")
    if per_sample_weights is not None and mode != "sum":
        raise ArgumentError(f"embedding_bag: per_sample_weights need the mode 'sum', not {mode!r}")
    previous = pad_constant(offsets, [1], [-1])
    offsets = where(offsets < previous, -1, offsets.astype(dtypes.INT64))  # which the scatter refuses
    counted = _counted(x, weight, padding_idx)
    sizes = _pooled(counted.astype(dtypes.INT64), offsets, "add", 0)
    if mode == "max":
        return where(sizes > 0, take_along_axis(weight, bag_winners(x, weight, offsets, padding_idx), 0), 0)
    rows = embedding(x, weight).astype(computed_in(weight.dtype))
    if per_sample_weights is not None:
        rows = rows * expand_dims(with_shape(per_sample_weights, x.shape, "embedding_bag: per_sample_weights"), 1)
    total = _pooled(where(counted, rows, 0), offsets, "add", 0)
    return (total if mode == "sum" else total / maximum(sizes, 1).astype(total.dtype)).astype(weight.dtype)
