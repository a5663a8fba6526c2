"""matmul and conv as one op of the backend's own, whose right matrix is packed in panels by ordinary movement ops.

panel_product(x, panels) is x[..., m, k] times panels[..., n / width, k, width].
panel_product(x, panels, row_offsets, taps) is a conv: row r of its left matrix is `depth` elements of x from
row_offsets[r] + taps[t], for each t in turn, so no patch is ever copied.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from passes.built import Built
from pir import Operation, Tensor, dims, dtypes, scope
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops.movement import pad_constant, reshaped, transposed
from pir.ops.operands import broadcast, cast, constant
from pir.tensor import emit
from pirkit.backend.rewriting.depthwise import depthwise, with_a_channel_for_each_filter

PANEL_PRODUCT = "panel_product"

_MOST_FILTERS_A_CHANNEL = 4  # more fill enough of a panel


class Products:
    """Builds products. Each matrix is packed once, however many use it."""

    def __init__(self, panel_width: Callable[[DType, Dim], int]) -> None:
        self._panel_width = panel_width
        self._built = Built()

    def matmul(self, x: Tensor, y: Tensor, is_packed_once: bool) -> Tensor:
        shape = (*x.shape[:-1], y.shape[-1])
        if 0 in x.shape or 0 in y.shape:
            return _zeros(shape, x.dtype)
        rows = dims.product(x.shape[y.ndim - 2 : -1])
        # Packing a matrix costs more than one pass over it.
        if shape[-1] == 1 or (rows == 1 and not is_packed_once):
            return cast(_sum_of_products(_widened(x), _widened(y)), x.dtype)
        panels = self._built.once(y.value, lambda: self._pack(y))
        return cast(_panel_product([_widened(x), panels], shape), x.dtype)

    def conv(self, x: Tensor, w: Tensor, places: Sequence[Dim], **geometry: Any) -> Tensor:
        """With the channels of x and of the result last."""
        groups, strides, dilations = geometry["groups"], geometry["strides"], geometry["dilations"]
        (filters, channels, *window), dtype = w.shape, x.dtype
        shape = (x.shape[0], *places, filters)
        if 0 in w.shape or 0 in shape:
            return _zeros(shape, dtype)
        low, high = zip((0, 0), *geometry["padding"], (0, 0), strict=True)
        x, w = _widened(x), _widened(w)
        by_channel = channels == 1 and filters in range(groups, _MOST_FILTERS_A_CHANNEL * groups + 1)
        if by_channel:
            x = with_a_channel_for_each_filter(x, filters)
        if any(amount != 0 for amount in low + high):
            x = pad_constant(x, low, high)
        w = transposed(w, [*range(2, w.ndim), 1, 0])
        if by_channel:
            return cast(depthwise(x, w, shape, strides, dilations), dtype)
        tap_count = dims.product(window)
        matrices = transposed(reshaped(w, [tap_count * channels, groups, filters // groups]), [1, 0, 2])
        if groups == tap_count == 1 and x.shape[:-1] == shape[:-1]:
            return cast(_panel_product([x, self._pack(reshaped(w, w.shape[-2:]))], shape), dtype)
        row_offsets, taps, depth = self._patch_offsets(x.shape, places, window, channels, **geometry)
        products = _panel_product(
            [x, self._pack(matrices), row_offsets, taps], (*row_offsets.shape, filters // groups), depth=depth
        )
        return cast(reshaped(transposed(products, [1, 0, 2]) if groups > 1 else products, shape), dtype)

    def _patch_offsets(
        self, shape: Sequence[Dim], places: Sequence[Dim], window: Sequence[Dim], channels: Dim, **geometry: Any
    ) -> tuple[Tensor, Tensor, Dim]:
        """Where each patch of each group starts in x, where its taps lie from there, and the length of a tap."""
        groups, dilations = geometry["groups"], geometry["dilations"]
        image, *space = (dims.product(shape[axis + 1 :]) for axis in range(len(shape) - 1))
        steps = (channels, image, *map(operator.mul, space, geometry["strides"]))
        row_offsets = reshaped(
            self._table((groups, shape[0], *places), steps), [groups, shape[0] * dims.product(places)]
        )
        tap_steps, depth = tuple(map(operator.mul, space, dilations)), channels
        if groups == 1 and dilations[-1] == 1:  # the taps along the last axis are adjacent
            window, tap_steps, depth = window[:-1], tap_steps[:-1], channels * window[-1]
        return row_offsets, self._table(tuple(window), tap_steps), depth

    def _table(self, sizes: tuple[Dim, ...], steps: tuple[Dim, ...]) -> Tensor:
        return self._built.once((sizes, steps), lambda: _offsets(sizes, steps))

    def _pack(self, y: Tensor) -> Tensor:
        y = _widened(y)
        *batch, depth, columns = y.shape
        width, rank = self._panel_width(y.dtype, columns), len(batch)
        count = dims.ceil_divide(columns, width)
        if count * width != columns:
            y = pad_constant(y, [0] * y.ndim, [0] * (rank + 1) + [count * width - columns])
        return transposed(reshaped(y, [*batch, depth, count, width]), [*range(rank), rank + 1, rank, rank + 2])


def _panel_product(operands: Sequence[Tensor], shape: Sequence[Dim], **attributes: Any) -> Tensor:
    values, result = [operand.value for operand in operands], operands[0].type.with_shape(shape)
    op = scope.append(PANEL_PRODUCT, values, lambda at: Operation(PANEL_PRODUCT, values, [result], attributes, (), at))
    return Tensor(op.result)


def _widened(x: Tensor) -> Tensor:
    """Narrow integers wrap to the same result from 32 bits."""
    if x.dtype.itemsize >= 4:
        return x
    return cast(x, dtypes.FLOAT32 if x.dtype in dtypes.FLOATS else dtypes.as_dtype("int32"))


def _zeros(shape: Sequence[Dim], dtype: DType) -> Tensor:
    return broadcast(constant(0, dtype), tuple(shape), "product")


def _sum_of_products(x: Tensor, y: Tensor) -> Tensor:
    shape = (*x.shape, y.shape[-1])
    left = broadcast(reshaped(x, [*x.shape, 1]), shape, "matmul")
    right = broadcast(reshaped(y, [*y.shape[:-2], 1, *y.shape[-2:]]), shape, "matmul")
    return emit("reduce_sum", emit("mul", left, right), axes=(x.ndim - 1,))


def _offsets(sizes: Sequence[Dim], steps: Sequence[Dim]) -> Tensor:
    total = _zeros(sizes, dtypes.INT64)
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        along = emit("mul", emit("iota", size=size), broadcast(emit("dim_value", dim=step), (size,), "conv"))
        total = emit(
            "add", total, broadcast(reshaped(along, [size] + [1] * len(sizes[axis + 1 :])), total.shape, "conv")
        )
    return total
