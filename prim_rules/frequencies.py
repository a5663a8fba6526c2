"""How often values occur."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.ops import (
    arange,
    argsort,
    concatenate,
    cumsum,
    floor,
    full,
    maximum,
    minimum,
    moveaxis,
    nonzero,
    ones_like,
    require,
    scatter_axes,
    sum,
    take,
    take_along_axis,
    where,
    with_shape,
    zeros,
)
from pir.types import as_axis
from prim_rules.arguments import has_rank, static_int, whole
from prim_rules.cumulative import cummax
from prim_rules.precision import real_valued
from prim_rules.reductions import argmax
from prim_rules.shapes import narrow

__all__ = ["histc", "histogram", "mode", "unique_consecutive"]


def _differs_from_previous(x: Tensor, axis: int) -> Tensor:
    return x != take(x, maximum(arange(x.shape[axis]) - 1, 0), axis)


@register_composite("mode")
def mode(x: Tensor, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the commonest values along `axis`, and its last position."""
    x = moveaxis(x, axis, -1)
    require(x.shape[-1], ">=", 1, "mode: the axis must have an element")
    order, place = argsort(x), arange(x.shape[-1])
    starts = cummax(where(_differs_from_previous(take_along_axis(x, order, -1), -1), place, 0), -1)[0]
    position = take_along_axis(order, argmax(place - starts, -1, keepdim=True), -1)
    value = take_along_axis(x, position, -1)
    return (moveaxis(value, -1, axis), moveaxis(position, -1, axis)) if keepdim else (value[..., 0], position[..., 0])


@register_composite("unique_consecutive")
def unique_consecutive(x: Tensor, axis: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal slices along `axis`, the run of each slice, and the runs' lengths.

    No NaN equals another.
    """
    slices = moveaxis(x, axis, 0)
    size = slices.shape[0]
    rows = slices.reshape([size, dims.product(slices.shape[1:])])
    is_new = _differs_from_previous(rows, 0).any(1) | (arange(size) == 0)
    (starts,) = nonzero(is_new)
    ends = narrow(concatenate([starts, full([1], size, dtypes.INT64)]), 0, 1, starts.shape[0])
    return take(x, starts, axis), cumsum(is_new) - 1, ends - starts


def _totals(bins: Tensor, is_inside: Tensor, weights: Tensor, count: Dim) -> Tensor:
    """In float64, which goes on counting beyond 2 ** 24."""
    places = minimum(where(is_inside, bins, 0).astype(dtypes.INT64), count - 1)
    added = where(is_inside, weights, 0).astype(dtypes.FLOAT64)
    return scatter_axes(zeros([count], dtypes.FLOAT64), added, [places], [0], combine="add")


@register_composite("histc")
@real_valued
def histc(x: Tensor, bins: Dim, low: Tensor, high: Tensor) -> Tensor:
    """How many elements lie in each of `bins` equal parts of the range from `low` to `high`. The last holds `high`."""
    bins = whole(bins, "histc: bins", at_least=1)
    return _totals(floor((x - low) * bins / (high - low)), (x >= low) & (x <= high), ones_like(x), bins)


@register_composite("histogram")
@real_valued
def histogram(x: Tensor, edges: Tensor, weights: Tensor | None = None, density: bool = False) -> Tensor:
    """The number or weight of the elements from each of the rising `edges` to the next. The last bin holds its end."""
    has_rank(edges, [1], "histogram: edges")
    require(edges.shape[0], ">=", 2, "histogram: there must be two edges or more")
    count = edges.shape[0] - 1
    weights = ones_like(x) if weights is None else with_shape(weights, x.shape, "histogram: weights, like x,")
    totals = _totals(sum(edges <= x[..., None], -1) - 1, (x >= edges[0]) & (x <= edges[-1]), weights, count)
    return totals / sum(totals) / (narrow(edges, 0, 1, count) - narrow(edges, 0, 0, count)) if density else totals


@register_composite("count_ngrams")
def count_ngrams(tokens: Tensor, grams: Tensor, stride: int = 1) -> Tensor:
    """[..., count]: how often each of grams[count, n] occurs in tokens[..., length], its members `stride` apart."""
    has_rank(grams, [2], "count_ngrams: grams")
    stride, n = static_int(stride, "count_ngrams: stride", at_least=1), grams.shape[1]
    starts = arange(dims.dim_max(tokens.shape[as_axis(-1, tokens.ndim)] - (n - 1) * stride, 0))
    return sum((take(tokens, starts[:, None, None] + arange(n) * stride, -1) == grams).all(-1), -2)


@register_composite("tf_idf")
def tf_idf(
    tokens: Tensor,
    pools: Sequence[Tensor],
    columns: Sequence[Tensor],
    width: Dim,
    most_skips: int = 0,
    weights: Tensor | None = None,
    binary: bool = False,
) -> Tensor:
    """[..., width] of float32: how often the n-grams of each of `pools` occur, added up in their `columns`.

    The members of an n-gram lie evenly, with up to `most_skips` tokens between them. `binary` caps each count at 1.
    """
    counts, skips = zeros([*tokens.shape[:-1], width]), static_int(most_skips, "tf_idf: most_skips")
    for grams, targets in zip(pools, columns, strict=True):
        for stride in range(1, skips + 2) if grams.shape[-1] != 1 else [1]:
            found = count_ngrams(tokens, grams, stride).astype(counts.dtype)
            counts = scatter_axes(counts, found, [targets], [tokens.ndim - 1], combine="add")
    counts = minimum(counts, 1) if binary else counts
    return counts if weights is None else counts * weights
