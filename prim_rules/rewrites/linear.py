"""matmul and conv."""

from __future__ import annotations

import functools
import operator
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.ops import concatenate, conv, expand_dims, moveaxis, pad_constant, slice_axes, zeros
from pir.ops.linear import conv_filters, conv_patches
from pir.ops.movement import reshaped, transposed
from pir.tensor import emit
from prim_rules.convolution import conv2d, conv2d_transpose
from prim_rules.einsum import einsum
from prim_rules.linear_algebra import addmm
from prim_rules.pooling import avg_pool2d, max_pool2d
from prim_rules.rewrites.axes import is_static, padded, replaced, sliced, with_rank
from prim_rules.rewrites.registry import adapter, before_broadcast, result_type, rewrite, splat_value
from prim_rules.sliding import Window

_MOST_PARTS = 256


def _as_matrix(x: Tensor) -> Tensor:
    return reshaped(x, [dims.product(x.shape[:-1]), x.shape[-1]])


@rewrite("matmul", needs=["addmm"], label="addmm")
def _matmul_by_addmm(x: Tensor, y: Tensor) -> Tensor | None:
    return None if y.ndim > 2 else reshaped(addmm(zeros([1], x.dtype), _as_matrix(x), y), result_type().shape)


@rewrite("matmul", needs=["einsum"], label="einsum")
def _matmul_by_einsum(x: Tensor, y: Tensor) -> Tensor | None:
    batch = "abcdefgh"[: x.ndim - 2]
    return einsum(f"{batch}mk,{batch * (y.ndim > 2)}kn->{batch}mn", x, y) if len(batch) == x.ndim - 2 else None


@rewrite("matmul", needs=["conv"], label="a 1x1 conv")
def _matmul_by_conv(x: Tensor, y: Tensor) -> Tensor | None:
    if y.ndim > 2:
        return None
    pixels, filters = expand_dims(_as_matrix(x), (2, 3)), expand_dims(transposed(y, [1, 0]), (2, 3))
    return reshaped(conv(pixels, filters, (1, 1), [(0, 0)] * 2, (1, 1)), result_type().shape)


def _unshifted(x: Tensor, axis: int) -> tuple[Tensor, Tensor] | None:
    """For x = a - b, where b is not one constant but is the same all along `axis`: a, and b."""
    op = x.value.op
    if op is None or op.name != "sub" or splat_value(Tensor(op.operands[1])) is not None:
        return None
    shift = with_rank(before_broadcast(Tensor(op.operands[1])), x.ndim)
    return (Tensor(op.operands[0]), shift) if shift.shape[axis] == 1 else None


@rewrite("matmul", label="for integers less a zero point, their own product less a correction")
def _matmul_before_shifting(x: Tensor, y: Tensor) -> Tensor | None:
    def total(z: Tensor, axis: int) -> Tensor:
        return expand_dims(emit("reduce_sum", z, axes=(z.ndim + axis,)), axis)

    if x.dtype not in dtypes.INTEGERS:
        return None
    if left := _unshifted(x, -1):
        return left[0] @ y - left[1] * total(y, -2)
    return x @ right[0] - total(x, -1) * right[1] if (right := _unshifted(y, -2)) else None


