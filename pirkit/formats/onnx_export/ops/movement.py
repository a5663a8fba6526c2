"""Ops that rearrange elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim, Shape
from pir.ops import constant, full, ones
from pir.ops.movement import reshaped
from pir.types import TensorType
from pirkit.formats.exporting.sizes import size_carrier, size_value, sizes
from pirkit.formats.onnx_export.nodes import converts, node, target
from pirkit.formats.onnx_nodes import coded_shape
from prim_rules.rewrites.axes import is_static, touched_axes
from prim_rules.rewrites.movement import cropped
from prim_rules.rewrites.registry import result_type, stored

_BEFORE_THE_START = -(2**31)


@converts("reshape")
def _reshape(x: Tensor, *, shape: Shape, even_if_empty: bool = True) -> Tensor | None:
    coded = coded_shape(x.shape, shape, unambiguous=even_if_empty)
    return None if coded is None else node("Reshape", x, sizes(coded))


@converts("reshape")
def _squeeze_and_unsqueeze(x: Tensor, *, shape: Shape) -> Tensor | None:
    core = tuple(size for size in shape if size != 1)
    if core != tuple(size for size in x.shape if size != 1):
        return None
    longer, shorter = sorted((x.shape, shape), key=len, reverse=True)
    rest, extra = list(shorter), []
    for axis, extent in enumerate(longer):
        if rest[:1] == [extent]:
            rest.pop(0)
        else:
            extra.append(axis)
    if not rest and all(longer[axis] == 1 for axis in extra):
        return node("Unsqueeze" if longer is shape else "Squeeze", x, axes=extra)
    ones_of_x, ones_of_result = ([axis for axis, size in enumerate(each) if size == 1] for each in (x.shape, shape))
    squeezed = node("Squeeze", x, axes=ones_of_x, gives=x.type.with_shape(core))
    return node("Unsqueeze", squeezed, axes=ones_of_result)


@converts("reshape")
def _reshape_dynamic(x: Tensor, *, shape: Shape) -> Tensor:
    return node("Reshape", x, sizes(shape), allowzero=1 if target().opset >= 14 and not is_static(shape) else None)


converts("reshape")(functools.partial(_reshape, even_if_empty=False))


@converts("reshape")
def _flatten(x: Tensor, *, shape: Shape) -> Tensor | None:
    splits = [axis for axis in range(x.ndim + 1) if shape[:1] == (dims.product(x.shape[:axis]),)]
    return node("Flatten", x, axis=splits[0]) if len(shape) == 2 and splits else None


converts("transpose")(lambda x, *, axes: node("Transpose", x, perm=axes))


@converts("broadcast", "stretch")
def _expand(x: Tensor, *, shape: Shape) -> Tensor:
    given = (1,) * (len(shape) - x.ndim) + x.shape
    return node("Expand", x, sizes(1 if have == want else want for have, want in zip(given, shape, strict=True)))


def _neutral_line(extent: Dim, trailing: int, value: Any, dtype: dtypes.DType) -> Tensor:
    """A real tensor, no broadcast, of shape [extent, 1, ...]."""
    shape = (extent, *[1] * trailing)
    if isinstance(extent, int):
        return constant(np.full(shape, value, dtype))
    filling = np.full(1, value, stored(dtype))
    return node("ConstantOfShape", sizes(shape), value=filling, gives=TensorType(dtype, shape))


def _spread_by(op_type: str, neutral: Any) -> None:
    @converts("broadcast", "stretch")
    def spread(x: Tensor, *, shape: Shape) -> Tensor | None:
        if (x.dtype == dtypes.BOOL) != (op_type in ("And", "Or")):
            return None
        given = (1,) * (len(shape) - x.ndim) + x.shape
        for axis in reversed(range(len(shape))):
            if given[axis] != shape[axis] or (axis == 0 and x.ndim < len(shape)):
                grown = (*given[min(axis, len(shape) - x.ndim) : axis], *shape[axis:])
                line = _neutral_line(shape[axis], len(shape) - axis - 1, neutral, x.dtype)
                x = node(op_type, x, line, gives=x.type.with_shape(grown))
        return x


for _op_type, _neutral in (("Mul", 1), ("Add", -0.0), ("And", True), ("Or", False)):
    _spread_by(_op_type, _neutral)


@converts("iota")
def _range(*, size: Dim) -> Tensor:
    return node("Range", constant(0), constant(size), constant(1))


@converts("iota")
def _positions_of_ones(*, size: Dim) -> Tensor:
    return reshaped(node("NonZero", ones([size]), gives=TensorType(dtypes.INT64, (1, size))), [size])


@converts("slice")
def _slice(x: Tensor, *, starts: Shape, steps: Sequence[int], **window: Shape) -> Tensor:
    """Forwards first, then mirrored: Slice cannot tell an empty backward window from a whole one."""
    counts = window["sizes"]
    strides = [abs(step) for step in steps]
    firsts = [a if step > 0 else a + (n - 1) * step for a, n, step in zip(starts, counts, steps, strict=True)]
    if axes := touched_axes(x, tuple(firsts), counts, strides):
        begins = [firsts[axis] for axis in axes]
        ends = [firsts[axis] + counts[axis] * strides[axis] for axis in axes]
        stepping = [strides[axis] for axis in axes] if max(strides) > 1 else None
        x = node("Slice", x, starts=sizes(begins), ends=sizes(ends), axes=axes, steps=stepping)
    if backward := [axis for axis, step in enumerate(steps) if step < 0 and counts[axis] != 1]:
        each = len(backward)
        x = node("Slice", x, starts=[-1] * each, ends=[_BEFORE_THE_START] * each, axes=backward, steps=[-1] * each)
    return x


@converts("pad")
def _pad(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor:
    if 0 in x.shape:
        return full(result_type().shape, value)
    x, before, after = cropped(x, low, high)
    if all(amount == 0 for amount in (*before, *after)):
        return reshaped(x, result_type().shape)
    filling: dict[str, Any] = {"value" if target().opset < 11 else "constant_value": value}
    return node("Pad", x, pads=sizes([*before, *after]), **filling)


converts("concat")(lambda *parts, axis: node("Concat", *parts, axis=axis))
converts("dim_value")(size_value)
converts("read_dim")(size_carrier)
