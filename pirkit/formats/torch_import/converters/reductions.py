"""Reductions, running results and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir import Tensor, dtypes
from pir.dims import Dim
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, Conversion, converts, demand, with_an_axis
from prim_rules.precision import computed_in
from prim_rules.statistics import corrected_var


def _axes(axes: Any) -> Any:
    """An empty list names all axes."""
    return None if axes == [] else axes


def _reduction(rule: Callable[..., Tensor]) -> Conversion:
    def reduce(call: Call, x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
        x = pk.cast(x, call.dtype)
        return rule(x, axis=_axes(axes), keepdim=keepdim)

    return reduce


def _extreme(rule: Callable[..., Tensor]) -> Conversion:
    def reduce(call: Call, x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
        for size in [x.shape[axis] for axis in axes] if axes and x.ndim else x.shape:
            pk.require(size, ">=", 1, "there is no largest or smallest of no elements")
        return rule(x, axis=_axes(axes), keepdim=keepdim)

    return reduce


def _truth(rule: Callable[..., Tensor]) -> Conversion:
    def reduce(call: Call, x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
        return pk.cast(x, dtypes.BOOL) if axes == [] else rule(pk.cast(x, dtypes.BOOL), axes, keepdim)

    return reduce


def _extreme_with_position(find: Callable[..., Tensor]) -> Conversion:
    def reduce(call: Call, x: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        x = with_an_axis(x)
        position = find(x, axis, keepdim=True)
        return call.shaped(pk.take_along_axis(x, position, axis)), call.shaped(position)

    return reduce


def _running(rule: Callable[..., Any]) -> Conversion:
    def accumulate(call: Call, x: Tensor, axis: int) -> Any:
        y = rule(with_an_axis(pk.cast(x, call.dtype)), axis)
        return call.shaped(y) if isinstance(y, Tensor) else [call.shaped(each) for each in y]

    return accumulate


converts("sum", "sum.dim_IntList")(_reduction(pk.sum))
converts("mean", "mean.dim")(_reduction(pk.mean))
converts("prod", "prod.dim_int")(_reduction(pk.prod))
converts("amax", "max")(_extreme(pk.max))
converts("amin", "min")(_extreme(pk.min))
converts("logsumexp")(_reduction(pk.logsumexp))
converts("any", "any.dim", "any.dims")(_truth(pk.any))
converts("all", "all.dim", "all.dims")(_truth(pk.all))
converts("argmax")(lambda call, x, axis, keepdim: call.shaped(pk.argmax(x, axis, keepdim)))
converts("argmin")(lambda call, x, axis, keepdim: call.shaped(pk.argmin(x, axis, keepdim)))
converts("max.dim")(_extreme_with_position(pk.argmax))
converts("min.dim")(_extreme_with_position(pk.argmin))
for _name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"):
    converts(_name)(_running(getattr(pk, _name)))


@converts("var.dim")
def plain_var(call: Call, x: Tensor, axes: Any, unbiased: bool, keepdim: bool) -> Tensor:
    return var(call, x, axes, int(unbiased), keepdim)


@converts("var.correction")
def var(call: Call, x: Tensor, axes: Any, correction: Any, keepdim: bool) -> Tensor:
    if correction in (None, 0, 1):
        return pk.var(x, _axes(axes), correction != 0, keepdim)
    return corrected_var(pk.cast(x, computed_in(x.dtype)), correction, _axes(axes), keepdim)


@converts("std.correction")
def std(call: Call, x: Tensor, axes: Any, correction: Any, keepdim: bool) -> Tensor:
    if correction in (None, 0, 1):
        return pk.std(x, _axes(axes), correction != 0, keepdim)
    return pk.sqrt(var(call, x, axes, correction, keepdim))


@converts("var_mean.correction")
def var_mean(call: Call, x: Tensor, axes: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    return var(call, x, axes, correction, keepdim), pk.mean(x, _axes(axes), keepdim)


@converts("linalg_vector_norm")
def vector_norm(call: Call, x: Tensor, order: float, axes: Any, keepdim: bool) -> Tensor:
    return pk.p_norm(pk.cast(x, call.dtype), order, _axes(axes), keepdim=keepdim)


@converts("median.dim")
def median(call: Call, x: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The lower of the middle two, or the first NaN."""
    x = with_an_axis(x)
    middle = pk.take(pk.argsort(x, axis), pk.full([1], (x.shape[axis] - 1) // 2, dtypes.INT64), axis)
    position = pk.where(pk.any(x != x, axis, True), pk.argmax(x != x, axis, True), middle)
    return call.shaped(pk.take_along_axis(x, position, axis)), call.shaped(position)


@converts("median")
def median_of_all(call: Call, x: Tensor) -> Tensor:
    return median(call, x.reshape([x.size]), 0, False)[0]


@converts("sort", "sort.stable")
def sort(call: Call, x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return pk.sort(x, dim, descending), pk.argsort(x, dim, descending)


@converts("topk")
def topk(call: Call, x: Tensor, k: Dim, axis: int, largest: bool, is_sorted: bool) -> list[Tensor]:
    return list(pk.topk(x, k, axis, largest)) if x.ndim else [x, pk.zeros([], dtypes.INT64)]


@converts("searchsorted.Tensor")
def searchsorted(
    call: Call, steps: Tensor, x: Tensor, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    if sorter is not None:
        demand(pk.all((sorter >= 0) & (sorter < steps.shape[-1])), "searchsorted: the sorter must index the sequence")
        steps = pk.take_along_axis(steps, sorter, -1)
    return pk.searchsorted(steps, x, out_int32, right or side == "right")


@converts("bucketize.Tensor")
def bucketize(call: Call, x: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return pk.searchsorted(boundaries, x, out_int32, right)
