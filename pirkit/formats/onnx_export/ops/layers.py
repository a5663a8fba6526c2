"""Layers that stay whole: products, convolutions, pooling, normalisations and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim, Shape
from pir.dtypes import FLOATS
from pir.ops import constant, ones, pad_constant, zeros
from pir.ops.movement import reshaped
from pir.types import as_axes, as_shape
from pirkit.formats.onnx_export.nodes import converts, node, target, whole
from pirkit.formats.onnx_export.sizes import sizes
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.registry import result_type
from prim_rules.sliding import Window


def _for_ranks(pattern: str) -> list[str]:
    return [pattern.format(rank) for rank in (1, 2, 3)]


def _channels_first(x: Tensor, data_format: str) -> bool:
    return data_format[1] == "C" and x.dtype in FLOATS


def _factor(given: Tensor | None, shape: Sequence[Dim], default: Any, x: Tensor) -> Tensor:
    return default(shape, x.dtype) if given is None else reshaped(given, shape)


@whole("Gemm", "linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return node("Gemm", x, weight, bias) if x.ndim == 2 and bias is not None and x.dtype in FLOATS else None


@whole("Gemm", "addmm")
def _addmm(input: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Tensor | None:
    if x.dtype not in FLOATS:
        return None
    if (view := y.value.op) and view.name == "transpose":
        return node(
            "Gemm",
            x,
            Tensor(view.operands[0]),
            input if beta else zeros([1], x.dtype),
            alpha=alpha,
            beta=beta,
            transB=1,
        )
    return node("Gemm", x, y, input if beta else zeros([1], x.dtype), alpha=alpha, beta=beta)


@converts("matmul")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return zeros(result_type().shape, x.dtype)
    if x.dtype.name in ("uint32", "uint64") and not is_static(x.shape[-1:]):
        signed = x.dtype.name.removeprefix("u")  # the same bits; onnxruntime fails on an empty unsigned product
        return (x.astype(signed) @ y.astype(signed)).astype(x.dtype)
    return node("MatMul", x, y)


def _conv_node(x: Tensor, weight: Tensor, bias: Tensor | None, *, padding: Any, groups: int, **steps: Any) -> Tensor:
    low, high = ([pair[side] for pair in padding] for side in (0, 1))
    if not is_static(low + high) or min(low + high) < 0:
        x, low, high = pad_constant(x, [0, 0, *low], [0, 0, *high]), [0] * len(low), [0] * len(high)
    window = weight.shape[2:] if is_static(weight.shape[2:]) else None
    return node("Conv", x, weight, bias, kernel_shape=window, pads=low + high, group=groups, **steps)


@converts("conv")
def _conv_primitive(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    return zeros(result_type().shape, x.dtype) if 0 in weight.shape else _conv_node(x, weight, None, **geometry)


@whole("Conv", *_for_ranks("conv{}d"))
def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int, layout: str
) -> Tensor | None:
    if not _channels_first(x, layout):
        return None
    window = Window.over(x.shape[2:], weight.shape[2:], stride, padding, dilation, "conv", layout)
    steps = {"strides": window.strides, "dilations": window.dilations}
    return _conv_node(x, weight, bias, padding=window.padding, groups=groups, **steps)


def _geometry(window: Window) -> dict[str, Any] | None:
    """The window as attributes, which must be static and cannot crop."""
    pads = [pair[side] for side in (0, 1) for pair in window.padding]
    if not is_static([*pads, *window.sizes]) or min(pads) < 0:
        return None
    dilations = window.dilations if max(window.dilations) > 1 else None
    return {"kernel_shape": window.sizes, "strides": window.strides, "pads": pads, "dilations": dilations}


@whole("ConvTranspose", "conv1d_transpose", "conv3d_transpose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
    output_size: Any,
    layout: str,
) -> Tensor | None:
    if not _channels_first(x, layout) or (isinstance(padding, str) and padding.upper() == "SAME"):
        return None
    window = Window.over(x.shape[2:], weight.shape[2:], stride, padding, dilation, "conv_transpose", layout)
    extra = [size - least for size, least in zip(result_type().shape[2:], window.covered(x.shape[2:]), strict=True)]
    geometry = _geometry(window)
    if not geometry or not is_static(extra) or any(a >= b for a, b in zip(extra, window.strides, strict=True)):
        return None
    return node("ConvTranspose", x, weight, bias, group=groups, output_padding=extra, **geometry)


@whole("ConvTranspose", "conv2d_transpose")
def _conv2d_transpose(*arguments: Any) -> Tensor | None:
    *leading, dilation, groups, output_size, layout = arguments
    reordered = [*leading, groups, dilation, output_size, layout]
    return _conv_transpose(*reordered)


def _pool(op_type: str, x: Tensor, geometry: Sequence[Any], ceil_mode: bool, layout: str, **more: Any) -> Tensor | None:
    size, stride, padding, dilation = geometry
    if not _channels_first(x, layout):
        return None
    window = Window.over(x.shape[2:], size, size if stride is None else stride, padding, dilation, op_type, layout)
    rounded = window.rounded_up(x.shape[2:]) if ceil_mode else window
    if rounded != window and more.get("count_include_pad"):
        return None  # runtimes disagree on whether the overhang counts
    attributes = _geometry(rounded)
    pairs = zip(rounded.padding, rounded.sizes, strict=True)
    if not attributes or any(max(pair) >= size for pair, size in pairs):  # runtimes refuse a window of padding alone
        return None
    return node(op_type, x, **attributes, **more)


@whole("MaxPool", *_for_ranks("max_pool{}d"))
def _max_pool(
    x: Tensor, size: Any, stride: Any, padding: Any, mask: bool, ceil_mode: bool, layout: str, *, dilation: Any
) -> Tensor | None:
    return None if mask else _pool("MaxPool", x, (size, stride, padding, dilation), ceil_mode, layout)


@whole("AveragePool", "avg_pool2d", "avg_pool3d")
def _average_pool(
    x: Tensor,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool,
    divisor: Any,
    layout: str,
    *,
    dilation: Any,
) -> Tensor | None:
    if divisor is not None:
        return None
    geometry = size, stride, padding, dilation
    return _pool("AveragePool", x, geometry, ceil_mode, layout, count_include_pad=int(not exclusive))


@whole("AveragePool", "avg_pool1d")
def _average_pool1d(
    x: Tensor, size: Any, stride: Any, padding: Any, exclusive: bool, ceil_mode: bool, layout: str, *, dilation: Any
) -> Tensor | None:
    return _average_pool(x, size, stride, padding, ceil_mode, exclusive, None, layout, dilation=dilation)


@whole("LpPool", *_for_ranks("lp_pool{}d"))
def _lp_pool(
    x: Tensor, p: float, size: Any, stride: Any, padding: Any, ceil_mode: bool, layout: str, *, dilation: Any
) -> Tensor | None:
    """LpPool takes magnitudes, which makes no difference only for an even power."""
    return _pool("LpPool", x, (size, stride, padding, dilation), ceil_mode, layout, p=p) if p % 2 == 0 else None


def _global_pool(op_type: str, x: Tensor, layout: str) -> Tensor | None:
    return node(op_type, x) if _channels_first(x, layout) and set(result_type().shape[2:]) == {1} else None


whole("GlobalAveragePool", *_for_ranks("adaptive_avg_pool{}d"))(
    lambda x, size, layout: _global_pool("GlobalAveragePool", x, layout)
)
whole("GlobalMaxPool", *_for_ranks("adaptive_max_pool{}d"))(
    lambda x, size, mask, layout: None if mask else _global_pool("GlobalMaxPool", x, layout)
)


def _normalised_shape(x: Tensor, normalized_shape: Any, op_type: str) -> Shape | None:
    """None if it may be empty, on which onnxruntime's op fails, unless the user asks for that op."""
    shape = x.shape[-len(as_shape(normalized_shape)) :]
    return shape if is_static(shape) or target().names(op_type) else None


