"""Ops that rearrange elements."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim, Shape
from pir.ops import concatenate, constant, cumsum, full, iota, ones, pad_constant, scatter_axes, slice_axes, take
from pir.ops.movement import reshaped
from pir.types import TensorType
from pirkit.formats.onnx_export.forms import is_static, node, nodes, rewrite, row, sizes, target, wanted

_BEFORE_THE_START = -(2**31)
_MOST_COPIES = 256


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def sliced(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    """A slice along one axis."""
    starts, steps = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, step)
    return slice_axes(x, starts, replaced(x.shape, axis, count), steps)


def padded(x: Tensor, axis: int, low: Dim, high: Dim, value: Tensor | int = 0) -> Tensor:
    """Padding along one axis."""
    return pad_constant(x, replaced([0] * x.ndim, axis, low), replaced([0] * x.ndim, axis, high), value)


def _coded_shape(x: Tensor, shape: Shape) -> list[int] | None:
    """The shape with 0 for a size that x has in the same place, and -1 for at most one other dynamic size."""
    coded = [
        size if isinstance(size, int) else 0 if x.shape[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    return coded if coded.count(-1) <= 1 else None


@row("reshape")
def _reshape(x: Tensor, *, shape: Shape) -> Tensor | None:
    coded = _coded_shape(x, shape)
    # Beside a size that may be 0, the -1 would be ambiguous.
    return None if coded is None or (0 in coded and -1 in coded) else node("Reshape", x, sizes(coded))


@row("reshape")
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


@row("reshape")
def _reshape_dynamic(x: Tensor, *, shape: Shape) -> Tensor:
    return node("Reshape", x, sizes(shape), allowzero=1 if target().opset >= 14 and not is_static(shape) else None)


@rewrite("reshape")
def _reshape_unless_empty(x: Tensor, *, shape: Shape) -> Tensor | None:
    coded = _coded_shape(x, shape)
    return None if coded is None else node("Reshape", x, sizes(coded))


@rewrite("reshape")
def _flatten(x: Tensor, *, shape: Shape) -> Tensor | None:
    splits = [axis for axis in range(x.ndim + 1) if shape[:1] == (dims.product(x.shape[:axis]),)]
    return node("Flatten", x, axis=splits[0]) if len(shape) == 2 and splits else None


@rewrite("reshape")
def _reshape_by_broadcast(x: Tensor, *, shape: Shape) -> Tensor | None:
    """Leading axes of size 1 need no op."""
    added = len(shape) - x.ndim
    return full(shape, x) if added > 0 and shape == (1,) * added + x.shape else None


row("transpose")(lambda x, *, axes: node("Transpose", x, perm=axes))


@rewrite("transpose")
def _transpose_by_einsum(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    letters = string.ascii_lowercase[: x.ndim]
    return node("Einsum", x, equation=f"{letters}->{''.join(letters[axis] for axis in axes)}")


@rewrite("transpose")
def _transpose_by_gather(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    shape = wanted().shape
    offsets = [iota(shape, place) * dims.product(x.shape[axis + 1 :]) for place, axis in enumerate(axes)]
    return take(reshaped(x, [x.size]), sum(offsets[1:], offsets[0]), 0)


# A broadcast reaches its forms only when an op cannot take it implicitly, so they must give a node of the whole shape.
@row("broadcast", "stretch")
def _expand(x: Tensor, *, shape: Shape) -> Tensor:
    given = (1,) * (len(shape) - x.ndim) + x.shape
    return node("Expand", x, sizes(1 if have == want else want for have, want in zip(given, shape, strict=True)))


def _neutral_line(extent: Dim, trailing: int, value: Any, dtype: dtypes.DType) -> Tensor:
    """A real tensor, no broadcast, of shape [extent, 1, ...]."""
    shape = (extent, *[1] * trailing)
    if isinstance(extent, int):
        return constant(np.full(shape, value, dtype))
    filling = np.full(1, value, target().stored(dtype))
    return node("ConstantOfShape", sizes(shape), value=filling, gives=TensorType(dtype, shape))


def _spread_by(op_type: str, neutral: Any) -> None:
    @rewrite("broadcast", "stretch")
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


def _with_rank(x: Tensor, ndim: int) -> Tensor:
    return reshaped(x, (1,) * (ndim - x.ndim) + x.shape)


@rewrite("broadcast")
def _tile(x: Tensor, *, shape: Shape) -> Tensor:
    x = _with_rank(x, len(shape))
    return node("Tile", x, sizes(1 if have == want else want for have, want in zip(x.shape, shape, strict=True)))


@rewrite("broadcast")
def _repeat_by_concat(x: Tensor, *, shape: Shape) -> Tensor | None:
    x = _with_rank(x, len(shape))
    for axis, extent in enumerate(shape):
        if x.shape[axis] != extent:
            if not isinstance(extent, int) or not 0 < extent <= _MOST_COPIES:
                return None
            x = node("Concat", *[x] * extent, axis=axis, gives=x.type.with_shape(replaced(x.shape, axis, extent)))
    return x


@rewrite("broadcast", "stretch")
def _repeat_by_gather(x: Tensor, *, shape: Shape) -> Tensor:
    x = _with_rank(x, len(shape))
    for axis, extent in enumerate(shape):
        if x.shape[axis] != extent:
            positions = iota([extent], 0) * dims.dim_min(x.shape[axis] - 1, 1)
            x = node("Gather", x, positions, axis=axis, gives=x.type.with_shape(replaced(x.shape, axis, extent)))
    return x


@row("iota")
def _range(*, size: Dim) -> Tensor:
    return node("Range", constant(0), constant(size), constant(1))


rewrite("iota")(lambda *, size: cumsum(ones([size], dtypes.INT64), 0) - 1)


@rewrite("iota")
def _positions_of_ones(*, size: Dim) -> Tensor:
    return reshaped(node("NonZero", ones([size]), gives=TensorType(dtypes.INT64, (1, size))), [size])


def _touched(x: Tensor, starts: Shape, counts: Shape, steps: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if (starts[axis], counts[axis], steps[axis]) != (0, x.shape[axis], 1)]


@row("slice")
def _slice(x: Tensor, *, starts: Shape, steps: Sequence[int], **window: Shape) -> Tensor:
    """Forwards first, then mirrored: Slice cannot tell an empty backward window from a whole one."""
    counts = window["sizes"]
    strides = [abs(step) for step in steps]
    firsts = [a if step > 0 else a + (n - 1) * step for a, n, step in zip(starts, counts, steps, strict=True)]
    if axes := _touched(x, tuple(firsts), counts, strides):
        begins = [firsts[axis] for axis in axes]
        ends = [firsts[axis] + counts[axis] * strides[axis] for axis in axes]
        stepping = [strides[axis] for axis in axes] if max(strides) > 1 else None
        x = node("Slice", x, starts=sizes(begins), ends=sizes(ends), axes=axes, steps=stepping)
    if backward := [axis for axis, step in enumerate(steps) if step < 0 and counts[axis] != 1]:
        each = len(backward)
        x = node("Slice", x, starts=[-1] * each, ends=[_BEFORE_THE_START] * each, axes=backward, steps=[-1] * each)
    return x


@rewrite("slice")
def _slice_by_gather(x: Tensor, *, starts: Shape, sizes: Shape, steps: Sequence[int]) -> Tensor:
    for axis in _touched(x, starts, sizes, steps):
        x = take(x, iota([sizes[axis]], 0) * steps[axis] + starts[axis], axis)
    return x


@rewrite("slice")
def _slice_by_split(x: Tensor, *, starts: Shape, steps: Sequence[int], **window: Shape) -> Tensor | None:
    counts = window["sizes"]
    if any(step != 1 for step in steps) or not is_static((*starts, *x.shape, *counts)):
        return None
    for axis in _touched(x, starts, counts, steps):
        lengths = [n for n in (starts[axis], counts[axis], x.shape[axis] - starts[axis] - counts[axis]) if n]
        parts = [x.type.with_shape(replaced(x.shape, axis, n)) for n in lengths]
        x = nodes("Split", x, split=lengths, axis=axis, gives=parts)[bool(starts[axis])]
    return x


@rewrite("update_slice")
def _update_by_concat(x: Tensor, update: Tensor, *, starts: Shape, steps: Sequence[int]) -> Tensor | None:
    if any(step != 1 for step in steps):
        return None
    if not all(dims.is_nonnegative(update.shape[axis] - 1) for axis in _touched(x, starts, update.shape, steps)):
        return None  # an empty window may lie outside x
    for axis in _touched(x, starts, update.shape, steps):
        # The slab is whole along the axes that are done, and as narrow as the update along the others.
        slab = slice_axes(
            x, [0] * (axis + 1) + list(starts[axis + 1 :]), x.shape[: axis + 1] + update.shape[axis + 1 :]
        )
        end = starts[axis] + update.shape[axis]
        parts = [sliced(slab, axis, 0, starts[axis]), update, sliced(slab, axis, end, x.shape[axis] - end)]
        update = concatenate(parts, axis)
    return update


@rewrite("update_slice")
def _update_by_scatter(x: Tensor, update: Tensor, *, starts: Shape, steps: Sequence[int]) -> Tensor:
    touched = _touched(x, starts, update.shape, steps)
    if not touched:
        return update
    axes = range(touched[0], touched[-1] + 1)
    grid = [update.shape[axis] for axis in axes]
    indices = [iota(grid, place) * steps[axis] + starts[axis] for place, axis in enumerate(axes)]
    return scatter_axes(x, update, indices, axes, wrap=False)


@row("pad")
def _crop_then_pad(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    if all(map(dims.is_nonnegative, low + high)):
        return None
    starts, kept, before, after = [], [], [], []
    for a, extent, b in zip(low, x.shape, high, strict=True):
        starts.append(dims.dim_max(-a, 0))
        kept.append(dims.dim_max(extent + dims.dim_min(a, 0) + dims.dim_min(b, 0), 0))
        before.append(dims.dim_min(dims.dim_max(a, 0), a + extent + b) if a != 0 else 0)
        after.append(a + extent + b - kept[-1] - before[-1])
    x = slice_axes(x, starts, kept)
    if all(amount == 0 for amount in before + after):
        return reshaped(x, wanted().shape)
    return _pad_node(x, value, before, after) if target().has("Pad") else _bordered(x, value, before, after)


def _pad_node(x: Tensor, value: Tensor, low: Sequence[Dim], high: Sequence[Dim]) -> Tensor:
    if target().opset < 11:
        return node("Pad", x, pads=sizes([*low, *high]), value=value)
    return node("Pad", x, pads=sizes([*low, *high]), constant_value=value)


def _bordered(x: Tensor, value: Tensor, low: Sequence[Dim], high: Sequence[Dim]) -> Tensor:
    for axis, (a, b) in enumerate(zip(low, high, strict=True)):
        before, after = (full(replaced(x.shape, axis, amount), value) for amount in (a, b))
        x = concatenate([before, x, after], axis) if (a, b) != (0, 0) else x
    return x


@row("pad")
def _pad(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    if 0 in x.shape:
        return full(wanted().shape, value)
    return _pad_node(x, value, low, high) if all(map(dims.is_nonnegative, low + high)) else None


@rewrite("pad")
def _pad_by_concat(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    return _bordered(x, value, low, high) if all(map(dims.is_nonnegative, low + high)) else None


row("concat")(lambda *parts, axis: node("Concat", *parts, axis=axis))


@rewrite("concat")
def _concat_by_pad(*parts: Tensor, axis: int) -> Tensor | None:
    """Adding -0.0 changes nothing."""
    if parts[0].dtype == dtypes.BOOL:
        return None
    start, spread = 0, []
    for part in parts:
        rest = wanted().shape[axis] - start - part.shape[axis]
        spread.append(padded(part, axis, start, rest, constant(-0.0, part.dtype)))
        start += part.shape[axis]
    return sum(spread[1:], spread[0])
