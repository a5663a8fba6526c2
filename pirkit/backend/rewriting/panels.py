"""matmul and conv as one op of the backend's own. Its form is chosen from the primitives that compute its operands."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from passes.built import Built
from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops.movement import pad_constant, reshaped, swapaxes, transposed
from pir.ops.operands import broadcast, cast, constant
from pir.rewrite import uniform_value
from pir.tensor import emit
from pirkit.backend.codegen.products.in_place import FEW_ROWS
from pirkit.backend.codegen.products.tiles import panel_width
from pirkit.backend.loops.forms import Bytes, InPlace, Packed
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.decoding.decoders import Decoders
from pirkit.backend.rewriting.depthwise import depthwise, with_a_channel_for_each_filter
from pirkit.backend.rewriting.packing import (
    Right,
    in_groups,
    in_panels,
    packed_source,
    padded,
    panel_product,
    range_check,
    widened,
)
from pirkit.backend.rewriting.quantized import INT8, INT32, UINT8, Quantized, quantized, unbroadcast

_MOST_FILTERS_A_CHANNEL = 4  # more fill enough of a panel
_MOST_TERMS = 2**15  # products of bytes whose sum int32 surely holds

Multiply: TypeAlias = Callable[[Tensor, Right], Tensor]


class Products:
    """Builds products. Each matrix is packed once, however many use it."""

    def __init__(self, cpu: Cpu) -> None:
        self._cpu, self._built = cpu, Built()
        self._decoders = Decoders(cpu)
        self._group = 4 if cpu.dots_bytes else 2

    def matmul(self, x: Tensor, y: Tensor, is_fixed: bool, is_reused: bool) -> Tensor:
        """y `is_fixed` if it is the same at every run, and `is_reused` if a loop multiplies by it again and again."""
        shape, dtype = (*x.shape[:-1], y.shape[-1]), x.dtype
        if 0 in x.shape or 0 in y.shape:
            return _zeros(shape, dtype)
        if shape[-1] == 1:
            return cast(_sum_of_products(widened(x), widened(y)), dtype)
        rows = dims.product(x.shape[y.ndim - 2 : -1])
        has_few_rows = isinstance(rows, int) and rows <= FEW_ROWS
        left, right = (quantized(x.value), quantized(y.value)) if is_fixed or not has_few_rows else (None, None)
        if (
            left
            and right
            and not left.varies_along(-1)
            and not right.varies_along(-2)
            and _sums_fit(dtype, x.shape[-1])
        ):
            return self._of_bytes(left, right, dtype, lambda codes, matrix: panel_product(codes, matrix, shape[:-1]))
        x, wide = widened(x), self._built.once(("wide", y.value), lambda: widened(y))
        if is_fixed:
            return cast(self._by_weights(x, wide, lambda x, matrix: panel_product(x, matrix, shape[:-1])), dtype)
        # Packing a matrix costs more than one pass over it.
        if x.dtype.itemsize == 4 and not is_reused and (has_few_rows or not isinstance(rows, int)):
            return cast(panel_product(x, self._in_place(wide), shape[:-1]), dtype)
        return cast(panel_product(x, self._packed(wide), shape[:-1]), dtype)

    def conv(self, x: Tensor, w: Tensor, places: Sequence[Dim], is_fixed: bool, **geometry: Any) -> Tensor:
        """With the channels of x and of the result last."""
        groups, (filters, channels, *window), dtype = geometry["groups"], w.shape, x.dtype
        shape = (x.shape[0], *places, filters)
        if 0 in w.shape or 0 in shape:
            return _zeros(shape, dtype)
        if channels == 1 and filters in range(groups, _MOST_FILTERS_A_CHANNEL * groups + 1):
            x = _with_padding(with_a_channel_for_each_filter(widened(x), filters), geometry, 0)
            w = transposed(widened(w), [*range(2, w.ndim), 1, 0])
            return cast(depthwise(x, w, shape, geometry["strides"], geometry["dilations"]), dtype)

        def multiply(x: Tensor, matrices: Right) -> Tensor:
            if groups == dims.product(window) == 1 and x.shape[:-1] == shape[:-1]:
                return panel_product(x, matrices, shape[:-1])
            row_offsets, taps, depth = self._patch_offsets(x.shape, places, window, **geometry)
            rows = row_offsets.shape[0 if groups > 1 else 1 :]
            products = panel_product(x, matrices, rows, row_offsets, taps, depth=depth)
            return reshaped(transposed(products, [1, 0, 2]) if groups > 1 else products, shape)

        left, right = quantized(x.value), quantized(w.value)
        suits_bytes = (groups == 1 or channels % self._group == 0) and _sums_fit(dtype, channels * dims.product(window))
        is_by_filter = right and not right.varies_along(*range(1, w.ndim))
        if left and right and suits_bytes and is_by_filter and not left.varies_along(*range(x.ndim)):
            return self._conv_of_bytes(left, right, dtype, multiply, geometry)
        x, matrices = _with_padding(widened(x), geometry, 0), _as_matrices(widened(w), groups)
        return cast(self._by_weights(x, matrices, multiply) if is_fixed else multiply(x, self._packed(matrices)), dtype)

    def _width(self, dtype: DType, columns: Dim) -> int:
        return panel_width(dtype, columns, self._cpu)

    def _packed(self, y: Tensor) -> Right:
        width, batch = self._width(y.dtype, y.shape[-1]), y.shape[:-2]
        panels = self._built.once(y.value, lambda: in_panels(y, y.ndim - 1, width, len(batch)))
        return Right(Packed(width), [panels], y.shape[-1], batch)

    def _in_place(self, y: Tensor) -> Right:
        form, (y, mask) = InPlace(self._width(y.dtype, y.shape[-1])), _without_mask(y)
        if mask is None:
            return Right(form, [y], y.shape[-1], y.shape[:-2])
        masks_columns = mask.shape[-2] == 1
        shape = (*y.shape[:-2], y.shape[-1 if masks_columns else -2])
        mask = broadcast(reshaped(mask, [*mask.shape[:-2], dims.product(mask.shape[-2:])]), shape, "matmul")
        return Right(InPlace(form.width, True, masks_columns), [y, mask], y.shape[-1], y.shape[:-2])

    def _by_weights(self, x: Tensor, y: Tensor, multiply: Multiply) -> Tensor:
        decoder = self._decoders.of(y.value) if y.ndim == 2 and y.dtype == dtypes.FLOAT32 else None
        if decoder is None:
            return multiply(x, self._packed(y))
        width, phases = decoder.form.width, len(decoder.form.phases)
        operands = [self._built.once((s, width), lambda s=s: packed_source(s, width)) for s in decoder.sources]  # type: ignore[misc]
        operands += [range_check(Tensor(index), *bounds) for index, *bounds in decoder.unproven]  # type: ignore[arg-type]
        if phases == 1:
            return multiply(x, Right(decoder.form, operands, y.shape[1]))
        count = dims.ceil_divide(y.shape[1], phases * width)
        mixed = multiply(x, Right(decoder.form, operands, count * phases * width))
        rows = mixed.shape[:-1]
        ordered = reshaped(swapaxes(reshaped(mixed, [*rows, count, phases, width]), -1, -2), mixed.shape)
        return emit("slice", ordered, starts=(0,) * mixed.ndim, sizes=(*rows, y.shape[1]), steps=(1,) * mixed.ndim)

    def _conv_of_bytes(self, x: Quantized, w: Quantized, dtype: DType, multiply: Multiply, geometry: Any) -> Tensor:
        x, w, groups = x.as_dtype(UINT8), w.as_dtype(INT8), geometry["groups"]
        codes = _with_padding(x.codes, geometry, 0 if x.zero is None else reshaped(x.zero, ()))
        filters = (w.codes.shape[0], *[1] * (w.codes.ndim - 1))
        zero, scale = (None if each is None else broadcast(each, filters, "conv") for each in w[1:])
        matrices = _as_matrices(padded(w.codes, 1, self._group), groups)
        right = self._bytes(matrices, None if zero is None else _as_matrices(zero, groups))
        scale = None if scale is None else reshaped(scale, filters[:1])
        finish = _epilogue(x, _sums(w, range(1, len(filters)), filters[:1]), scale, dtype)
        return finish(multiply(self._words(codes), right))

    def _of_bytes(self, x: Quantized, y: Quantized, dtype: DType, multiply: Multiply) -> Tensor:
        x, y = x.as_dtype(UINT8), y.as_dtype(INT8)
        *batch, _, columns = y.codes.shape
        finish = _epilogue(x, _sums(y, [len(batch)], [*batch, 1, columns]), y.scale, dtype)
        return finish(multiply(self._words(x.codes), self._bytes(y.codes, y.zero)))

    def _words(self, codes: Tensor) -> Tensor:
        return cast(padded(codes, -1, self._group), UINT8 if self._group == 4 else dtypes.as_dtype("int16"))

    def _bytes(self, codes: Tensor, zero: Tensor | None) -> Right:
        *batch, _, columns = codes.shape
        width = self._width(INT32, columns)
        operands = [self._built.once(("bytes", codes.value), lambda: in_groups(codes, width, self._group))]
        if zero is not None:
            operands.append(padded(broadcast(zero, (*batch, 1, columns), "matmul"), -1, width))
        return Right(Bytes(width, self._group), operands, columns, batch)

    def _patch_offsets(
        self, shape: Sequence[Dim], places: Sequence[Dim], window: Sequence[Dim], **geometry: Any
    ) -> tuple[Tensor, Tensor, Dim]:
        """Where each patch of each group starts in x, where its taps lie from there, and the length of a tap."""
        groups, dilations = geometry["groups"], geometry["dilations"]
        channels = shape[-1] // groups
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


def _sums_fit(dtype: DType, depth: Dim) -> bool:
    return dtype == INT32 or (dtype == dtypes.FLOAT32 and isinstance(depth, int) and depth <= _MOST_TERMS)


def _sums(y: Quantized, axes: Sequence[int], shape: Sequence[Dim]) -> Tensor:
    """Of codes - zero, along `axes`."""
    sums = reshaped(emit("reduce_sum", cast(y.codes, INT32), axes=tuple(axes)), shape)
    if y.zero is None:
        return sums
    count = cast(emit("dim_value", dim=dims.product(y.codes.shape[axis] for axis in axes)), INT32)
    return sums - (reshaped(y.zero, [y.zero.size]) if len(shape) == 1 else y.zero) * count


def _epilogue(x: Quantized, column_sums: Tensor, scale: Tensor | None, dtype: DType) -> Callable[[Tensor], Tensor]:
    """What makes the product from that of x's codes. int32 wraps, so what is exact in the end is exact.

    Its vectors are computed before the product, so that the rest can share the product's kernel.
    """
    excess = None if x.zero is None else x.zero * column_sums
    factor = x.scale if scale is None else scale if x.scale is None else x.scale * scale

    def finish(sums: Tensor) -> Tensor:
        result = cast(sums if excess is None else sums - excess, dtype)
        return result if factor is None else result * factor

    return finish


def _without_mask(y: Tensor) -> tuple[Tensor, Tensor | None]:
    """The parts of where(mask, matrix, 0), if that hides whole rows or columns, as attention does with its padding."""
    op = y.value.op
    if op and op.name == "transpose":
        matrix, mask = _without_mask(Tensor(op.operands[0]))
        if mask is not None and 1 in (mask := transposed(mask, op.attributes["axes"])).shape[-2:]:
            return transposed(matrix, op.attributes["axes"]), mask
    if op and op.name == "select" and uniform_value(op.operands[2]) == 0:
        mask = unbroadcast(op.operands[0])
        if mask is not None and 1 in mask.shape[-2:]:
            return Tensor(op.operands[1]), mask
    return y, None


def _with_padding(x: Tensor, geometry: dict[str, Any], fill: Any) -> Tensor:
    low, high = zip((0, 0), *geometry["padding"], (0, 0), strict=True)
    return pad_constant(x, low, high, fill) if any(amount != 0 for amount in low + high) else x


def _as_matrices(w: Tensor, groups: int) -> Tensor:
    """w[filters, channels, *window] as [taps * channels, filters], with an axis before that if there are groups."""
    depth, filters = dims.product(w.shape[1:]), w.shape[0]
    w = transposed(w, [*range(2, w.ndim), 1, 0])
    if groups == 1:
        return reshaped(w, [depth, filters])
    return transposed(reshaped(w, [depth, groups, filters // groups]), [1, 0, 2])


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
