"""Order statistics, distinct values and histograms."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converts, demand, with_an_axis
from pirkit.formats.torch_import.tensors import is_known
from prim_rules.sorting import lexical_order, ranks


def _at_rank(call: Call, x: Tensor, rank: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    position = pk.take_along_axis(pk.argsort(x, axis), rank, axis)
    return call.shaped(pk.take_along_axis(x, position, axis)), call.shaped(position)


@converts("kthvalue")
def kthvalue(call: Call, x: Tensor, k: Dim, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = with_an_axis(x)
    pk.require(k, ">=", 1, "kthvalue: k counts from 1")
    return _at_rank(call, x, pk.full([1] * x.ndim, k - 1, dtypes.INT64), axis)


@converts("nanmedian.dim")
def nanmedian(call: Call, x: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = with_an_axis(x)
    return _at_rank(call, x, pk.maximum(pk.sum(x == x, axis, keepdim=True) - 1, 0) // 2, axis)


@converts("nanmedian")
def nanmedian_of_all(call: Call, x: Tensor) -> Tensor:
    flat = x.reshape([x.size])
    if x.dtype in dtypes.FLOATS:  # it is also the median of nothing
        flat = pk.concat([flat, pk.full([1], math.nan, x.dtype)])
    return nanmedian(call, flat, 0, False)[0]


@converts("mode")
def mode(call: Call, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    return [call.shaped(each) for each in pk.mode(with_an_axis(x), axis)]


def _asked_for(call: Call, values: Tensor, inverse: Tensor, counts: Tensor, *flags: bool) -> list[Tensor]:
    """What is not asked for may be empty."""
    is_empty = [not flag and is_known(each.numel() == 0) for flag, each in zip(flags, call.example[1:], strict=True)]
    nothing = pk.zeros([0], dtypes.INT64)
    inverse = nothing if is_empty[0] else inverse.reshape(call.shape_of(call.example[1]))
    return [values, inverse, nothing if is_empty[1] else counts]


@converts("unique_consecutive")
def unique_consecutive(call: Call, x: Tensor, inverse: bool, counts: bool, axis: int | None) -> list[Tensor]:
    found = pk.unique_consecutive(x.reshape([x.size]) if axis is None else with_an_axis(x), axis or 0)
    return _asked_for(call, *found, inverse, counts)


@converts("unique_dim")
def unique_slices(call: Call, x: Tensor, axis: int, is_sorted: bool, *flags: bool) -> list[Tensor]:
    """Unlike `pk.unique`, it keeps every NaN."""
    slices = pk.moveaxis(x, axis, 0)
    order = lexical_order(slices.reshape([slices.shape[0], dims.product(slices.shape[1:])]))
    values, runs, counts = pk.unique_consecutive(pk.take(x, order, axis), axis)
    return _asked_for(call, values, pk.take(runs, ranks(order)), counts, *flags)


converts("_unique2")(lambda call, x, *flags: unique_slices(call, x.reshape([x.size]), 0, *flags))


def _range(x: Tensor, given: Any, margin: float) -> tuple[Tensor, Tensor]:
    """The given range or that of the data, with a margin if it is a single point."""
    if given is not None or x.size == 0:
        low, high = (pk.constant(end, x.dtype) for end in given or (0, int(margin < 1)))
    else:
        low, high = pk.stop_gradient(pk.min(x)), pk.stop_gradient(pk.max(x))
    demand(pk.isfinite(low) & pk.isfinite(high) & (low <= high), "the range of a histogram must be finite, and rise")
    return pk.where(low == high, low - margin, low), pk.where(low == high, high + margin, high)


@converts("histc")
def histc(call: Call, x: Tensor, bins: Dim, low: Any, high: Any) -> Tensor:
    (x,) = call.operands(x)
    return pk.histc(x, bins, *_range(x, None if low == high else (low, high), 1))


@converts("histogram.bins_tensor")
def histogram(call: Call, x: Tensor, edges: Tensor, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    return pk.histogram(x, edges, None if weight is None else weight.reshape(x.shape), density), edges


@converts("histogram.bin_ct")
def even_histogram(call: Call, x: Tensor, bins: int, range: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return histogram(call, x, pk.linspace(*_range(x, range, 0.5), bins + 1, x.dtype), **options)
