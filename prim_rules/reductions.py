"""Reductions."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dtypes import DTypeLike
from pir.ops import exp, iota, log, max, min, require, stop_gradient, sum, where
from pir.types import reduction_axes
from prim_rules.arguments import index_dtype
from prim_rules.elementwise import isclose, isfinite, isnan
from prim_rules.precision import real_valued

__all__ = ["all", "allclose", "any", "argmax", "argmin", "count_nonzero", "logsumexp", "mean", "nanmean", "nansum"]


def axes_or_all(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes to reduce. In Paddle an empty list, like None, means all."""
    return reduction_axes(None if isinstance(axis, list | tuple) and not axis else axis, ndim)


@register_composite("mean")
def mean(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The mean over `axis`: one axis, several, or None or [] for all. That of no elements is NaN."""
    axes = axes_or_all(axis, x.ndim)
    total = sum(x, axes, dtype=dtypes.promote(x.dtype, dtypes.FLOAT32), keepdim=keepdim)
    return (total / dims.product(x.shape[axis] for axis in axes)).astype(dtypes.to_float(x.dtype))


@register_composite("mean_all")
def mean_all(x: Tensor) -> Tensor:
    """The mean of all elements."""
    return mean(x)


@register_composite("nansum")
def nansum(x: Tensor, axis: Any = None, dtype: DTypeLike | None = None, keepdim: bool = False) -> Tensor:
    """The sum of the elements that are not NaN."""
    return sum(where(isnan(x), 0, x), axes_or_all(axis, x.ndim), dtype, keepdim)


@register_composite("nanmean")
@real_valued
def nanmean(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The mean of the elements that are not NaN."""
    return nansum(x, axis, keepdim=keepdim) / count_nonzero(~isnan(x), axis, keepdim).astype(x.dtype)


@register_composite("count_nonzero")
def count_nonzero(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """How many elements are not 0, as int64."""
    return sum(x.astype(dtypes.BOOL), axes_or_all(axis, x.ndim), keepdim=keepdim)


@register_composite("logsumexp")
@real_valued
def logsumexp(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. Of nothing, or of -inf alone, it is -inf, with gradient 0."""
    axes = axes_or_all(axis, x.ndim)
    largest = stop_gradient(max(x, axes, keepdim=True))
    shift = where(isfinite(largest), largest, 0)
    total = sum(exp(x - shift), axes, keepdim=keepdim)
    return where(total == 0, -math.inf, log(where(total == 0, 1, total)) + shift.reshape(total.shape))


@register_composite("any")
def any(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """Whether some element over `axis` is nonzero."""
    return max(x.astype(dtypes.BOOL), axes_or_all(axis, x.ndim), keepdim)


@register_composite("all")
def all(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """Whether every element over `axis` is nonzero."""
    return min(x.astype(dtypes.BOOL), axes_or_all(axis, x.ndim), keepdim)


@register_composite("allclose")
def allclose(x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return all(isclose(x, y, rtol, atol, equal_nan))


def _first_position(x: Tensor, extreme: Any, axis: int | None, keepdim: bool, dtype: DTypeLike) -> Tensor:
    name = f"arg{extreme.__name__}"
    dtype = index_dtype(dtype, f"{name}: dtype")
    if not reduction_axes(axis, x.ndim) or axis is None:
        position = _first_position(x.reshape([x.size]), extreme, 0, False, dtype)
        return position.reshape([1] * x.ndim) if keepdim else position
    positions = iota(x.shape, axis)
    require(x.shape[axis], ">=", 1, f"{name}: the axis must not be empty")
    found = x == extreme(x, axis, keepdim=True)
    if x.dtype in dtypes.FLOATS:
        found = found | isnan(x)
    return min(where(found, positions, x.shape[axis]), axis, keepdim).astype(dtype)


@register_composite("argmax")
def argmax(x: Tensor, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64") -> Tensor:
    """The first position of the largest element, or of a NaN, along `axis` or in the flattened tensor."""
    return _first_position(x, max, axis, keepdim, dtype)


@register_composite("argmin")
def argmin(x: Tensor, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64") -> Tensor:
    """The first position of the smallest element, or of a NaN, along `axis` or in the flattened tensor."""
    return _first_position(x, min, axis, keepdim, dtype)
