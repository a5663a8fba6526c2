"""What onnxruntime's quantisers write: packed weights, integer products, and ops between a pair of quantisations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pir import Tensor
from pir.ops import concatenate, floor, gather_axes, moveaxis, where, zeros
from pir.ops.stretching import stretched_together
from pirkit.formats.onnx_import.converters.onnxruntime_attention import self_attention
from pirkit.formats.onnx_import.converters.onnxruntime_layers import embedded, experts, plus
from pirkit.formats.onnx_import.converters.recurrent import lstm_layers
from pirkit.formats.onnx_import.converters.windows import averaged_over_whole_windows
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from pirkit.formats.onnxruntime_ops import MS
from prim_rules.block_formats import dequantize_gguf
from prim_rules.dense import linear
from prim_rules.integer_products import dequantize_sums, integer_matmul, quantized_add
from prim_rules.packing import dequantize_bits, dequantize_codebook, gather_dequantized, unpack_codes
from prim_rules.quantization import dequantize_linear, dynamic_quantize_linear, quantize_linear
from prim_rules.recurrent import quantizing_lstm
from prim_rules.shapes import stack

converts(MS + "QuantizeLinear")(lambda node: as_standard("QuantizeLinear", node))
converts(MS + "DequantizeLinear")(lambda node: as_standard("DequantizeLinear", node))


@converts(MS + "MatMulNBits")
def _matmul_nbits(node: Node) -> Tensor:
    """`accuracy_level` only allows a runtime to round A, so the exact product meets every level."""
    x, columns = node.of_one_dtype(0, 2)[0], node["N"]
    if 0 in node.input(1).shape:  # a projection that is left out
        return plus(zeros([*x.shape[:-1], columns], x.dtype), node.optional(5), node)
    packed, scale = (node.input(at).reshape([columns, -1]) for at in (1, 2))
    zero = None if node.optional(3) is None else node.input(3).reshape([columns, -1])
    blocks = None if node.optional(4) is None else node.input(4)[: node["K"]]
    weight = dequantize_bits(
        packed, scale, zero, blocks, count=node["K"], bits=node["bits"], block_size=node["block_size"]
    )
    return linear(x, weight.T, node.optional(5))


@converts(MS + "MatMulBnb4")
def _matmul_bnb4(node: Node) -> Tensor:
    x, scale = node.of_one_dtype(0, 2)
    codebook, shape = node.choice("quant_type", {0: "fp4", 1: "nf4"}), (node["N"], node["K"])
    weight = dequantize_codebook(node.input(1), scale, codebook, shape[0] * shape[1], node["block_size"]).reshape(shape)
    return linear(x, weight.T)


@converts(MS + "QMoE")
def _quantized_experts(node: Node) -> Tensor:
    def weight(layer: int, at: int) -> Tensor:
        packed, scale, zero = node.input(at), node.input(at + 1), node.optional(10 + layer)
        bits = node.get(f"fc{layer}_expert_weight_bits", node["expert_weight_bits"])
        count = packed.shape[-1] * 8 // bits
        if scale.ndim == 2 and zero is not None:  # those of neighbouring rows share a byte
            zero = unpack_codes(zero, scale.shape[1], 2**bits, 1, -1).astype(scale.dtype)[..., None]
        scale, block_size = (scale[..., None], count) if scale.ndim == 2 else (scale, node["block_size"])
        return dequantize_bits(packed, scale, zero, count=count, bits=bits, block_size=block_size)

    # The CPU kernel normalises whatever normalize_routing_weights says.
    return experts(node, True, weight(1, 2), node.optional(4), weight(2, 5), node.optional(7))


@converts(MS + "DynamicQuantizeLSTM")
def _quantized_lstm(node: Node) -> list[Tensor]:
    def weight(at: int, scale_at: int) -> Tensor:
        codes, scale, zero = node.input(at), node.input(scale_at), node.input(scale_at + 1)
        return stack([dequantize_linear(codes[i], scale[i], zero[i]).T for i in range(codes.shape[0])])

    inputs = [node.input(0), weight(1, 8), weight(2, 10), *node.inputs[3:8]]
    # The kernel reads each h back from Y, which is 0 past a sequence's end, or without Y from Y_h.
    return lstm_layers(node.as_op("LSTM", inputs, node.opset), partial(quantizing_lstm, drops_finished=node.wants(0)))


@converts(MS + "GatherBlockQuantized")
def _gather_block_quantized(node: Node) -> Tensor:
    data, block_axis = node.input(0), node["quantize_axis"]
    layout = {"axis": node["gather_axis"], "block_axis": block_axis, "bits": node["bits"]}
    return gather_dequantized(*node.inputs, block_size=node["block_size"] or data.shape[block_axis], **layout)


_GGML_TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs", 30: "bf16",
    42: "q2_0",
}  # fmt: skip


@converts(MS + "GatherPacked")
def _gather_packed(node: Node) -> Tensor:
    table, ids, name = node.input(0), node.input(1), _GGML_TYPES.get(node["packed_type"])
    if name is None:
        raise node.unsupported(f"the packed_type {node['packed_type']}")
    rows = gather_axes(table, [where((ids >= 0) & (ids < table.shape[0]), ids, 0)], [0], wrap=False)
    return dequantize_gguf(rows.reshape([rows.size]), name, [*ids.shape, node["K"]]).astype(node.dtype("output_dtype"))


def _scaled_product(node: Node, a: Any, b: Any, bias: Tensor | None) -> Tensor:
    """Each operand is its codes, its scale and its zero point. Those of `b` may differ between columns."""
    x, y = stretched_together([a[0], b[0]], core=2)
    sums = integer_matmul(x, y, a[2], b[2])
    scale = b[1][..., 0, :] if x.ndim == 1 < b[1].ndim else b[1]
    return plus(dequantize_sums(sums, a[1], scale).astype(b[1].dtype), bias, node)


def _at(node: Node, codes: int, scale: int, zero_point: int) -> tuple[Tensor, Tensor, Tensor | None]:
    factor = node.input(scale)
    return node.input(codes), factor.reshape(()) if factor.size == 1 else factor, node.optional(zero_point)


@converts(MS + "MatMulIntegerToFloat")
def _matmul_integer_to_float(node: Node) -> Tensor:
    return _scaled_product(node, _at(node, 0, 2, 4), _at(node, 1, 3, 5), node.optional(6))


@converts(MS + "DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(node: Node) -> Tensor:
    return _scaled_product(node, dynamic_quantize_linear(node.input(0)), _at(node, 1, 2, 3), node.optional(4))


@converts(MS + "QAttention")
def _quantized_attention(node: Node) -> Any:
    projected = _scaled_product(node, _at(node, 0, 3, 6), _at(node, 1, 4, 7), node.input(2))
    return self_attention(node, projected, node.optional(5), node.optional(8), len(node.items))


@converts(MS + "QGemm")
def _quantized_gemm(node: Node) -> Tensor:
    (a, a_scale, a_zero), (b, b_scale, b_zero) = _at(node, 0, 1, 2), _at(node, 3, 4, 5)
    if a.ndim != 2 or b.ndim != 2:
        raise node.invalid(f"A and B must be matrices, but are {a.type} and {b.type}")
    sums = integer_matmul(a.T if node["transA"] else a, b.T if node["transB"] else b, a_zero, b_zero)
    y = dequantize_sums(plus(sums, node.optional(6), node), a_scale, b_scale, node["alpha"])
    return y if node.optional(7) is None else quantize_linear(y, node.input(7), node.optional(8))


@converts(MS + "QEmbedLayerNormalization")
def _quantized_embedding(node: Node) -> Any:
    def real(codes: Tensor, at: int) -> Tensor:
        return dequantize_linear(codes, node.input(at + 6), node.input(at + 11))

    def look_up(ids: Tensor, at: int) -> Tensor:
        return real(gather_axes(node.input(at), [ids], [0], wrap=False), at)

    return embedded(node, look_up, real(node.input(5), 5), real(node.input(6), 6), None)


def _real(node: Node, at: int) -> Tensor:
    """An input that its scale and its zero point follow."""
    return dequantize_linear(*_at(node, at, at + 1, at + 2))


def _quantized(node: Node, y: Tensor, at: int, like: int = 0) -> Tensor:
    return quantize_linear(y, node.input(at), node.optional(at + 1), dtype=node.input(like).dtype)


def _in_its_layout(node: Node, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return moveaxis(function(moveaxis(x, -1, 1)), 1, -1) if node["channels_last"] else function(x)


@converts(*(f"{MS}QLinear{op_type}" for op_type in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")))
def _quantized_unary(node: Node) -> Tensor:
    op_type = node.op_type.removeprefix(MS + "QLinear")
    function = partial(
        averaged_over_whole_windows if node["count_include_pad"] else partial(as_standard, op_type), node
    )
    return _quantized(node, _in_its_layout(node, _real(node, 0), function), 3)


@converts(MS + "QLinearSoftmax")
def _quantized_softmax(node: Node) -> Tensor:
    """Its kernel cuts 1 into a whole number of steps: 254 for the quantiser's usual scale, a little over 1 / 255."""
    y = as_standard("Softmax", node, _real(node, 0), opset=max(node["opset"], 1))
    return quantize_linear(y, 1 / floor(1 / node.input(3)), node.input(4))


@converts(MS + "QLinearAdd")
def _quantized_add(node: Node) -> Tensor:
    a, b = stretched_together([node.input(0), node.input(3)])
    zero_points = [zeros((), a.dtype) if x is None else x for x in map(node.optional, (2, 5, 7))]
    return quantized_add(a, b, [node.input(at) for at in (1, 4, 6)], zero_points)


@converts(MS + "QLinearMul")
def _quantized_mul(node: Node) -> Tensor:
    a, b = stretched_together([_real(node, 0), _real(node, 3)])
    return _quantized(node, a * b, 6)


@converts(MS + "QLinearWhere")
def _quantized_where(node: Node) -> Tensor:
    return _quantized(node, where(*stretched_together([node.input(0), _real(node, 1), _real(node, 4)])), 7, like=1)


@converts(MS + "QLinearConcat")
def _quantized_concat(node: Node) -> Tensor:
    return _quantized(node, concatenate([_real(node, at) for at in range(2, len(node.items), 3)], node["axis"]), 0, 1)


@converts(MS + "QLinearConv")
def _quantized_conv(node: Node) -> Tensor:
    return _in_its_layout(node, node.input(0), lambda x: as_standard("QLinearConv", node, x, *node.inputs[1:]))
