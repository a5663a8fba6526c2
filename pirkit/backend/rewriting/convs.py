"""A conv with its channels last, as a product that reads the patches through tables of offsets."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from passes.built import Built
from pir import Tensor, Value, dims, dtypes
from pir.dims import Dim, Shape
from pir.dtypes import DType
from pir.ops import concatenate, zeros
from pir.ops.movement import pad_constant, reshaped, swapaxes, transposed
from pir.ops.operands import broadcast, cast
from pir.tensor import emit
from pirkit.backend.codegen.products.diagonal import tile_height
from pirkit.backend.loops.forms import Diagonal, Winograd
from pirkit.backend.rewriting.decoding.decoders import is_narrow
from pirkit.backend.rewriting.depthwise import depthwise, with_a_channel_for_each_filter
from pirkit.backend.rewriting.packing import Right, in_panels, padded, panel_product, widened
from pirkit.backend.rewriting.panels import Products
from pirkit.backend.rewriting.quantized import (
    INT8,
    INT32,
    UINT8,
    Quantized,
    centred_sums,
    epilogue,
    quantized,
    sums_fit,
)
from prim_rules.rewrites.axes import is_static

_MOST_FILTERS_A_CHANNEL = 4  # more fill enough of a panel
_MANY_CHANNELS = 16
_FEW_TAPS = 9
_LONGEST_RUN = 16
_ALIASED_VECTORS = 8  # pixels that lie a multiple of this apart crowd into a few sets of the cache
_LONG_LINE = 24
_MOST_OPS_BEHIND = 32
_FEWEST_PLACES = 11
_MOST_WINOGRAD_WEIGHTS = 1 << 20  # more take longer to read than to multiply by


class Convs:
    def __init__(self, products: Products) -> None:
        self._products, self._built = products, Built()

    def conv(self, x: Tensor, w: Tensor, places: Sequence[Dim], is_fixed: bool, **geometry: Any) -> Tensor:
        """With the channels of x and of the result last. `is_fixed` says whether w is the same at every run.

        If the geometry `has_holes`, its padding adds nothing, even where a weight is inf or NaN.
        """
        groups, (filters, channels, *_), dtype = geometry["groups"], w.shape, x.dtype
        shape, products = (x.shape[0], *places, filters), self._products
        if 0 in w.shape or 0 in shape:
            return zeros(shape, dtype)
        codes = _in_bytes(x, w)
        taps = dims.product(w.shape[2:])
        # A depthwise conv has its places in the lanes. A weight's gradient has few, and a window as large as an image.
        has_few_places = is_static(places) and not dims.is_nonnegative(dims.product(places) - taps)
        if channels == 1 and _has_few_filters(filters, geometry) and (groups > 1 or filters == 1 or not has_few_places):
            if codes:
                return _depthwise_of_bytes(*codes, shape, dtype, geometry)
            if dims.is_nonnegative(filters - _MANY_CHANNELS) and not dims.is_nonnegative(_FEW_TAPS - taps):
                return cast(self._by_diagonals(widened(x), widened(w), shape, geometry), dtype)
            return cast(_depthwise(widened(x), widened(w), shape, geometry), dtype)
        multiply = functools.partial(self._multiply, window=w.shape[2:], shape=shape, geometry=geometry)
        if codes and (groups == 1 or channels % products.group == 0):
            left, right = codes[0].as_dtype(UINT8), codes[1].as_dtype(INT8)
            finish = epilogue(left, *_by_filter(right), dtype)
            matrices = _as_matrices(padded(right.codes, 1, products.group), groups)
            zero = right.zero
            if zero is not None:
                zero = _as_matrices(broadcast(zero, (filters, *zero.shape[1:]), "conv"), groups)
            words = products.words(_with_padding(left.codes, geometry, left.zero))
            return finish(multiply(words, products.of_bytes(matrices, zero)))
        if self._shares_vectors(w, groups):
            return cast(self._by_diagonals(widened(x), widened(w), shape, geometry), dtype)
        if _suits_winograd(w, places, geometry) and not (is_fixed and is_narrow(w.value)):
            return self._by_winograd(x, w, shape, geometry)
        x, matrices = _with_padding(widened(x), geometry), _as_matrices(widened(w), groups)
        sums = products.by_weights(x, matrices, multiply) if is_fixed else multiply(x, products.packed(matrices))
        return cast(sums, dtype)

    def plane_by_plane(self, x: Tensor, w: Tensor, shape: Shape, geometry: dict[str, Any]) -> Tensor:
        """With the channels first: each is an image of its own, whose lines are the rows of a product."""
        (batch, channels, *space), (filters, _, *window), (*places, columns) = x.shape, w.shape, shape[2:]
        planes, w = widened(reshaped(x, [batch * channels, *space, 1])), widened(w)
        width = self._products.lanes(w.dtype)
        planes = _with_padding(planes, _with_whole_runs(geometry, columns, width))
        (plane, *row_steps, _), (*tap_steps, down, across) = _steps(planes.shape, geometry)
        length = _run_length(window[-2], geometry["dilations"][-2])
        rows = self._table((batch * channels, filters // channels, *places), (plane, 0, *row_steps))
        taps = self._table((*window[:-2], window[-1], window[-2] // length), (*tap_steps, across, down))
        weights = broadcast(swapaxes(w, -1, -2)[:, 0], (batch, filters, *window[:-2], window[-1], window[-2]), "conv")
        form = Diagonal(width, length, geometry["strides"][-2], 0, tile_height(places[-1], self._products.cpu))
        right = Right(form, [weights], columns, (batch, filters))
        sums = _product(planes, right, rows, taps, geometry, depth=length, stride=planes.shape[-2])
        return cast(reshaped(sums, shape), x.dtype)

    def _shares_vectors(self, w: Tensor, groups: int) -> bool:
        """Whether whole groups can lie side by side in a vector, with a lane for each filter."""
        (filters, channels, *_), cpu = w.shape, self._products.cpu
        if groups == 1 or not cpu.permutes or w.dtype.itemsize > 4 or not isinstance(channels, int):
            return False
        lanes = cpu.vector_bytes // 4
        return channels > 1 and lanes % channels == 0 and filters // groups in range(channels, lanes + 1, channels)

    def _by_diagonals(self, x: Tensor, w: Tensor, shape: Shape, geometry: dict[str, Any]) -> Tensor:
        """For narrow groups, and for a depthwise conv with so many taps that they repay a padded copy of x."""
        (filters, group, *window), width, step = w.shape, self._products.lanes(x.dtype), geometry["strides"][-1]
        length, height = _run_length(window[-1], geometry["dilations"][-1]), tile_height(shape[-2], self._products.cpu)
        lines = (*window[:-1], window[-1] // length)
        x = padded(_with_padding(with_a_channel_for_each_filter(x, filters, group), geometry), -1, width)
        if x.shape[-1] % (_ALIASED_VECTORS * width) == 0:
            x = pad_constant(x, [0] * x.ndim, [0] * (x.ndim - 1) + [width])
        row_steps, tap_steps = _steps(x.shape, geometry)
        tables = self._table(shape[:-1], row_steps), self._table(lines, tap_steps)
        matrix = transposed(reshaped(w, [filters, group, dims.product(lines), length]), [2, 1, 3, 0])
        right = Right(Diagonal(width, length, step, int(group), height), [in_panels(matrix, 3, width, 0)], filters)
        sums = _product(x, right, *tables, geometry, depth=group * length, stride=x.shape[-1])
        return reshaped(sums, shape)

    def _by_winograd(self, x: Tensor, w: Tensor, shape: Shape, geometry: dict[str, Any]) -> Tensor:
        (filters, channels, *window), places = w.shape, shape[-2]
        x = _with_padding(x, _with_whole_runs(geometry, places, 4))
        width, depth = self._products.width(x.dtype, filters), channels * dims.product(window[:-1])
        by_place = reshaped(transposed(w, [w.ndim - 1, *range(2, w.ndim - 1), 1, 0]), [3, depth, filters])
        plain = in_panels(by_place, 2, width, 0)
        a, b, c = (plain[:, place : place + 1] for place in range(3))
        mixed = concatenate([(a + c + b) / -6, (a + c - b) / -6, (a + 4 * c + 2 * b) / 24, (a + 4 * c - 2 * b) / 24], 1)
        row_steps, tap_steps = _steps(x.shape, geometry)
        row_offsets = self._table(shape[:-1], row_steps)
        taps = self._table(tuple(window[:-1]), tap_steps[:-1])
        right = Right(Winograd(width), [plain, mixed], filters)
        return reshaped(_product(x, right, row_offsets, taps, geometry, depth=channels, stride=places), shape)

    def _multiply(self, x: Tensor, matrices: Right, window: Shape, shape: Shape, geometry: dict[str, Any]) -> Tensor:
        groups = geometry["groups"]
        if groups == dims.product(window) == 1 and x.shape[:-1] == shape[:-1] and not geometry["has_holes"]:
            return panel_product(x, matrices, shape[:-1])
        row_offsets, taps, depth = self._patch_offsets(x.shape, shape[1:-1], window, **geometry)
        sums = _product(x, matrices, row_offsets, taps, geometry, depth=depth)
        return reshaped(transposed(sums, [1, 0, 2]) if groups > 1 else sums, [*shape[:-1], groups * matrices.columns])

    def _patch_offsets(
        self, shape: Sequence[Dim], places: Sequence[Dim], window: Sequence[Dim], **geometry: Any
    ) -> tuple[Tensor, Tensor, Dim]:
        """Where each patch of each group starts in x, where its taps lie from there, and the length of a tap."""
        groups, dilations = geometry["groups"], geometry["dilations"]
        channels = shape[-1] // groups
        (row_steps, tap_steps), depth = _steps(shape, geometry), channels
        row_offsets = reshaped(
            self._table((groups, shape[0], *places), (channels, *row_steps)), [groups, shape[0] * dims.product(places)]
        )
        if groups == 1 and dilations[-1] == 1:  # the taps along the last axis are adjacent
            window, tap_steps, depth = window[:-1], tap_steps[:-1], channels * window[-1]
        return row_offsets, self._table(tuple(window), tap_steps), depth

    def _table(self, sizes: tuple[Dim, ...], steps: tuple[Dim, ...]) -> Tensor:
        return self._built.once((sizes, steps), lambda: _offsets(sizes, steps))


def has_holes(x: Tensor, w: Tensor, padding: Sequence[tuple[Dim, Dim]]) -> bool:
    """For one of conv's adjoints: whether a weight could turn its padding into NaN."""
    is_padded = not all(dims.is_nonnegative(-amount) for pair in padding for amount in pair)
    return is_padded and x.dtype in dtypes.FLOATS and not _in_bytes(x, w)


