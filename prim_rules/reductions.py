"""Reductions and statistics."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dtypes import DTypeLike
from pir.ops import iota, max, min, require, sum, where
from pir.types import reduction_axes

__all__ = ["all", "any", "argmax", "argmin", "mean"]


@register_composite("mean")
def mean(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The mean over `axis`: one axis, several, or None or [] for all. That of no elements is NaN."""
    axes = reduction_axes(None if axis in ((), []) else axis, x.ndim)
    total = sum(x, axes, dtype=dtypes.promote(x.dtype, dtypes.FLOAT32), keepdim=keepdim)
    return (total / dims.product(x.shape[axis] for axis in axes)).astype(dtypes.to_float(x.dtype))


@register_composite("any")
def any(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """Whether some element over `axis` is nonzero."""
    return max(x.astype(dtypes.BOOL), axis, keepdim)


@register_composite("all")
def all(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """Whether every element over `axis` is nonzero."""
    return min(x.astype(dtypes.BOOL), axis, keepdim)


def _first_position(x: Tensor, extreme: Any, axis: int | None, keepdim: bool, dtype: DTypeLike) -> Tensor:
    if not reduction_axes(axis, x.ndim) or axis is None:
        position = _first_position(x.reshape([x.size]), extreme, 0, False, dtype)
        return position.reshape([1] * x.ndim) if keepdim else position
    require(x.shape[axis], ">=", 1, f"arg{extreme.__name__}: the axis must not be empty")
    found = (x == extreme(x, axis, keepdim=True)) | (x != x)
    return min(where(found, iota(x.shape, axis), x.shape[axis]), axis, keepdim).astype(dtype)


@register_composite("argmax")
def argmax(x: Tensor, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64") -> Tensor:
    """The first position of the largest element, or of a NaN, along `axis` or in the flattened tensor."""
    return _first_position(x, max, axis, keepdim, dtype)


@register_composite("argmin")
def argmin(x: Tensor, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64") -> Tensor:
    """The first position of the smallest element, or of a NaN, along `axis` or in the flattened tensor."""
    return _first_position(x, min, axis, keepdim, dtype)
