"""Reading an image at positions that come from data."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError, ShapeError
from pir.ops import (
    arange,
    as_tensor,
    broadcast_to,
    concatenate,
    cumsum,
    expand_dims,
    floor,
    gather_axes,
    iota,
    maximum,
    minimum,
    ones,
    read_dim,
    round,
    stop_gradient,
    swapaxes,
    where,
    with_shape,
)
from pir.ops.linear import conv_filters
from pir.ops.movement import moveaxis, reshaped
from pir.types import as_shape
from prim_rules.arguments import divided, has_dtype, in_range, one_of, per_axis, static_int
from prim_rules.convolution import checked_filters
from prim_rules.elementwise import ceil
from prim_rules.layouts import channels_first, with_bias
from prim_rules.precision import real_valued
from prim_rules.resampling import RADIUS, clamped_index, filter_weight
from prim_rules.sliding import Window

__all__ = ["affine_grid", "deform_conv2d", "grid_sample", "roi_align", "roi_pool"]

_MOST_NEIGHBOURS = 1024
_FAR_OUTSIDE = 4  # no filter reaches an image from this distance


class _Tap(NamedTuple):
    """One of the neighbours of a position along an axis."""

    pixel: Tensor
    weight: Tensor | None
    outside: Tensor | None


def _reflected(position: Tensor, size: Dim, align_corners: bool) -> Tensor:
    """Folded about the centres of the end pixels, or about their outer edges."""
    edge, span = (0.0, dims.dim_max(size - 1, 1)) if align_corners else (0.5, size)
    return span - abs((position + edge) % (2 * span) - span) - edge


def _taps(position: Tensor, size: Dim, mode: str, padding: str, align_corners: bool = False) -> list[_Tap]:
    def tap(place: Tensor, weight: Tensor | None) -> _Tap:
        place = _reflected(place, size, align_corners) if padding == "reflection" else place
        place = round(place) if mode == "nearest" else place
        outside = ~((place >= 0) & (place < size)) if padding == "zeros" else None  # as NaN is
        return _Tap(clamped_index(place, size), weight, outside)

    if padding != "reflection":  # an infinite position has no fraction
        position = minimum(maximum(position, -_FAR_OUTSIDE), size + _FAR_OUTSIDE)
    if mode == "nearest":
        return [tap(position, None)]
    whole = floor(position)
    fraction, steps = position - whole, range(1 - RADIUS[mode], RADIUS[mode] + 1)
    return [tap(whole + step, filter_weight(step - fraction if step > 0 else fraction - step, mode)) for step in steps]


def _corners(taps: Sequence[list[_Tap]], read: Callable[[list[Tensor]], Tensor], channel: int) -> list[Tensor]:
    """The weighted neighbours. `read` gathers at indices, and adds an axis of channels at `channel`."""
    if (count := math.prod(map(len, taps))) > _MOST_NEIGHBOURS:
        raise ShapeError(f"sampling {len(taps)} axes needs {count} neighbours, and the limit is {_MOST_NEIGHBOURS}")
    terms = []
    for corner in itertools.product(*taps):
        term = read([tap.pixel for tap in corner])
        if outside := [tap.outside for tap in corner if tap.outside is not None]:
            term = where(expand_dims(functools.reduce(operator.or_, outside), channel), 0, term)
        if weights := [tap.weight for tap in corner if tap.weight is not None]:
            term = term * expand_dims(functools.reduce(operator.mul, weights), channel)
        terms.append(term)
    return terms


def _sampled(x: Tensor, taps: Sequence[list[_Tap]]) -> Tensor:
    """x[batch, channels, *space] at taps of shape [batch, *places]."""
    terms = _corners(taps, lambda indices: gather_axes(x, indices, range(2, x.ndim), batch=1, wrap=False), 1)
    return functools.reduce(operator.add, terms)


@register_composite("grid_sample")
@real_valued
def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Tensor:
    """x[batch, channels, *space] at the points of grid[batch, *places, rank], which run from -1 to 1, x before y.

    `mode` is "bilinear", "nearest" or "bicubic", for any rank; `padding_mode` is "zeros", "border" or "reflection".
    """
    one_of(mode, ("bilinear", "nearest", "bicubic"), "grid_sample: mode")
    one_of(padding_mode, ("zeros", "border", "reflection"), "grid_sample: padding_mode")
    if not x.ndim == grid.ndim > 2:
        raise ShapeError(f"grid_sample: x and grid must have one rank, of 3 or more, but are {x.type} and {grid.type}")
    grid = with_shape(grid, [x.shape[0], *grid.shape[1:-1], x.ndim - 2], "grid_sample: grid")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid[..., -1 - axis] + 1
        position = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        taps.append(_taps(position, size, mode.removeprefix("bi"), padding_mode, align_corners))
    return _sampled(x, taps)


@register_composite("affine_grid")
@real_valued
def affine_grid(theta: Tensor, out_shape: Any, align_corners: bool = True) -> Tensor:
    """The grid with which grid_sample applies theta[batch, rank, rank + 1], to get a result of `out_shape`."""
    shape = as_shape(out_shape)
    if len(shape) not in (4, 5):
        raise ShapeError(f"affine_grid: out_shape must be [batch, channels, *space] in 2 or 3 axes, but is {out_shape}")
    batch, _, *space = shape
    theta = with_shape(theta, [batch, len(space), len(space) + 1], "affine_grid: theta")
    columns = []
    for axis, size in reversed(list(enumerate(space))):
        offsets = (2 * iota(space, axis) - (size - 1)).astype(theta.dtype)
        columns.append(broadcast_to(offsets / (dims.dim_max(size - 1, 1) if align_corners else size), space))
    points = concatenate([reshaped(each, [dims.product(space), 1]) for each in (*columns, ones(space, theta.dtype))], 1)
    return reshaped(points @ swapaxes(theta, 1, 2), [batch, *space, len(space)])


@register_composite("deform_conv2d")
@real_valued
def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    deformable_groups: int = 1,
    groups: int = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps move by offset[batch, deformable_groups * kernel * 2, *places], y before x.

    mask[batch, deformable_groups * kernel, *places] scales them. Other numbers of spatial axes work alike.
    """
    name, rank = "deform_conv2d", x.ndim - 2
    weight, groups = checked_filters(weight, channels_first(x, "NCHW", name), groups, name)
    x = with_shape(x, [x.shape[0], weight.shape[1] * groups, *x.shape[2:]], f"{name}: for weight {weight.type}, x")
    batch, channels, *space = x.shape
    window = Window.over(space, weight.shape[2:], stride, padding, dilation, name, "NCHW")
    places, kernel = window.counts(space), dims.product(window.sizes)
    sets = static_int(deformable_groups, f"{name}: deformable_groups", at_least=1)
    members = divided(channels, sets, f"{name}: the number of channels")
    offset = with_shape(offset, [batch, sets * kernel * rank, *places], f"{name}: offset")
    offset = moveaxis(reshaped(offset, [batch * sets, *window.sizes, rank, *places]), 1 + rank, 0)
    grid, taps = [*window.sizes, *places], []
    for axis, (low, _) in enumerate(window.padding):
        resting = iota(grid, axis) * window.dilations[axis] + iota(grid, rank + axis) * window.strides[axis] - low
        taps.append(_taps(offset[axis] + resting.astype(offset.dtype), space[axis], "linear", "zeros"))
    patches = _sampled(reshaped(x, [batch * sets, members, *space]), taps)
    if mask is not None:
        mask = with_shape(mask, [batch, sets * kernel, *places], f"{name}: mask")
        patches = patches * reshaped(mask, [batch * sets, 1, *grid])
    columns = reshaped(patches, [batch, groups, weight.shape[1] * kernel, dims.product(places)])
    y = conv_filters(weight, groups) @ columns
    return with_bias(reshaped(y, [batch, weight.shape[0], *places]), bias, name)


