"""Linear quantisation, and products of quantised tensors."""

from __future__ import annotations

from pir import Tensor, dtypes
from pir.ops.stretching import stretched_to
from pirkit.formats.onnx_import.converters.windows import convolved
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.integer_products import remove_zero_point, requantize
from prim_rules.quantization import dequantize_linear, dynamic_quantize_linear, quantize_linear, real_codes, spread


def _for_each_slice(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A vector whose dynamic length turns out to be 1 is for the whole of `x`."""
    if parameter.ndim != 1 or not -x.ndim <= axis < x.ndim:
        return parameter
    return stretched_to(parameter, [x.shape[axis]])


def _parameters(node: Node) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point."""
    x, scale, zero_point, axis = node.input(0), node.input(1), node.optional(2), node.get("axis", 1)
    if node.get("block_size", 0):
        return scale, zero_point
    return _for_each_slice(scale, x, axis), None if zero_point is None else _for_each_slice(zero_point, x, axis)


@converts("QuantizeLinear")
def _quantize_linear(node: Node) -> Tensor:
    x, (scale, zero_point) = node.input(0), _parameters(node)
    precision = node.dtype("precision") if node["precision"] else dtypes.to_float(dtypes.widened(scale.dtype))
    arguments = x.astype(precision), scale.astype(precision), zero_point, node.get("axis", 1), node.get("block_size", 0)
    dtype = node.dtype("output_dtype") if zero_point is None or node["output_dtype"] else zero_point.dtype
    if dtype in dtypes.NARROW_FLOATS and not node["saturate"]:
        return real_codes(*arguments).astype(dtype)
    return quantize_linear(*arguments, node.dtype("output_dtype"))


@converts("DequantizeLinear")
def _dequantize_linear(node: Node) -> Tensor:
    layout = node.get("axis", 1), node.get("block_size", 0)
    return dequantize_linear(node.input(0), *_parameters(node), *layout, node.dtype("output_dtype"))


converts("DynamicQuantizeLinear")(lambda node: dynamic_quantize_linear(node.input(0)))


def _centred(node: Node, position: int, zero_position: int, axis: int) -> Tensor:
    x = node.input(position)
    return remove_zero_point(x, None if node.optional(zero_position) is None else _along(node, zero_position, x, axis))


def _along(node: Node, position: int, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point that broadcasts to `x`. A vector runs along `axis`."""
    parameter = node.input(position)
    if parameter.ndim > 1:
        return stretched_to(parameter, x.shape)
    return spread(_for_each_slice(parameter, x, axis), x, axis, 0, f"{node.op_type}: input {position}")


def _requantised(node: Node, sums: Tensor, axes: tuple[int, int]) -> Tensor:
    """The result of a QLinear op. `axes` are those of the sums along which the operands' scales may vary."""
    places = (1, axes[0]), (4, axes[1]), (6, axes[0]), (7, axes[0])
    return requantize(sums, *(_along(node, position, sums, axis) for position, axis in places))


converts("MatMulInteger")(lambda node: _centred(node, 0, 2, -2) @ _centred(node, 1, 3, -1))
converts("ConvInteger")(lambda node: convolved(node, _centred(node, 0, 2, 1), _centred(node, 1, 3, 0), None))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Tensor:
    if any(node.input(position).dtype in dtypes.NARROW for position in (0, 3, 7)):
        raise node.unsupported("a product of float8 tensors, which is arithmetic on them,")
    return _requantised(node, _centred(node, 0, 2, -2) @ _centred(node, 3, 5, -1), (-2, -1))


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> Tensor:
    sums = convolved(node, _centred(node, 0, 2, 1), _centred(node, 3, 5, 0), node.optional(8))
    return _requantised(node, sums, (1, 1))
