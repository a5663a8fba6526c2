"""Products and sums of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, dtypes, register_composite
from pir.errors import ArgumentError
from pir.ops import ones, round, zeros
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast
from prim_rules.arguments import has_dtype, number
from prim_rules.quantization import quantize_linear

_BYTES = frozenset(map(dtypes.as_dtype, ("int8", "uint8")))


@register_composite("remove_zero_point")
def remove_zero_point(x: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """x - zero_point in int32, which is what an integer product multiplies. The zero point broadcasts to `x`."""
    return x.astype("int32") if zero_point is None else x.astype("int32") - zero_point.astype("int32")


@register_composite("dequantize_sums")
def dequantize_sums(sums: Tensor, x_scale: Tensor, y_scale: Tensor, alpha: float = 1.0) -> Tensor:
    """The float32 value of an integer product, times `alpha`. Its operands' scales broadcast to `sums`."""
    has_dtype(sums, dtypes.INTEGERS, "dequantize_sums: sums")
    scale = x_scale.astype("float32") * y_scale.astype("float32")
    return sums.astype("float32") * (scale if number(alpha, "dequantize_sums: alpha") == 1 else scale * alpha)


@register_composite("requantize")
def requantize(sums: Tensor, x_scale: Tensor, y_scale: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The codes of an integer product, saturated to the dtype of `zero_point`. The others broadcast to `sums`.

    As in integer kernels, the three scales make one float32 factor, so the sums are multiplied once.
    """
    has_dtype(sums, dtypes.INTEGERS, "requantize: sums")
    left, right, step = (each.astype("float32") for each in (x_scale, y_scale, scale))
    return (round(sums.astype("float32") * (left * right / step)) + zero_point).astype(zero_point.dtype)


def _centred(x: Tensor, zero_point: Tensor | None, name: str) -> Tensor:
    has_dtype(x, _BYTES, f"integer_matmul: {name}")
    if zero_point is None:
        return x.astype("int32")
    has_dtype(zero_point, frozenset([x.dtype]), f"integer_matmul: the zero point of {name}")
    zero = (reshaped(zero_point, ()) if zero_point.size == 1 else zero_point).astype("int32")
    return x.astype("int32") - broadcast(zero, x.shape, f"integer_matmul: the zero point of {name}")


@register_composite("integer_matmul")
def integer_matmul(x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None) -> Tensor:
    """(x - x_zero) @ (y - y_zero) in int32, for 8-bit operands. Each zero point broadcasts to its operand."""
    return _centred(x, x_zero, "x") @ _centred(y, y_zero, "y")


@register_composite("quantized_add")
def quantized_add(x: Tensor, y: Tensor, scales: Sequence[Tensor], zero_points: Sequence[Tensor]) -> Tensor:
    """The codes of x + y. There is one scale and one zero point for each of x, y and the result.

    It counts in the result's steps, as integer kernels do: dequantising first would break exact ties at random.
    """
    has_dtype(x, _BYTES, "quantized_add: x")
    has_dtype(y, frozenset([x.dtype]), "quantized_add: y")
    if not len(scales) == len(zero_points) == 3:
        raise ArgumentError("quantized_add: scales and zero_points must each have three entries")
    x_scale, y_scale, step, x_zero, y_zero, zero = (
        each.reshape(()).astype("float32") for each in (*scales, *zero_points)
    )
    x_ratio, y_ratio = x_scale / step, y_scale / step
    offset = zero - (x_ratio * x_zero + y_ratio * y_zero)
    steps = x.astype("float32") * x_ratio + (y.astype("float32") * y_ratio + offset)
    return quantize_linear(steps, ones((), "float32"), zeros((), x.dtype))