def suits_planes(x: Tensor, w: Tensor, shape: Shape, geometry: dict[str, Any]) -> bool:
    """A depthwise conv of long lines, whose channels would be last for its sake alone."""
    (filters, channels, *window), columns = w.shape, shape[-1]
    if channels != 1 or len(window) < 2 or geometry["strides"][-1] != 1 or 0 in (*shape, *x.shape) or _in_bytes(x, w):
        return False
    if dims.is_nonnegative(filters - _MANY_CHANNELS) and dims.is_nonnegative(_FEW_TAPS - dims.product(window)):
        return False  # as elementwise work it is no slower
    is_long = not isinstance(columns, int) or columns >= _LONG_LINE
    return is_long and _has_few_filters(filters, geometry) and not _follows_transpose(x.value)


def _has_few_filters(filters: Dim, geometry: dict[str, Any]) -> bool:
    return filters in range(geometry["groups"], _MOST_FILTERS_A_CHANNEL * geometry["groups"] + 1)


def _follows_transpose(x: Value) -> bool:
    """As far as a few ops show. Whatever is computed with its channels last does."""
    values = [x]
    for value in itertools.islice(values, _MOST_OPS_BEHIND):
        if value.op and value.op.name in ("transpose", "matmul"):
            return True
        values += [each for each in (value.op.operands if value.op else ()) if each not in values and each.ndim > 2]
    return False