@whole("LayerNormalization", "layer_norm")
def _layer_norm(x: Tensor, normalized_shape: Any, weight: Any, bias: Any, epsilon: float) -> Tensor | None:
    if (shape := _normalised_shape(x, normalized_shape, "LayerNormalization")) is None:
        return None
    factors = _factor(weight, shape, ones, x), None if bias is None else reshaped(bias, shape)
    return node("LayerNormalization", x, *factors, axis=-len(shape), epsilon=epsilon)


@whole("RMSNormalization", "rms_norm")
def _rms_norm(x: Tensor, normalized_shape: Any, weight: Tensor | None, epsilon: float) -> Tensor | None:
    if (shape := _normalised_shape(x, normalized_shape, "RMSNormalization")) is None:
        return None
    return node("RMSNormalization", x, _factor(weight, shape, ones, x), axis=-len(shape), epsilon=epsilon)


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return _factor(weight, x.shape[1:2], ones, x), _factor(bias, x.shape[1:2], zeros, x)


@whole("GroupNormalization", "group_norm")
def _group_norm(x: Tensor, groups: int, epsilon: float, weight: Any, bias: Any, layout: str) -> Tensor | None:
    if not _channels_first(x, layout):
        return None
    return node("GroupNormalization", x, *_per_channel(x, weight, bias), num_groups=groups, epsilon=epsilon)