@rewrite("matmul", label="mul and reduce_sum")
def _matmul_by_sum(x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype in dtypes.HALVES:
        return None
    return emit("reduce_sum", expand_dims(x, -1) * expand_dims(y, -3), axes=(x.ndim - 1,))


@rewrite("conv", label="unfold and matmul")
def _conv_by_matmul(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    patches = conv_patches(x, weight.shape[2:], **geometry)
    return reshaped(conv_filters(weight, geometry["groups"]) @ patches, result_type().shape)


@adapter("conv", label="1-D as 2-D")
def _conv1d_as_conv2d(x: Tensor, weight: Tensor, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Any:
    if x.ndim != 3:
        return None
    image = conv(expand_dims(x, 2), expand_dims(weight, 2), (1, *strides), [(0, 0), *padding], (1, *dilations), groups)
    return reshaped(image, result_type().shape)


def _as_image(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, layout: str) -> tuple[Tensor, Window]:
    """A signal as an image of one row, and the window over that."""
    row = Window.over(x.shape[2:], size, stride, padding, dilation, "a window", layout)
    return expand_dims(x, 2), Window((1, *row.sizes), (1, *row.strides), (1, *row.dilations), ((0, 0), *row.padding))


@adapter("conv1d", needs=["conv2d"], label="conv2d")
def _layer_as_conv2d(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int, layout: str
) -> Tensor | None:
    """As the composite, which keeps the bias in the op."""
    if layout != "NCL":
        return None
    image, window = _as_image(x, weight.shape[2:], stride, padding, dilation, layout)
    y = conv2d(image, expand_dims(weight, 2), bias, window.strides, window.padding, window.dilations, groups)
    return reshaped(y, result_type().shape)


@adapter("conv1d_transpose", needs=["conv2d_transpose"], label="conv2d_transpose")
def _as_conv2d_transpose(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, _: Any, groups: int, dilation: Any, *others: Any
) -> Tensor | None:
    if others[-1] != "NCL" or str(padding).upper() == "SAME":
        return None
    image, window = _as_image(x, weight.shape[2:], stride, padding, dilation, "NCL")
    filters, size = expand_dims(weight, 2), (1, result_type().shape[2])
    y = conv2d_transpose(image, filters, bias, window.strides, window.padding, 0, window.dilations, groups, size)
    return reshaped(y, result_type().shape)


@adapter("max_pool1d", needs=["max_pool2d"], label="max_pool2d")
def _as_max_pool2d(
    x: Tensor, size: Any, stride: Any, padding: Any, mask: bool, ceil_mode: bool, layout: str, *, dilation: Any
) -> Tensor | None:
    if layout != "NCL" or mask:
        return None
    image, window = _as_image(x, size, size if stride is None else stride, padding, dilation, layout)
    y = max_pool2d(image, window.sizes, window.strides, window.padding, False, ceil_mode, dilation=window.dilations)
    return reshaped(y, result_type().shape)


@adapter("avg_pool1d", needs=["avg_pool2d"], label="avg_pool2d")
def _as_avg_pool2d(
    x: Tensor, size: Any, stride: Any, padding: Any, exclusive: bool, ceil_mode: bool, layout: str, *, dilation: Any
) -> Tensor | None:
    if layout != "NCL":
        return None
    image, window = _as_image(x, size, size if stride is None else stride, padding, dilation, layout)
    y = avg_pool2d(image, window.sizes, window.strides, window.padding, ceil_mode, exclusive, dilation=window.dilations)
    return reshaped(y, result_type().shape)


def adaptive_as_pool2d(pool: Any, x: Tensor, _: Any, *others: Any) -> Tensor | None:
    """Bins that divide their axes are windows."""
    *mask, layout = others
    if layout != "NCHW" or any(mask) or not is_static(x.shape[2:]) or not is_static(counts := result_type().shape[2:]):
        return None
    if 0 in counts or any(size % count for size, count in zip(x.shape[2:], counts, strict=True)):
        return None
    pooled: Tensor = pool(x, [size // count for size, count in zip(x.shape[2:], counts, strict=True)])
    return pooled


for _name, _pool in (("avg_pool2d", avg_pool2d), ("max_pool2d", max_pool2d)):
    rewrite(f"adaptive_{_name}", needs=[_name], label=f"{_name}, for equal bins")(
        functools.partial(adaptive_as_pool2d, _pool)
    )


@adapter("conv", label="3-D as a sum of 2-D")
def _conv3d_as_conv2d(x: Tensor, weight: Tensor, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Any:
    """A sum over the kernel's depth, with the depth of the result in the batch."""
    if x.ndim < 5 or not is_static(weight.shape[2:3]):
        return None
    batch, outputs, depth, *space = result_type().shape
    x, terms = padded(x, 2, *padding[0]), []
    for tap in range(weight.shape[2]):
        planes = moveaxis(sliced(x, 2, tap * dilations[0], depth, strides[0]), 2, 1)
        filters = reshaped(sliced(weight, 2, tap, 1), weight.shape[:2] + weight.shape[3:])
        images = reshaped(planes, [batch * depth, *planes.shape[2:]])
        terms.append(conv(images, filters, strides[1:], padding[1:], dilations[1:], groups))
    return moveaxis(reshaped(functools.reduce(operator.add, terms), [batch, depth, outputs, *space]), 1, 2)


@adapter("conv", label="a conv for each group")
def _conv_for_each_group(x: Tensor, weight: Tensor, *, groups: int, **geometry: Any) -> Tensor | None:
    if not 1 < groups <= _MOST_PARTS:
        return None
    inputs, outputs = weight.shape[1], weight.shape[0] // groups
    parts = (
        conv(sliced(x, 1, group * inputs, inputs), sliced(weight, 0, group * outputs, outputs), **geometry)
        for group in range(groups)
    )
    return concatenate(list(parts), 1)


@adapter("conv", label="shifted products, if depthwise")
def _depthwise_by_products(
    x: Tensor, weight: Tensor, *, strides: Any, padding: Any, dilations: Any, groups: int
) -> Any:
    """A sum of shifted slices, each times one weight for each channel."""
    window = weight.shape[2:]
    if groups == 1 or weight.shape[:2] != (groups, 1) or not is_static(window) or x.dtype in dtypes.HALVES:
        return None
    if dims.product(window) > _MOST_PARTS:
        return None
    x, shape, terms = _with_padding(x, padding), result_type().shape, []
    for tap in _taps(window):
        starts = [0, 0, *(place * dilation for place, dilation in zip(tap, dilations, strict=True))]
        factor = slice_axes(weight, [0, 0, *tap], [groups, *[1] * (x.ndim - 1)])
        terms.append(slice_axes(x, starts, shape, [1, 1, *strides]) * reshaped(factor, factor.shape[:-1]))
    return functools.reduce(operator.add, terms)


def _taps(window: Any) -> list[tuple[int, ...]]:
    return [(first, *rest) for first in range(window[0]) for rest in _taps(window[1:])] if window else [()]


def _with_padding(x: Tensor, padding: Any) -> Tensor:
    return pad_constant(x, [0, 0, *(low for low, _ in padding)], [0, 0, *(high for _, high in padding)])


@adapter("conv", label="a pad before")
def _conv_after_padding(x: Tensor, weight: Tensor, *, padding: Any, **geometry: Any) -> Tensor | None:
    none = ((0, 0),) * len(padding)
    return None if padding == none else conv(_with_padding(x, padding), weight, padding=none, **geometry)


@adapter("conv", label="a strided slice afterwards")
def _conv_then_stride(x: Tensor, weight: Tensor, *, strides: Any, **geometry: Any) -> Tensor | None:
    if max(strides) == 1:
        return None
    dense = conv(x, weight, (1,) * len(strides), **geometry)
    return slice_axes(dense, [0] * x.ndim, result_type().shape, [1, 1, *strides])


@adapter("conv", label="a conv of the phases of a dilation")
def _dilated_by_phases(x: Tensor, weight: Tensor, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Any:
    """The pixels that a dilated kernel meets together form an image of their own, which joins the batch."""
    place = next((place for place, dilation in enumerate(dilations) if dilation > 1), None)
    if place is None or strides[place] != 1:
        return None
    axis, step, (low, high) = place + 2, dilations[place], padding[place]
    count: Dim = dims.ceil_divide(low + x.shape[axis] + high, step)
    x = padded(x, axis, low, count * step - low - x.shape[axis])
    phases = moveaxis(reshaped(x, [*x.shape[:axis], count, step, *x.shape[axis + 1 :]]), axis + 1, 0)
    images = reshaped(phases, [step * x.shape[0], *phases.shape[2:]])
    y = conv(images, weight, strides, replaced(padding, place, (0, 0)), replaced(dilations, place, 1), groups)
    woven = moveaxis(reshaped(y, [step, x.shape[0], *y.shape[1:]]), 0, axis + 1)
    shape = result_type().shape
    return sliced(reshaped(woven, replaced(shape, axis, y.shape[axis] * step)), axis, 0, shape[axis])


def _conv_in_pieces(longest: int, x: Tensor, weight: Tensor, **geometry: Any) -> Tensor | None:
    """A sum of convs whose kernels are at most `longest` along the first axis that is longer, or dilated."""
    strides, padding, dilations, groups = (geometry[name] for name in ("strides", "padding", "dilations", "groups"))
    window = weight.shape[2:]
    if not is_static(window) or dims.product(window) > _MOST_PARTS or x.dtype in dtypes.HALVES:
        return None
    place = next((place for place, length in enumerate(window) if length > longest), None)
    if place is None:
        return None
    axis, terms, start = place + 2, [], 0
    x, reach = padded(x, axis, *padding[place]), (result_type().shape[axis] - 1) * strides[place] + 1
    while start < window[place]:
        length = longest if start + longest <= window[place] else 1
        part = sliced(x, axis, start * dilations[place], reach + (length - 1) * dilations[place])
        spacing = dilations if length > 1 else replaced(dilations, place, 1)
        terms.append(
            conv(part, sliced(weight, axis, start, length), strides, replaced(padding, place, (0, 0)), spacing, groups)
        )
        start += length
    return functools.reduce(operator.add, terms)


for _longest in (3, 1):
    adapter("conv", label=f"a sum of kernels of {_longest}")(functools.partial(_conv_in_pieces, _longest))
