"""Nearest-neighbour resizing in the arithmetic of other runtimes' kernels.

They find each source pixel in floats. That can round to the neighbour of the exact one, which `resample` takes, as
from 14 pixels to 46.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pir import Tensor, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DType
from pir.errors import ArgumentError
from pir.ops import arange, as_tensor, constant, floor, gather_axes, maximum, minimum, stop_gradient, where
from pir.types import as_axis
from prim_rules.arguments import one_of, whole
from prim_rules.resampling import ROUNDINGS, clamped_index

OFFSETS = {
    "asymmetric": (0, 0),
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "half_pixel_unshifted": (0.5, 0),
}
"""What is added to an output's index before it is divided by the scale, and what is subtracted afterwards."""
COORDINATES = (*OFFSETS, "half_pixel_symmetric", "align_corners")

_NEAR_A_TIE = 1e-6
_SMALL_IMAGE = 128  # the result's height plus its width


@register_composite("nearest_by_scale")
def nearest_by_scale(
    x: Tensor, axis: int, size: Dim, scale: float | Tensor | None, coordinates: str, rounding: str
) -> Tensor:
    """Resize one axis as onnxruntime does: it divides by the scale in float32, and allows for that at a tie.

    The options are those of `resample`. `rounding` may also be "by_scale": down when it enlarges, and else up.
    """
    one_of(coordinates, COORDINATES, "nearest_by_scale: coordinates")
    one_of(rounding, (*ROUNDINGS, "by_scale"), "nearest_by_scale: rounding")
    axis, size = as_axis(axis, x.ndim), whole(size, "nearest_by_scale: size", at_least=0)
    old, new = (as_tensor(each, dtypes.FLOAT32) for each in (x.shape[axis], size))
    scale = new / old if scale is None else stop_gradient(as_tensor(scale, dtypes.FLOAT32))
    index = arange(size, dtype=dtypes.FLOAT32)
    if coordinates == "align_corners":
        source = index * (old - 1) / maximum(new - 1, 1)
    elif coordinates == "half_pixel_symmetric":  # onnxruntime's constants here are doubles
        offset = old / 2 * (1 - new / (scale * old))
        source = (offset + (index.astype(dtypes.FLOAT64) + 0.5) / scale - 0.5).astype(dtypes.FLOAT32)
    else:
        before, after = OFFSETS[coordinates]
        source = (index + before) / scale - after
    if coordinates == "pytorch_half_pixel":
        source = where(new == 1, 0, source)
    if coordinates == "half_pixel_unshifted":
        source = where(scale == 1, index, source)
    return gather_axes(x, [clamped_index(_rounded(source, scale, rounding), x.shape[axis])], [axis], wrap=False)


def _rounded(source: Tensor, scale: Tensor, rounding: str) -> Tensor:
    if rounding == "by_scale":
        return where(scale < 1, ROUNDINGS["ceil"](source), floor(source))
    if rounding in ("floor", "ceil"):
        return ROUNDINGS[rounding](source)
    below = floor(source)
    excess = source - below - 0.5
    goes_up = excess >= -_NEAR_A_TIE if rounding == "round_prefer_ceil" else excess > _NEAR_A_TIE
    return where(goes_up, below + 1, below)


@register_composite("nearest_by_step")
def nearest_by_step(
    x: Tensor, sizes: Sequence[Dim], scales: Sequence[float] | None, centred: bool = False, layout: str | None = None
) -> Tensor:
    """Resize x[batch, channels, *space] as Paddle and PyTorch do: an index, or its centre, times a float32 step.

    PyTorch has a second kernel for large images, which rounds differently. With the `layout` of `x` in its memory,
    "channels_first" or "channels_last", the rule chooses between them as it does.
    """
    one_of(layout, (None, "channels_first", "channels_last"), "nearest_by_step: layout")
    given: Sequence[float | None] = scales or [None] * len(sizes)
    if not len(sizes) == len(given) == x.ndim - 2:
        raise ArgumentError(f"nearest_by_step: sizes and scales must have an entry for each spatial axis of {x.type}")
    offset = 0.5 if centred else 0.0
    for axis, old, new, scale in zip(range(2, x.ndim), x.shape[2:], sizes, given, strict=True):
        sources = _positions(old, new, scale, offset)
        if layout:
            for factor in () if centred else (1, 2):  # whatever the scale
                sources = where(constant(new) == factor * old, _positions(old, new, factor, 0.0), sources)
            is_small = _takes_first_kernel(x, sizes, layout)
            sources = where(is_small, sources, _fused_positions(old, new, scale, offset, x.dtype))
        x = gather_axes(x, [minimum(sources.astype(dtypes.INT64), old - 1)], [axis], wrap=False)
    return x


def _takes_first_kernel(x: Tensor, sizes: Sequence[Dim], layout: str) -> Tensor:
    has_channels = constant(x.shape[1]) > (3 if layout == "channels_last" else math.inf)
    return has_channels | (constant(sum(sizes)) <= _SMALL_IMAGE) if x.ndim == 4 else has_channels


def _step(old: Dim, new: Dim, scale: float | None, dtype: DType) -> Tensor:
    return constant(old, dtype) / new if scale is None else constant(1 / scale, dtype)


def _positions(old: Dim, new: Dim, scale: float | None, offset: float) -> Tensor:
    return (arange(new, dtype=dtypes.FLOAT32) + offset) * _step(old, new, scale, dtypes.FLOAT32)


def _fused_positions(old: Dim, new: Dim, scale: float | None, offset: float, dtype: DType) -> Tensor:
    """The offset is taken off in a fused multiply-add, which rounds once, and is then put back."""
    dtype = dtype if dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    product = (arange(new, dtype=dtypes.FLOAT64) + offset) * _step(old, new, scale, dtype).astype(dtypes.FLOAT64)
    return ((product - offset).astype(dtype) + offset).astype(dtypes.FLOAT32)
