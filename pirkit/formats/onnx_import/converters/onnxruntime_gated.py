"""onnxruntime's ops for language models that mix attention with convolutions and gated recurrences."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims
from pir.dims import Dim
from pir.ops import expand_dims, read_dim, swapaxes, with_shape
from pirkit.formats.onnx_import.converters.attention import UPDATE_RULES, recurrent_attention
from pirkit.formats.onnx_import.converters.windows import after_causal_conv
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from pirkit.formats.onnxruntime_ops import MS
from prim_rules.activations import sigmoid
from prim_rules.arguments import divided, static_int
from prim_rules.gating import decay_gate, delta_decay, gated_rms_norm
from prim_rules.linear_attention import linear_attention
from prim_rules.normalizations import rms_norm
from prim_rules.packed_sequences import pack_sequences, packed_causal_conv1d, pad_sequences, sequence_bounds
from prim_rules.shapes import split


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


def _longest(offsets: Tensor) -> Dim:
    return read_dim(sequence_bounds(offsets)[1].max())


@converts(MS + "VarlenCausalConvWithState")
def _packed_causal_conv(node: Node) -> Any:
    (x, weight, state), offsets = node.of_one_dtype(0, 1, 4), node.input(2)
    y, state = packed_causal_conv1d(x, offsets, _longest(offsets), weight, node.optional(3), state, node["dilation"])
    return after_causal_conv(node, y), state


def _delta_heads(node: Node) -> list[Tensor]:
    """The queries, the keys and the values, which the first input may hold side by side."""
    if node.optional(1) is not None:
        return node.of_one_dtype(0, 1, 2)
    x, (heads, width, depth) = node.input(0), node.input(6).shape[1:]
    shared = divided(x.shape[-1] - heads * width, 2 * depth, f"{node.op_type}: the size of queries and keys")
    shapes = (shared, depth), (shared, depth), (heads, width)
    parts = split(x, list(map(dims.product, shapes)), -1)
    return [part.reshape([*x.shape[:-1], *shape]) for part, shape in zip(parts, shapes, strict=True)]


@converts(MS + "GatedDeltaNet")
def _gated_delta_net(node: Node) -> Any:
    query, key, value = (x.astype("float32") for x in _delta_heads(node))
    if not query.ndim == key.ndim == value.ndim or query.ndim not in (3, 4):
        raise node.invalid(f"Q, K and V must have rank 3 or 4, but are {query.type}, {key.type} and {value.type}")
    needed = node.choice("update_rule", UPDATE_RULES)
    decay, beta = (node.input(at).astype("float32") if needed[at - 4] else None for at in (4, 5))
    is_bounded = node.choice(
        "gate_activation", {"none": None, "softplus": False, "qwen": False, "sigmoid": True, "kda": True}
    )
    if decay is not None:
        decay = decay if decay.ndim == value.ndim else expand_dims(decay, -1)
        if is_bounded is not None:
            bias = node.input(8).reshape([value.shape[-2], -1])
            decay = delta_decay(decay, bias, node.input(7), node["gate_lower_bound"] if is_bounded else None)
    if beta is not None and node.choice("beta_activation", {"none": False, "sigmoid": True}):
        beta = sigmoid(beta)
    if node["qk_l2_norm"]:
        size, epsilon = static_int(key.shape[-1], f"{node.op_type}: a head's size"), 1e-6 if is_bounded else 1e-12
        query, key = (rms_norm(x, [size], None, epsilon / size) * size**-0.5 for x in (query, key))
    state, offsets = None if node.optional(6) is None else swapaxes(node.input(6), 2, 3), node.optional(3)
    y, state = _over_sequences(node, [query, key, value, decay, beta], state, offsets)
    return y.astype(node.input(0).dtype), swapaxes(state, 2, 3)


def _over_sequences(
    node: Node, steps: list[Any], state: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Without an axis for the batch, `offsets` cut the tokens into sequences, or else the state says how many."""
    shape = steps[2].shape
    if offsets is not None:  # a step of zeros leaves the state as it is
        longest = _longest(offsets)
        steps = [None if x is None else pad_sequences(x, offsets, longest) for x in steps]
    elif len(shape) == 3:
        batch = node.input(6).shape[0]
        length = divided(shape[0], batch, f"{node.op_type}: the number of tokens")
        steps = [None if x is None else x.reshape([batch, length, *x.shape[1:]]) for x in steps]
    query, key, value, decay, beta = steps
    y, last = linear_attention(query, key, value, state, decay, beta, node["scale"] or None)
    return y.reshape(shape) if offsets is None else pack_sequences(y, offsets, shape[0]), last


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
