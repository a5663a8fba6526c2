"""onnxruntime's ops for language models that mix attention with convolutions and gated recurrences."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims
from pir.ops import swapaxes, with_shape
from pirkit.formats.onnx_import.converters.attention import recurrent_attention
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from pirkit.formats.onnxruntime_ops import MS
from prim_rules.activations import sigmoid
from prim_rules.arguments import divided
from prim_rules.gating import decay_gate, gated_rms_norm


@converts(MS + "LinearAttention")
def _linear_attention(node: Node) -> Any:
    """Here the keys may have fewer heads than kv_num_heads says."""
    size = divided(node.input(0).shape[-1], node["q_num_heads"], f"{node.op_type}: the size of a query")
    return recurrent_attention(node, divided(node.input(1).shape[-1], size, f"{node.op_type}: the size of a key"))


@converts(MS + "CausalConvWithState")
def _causal_conv(node: Node) -> Any:
    if not node["channels_last"]:
        return as_standard("CausalConvWithState", node)
    x, state = node.input(0), node.optional(3)

    def channels_first(x: Tensor) -> Tensor:
        return swapaxes(x.reshape([*x.shape[:2], dims.product(x.shape[2:])]), 1, 2)

    inputs = channels_first(x), node.input(1), node.optional(2), None if state is None else channels_first(state)
    results = (swapaxes(y, 1, 2) for y in as_standard("CausalConvWithState", node, *inputs))
    return [y.reshape([*y.shape[:2], *x.shape[2:]]) for y in results]


@converts(MS + "LinearAttentionGate")
def _linear_attention_gate(node: Node) -> Any:
    return decay_gate(*node.inputs[:3]), sigmoid(node.input(3)) if node.wants(1) else None


@converts(MS + "GatedRMSNorm")
def _gated_rms_norm(node: Node) -> Tensor:
    activation = node.choice("activation", {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"})
    x, scale, gate = node.of_one_dtype()
    return gated_rms_norm(x, scale, gate, node["epsilon"], activation)


@converts(MS + "GatedAdd")
def _gated_add(node: Node) -> Tensor:
    x, y, gate = node.of_one_dtype(0, 1, 2)
    y, gate = (
        with_shape(y, x.shape, f"{node.op_type}: Y"),
        with_shape(gate, [*x.shape[:-1], 1], f"{node.op_type}: gate"),
    )
    return x + y * gate