@whole("InstanceNormalization", "instance_norm")
def _instance_norm(
    x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, own_statistics: bool, _: Any, epsilon: float, layout: str
) -> Tensor | None:
    if not own_statistics or not _channels_first(x, layout):
        return None
    return node("InstanceNormalization", x, *_per_channel(x, weight, bias), epsilon=epsilon)


@whole("BatchNormalization", "batch_norm")
def _batch_norm(
    x: Tensor,
    mean: Any,
    var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    epsilon: float,
    layout: str,
    use_global_stats: bool | None,
) -> Tensor | None:
    if (training if use_global_stats is None else not use_global_stats) or not _channels_first(x, layout):
        return None
    return node("BatchNormalization", x, *_per_channel(x, weight, bias), mean, var, epsilon=epsilon)


@whole("LRN", "local_response_norm")
def _lrn(x: Tensor, size: int, alpha: float, beta: float, k: float, layout: str) -> Tensor | None:
    fits = _channels_first(x, layout) and x.ndim == 4 and size % 2 and alpha > 0 and beta > 0
    return node("LRN", x, size=size, alpha=alpha, beta=beta, bias=k) if fits else None


_COORDINATES = {
    "half_pixel": 11,
    "pytorch_half_pixel": 11,
    "align_corners": 11,
    "asymmetric": 11,
    "half_pixel_symmetric": 19,
}
"""The first opset that has each."""


@whole("Resize", "resample")
def _resize(
    x: Tensor, axes: Any, _: Any, scales: Any, mode: str, coordinates: str, *, rounding: str, **options: Any
) -> Tensor | None:
    axes, shape = as_axes(axes, x.ndim), result_type().shape
    changed = [axis for axis in axes if x.shape[axis] != shape[axis]]
    # Runtimes interpolate only the last axes of an image or a volume.
    is_usual = mode == "nearest" or (x.ndim in ((4, 5) if mode == "linear" else (4,)) and min(changed, default=2) >= 2)
    has_coordinates = coordinates in _COORDINATES and target().opset >= _COORDINATES[coordinates]
    if not has_coordinates or not is_usual or options["antialias"] or x.dtype not in FLOATS:
        return None
    factors = [1.0 if scales is None or axis not in axes else scales[axes.index(axis)] for axis in range(x.ndim)]
    if scales is not None and not all(map(_scales_exactly, x.shape, factors, shape)):
        return None  # the scales place the samples, and rounding would give other sizes or positions
    if mode == "nearest" and not all(_is_multiple(x.shape[axis], shape[axis], coordinates) for axis in changed):
        return None  # a runtime's rounding errors would pick other pixels
    empty = constant(np.zeros(0, np.float32)) if target().opset < 13 else None
    extent = (empty, sizes(shape)) if scales is None else (constant(factors, dtypes.FLOAT32),)
    return node(
        "Resize",
        x,
        empty,
        *extent,
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
        cubic_coeff_a=options["cubic_coefficient"],
        exclude_outside=int(options["exclude_outside"] and mode == "cubic"),
    )


def _scales_exactly(size: Dim, factor: float, resized: Dim) -> bool:
    top, bottom = float(factor).as_integer_ratio()
    return size * top == resized * bottom


def _is_multiple(size: Dim, resized: Dim, coordinates: str) -> bool:
    ratios = (dims.long_divide(a, b) for a, b in ((resized, size), (size, resized)))
    return coordinates != "align_corners" and any(rest == 0 and isinstance(times, int) for times, rest in ratios)


@whole("GridSample", "grid_sample")
def _grid_sample(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor | None:
    if x.ndim != 4 or mode == "bicubic":
        return None
    mode = mode.removeprefix("bi") if target().opset >= 20 else mode
    return node("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=int(align_corners))


def _blocks(name: str, op_type: str, mode: str | None = None) -> None:
    @whole(op_type, name)
    def form(x: Tensor, block: int, layout: str) -> Tensor | None:
        fits = x.ndim == 4 and _channels_first(x, layout)
        return node(op_type, x, blocksize=block, mode=mode) if fits else None


_blocks("depth_to_space", "DepthToSpace")
_blocks("pixel_shuffle", "DepthToSpace", "CRD")
_blocks("space_to_depth", "SpaceToDepth")
