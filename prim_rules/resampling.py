"""Resizing."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError, ShapeError
from pir.ops import (
    arange,
    as_tensor,
    expand_dims,
    floor,
    gather_axes,
    maximum,
    minimum,
    require,
    round,
    stop_gradient,
    where,
    with_shape,
)
from pir.ops.movement import reshaped
from pir.types import as_axes
from prim_rules.arguments import number, one_of, per_axis, whole
from prim_rules.elementwise import ceil
from prim_rules.layouts import CHANNELS_FIRST, channels_first, in_format
from prim_rules.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d

__all__ = ["interpolate", "resample"]

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "half_pixel_unshifted",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "crop",
)
ROUNDINGS = {
    "floor": floor,
    "ceil": ceil,
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
}
RADIUS = {"linear": 1, "cubic": 2}
_MAX_UNROLLED_TAPS = 4


def filter_weight(distance: Tensor, mode: str, a: float = -0.75) -> Tensor:
    """The triangle filter, or Keys' cubic one, at a distance from 0 up."""
    if mode == "linear":
        return where(distance > 1, 0, 1 - distance)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance > 2, 0, where(distance > 1, far, near))


def clamped_index(position: Tensor, size: Dim) -> Tensor:
    return minimum(maximum(position, 0), size - 1).astype(dtypes.INT64)


def as_ratio(scale: Any, what: str) -> Fraction:
    """The simplest fraction that float32 cannot tell from `scale`, so that 0.7 of 10 is 7 and sizes stay whole."""
    if (scale := number(scale, what, above=0)) == math.inf:
        raise ArgumentError(f"{what} must be finite")
    ratios = (Fraction(scale).limit_denominator(10**digits) for digits in range(1, 9))
    return next((ratio for ratio in ratios if abs(ratio - scale) <= scale * 2**-24), Fraction(scale))


def _source_positions(size: Dim, count: Dim, ratio: tuple[Any, Dim], coordinates: str, crop: Any) -> Tensor:
    """Where on the input each of `count` outputs lies. Each formula divides once, so exact ties stay exact."""
    index, (grown, base) = arange(count, dtype=dtypes.FLOAT64), ratio
    alone = as_tensor(count) == 1
    if coordinates == "asymmetric":
        return index * base / grown
    if coordinates == "half_pixel_unshifted":
        return (index + 0.5) * base / grown
    if coordinates in ("align_corners", "crop"):
        spread = index * (size - 1) / dims.dim_max(count - 1, 1)
        if coordinates == "align_corners":
            return spread
        start, end = (as_tensor(bound, dtypes.FLOAT64).astype(dtypes.FLOAT64) for bound in crop)
        return start * (size - 1) + where(alone, as_tensor(size - 1, dtypes.FLOAT64) / 2, spread) * (end - start)
    centring = size * grown - count * base if coordinates == "half_pixel_symmetric" else 0
    centres = (index * (2 * base) + (base - grown + centring)) / (2 * grown)
    return where(alone, 0, centres) if coordinates == "pytorch_half_pixel" else centres


def _filtered(
    x: Tensor, axis: int, source: Tensor, mode: str, a: float, shrink: tuple[Any, Dim], exclude_outside: bool
) -> Tensor:
    """Weighted sums around `source`, with a filter that is stretched by shrink[1] / shrink[0]."""
    size, is_data = x.shape[axis], isinstance(shrink[0], Tensor)
    # A scale that is data is at least the one from which the output's size could have been rounded up.
    top, bottom = (dims.dim_min(2 * source.shape[0] - 1, 2 * size), 2 * size) if is_data else shrink
    reach = dims.ceil_divide(RADIUS[mode] * bottom, dims.dim_max(top, 1))
    taps = floor(source) + expand_dims(arange(1 - reach, reach + 1, dtype=dtypes.FLOAT64), 1)
    stretched = is_data or shrink[0] != shrink[1]
    distance = abs(taps - source)
    weights = filter_weight(distance * shrink[0] / shrink[1] if stretched else distance, mode, a)
    if exclude_outside:
        weights = where((taps < 0) | (taps >= size), 0, weights)
    if exclude_outside or stretched:
        total = weights.sum(0)
        weights = weights / where(total == 0, 1, total)
    weights = reshaped(weights.astype(x.dtype), [*taps.shape, *[1] * (x.ndim - 1 - axis)])
    index = clamped_index(taps, size)
    if isinstance(reach, int) and 2 * reach <= _MAX_UNROLLED_TAPS:  # elementwise, so it fuses with its neighbours
        terms = (gather_axes(x, [index[tap]], [axis], wrap=False) * weights[tap] for tap in range(2 * reach))
        return functools.reduce(operator.add, terms)
    return (gather_axes(x, [index], [axis], wrap=False) * weights).sum(axis)


