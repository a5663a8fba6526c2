"""Products, convs and pools. TOSA's have their channels last, so each stands between two transposes at first."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from passes.legalize.frozen import called_with
from passes.legalize.quantized import largest_sums
from pir import Tensor, dtypes
from pir.dtypes import FLOATS
from pir.ops import moveaxis, pad_constant, zeros
from pir.ops.movement import reshaped, transposed
from pir.types import TensorType
from pirkit.formats.mlir.attributes import i64s
from pirkit.formats.mlir.tosa.integers import magnitude
from pirkit.formats.mlir.tosa.limits import MAX_KERNEL, MAX_RANK
from pirkit.formats.mlir.tosa.ops import (
    KEEPS_NAN,
    accumulator,
    arguments,
    constant_value,
    converts,
    number,
    sizes,
    tosa,
    unfit,
)
from pirkit.formats.mlir.tosa.quantized import Centred, centred
from prim_rules.layouts import channels_first, in_format
from prim_rules.pooling import avg_pool2d, max_pool2d
from prim_rules.rewrites.linear import adaptive_as_pool2d
from prim_rules.rewrites.registry import replaced_op, result_type
from prim_rules.sliding import Window

CHANNELS_LAST = frozenset(
    f"tosa.{name}"
    for name in ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d", "avg_pool2d", "max_pool2d", "resize")
)


def _fits_accumulator(filters: Centred, axis: int, bias: Tensor | None) -> bool:
    """`axis` is that of the outputs. A filter that is nearly 0 has a tiny scale, and so may have a huge bias."""
    weight = filters.numbers
    if weight.dtype in FLOATS:
        return True
    added: Any = 0
    if bias is not None:
        added = magnitude(bias.value) if (numbers := constant_value(bias)) is None else np.abs(numbers.astype(np.int64))
    return bool((largest_sums(weight, constant_value(weight), filters.zero_point, axis) + added < 2**31).all())


@converts("matmul")
def _matmul(x: Tensor, y: Tensor) -> Tensor | None:
    wanted = result_type()
    if x.shape[-1] == 0:
        return zeros(wanted.shape, x.dtype)
    a, b = centred(x), centred(y)
    if a is None or b is None or (x.dtype not in FLOATS and int(x.shape[-1]) * 255 * 255 >= 2**31):
        return None
    zero_points = [number(each.zero_point, each.numbers.dtype) for each in (a, b)]
    sums = dtypes.FLOAT32 if x.dtype == dtypes.FLOAT16 else x.dtype
    return tosa("matmul", a.numbers, b.numbers, *zero_points, gives=TensorType(sums, wanted.shape)).astype(x.dtype)


def _window(x: Tensor, extents: Any, given: dict[str, Any]) -> Window:
    stride = extents if given["stride"] is None else given["stride"]
    name = replaced_op().name
    return Window.over(x.shape[2:], extents, stride, given["padding"], given["dilation"], name, given["data_format"])


def _trimmed(x: Tensor, window: Window) -> tuple[Tensor, list[int]]:
    """x without what no window reaches, and the padding that is left. TOSA's last window has to end at the edge."""
    reached = window.covered(window.counts(x.shape[2:]))
    amounts = [
        (int(low), int(high + used - size))
        for (low, high), used, size in zip(window.padding, reached, x.shape[2:], strict=True)
    ]
    crops = ([0, 0, *(min(pair[side], 0) for pair in amounts)] for side in (0, 1))
    return pad_constant(x, *crops), [max(amount, 0) for pair in amounts for amount in pair]


def _channels_last(name: str, x: Tensor, *others: Tensor, gives: TensorType, **attributes: Any) -> Tensor:
    """The op on x[batch, channels, *space], with a result that is in that order too."""
    last = gives.with_shape((gives.shape[0], *gives.shape[2:], gives.shape[1]))
    return moveaxis(tosa(name, moveaxis(x, 1, -1), *others, gives=last, **attributes), -1, 1)


def _weighted(
    name: str, x: Tensor, filters: Tensor, bias: Tensor | None, zero_points: Sequence[int], **rest: Any
) -> Tensor:
    dtype = rest["gives"].dtype
    constants = [number(each, x.dtype) for each in zero_points]
    bias = zeros([1], dtype) if bias is None else bias
    return _channels_last(name, x, filters, bias, *constants, acc_type=accumulator(dtype), **rest)


