"""Spread and order statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.ops import cast, floor, maximum, moveaxis, require, sqrt, sum, take, where
from pir.ops.operands import Operand
from prim_rules.arguments import share
from prim_rules.elementwise import ceil, isnan, lerp
from prim_rules.norms import p_norm
from prim_rules.precision import real_valued
from prim_rules.reductions import axes_or_all, mean
from prim_rules.shapes import flatten, stack
from prim_rules.sorting import sort

__all__ = ["median", "quantile", "std", "var"]


def _degrees_of_freedom(x: Tensor, axes: Sequence[int], unbiased: bool) -> Tensor:
    return cast(dims.dim_max(dims.product(x.shape[axis] for axis in axes) - bool(unbiased), 0), x.dtype)


@register_composite("var")
@real_valued
def var(x: Tensor, axis: Any = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    """The variance over `axis`. If `unbiased`, the squares are divided by one less than their number."""
    axes = axes_or_all(axis, x.ndim)
    centred = x - mean(x, axes, keepdim=True)  # two passes: E[x²] - E[x]² would cancel
    return sum(centred * centred, axes, keepdim=keepdim) / _degrees_of_freedom(x, axes, unbiased)


@register_composite("corrected_var")
@real_valued
def corrected_var(x: Tensor, correction: Operand, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The variance, with the squares divided by `correction` less than their number, but by no less than 0."""
    count = cast(dims.product(x.shape[each] for each in axes_or_all(axis, x.ndim)), x.dtype)
    return var(x, axis, False, keepdim) * count / maximum(count - correction, 0)


@register_composite("std")
@real_valued
def std(x: Tensor, axis: Any = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    """The square root of `var`, also where that would overflow. Where it is 0, so is its gradient."""
    axes = axes_or_all(axis, x.ndim)
    spread = p_norm(x - mean(x, axes, keepdim=True), 2, axes, keepdim=keepdim)
    return spread / sqrt(_degrees_of_freedom(x, axes, unbiased))


@register_composite("quantile")
@real_valued
def quantile(x: Tensor, q: float | Sequence[float], axis: Any = None, keepdim: bool = False) -> Tensor:
    """The value below which the share `q` of the elements lies, interpolated linearly; NaN if any element is.

    A list of shares gives a new first axis.
    """
    axes = axes_or_all(axis, x.ndim)
    rows = flatten(moveaxis(x, axes, range(-len(axes), 0)), -len(axes)) if axes else x.reshape([1])
    require(rows.shape[-1], ">=", 1, "quantile: there must be elements to choose from")
    ordered = sort(rows)
    shape = [1 if each in axes else size for each, size in enumerate(x.shape)] if keepdim else rows.shape[:-1]
    if isinstance(q, Sequence):
        return stack([_at_share(ordered, each).reshape(shape) for each in q])
    return _at_share(ordered, q).reshape(shape)


def _at_share(ordered: Tensor, q: float) -> Tensor:
    place = cast(ordered.shape[-1] - 1, dtypes.FLOAT64) * share(q, "quantile: q")
    below, above = (take(ordered, each.astype(dtypes.INT64), -1) for each in (floor(place), ceil(place)))
    weight = place - floor(place)  # in float64, where the gap between two float32 numbers cannot overflow
    # Next to an infinity lerp would subtract it from itself.
    between = where(below == -math.inf, below, where(above == math.inf, above, lerp(below, above, weight)))
    return where(isnan(ordered[..., -1]), math.nan, between)  # NaN sorts last


@register_composite("median")
def median(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two; NaN if any element is."""
    return quantile(x.astype(dtypes.to_float(x.dtype)), 0.5, axis, keepdim)