@register_composite("resample")
def resample(
    x: Tensor,
    axes: Sequence[int],
    sizes: Sequence[Dim] | None = None,
    scales: Sequence[float | Tensor] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    *,
    rounding: str = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    crop: Any = None,
    fill: float = 0.0,
) -> Tensor:
    """Resize any `axes`, with the options of ONNX's Resize. `mode` is "nearest", "linear" or "cubic".

    `sizes` are floor(size * scale) by default, and `scales` follow from `sizes`. `coordinates` maps outputs to inputs:
    "half_pixel", "half_pixel_symmetric", "half_pixel_unshifted", "pytorch_half_pixel", "align_corners", "asymmetric",
    or "crop", which takes a (start, end) from 0 to 1 for each axis in `crop`, and gives `fill` outside the input.
    Beside `sizes`, a scale may be a 0-d tensor.
    """
    axes = as_axes(axes, x.ndim)
    one_of(mode, ("nearest", *RADIUS), "resample: mode")
    one_of(coordinates, _COORDINATES, "resample: coordinates")
    one_of(rounding, list(ROUNDINGS), "resample: rounding")
    if (sizes is None and scales is None) or any(e is not None and len(e) != len(axes) for e in (sizes, scales, crop)):
        raise ArgumentError(f"resample: give sizes or scales, with one entry for each of the axes {list(axes)}")
    if (crop is None) == (coordinates == "crop") or (antialias and mode == "nearest"):
        raise ArgumentError("resample: `crop` goes with coordinates='crop', and `antialias` with linear or cubic mode")
    y = x if mode == "nearest" else x.astype(dtypes.promote(x.dtype, dtypes.FLOAT32))
    outside = []
    for place, axis in enumerate(axes):
        size, scale = x.shape[axis], None if scales is None else scales[place]
        ratio: Any = None
        if is_data := isinstance(scale, Tensor):
            if sizes is None:
                raise ArgumentError("resample: a scale that is a tensor needs `sizes` beside it")
            ratio = stop_gradient(with_shape(scale, [], "resample: a scale")).astype(dtypes.FLOAT64), 1
        elif scale is not None:
            ratio = as_ratio(scale, "resample: a scale").as_integer_ratio()
        count = size * ratio[0] // ratio[1] if sizes is None else whole(sizes[place], "resample: a size", at_least=0)
        ratio = ratio or (count, size)
        if not is_data and count == size and ratio[0] == ratio[1] and crop is None:
            continue
        require(size * count, ">=", count, "resample: an empty axis cannot grow")
        source = _source_positions(size, count, ratio, coordinates, None if crop is None else crop[place])
        if crop is not None:
            outside.append(reshaped((source < 0) | (source > size - 1), [count, *[1] * (x.ndim - 1 - axis)]))
        if mode == "nearest":
            y = gather_axes(y, [clamped_index(ROUNDINGS[rounding](source), size)], [axis], wrap=False)
        else:
            shrink: Any = ((minimum if is_data else dims.dim_min)(*ratio), ratio[1]) if antialias else (1, 1)
            y = _filtered(y, axis, source, mode, cubic_coefficient, shrink, exclude_outside)
    if outside:
        y = where(functools.reduce(operator.or_, outside), as_tensor(fill, y.dtype).astype(y.dtype), y)
    return (y if x.dtype in dtypes.FLOATS else round(y)).astype(x.dtype)


_MODE_RANKS = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": 1,
    "bilinear": 2,
    "trilinear": 3,
    "bicubic": 2,
}


@register_composite("interpolate")
def interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    *,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three spatial axes to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic". The linear modes line
    up the pixels' centres; with `align_mode=1`, the first pixels; with `align_corners`, the first and the last.
    """
    mode, rank = mode.lower() if isinstance(mode, str) else mode, x.ndim - 2
    one_of(mode, list(_MODE_RANKS), "interpolate: mode")
    one_of(align_mode, (0, 1), "interpolate: align_mode")
    if rank not in CHANNELS_FIRST or _MODE_RANKS[mode] not in (None, rank):
        raise ShapeError(f"interpolate: {mode} needs {_MODE_RANKS[mode] or '1 to 3'} spatial axes, but x is {x.type}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: give either size or scale_factor")
    if _MODE_RANKS[mode] is None and (align_corners or antialias):
        raise ArgumentError(f"interpolate: align_corners and antialias need a linear or cubic mode, not {mode!r}")
    data_format = data_format or CHANNELS_FIRST[rank]
    x, scales = channels_first(x, data_format, "interpolate", rank), None
    if size is None:
        scales = list(scale_factor) if isinstance(scale_factor, tuple | list) else [scale_factor] * rank
        if len(scales) != rank:
            raise ArgumentError(f"interpolate: scale_factor must be one number or {rank}, but is {scale_factor!r}")
        ratios = [as_ratio(scale, "interpolate: scale_factor") for scale in scales]
        size = [have * ratio.numerator // ratio.denominator for have, ratio in zip(x.shape[2:], ratios, strict=True)]
    sizes = per_axis(size, rank, "interpolate: the output's size", symbolic=True)
    if mode == "area":
        pool = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1]
        return in_format(pool(x, sizes), data_format)
    kind = "cubic" if mode == "bicubic" else "linear" if "linear" in mode else "nearest"
    from_origin = mode == "nearest" or (kind == "linear" and align_mode == 1)
    y = resample(
        x,
        tuple(range(2, x.ndim)),
        sizes,
        None if recompute_scale_factor else scales,
        kind,
        "align_corners" if align_corners else "asymmetric" if from_origin else "half_pixel",
        rounding="floor" if from_origin else "round_prefer_ceil",
        cubic_coefficient=-0.5 if antialias else -0.75,
        exclude_outside=antialias,
        antialias=antialias,
    )
    return in_format(y, data_format)