def _regions(
    x: Tensor, boxes: Tensor, boxes_num: Tensor | None, batch_indices: Tensor | None, name: str
) -> tuple[Tensor, Tensor]:
    """The boxes, which take no gradient, and the image that each is in."""
    if x.ndim != 4 or boxes.ndim != 2:
        raise ShapeError(f"{name}: x must be NCHW and boxes [count, 4], but they are {x.type} and {boxes.type}")
    count = boxes.shape[0]
    boxes = stop_gradient(with_shape(boxes, [count, 4], f"{name}: boxes")).astype(x.dtype)
    if batch_indices is not None and boxes_num is None:
        return boxes, with_shape(batch_indices, [count], f"{name}: batch_indices")
    if boxes_num is None or batch_indices is not None:
        raise ArgumentError(f"{name}: give either boxes_num or batch_indices")
    has_dtype(boxes_num, dtypes.INTEGERS, f"{name}: boxes_num")
    counts = in_range(with_shape(boxes_num, [x.shape[0]], f"{name}: boxes_num"), 0, count, f"{name}: each of boxes_num")
    return boxes, (iota([count, 1], 0) >= cumsum(counts, 0)).sum(1)


@register_composite("roi_align")
@real_valued
def roi_align(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor | None,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    *,
    batch_indices: Tensor | None = None,
    mode: str = "avg",
) -> Tensor:
    """Cut each box (x1, y1, x2, y2) into `output_size` bins, and average bilinear samples in each.

    `boxes_num` counts the boxes of each image; or `batch_indices` names each box's image. A bin has `sampling_ratio`
    samples a side; if that is not positive, one for each pixel. Mode "max" takes the largest weighted pixel, as ONNX.
    """
    one_of(mode, ("avg", "max"), "roi_align: mode")
    boxes, image = _regions(x, boxes, boxes_num, batch_indices, "roi_align")
    bins = per_axis(output_size, 2, "roi_align: output_size")
    sampling_ratio = static_int(sampling_ratio, "roi_align: sampling_ratio")
    boxes = reshaped(boxes * spatial_scale - (0.5 if aligned else 0), [*boxes.shape, 1, 1, 1, 1])
    taps, used, inside, samples = [], [], [], []
    for axis, size in enumerate(x.shape[2:]):  # the axes are box, bin's row and column, sample's row and column
        start, extent = boxes[:, 1 - axis], boxes[:, 3 - axis] - boxes[:, 1 - axis]
        pitch = (extent if aligned else maximum(extent, 1)) / bins[axis]
        count = as_tensor(sampling_ratio, x.dtype) if sampling_ratio > 0 else maximum(ceil(pitch), 0)
        most = sampling_ratio if sampling_ratio > 0 else read_dim(maximum(count.max(), 1).astype(dtypes.INT64))
        which_bin, sample = (iota([1, *bins, most, most], each).astype(x.dtype) for each in (1 + axis, 3 + axis))
        position = start + which_bin * pitch + (sample + 0.5) * pitch / maximum(count, 1)
        taps.append(_taps(minimum(maximum(position, 0), size - 1), size, "linear", "border"))
        used.append(sample < count)
        inside.append((position >= -1) & (position <= size))
        samples.append(maximum(count, 1))
    image = reshaped(image, [boxes.shape[0], 1, 1, 1, 1])
    terms = _corners(taps, lambda indices: gather_axes(x, [image, *indices], [0, 2, 3], wrap=False), -1)
    taken, on_image = (expand_dims(rows & columns, -1) for rows, columns in (used, inside))
    if mode == "avg":
        shares = functools.reduce(operator.add, terms) / expand_dims(samples[0] * samples[1], -1)
        y = where(taken & on_image, shares, 0).sum((3, 4))
    else:
        largest = where(taken, where(on_image, functools.reduce(maximum, terms), 0), dtypes.lowest(x.dtype)).max((3, 4))
        y = where(taken.max((3, 4)), largest, 0)
    return moveaxis(y, -1, 1)


