"""Running results and differences along an axis.

Only sums have a primitive. The others step along the axis with `scan`, all other axes at once: a product
taken through logarithms or in a tree would be wrong after a zero or an overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dtypes import DTypeLike
from pir.ops import arange, concatenate, full, maximum, minimum, moveaxis, multiply, scan, stop_gradient, where
from pir.types import as_axis
from prim_rules.arguments import index_dtype, static_int
from prim_rules.elementwise import isnan, logaddexp
from prim_rules.precision import computed_in, real_valued, summed_in
from prim_rules.shapes import narrow

__all__ = ["cummax", "cummin", "cumprod", "diff", "logcumsumexp"]


def _axis_first(x: Tensor, axis: int | None) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x` with `axis` in front, flattened if that is None, and the function that moves the axis back."""
    if axis is None:
        return x.reshape([x.size]), lambda y: y
    return moveaxis(x.reshape(x.shape or (1,)), axis, 0), lambda y: moveaxis(y, 0, axis).reshape(x.shape).copy()


def _running(x: Tensor, axis: int | None, combine: Callable[[Tensor, Tensor], Tensor], identity: float) -> Tensor:
    def step(total: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, item)
        return total, total

    items, restore = _axis_first(x, axis)
    wide = computed_in(x.dtype)
    _, totals = scan(step, full(items.shape[1:], identity, wide), items.astype(wide))
    return restore(totals.astype(x.dtype))


@register_composite("cumprod")
def cumprod(x: Tensor, dim: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along `dim`, or along the flattened tensor. Like sums, those of integers have 64 bits."""
    return _running(x.astype(summed_in(x.dtype) if dtype is None else dtype), dim, multiply, 1)


@real_valued
def _logcumsumexp(x: Tensor, axis: int | None) -> Tensor:
    return _running(x, axis, logaddexp, -math.inf)


@register_composite("logcumsumexp")
def logcumsumexp(x: Tensor, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """log(cumsum(exp(x))), without overflow or underflow."""
    return _logcumsumexp(x if dtype is None else x.astype(dtype), axis)


def _running_extreme(x: Tensor, axis: int | None, dtype: DTypeLike, largest: bool) -> tuple[Tensor, Tensor]:
    def step(so_far: Any, candidate: Any) -> Any:
        # The bound is the best value again, by an op that the next step waits less for than for a choice.
        (bound, *old), value = so_far, stop_gradient(candidate[0])
        wins = (value >= bound if largest else value <= bound) | isnan(value)
        best = tuple(where(wins, *pair) for pair in zip(candidate, old, strict=True))
        return ((maximum if largest else minimum)(value, bound), *best), best

    items, restore = _axis_first(x, axis)
    worst = dtypes.lowest(x.dtype) if largest else dtypes.highest(x.dtype)
    length = items.shape[0]
    counting = "int32" if isinstance(length, int) and length < 2**31 else dtype  # half as much to carry and move
    bound = full(items.shape[1:], worst, x.dtype)
    start = bound, bound, full(items.shape[1:], 0, counting)
    _, (values, positions) = scan(step, start, (items, arange(length, dtype=counting)))
    return restore(values), restore(positions).astype(dtype)


@register_composite("cummax")
def cummax(x: Tensor, axis: int | None = None, dtype: DTypeLike = "int64") -> tuple[Tensor, Tensor]:
    """The largest element so far, and the last position that holds it, in `dtype`."""
    return _running_extreme(x, axis, index_dtype(dtype, "cummax: dtype"), largest=True)


@register_composite("cummin")
def cummin(x: Tensor, axis: int | None = None, dtype: DTypeLike = "int64") -> tuple[Tensor, Tensor]:
    """The smallest element so far, and the last position that holds it, in `dtype`."""
    return _running_extreme(x, axis, index_dtype(dtype, "cummin: dtype"), largest=False)


@register_composite("diff")
def diff(x: Tensor, n: int = 1, axis: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times, after `prepend` and `append` are joined on."""
    axis = as_axis(axis, x.ndim)
    x = concatenate([part for part in (prepend, x, append) if part is not None], axis)
    for _ in range(static_int(n, "diff: n", at_least=0)):
        size = dims.dim_max(x.shape[axis] - 1, 0)
        later, earlier = narrow(x, axis, 1, size), narrow(x, axis, 0, size)
        x = later != earlier if x.dtype == dtypes.BOOL else later - earlier
    return x