def _is_finite(weight: Tensor) -> bool:
    numbers = constant_value(weight)
    return numbers is not None and bool(np.isfinite([numbers.min(), numbers.max()]).all())


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor | None:
    rank, outputs, (image, filters) = x.ndim - 2, weight.shape[0], map(centred, (x, weight))
    if image is None or filters is None or not _fits_accumulator(filters, 0, bias):
        return None
    gives = x.type.with_shape((x.shape[0], outputs, *window.counts(x.shape[2:])))
    is_depthwise = rank == 2 and 1 < groups == x.shape[1]
    if rank not in (2, 3) or (groups > 1 and not is_depthwise):
        return unfit("conv", "has 2 or 3 spatial axes, and no groups unless it is depthwise", gives)
    if max(size * dilation for size, dilation in zip(window.sizes, window.dilations, strict=True)) > MAX_KERNEL:
        return unfit("conv", f"spans at most {MAX_KERNEL} at level 8K", gives)
    reached = zip(window.covered(gives.shape[2:]), x.shape[2:], window.padding, strict=True)
    if any(int(min(used, size) + min(low, 0)) <= 0 for used, size, (low, _) in reached):
        return unfit("conv", "has to read some of its input", gives)
    if x.dtype in FLOATS and window.is_padded and not _is_finite(weight):  # TOSA may skip the padding, and so 0 * inf
        image, window = Centred(window.pad(x), 0), window.beyond(window)
    numbers, padding = _trimmed(image.numbers, window)
    if is_depthwise:
        taps = reshaped(transposed(filters.numbers, [2, 3, 0, 1]), [*window.sizes, groups, outputs // groups])
    else:
        taps = moveaxis(filters.numbers, 1, -1)
    return _weighted(
        "depthwise_conv2d" if is_depthwise else f"conv{rank}d",
        *(numbers, taps, bias, (image.zero_point, filters.zero_point)),
        gives=gives,
        pad=i64s(padding),
        stride=i64s(window.strides),
        dilation=i64s(window.dilations),
    )


@converts("conv")
def _conv_primitive(x: Tensor, weight: Tensor, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Any:
    if x.size == 0 or weight.size == 0:
        return zeros(result_type().shape, x.dtype)
    return _convolved(x, weight, None, Window(weight.shape[2:], strides, dilations, padding), groups)


def _layer_operands() -> tuple[Tensor, dict[str, Any]] | None:
    """The input with its channels first, and all arguments; None if the operands are empty or differ in dtype."""
    op, given = replaced_op(), arguments()
    if any(x.dtype != op.results[0].dtype or x.type.size == 0 for x in op.operands):
        return None
    return channels_first(given["x"], given["data_format"], op.name), given


@converts("conv1d", "conv2d", "conv3d")
def _conv(*_: Any) -> Tensor | None:
    if (found := _layer_operands()) is None:
        return None
    (x, given), weight = found, found[1]["weight"]
    y = _convolved(x, weight, given["bias"], _window(x, weight.shape[2:], given), given["groups"])
    return None if y is None else in_format(y, given["data_format"])


@converts("conv1d_transpose", "conv2d_transpose")
def _conv_transpose(*_: Any) -> Tensor | None:
    if (found := _layer_operands()) is None:
        return None
    (x, given), weight = found, found[1]["weight"]
    window = _window(x, weight.shape[2:], given)
    if x.ndim != 4 or given["groups"] != 1 or max(window.dilations) > 1 or str(given["padding"]).upper() == "SAME":
        return unfit("transpose_conv2d", "has 2 spatial axes, and no groups or dilation")
    image, filters, shape = centred(x), centred(weight), result_type().shape
    if image is None or filters is None or not _fits_accumulator(filters, 1, given["bias"]):
        return None
    zero_points, taps = (image.zero_point, filters.zero_point), transposed(filters.numbers, [1, 2, 3, 0])
    space = shape[2:] if given["data_format"] == "NCHW" else shape[1:3]
    ends = zip(window.padding, space, window.covered(x.shape[2:]), strict=True)
    margins = [(-low, size - least - high) for (low, high), size, least in ends]
    if any(
        min(pair) <= -size or max(*pair, size) > MAX_KERNEL for pair, size in zip(margins, window.sizes, strict=True)
    ):
        return unfit("transpose_conv2d", f"crops less than its kernel, which is at most {MAX_KERNEL}")
    y = _weighted(
        *("transpose_conv2d", image.numbers, taps, given["bias"], zero_points),
        gives=x.type.with_shape((x.shape[0], weight.shape[1], *space)),
        out_pad=i64s(amount for pair in margins for amount in pair),
        stride=i64s(window.strides),
    )
    return in_format(y, given["data_format"])


@converts("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d")
def _pool(*_: Any, **__: Any) -> Tensor | None:
    """TOSA's average does not count padding, so what has to count is added to the input."""
    name, found = replaced_op().name.replace("1d", "2d"), _layer_operands()
    if found is None or found[1].get("return_mask") or found[1].get("divisor_override"):
        return None
    x, given = found
    own = _window(x, given["kernel_size"], given)
    if x.ndim != 4 or max(own.dilations) > 1:
        return unfit(name, "has 2 spatial axes, and no dilation")
    window = own.rounded_up(x.shape[2:]) if given["ceil_mode"] else own
    gives = x.type.with_shape((*x.shape[:2], *window.counts(x.shape[2:])))
    if not given.get("exclusive", True):
        x, window = own.pad(x), window.beyond(own)
    x, padding = _trimmed(x, window)
    geometry = {"kernel": i64s(window.sizes), "stride": i64s(window.strides), "pad": i64s(padding)}
    if name == "max_pool2d":
        y = _channels_last(name, x, gives=gives, nan_mode=KEEPS_NAN, **geometry)
    else:
        y = _channels_last(name, x, *[number(0, x.dtype)] * 2, gives=gives, acc_type=accumulator(x.dtype), **geometry)
    return in_format(y, given["data_format"])


converts("adaptive_avg_pool2d")(functools.partial(adaptive_as_pool2d, avg_pool2d))
converts("adaptive_max_pool2d")(functools.partial(adaptive_as_pool2d, max_pool2d))


@converts("instance_norm")
def _before_merging(x: Tensor, *_: Any) -> Tensor | None:
    """ONNX's group norm merges a group's channels with its pixels first, which lie apart once the channels are last."""
    view, given = x.value.op, arguments()
    if view is None or view.name != "reshape" or x.ndim != 3 or not 3 <= view.operands[0].ndim < MAX_RANK:
        return None
    image, (batch, groups) = Tensor(view.operands[0]), sizes(x)[:2]
    if given["data_format"][1] != "C" or image.shape[0] != batch or image.shape[1] % groups or image.shape[1] == groups:
        return None
    grouped = reshaped(image, [batch, groups, image.shape[1] // groups, *image.shape[2:]])
    return reshaped(called_with("instance_norm", given | {"x": grouped}), x.shape)
