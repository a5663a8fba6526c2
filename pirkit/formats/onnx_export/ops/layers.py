"""Layers that stay whole: products, convolutions, pooling, normalisations and resizing."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import FLOATS
from pir.ops import constant, ones, pad_constant, zeros
from pir.ops.movement import reshaped, transposed
from pir.types import as_axes, as_shape
from pirkit.formats.exporting.sizes import sizes
from pirkit.formats.onnx_export.nodes import converts, node, target, whole
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.registry import replaced_op, result_type
from prim_rules.sliding import Window


def _for_ranks(pattern: str) -> list[str]:
    return [pattern.format(rank) for rank in (1, 2, 3)]


def _channels_first(x: Tensor, data_format: str) -> bool:
    return data_format[1] == "C" and x.dtype in FLOATS


def _factor(given: Tensor | None, shape: Sequence[Dim], default: Any, x: Tensor) -> Tensor:
    return default(shape, x.dtype) if given is None else reshaped(given, shape)


def _gemm(flips: bool, input: Tensor, x: Tensor, y: Tensor, beta: Any = None, alpha: Any = None) -> Tensor | None:
    """`flips` transposes y, for a target that takes only the other transB."""
    if x.dtype not in FLOATS:
        return None
    view = y.value.op
    y, is_transposed = (Tensor(view.operands[0]), True) if view and view.name == "transpose" else (y, False)
    y, input = transposed(y, [1, 0]) if flips else y, zeros([1], x.dtype) if beta == 0 else input
    return node("Gemm", x, y, input, alpha=alpha, beta=beta, transB=1 if is_transposed != flips else None)


def _linear(flips: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return _gemm(flips, bias, x, weight) if x.ndim == 2 and bias is not None else None


for _flips in (False, True):
    whole("Gemm", "addmm")(functools.partial(_gemm, _flips))
    whole("Gemm", "linear")(functools.partial(_linear, _flips))


@converts("matmul")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return zeros(result_type().shape, x.dtype)
    if x.dtype.name in ("uint32", "uint64") and not is_static(x.shape[-1:]):
        signed = x.dtype.name.removeprefix("u")  # the same bits; onnxruntime fails on an empty unsigned product
        return (x.astype(signed) @ y.astype(signed)).astype(x.dtype)
    return node("MatMul", x, y)


@whole("MatMulInteger", "integer_matmul")
def _integer_matmul(x: Tensor, y: Tensor, x_zero: Tensor | None, y_zero: Tensor | None) -> Tensor | None:
    is_usual = (x_zero is None or x_zero.shape in ((), (1,))) and (y_zero is None or y_zero.size == 1 or y.ndim == 2)
    return node("MatMulInteger", x, y, x_zero, y_zero) if is_usual and (y_zero is None or y_zero.ndim < 2) else None


def _conv_node(x: Tensor, weight: Tensor, bias: Tensor | None, *, padding: Any, groups: int, **steps: Any) -> Tensor:
    low, high = ([pair[side] for pair in padding] for side in (0, 1))
    if not is_static(low + high) or min(low + high) < 0:
        x, low, high = pad_constant(x, [0, 0, *low], [0, 0, *high]), [0] * len(low), [0] * len(high)
    window = weight.shape[2:] if is_static(weight.shape[2:]) else None
    return node("Conv", x, weight, bias, kernel_shape=window, pads=low + high, group=groups, **steps)


@converts("conv")
def _conv_primitive(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    return zeros(result_type().shape, x.dtype) if 0 in weight.shape else _conv_node(x, weight, None, **geometry)


def _window(x: Tensor, extents: Any, given: Mapping[str, Any]) -> Window:
    stride = extents if given["stride"] is None else given["stride"]
    name = replaced_op().name
    return Window.over(x.shape[2:], extents, stride, given["padding"], given["dilation"], name, given["data_format"])


@whole("Conv", *_for_ranks("conv{}d"), by_name=True)
def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **given: Any) -> Tensor | None:
    if not _channels_first(x, given["data_format"]):
        return None
    window = _window(x, weight.shape[2:], given)
    steps = {"strides": window.strides, "dilations": window.dilations}
    return _conv_node(x, weight, bias, padding=window.padding, groups=groups, **steps)


def _geometry(window: Window) -> dict[str, Any] | None:
    """The window as attributes, which must be static and cannot crop."""
    pads = [pair[side] for side in (0, 1) for pair in window.padding]
    if not is_static([*pads, *window.sizes]) or min(pads) < 0:
        return None
    dilations = window.dilations if max(window.dilations) > 1 else None
    return {"kernel_shape": window.sizes, "strides": window.strides, "pads": pads, "dilations": dilations}


@whole("ConvTranspose", *_for_ranks("conv{}d_transpose"), by_name=True)
def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **given: Any) -> Tensor | None:
    if not _channels_first(x, given["data_format"]) or str(given["padding"]).upper() == "SAME":
        return None
    window = _window(x, weight.shape[2:], given)
    extra = [size - least for size, least in zip(result_type().shape[2:], window.covered(x.shape[2:]), strict=True)]
    geometry = _geometry(window)
    if not geometry or not is_static(extra) or any(a >= b for a, b in zip(extra, window.strides, strict=True)):
        return None
    return node("ConvTranspose", x, weight, bias, group=groups, output_padding=extra, **geometry)


@whole("MaxPool", *_for_ranks("max_pool{}d"), by_name=True, shared=True)
@whole("AveragePool", *_for_ranks("avg_pool{}d"), by_name=True, shared=True)
@whole("LpPool", *_for_ranks("lp_pool{}d"), by_name=True, shared=True)
def _pool(op_type: str, x: Tensor, exclusive: bool = True, norm_type: Any = None, **given: Any) -> Tensor | None:
    if not _channels_first(x, given["data_format"]) or given.get("return_mask") or given.get("divisor_override"):
        return None
    if op_type == "LpPool" and norm_type % 2 != 0:
        return None  # it takes magnitudes, which makes no difference only for an even power
    window = _window(x, given["kernel_size"], given)
    rounded = window.rounded_up(x.shape[2:]) if given["ceil_mode"] else window
    if rounded != window and not exclusive:
        return None  # runtimes disagree on whether the overhang counts
    attributes = _geometry(rounded)
    pairs = zip(rounded.padding, rounded.sizes, strict=True)
    if not attributes or any(max(pair) >= size for pair, size in pairs):  # runtimes refuse a window of padding alone
        return None
    return node(op_type, x, **attributes, count_include_pad=None if exclusive else 1, p=norm_type)


@whole("GlobalAveragePool", *_for_ranks("adaptive_avg_pool{}d"), by_name=True, shared=True)
@whole("GlobalMaxPool", *_for_ranks("adaptive_max_pool{}d"), by_name=True, shared=True)
def _global_pool(op_type: str, x: Tensor, data_format: str, return_mask: bool = False, **_: Any) -> Tensor | None:
    fits = _channels_first(x, data_format) and not return_mask and set(result_type().shape[2:]) == {1}
    return node(op_type, x) if fits else None


@whole("LayerNormalization", "layer_norm", by_name=True, shared=True)
@whole("RMSNormalization", "rms_norm", by_name=True, shared=True)
def _trailing_norm(op_type: str, x: Tensor, weight: Any, bias: Any = None, **given: Any) -> Tensor | None:
    shape = x.shape[-len(as_shape(given["normalized_shape"])) :]
    if not is_static(shape) and not target().names(op_type):
        return None  # it may be empty, on which onnxruntime's op fails
    factors = _factor(weight, shape, ones, x), None if bias is None else reshaped(bias, shape)
    return node(op_type, x, *factors, axis=-len(shape), epsilon=given["epsilon"])


def _channel_norm(op_type: str, x: Tensor, given: Mapping[str, Any], *statistics: Tensor, **more: Any) -> Tensor | None:
    if not _channels_first(x, given["data_format"]):
        return None
    factors = _factor(given["weight"], x.shape[1:2], ones, x), _factor(given["bias"], x.shape[1:2], zeros, x)
    return node(op_type, x, *factors, *statistics, **more)


@whole("GroupNormalization", "group_norm", by_name=True)
def _group_norm(x: Tensor, num_groups: int, epsilon: float, **given: Any) -> Tensor | None:
    return _channel_norm("GroupNormalization", x, given, num_groups=num_groups, epsilon=epsilon)


@whole("InstanceNormalization", "instance_norm", by_name=True)
def _instance_norm(x: Tensor, use_input_stats: bool, eps: float, **given: Any) -> Tensor | None:
    return _channel_norm("InstanceNormalization", x, given, epsilon=eps) if use_input_stats else None


@whole("BatchNormalization", "batch_norm", by_name=True)
def _batch_norm(x: Tensor, training: bool, use_global_stats: bool | None, epsilon: float, **given: Any) -> Any:
    if training if use_global_stats is None else not use_global_stats:
        return None
    return _channel_norm("BatchNormalization", x, given, given["running_mean"], given["running_var"], epsilon=epsilon)


@whole("LRN", "local_response_norm")
def _lrn(x: Tensor, size: int, alpha: float, beta: float, k: float, layout: str) -> Tensor | None:
    fits = _channels_first(x, layout) and x.ndim == 4 and size % 2 and alpha > 0 and beta > 0
    return node("LRN", x, size=size, alpha=alpha, beta=beta, bias=k) if fits else None


_COORDINATES = dict.fromkeys(("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"), 11)
_COORDINATES["half_pixel_symmetric"] = 19  # the first opset that has it


@whole("Resize", "resample")
def _resize(
    x: Tensor, axes: Any, _: Any, scales: Any, mode: str, coordinates: str, *, rounding: str, **options: Any
) -> Tensor | None:
    axes, shape = as_axes(axes, x.ndim), result_type().shape
    changed = [axis for axis in axes if x.shape[axis] != shape[axis]]
    # Runtimes interpolate only the last axes of an image or a volume.
    is_usual = mode == "nearest" or (x.ndim in ((4, 5) if mode == "linear" else (4,)) and min(changed, default=2) >= 2)
    has_coordinates = coordinates in _COORDINATES and target().opset >= _COORDINATES[coordinates]
    if not (has_coordinates and is_usual and x.dtype in FLOATS) or options["antialias"] or replaced_op().operands[1:]:
        return None
    factors = [1.0 if scales is None or axis not in axes else scales[axes.index(axis)] for axis in range(x.ndim)]
    if scales is not None and not all(map(_scales_exactly, x.shape, factors, shape)):
        return None  # the scales place the samples, and rounding would give other sizes or positions
    if mode == "nearest" and not all(_is_multiple(x.shape[axis], shape[axis], coordinates) for axis in changed):
        return None  # a runtime's rounding errors would pick other pixels
    empty = constant(np.zeros(0, np.float32)) if target().opset < 13 else None
    extent = (empty, sizes(shape)) if scales is None else (constant(factors, dtypes.FLOAT32),)
    placing: dict[str, Any] = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    placing["exclude_outside"] = options["exclude_outside"] and mode == "cubic"
    return node("Resize", x, empty, *extent, mode=mode, cubic_coeff_a=options["cubic_coefficient"], **placing)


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


@whole("DepthToSpace", "depth_to_space", "pixel_shuffle", shared=True)
@whole("SpaceToDepth", "space_to_depth", shared=True)
def _blocks(op_type: str, x: Tensor, block: int, layout: str) -> Tensor | None:
    mode = "CRD" if replaced_op().name == "pixel_shuffle" else None
    return node(op_type, x, blocksize=block, mode=mode) if x.ndim == 4 and _channels_first(x, layout) else None