def _run_length(taps: Dim, dilation: int) -> int:
    """How many of the taps along an axis share the pixels that a tile has loaded: all, or one."""
    return taps if isinstance(taps, int) and taps <= _LONGEST_RUN and dilation == 1 else 1


def _with_whole_runs(geometry: dict[str, Any], places: Dim, run: int) -> dict[str, Any]:
    """With more padding, so that the places along the last axis, at stride 1, are a multiple of `run`."""
    *padding, (low, high) = geometry["padding"]
    return geometry | {"padding": [*padding, (low, high + dims.ceil_divide(places, run) * run - places)]}


def _product(
    x: Tensor, right: Right, row_offsets: Tensor, taps: Tensor, geometry: dict[str, Any], **more: Dim
) -> Tensor:
    rows = [*right.batch, row_offsets.size // dims.product(right.batch)]
    return panel_product(x, right, rows, row_offsets, taps, has_holes=geometry["has_holes"], **more)


def _steps(shape: Sequence[Dim], geometry: dict[str, Any]) -> tuple[Shape, Shape]:
    """In the elements of x: from one patch to the next along the batch and each axis, and from one tap to the next."""
    image, *space = (dims.product(shape[axis + 1 :]) for axis in range(len(shape) - 1))
    patches, taps = (tuple(map(operator.mul, space, geometry[name])) for name in ("strides", "dilations"))
    return (image, *patches), taps


def _suits_winograd(w: Tensor, places: Sequence[Dim], geometry: dict[str, Any]) -> bool:
    """Its weights are 7 / 3 as large, and its transforms take time too."""
    filters, channels, *window = w.shape
    is_plain = window[-1:] == [3] and geometry["strides"][-1] == geometry["dilations"][-1] == geometry["groups"] == 1
    if not is_plain or w.dtype != dtypes.FLOAT32 or not isinstance(w.size, int):
        return False
    is_long = not isinstance(places[-1], int) or places[-1] >= _FEWEST_PLACES
    return is_long and min(int(filters), int(channels)) >= _MANY_CHANNELS and w.size <= _MOST_WINOGRAD_WEIGHTS


def _in_bytes(x: Tensor, w: Tensor) -> tuple[Quantized, Quantized] | None:
    """If x has one scale and zero point, and w has one for each filter at most."""
    left, right = quantized(x.value), quantized(w.value)
    if not left or not right or left.varies_along(*range(x.ndim)) or right.varies_along(*range(1, w.ndim)):
        return None
    return (left, right) if sums_fit(x.dtype, dims.product(w.shape[1:])) else None


def _by_filter(w: Quantized) -> tuple[Tensor, Tensor | None]:
    """The sum of each filter, and its scale."""
    sums = centred_sums(w, range(1, w.codes.ndim), w.codes.shape[:1])
    return sums, None if w.scale is None else reshaped(w.scale, [w.scale.size])


def _depthwise(x: Tensor, w: Tensor, shape: Shape, geometry: dict[str, Any], fill: Tensor | None = None) -> Tensor:
    x = emit("barrier", with_a_channel_for_each_filter(x, shape[-1]))  # every tap reads it again
    x = _with_padding(x, geometry, fill)
    w = emit("barrier", transposed(w, [*range(2, w.ndim), 1, 0]))  # or each tap would read it strided
    return depthwise(x, w, shape, geometry["strides"], geometry["dilations"], geometry["has_holes"])


def _depthwise_of_bytes(x: Quantized, w: Quantized, shape: Shape, dtype: DType, geometry: dict[str, Any]) -> Tensor:
    finish, levels = epilogue(x, *_by_filter(w), dtype), cast(w.codes, INT32)
    return finish(_depthwise(x.codes, levels if w.zero is None else levels - w.zero, shape, geometry, x.zero))


def _with_padding(x: Tensor, geometry: dict[str, Any], fill: Tensor | None = None) -> Tensor:
    low, high = zip((0, 0), *geometry["padding"], (0, 0), strict=True)
    if geometry["has_holes"]:  # each is -0.0, so those of x become 0.0
        plane = zeros([*x.shape[1:-1], 1], x.dtype)
        return pad_constant(x, low, high, -0.0) + pad_constant(plane, low[1:], high[1:], -0.0)
    return pad_constant(x, low, high, 0 if fill is None else reshaped(fill, ()))


def _as_matrices(w: Tensor, groups: int) -> Tensor:
    """w[filters, channels, *window] as [taps * channels, filters], with an axis before that if there are groups."""
    depth, filters = dims.product(w.shape[1:]), w.shape[0]
    w = transposed(w, [*range(2, w.ndim), 1, 0])
    if groups == 1:
        return reshaped(w, [depth, filters])
    return transposed(reshaped(w, [depth, groups, filters // groups]), [1, 0, 2])


def _offsets(sizes: Sequence[Dim], steps: Sequence[Dim]) -> Tensor:
    total = zeros(sizes, dtypes.INT64)
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        along = emit("mul", emit("iota", size=size), broadcast(emit("dim_value", dim=step), (size,), "conv"))
        total = emit(
            "add", total, broadcast(reshaped(along, [size] + [1] * len(sizes[axis + 1 :])), total.shape, "conv")
        )
    return total