@register_composite("roi_pool")
@real_valued
def roi_pool(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor | None,
    output_size: Any,
    spatial_scale: float = 1.0,
    *,
    batch_indices: Tensor | None = None,
) -> Tensor:
    """Round each box to whole pixels, cut it into `output_size` bins, and take each bin's maximum: 0 if it is empty."""
    boxes, image = _regions(x, boxes, boxes_num, batch_indices, "roi_pool")
    scaled = boxes * spatial_scale
    corners = reshaped((scaled + where(scaled < 0, -0.5, 0.5)).astype(dtypes.INT64), [*boxes.shape, 1, 1])
    y, filled = gather_axes(x, [image], [0], wrap=False), []
    for axis, bins in enumerate(per_axis(output_size, 2, "roi_pool: output_size")):
        start, extent = corners[:, 1 - axis], maximum(corners[:, 3 - axis] - corners[:, 1 - axis] + 1, 1)
        which_bin, pixel = iota([bins, 1], 0), arange(x.shape[2 + axis]) - start
        member = (pixel >= which_bin * extent // bins) & (pixel * bins < (which_bin + 1) * extent)
        # Each pass pools axis 2 and puts its bins last, so the two passes restore the order.
        y = where(expand_dims(member, (1, 2)), expand_dims(swapaxes(y, 2, 3), 3), dtypes.lowest(x.dtype)).max(-1)
        filled.append(expand_dims(member.max(-1), (1, 3 - axis)))
    return where(filled[0] & filled[1], y, 0)


@register_composite("crop_and_resize")
@real_valued
def crop_and_resize(
    x: Tensor, boxes: Tensor, batch_indices: Tensor, size: Any, mode: str = "bilinear", fill: float = 0.0
) -> Tensor:
    """Each box (top, left, bottom, right), in fractions of its image, sampled at `size` points from corner to corner.

    A single point lies in the middle. Points outside the image are `fill`, and "nearest" rounds a half up.
    """
    one_of(mode, ("bilinear", "nearest"), "crop_and_resize: mode")
    boxes, image = _regions(x, boxes, None, batch_indices, "crop_and_resize")
    taps, inside = [], []
    for axis, count in enumerate(per_axis(size, 2, "crop_and_resize: size", symbolic=True)):
        first, last = (expand_dims(boxes[:, axis + at], (1, 2)) for at in (0, 2))
        step, reach = expand_dims(arange(count), (0, 2 - axis)), x.shape[2 + axis] - 1
        spaced = first * reach + step.astype(x.dtype) * ((last - first) * reach / dims.dim_max(count - 1, 1))
        end = where(as_tensor(count) == 1, (first + last) / 2, last) * reach  # exact, so that an edge counts as inside
        position = where(step == count - 1, end, spaced)
        inside.append((position >= 0) & (position <= reach))
        position, kind = (floor(position + 0.5), mode) if mode == "nearest" else (position, "linear")
        taps.append(_taps(position, reach + 1, kind, "border"))
    images, pixels = expand_dims(image, (1, 2)), moveaxis(x, 1, -1)
    terms = _corners(taps, lambda indices: gather_axes(pixels, [images, *indices], [0, 1, 2], wrap=False), 3)
    return moveaxis(where(expand_dims(inside[0] & inside[1], 3), functools.reduce(operator.add, terms), fill), -1, 1)
