"""Linear quantisation: real = (integer - zero point) * scale."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from pir import Tensor, dims, dtypes, register_composite
from pir.dtypes import DType, DTypeLike
from pir.errors import ArgumentError, DTypeError
from pir.ops import arange, bitcast, broadcast_to, constant, gather_axes, maximum, minimum, round, where, with_shape
from pir.ops.movement import reshaped
from pir.types import as_axis
from prim_rules.arguments import static_int
from prim_rules.precision import real_valued

__all__ = ["dequantize_linear", "fake_quantize", "quantize_linear"]


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int, what: str) -> Tensor:
    """A scale or zero point for the whole of `x`, each slice along `axis` or each block, made to broadcast to `x`."""
    block_size = static_int(block_size, f"{what}: block_size", at_least=0)
    if parameter.size == 1 and not (block_size and parameter.ndim == x.ndim > 0):
        return reshaped(parameter, ())
    axis = as_axis(axis, x.ndim)
    if not block_size:
        parameter = with_shape(parameter, [x.shape[axis]], f"{what}, one for each slice along axis {axis},")
        return reshaped(parameter, [x.shape[axis], *[1] * (x.ndim - 1 - axis)])
    blocks = [*x.shape[:axis], dims.ceil_divide(x.shape[axis], block_size), *x.shape[axis + 1 :]]
    parameter = with_shape(parameter, blocks, f"{what}, one for each block,")
    return gather_axes(parameter, [arange(x.shape[axis]) // block_size], [axis])


def uniform_parameters(
    x: Tensor, scale: Any, zero_point: Any, block_size: int, real: DType, code: DType
) -> tuple[Tensor, Tensor] | None:
    """The scale and the zero point as backends want them: of one shape, and of the dtypes `real` and `code`."""
    zero_point = constant(0, code) if zero_point is None else zero_point
    if not (isinstance(scale, Tensor) and isinstance(zero_point, Tensor)):
        return None
    if (scale.dtype, zero_point.dtype) != (real, code):
        return None
    if scale.size == zero_point.size == 1:
        return reshaped(scale, ()), reshaped(zero_point, ())
    fits = scale.size != 1 and scale.ndim == (x.ndim if block_size else 1) >= zero_point.ndim
    return (scale, broadcast_to(zero_point, scale.shape)) if fits else None


def _check_quantized(dtype: DType, what: str) -> None:
    if dtype not in (dtypes.INTEGERS | dtypes.NARROW) - {dtypes.FLOAT8_E8M0} or dtype.itemsize > 4:
        raise DTypeError(f"{what} must be an integer type of at most 32 bits or a narrow float, but is {dtype}")


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """To a narrow float, whose largest number stands for all beyond it, inf too. NaN stays."""
    x, largest = x.astype(dtypes.FLOAT32), float(ml_dtypes.finfo(dtype).max)
    return where(x > largest, largest, where(x < -largest, -largest, x)).astype(dtype)


def power_of_two(x: Tensor, rounding: str, saturate: bool) -> Tensor:
    """|x| as float8_e8m0fnu, rounded "up", "down" or to the "nearest". Out of range it is NaN, unless `saturate`."""
    x = abs(x.astype(dtypes.FLOAT32))
    bits, step = bitcast(x, "int32"), 1 << 23
    carry = {"down": 0, "nearest": step // 2, "up": step - 1}[rounding]
    # The two smallest powers are float32's 2**-127, which is subnormal, and 2**-126.
    code = where(bits < step, ((bits * 2 + carry) >> 24), (minimum(bits, 255 * step) + carry) >> 23)
    code = minimum(code, 254) if saturate else where(x < 2.0**-127, 255, code)
    return bitcast(where(x == x, code, 255).astype("uint8"), dtypes.FLOAT8_E8M0)


def real_codes(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int) -> Tensor:
    """x / scale + zero_point in float32, for a narrow float to round."""
    codes = (x / spread(scale, x, axis, block_size, "quantize_linear: scale")).astype(dtypes.FLOAT32)
    if zero_point is None:
        return codes
    return codes + spread(zero_point, x, axis, block_size, "quantize_linear: zero_point").astype(dtypes.FLOAT32)


@register_composite("quantize_linear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """round(x / scale) + zero_point, saturated to `dtype`: by default that of `zero_point`, or else uint8.

    `scale` and `zero_point` hold one number, one for each slice along `axis`, or one for each `block_size` slices.
    As in ONNX, the quotient is rounded to its operands' dtype; for a finer one from half precision, widen `scale`.
    A narrow float is rounded to its own numbers, not to whole ones.
    """
    dtype = dtypes.as_dtype(dtype if dtype is not None else "uint8" if zero_point is None else zero_point.dtype)
    _check_quantized(dtype, "quantize_linear: the result's dtype")
    scale = scale.astype(dtypes.widened(scale.dtype))
    if dtype in dtypes.NARROW_FLOATS:
        return saturating_cast(real_codes(x, scale, zero_point, axis, block_size), dtype)
    steps = round(x / spread(scale, x, axis, block_size, "quantize_linear: scale"))
    steps = steps.astype(dtypes.FLOAT64 if dtype.itemsize == 4 else dtypes.promote(steps.dtype, dtypes.FLOAT32))
    if zero_point is not None:
        steps = steps + spread(zero_point, x, axis, block_size, "quantize_linear: zero_point").astype(steps.dtype)
    return steps.astype(dtype)  # a cast saturates


@register_composite("dequantize_linear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """(x - zero_point) * scale, in `dtype` or that of `scale`. The arguments are those of quantize_linear."""
    _check_quantized(x.dtype, "dequantize_linear: the dtype of x")
    dtype = dtypes.as_dtype(dtypes.widened(scale.dtype) if dtype is None else dtype)
    if dtype not in dtypes.FLOATS:
        raise DTypeError(f"dequantize_linear: the result's dtype must be floating-point, but is {dtype}")
    exact, wide = "int64" if x.dtype.itemsize == 4 else "int32", dtypes.promote(dtype, dtypes.FLOAT32)
    if x.dtype in dtypes.NARROW_FLOATS:
        exact = wide.name
    if zero_point is not None:
        x = x.astype(exact) - spread(zero_point, x, axis, block_size, "dequantize_linear: zero_point").astype(exact)
    return (x.astype(wide) * spread(scale, x, axis, block_size, "dequantize_linear: scale").astype(wide)).astype(dtype)


@register_composite("dynamic_quantize_linear")
@real_valued
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantise to uint8 over the range of `x`, widened to hold 0. Returns (y, scale, zero point)."""
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero_point = round(-low / scale).astype("uint8")
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _levels(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> tuple[Tensor, Tensor, Any]:
    scale = spread(scale, x, axis, 0, "fake_quantize: scale")
    zero = 0 if zero_point is None else spread(zero_point, x, axis, 0, "fake_quantize: zero_point").astype(x.dtype)
    return round(x / scale) + zero, scale, zero


@real_valued
def _straight_through(
    g: Tensor, y: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor | None, quant_min: int, quant_max: int, axis: int
) -> list[Tensor | None]:
    levels, _, _ = _levels(x, scale, zero_point, axis)
    return [where((levels >= quant_min) & (levels <= quant_max), g, 0), None, *([] if zero_point is None else [None])]


@register_composite("fake_quantize", vjp=_straight_through)
@real_valued
def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    quant_min: int = -128,
    quant_max: int = 127,
    axis: int = 1,
) -> Tensor:
    """Quantise and dequantise, for training. The gradient passes straight through wherever `x` is in range."""
    quant_min, quant_max = (static_int(bound, "fake_quantize: a bound") for bound in (quant_min, quant_max))
    if not quant_min < quant_max:
        raise ArgumentError(
            f"fake_quantize: quant_min must be below quant_max, but they are {quant_min} and {quant_max}"
        )
    levels, scale, zero = _levels(x, scale, zero_point, axis)
    return (minimum(maximum(levels, quant_min), quant_max) - zero) * scale
