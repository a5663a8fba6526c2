"""What onnxruntime's optimisers fuse: norms with their sums, activations with their biases, and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir import Tensor, dims
from pir.ops import arange, moveaxis, swapaxes, tanh, with_shape, zeros
from pir.ops.operands import broadcast
from pir.ops.stretching import stretched_to, stretched_together
from pir.types import as_axis
from pirkit.formats.onnx_import.converters.windows import convolved
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from pirkit.formats.onnxruntime_ops import MS, RMS_NORM
from prim_rules import activations
from prim_rules.dense import embedding
from prim_rules.elementwise import clip, scale
from prim_rules.experts import route_by_groups, routed_experts
from prim_rules.normalizations import group_norm, layer_norm, norm_statistics, rms_norm
from prim_rules.shapes import split


def plus(x: Tensor, addend: Tensor | None, node: Node) -> Tensor:
    """`x` and a bias or a skip connection, which broadcasts to it."""
    if addend is None:
        return x
    if addend.dtype != x.dtype:
        raise node.invalid(f"what is added must have the dtype of {x.type}, but is {addend.type}")
    return x + broadcast(stretched_to(addend, x.shape), x.shape, f"{node.op_type}: what is added")


def _biased(node: Node) -> Tensor:
    return plus(node.input(0), node.optional(1), node)


converts(MS + "Gelu", MS + "BiasGelu")(lambda node: activations.gelu(_biased(node)))
converts(MS + "FastGelu")(lambda node: activations.gelu(_biased(node), approximate=True))
converts(MS + "QuickGelu")(lambda node: activations.swish(node.input(0), node["alpha"]))
converts(MS + "BiasAdd")(lambda node: plus(_biased(node), node.input(2), node))


@converts(MS + "ScaledSiLU")
def _scaled_silu(node: Node) -> Tensor:
    factor = node["alpha"] if node.optional(1) is None else node.input(1).reshape(()).astype("float32")
    return activations.silu(scale(node.input(0), factor))


@converts(MS + "BiasSplitGelu")
def _bias_split_gelu(node: Node) -> Tensor:
    value, gate = split(_biased(node), 2, -1)
    return value * activations.gelu(gate)


@converts(RMS_NORM)
def _simplified_layer_normalization(node: Node) -> Any:
    x, y = node.input(0), as_standard("RMSNormalization", node)
    if not node.wants(1):
        return y
    axes = tuple(range(as_axis(node["axis"], x.ndim), x.ndim))
    return y, norm_statistics(x, axes, node["epsilon"], centred=False)[1].astype(node.dtype("stash_type"))


@converts(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_normalization(node: Node) -> Any:
    centred, epsilon = "Simplified" not in node.op_type, node["epsilon"]
    x = plus(plus(node.input(0), node.input(1), node), node.optional(4 if centred else 3), node)
    if centred:
        y = layer_norm(x, x.shape[-1:], node.input(2), node.optional(3), epsilon)
    else:
        y = rms_norm(x, x.shape[-1:], node.input(2), epsilon)
    statistics = norm_statistics(x, (-1,), epsilon, centred) if node.wants(1) or node.wants(2) else (None, None)
    return y, *statistics, x


def embedded(node: Node, look_up: Callable[[Tensor, int], Tensor], gamma: Tensor, beta: Tensor, places: Any) -> Any:
    """BERT's first layer. `look_up` gives the rows of the table at an input's position."""
    ids, segments, mask = node.input(0), node.optional(1), node.optional(7)
    if ids.ndim != 2:
        raise node.invalid(f"input_ids must be [batch, sequence], but is {ids.type}")
    x = plus(look_up(ids, 2), look_up(arange(ids.shape[1]) if places is None else places, 3), node)
    x = x if segments is None else plus(x, look_up(segments, 4), node)
    y = layer_norm(x, x.shape[-1:], gamma, beta, node["epsilon"])
    if not node.wants(1):
        return y, None, x
    lengths = zeros(ids.shape[:1], "int32") if mask is None else (with_shape(mask, ids.shape, "the mask") == 1).sum(1)
    return y, lengths.astype("int32"), x


@converts(MS + "EmbedLayerNormalization")
def _embed_layer_normalization(node: Node) -> Any:
    return embedded(
        node, lambda ids, at: embedding(ids, node.input(at)), node.input(5), node.input(6), node.optional(8)
    )


@converts(MS + "GroupNorm", MS + "SkipGroupNorm")
def _group_norm(node: Node) -> Any:
    x, skip, is_last = node.input(0), node.optional(3), node["channels_last"]
    if x.ndim != 4 or (skip is not None and not is_last):
        raise node.invalid(f"X must have rank 4, and with a skip its channels last, but is {x.type}")
    x = plus(
        plus(x, skip[:, None, None] if skip is not None and skip.ndim == 2 else skip, node), node.optional(4), node
    )
    y = group_norm(x, node["groups"], node["epsilon"], node.input(1), node.input(2), "NHWC" if is_last else "NCHW")
    return activations.silu(y) if node.choice("activation", {0: False, 1: True}) else y, x


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Celu": activations.celu,
    "Clip": clip,
    "Elu": activations.elu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: activations.hardsigmoid(x, alpha, beta),
    "HardSwish": activations.hardswish,
    "LeakyRelu": activations.leaky_relu,
    "ParametricSoftplus": lambda x, alpha, beta: alpha * activations.softplus(beta * x, threshold=math.inf),
    "Relu": activations.relu,
    "ScaledTanh": lambda x, alpha, beta: activations.stanh(x, beta, alpha),
    "Selu": lambda x, alpha, gamma: activations.selu(x, gamma, alpha),
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": tanh,
    "ThresholdedRelu": activations.thresholded_relu,
}


def fused_conv(node: Node, x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    y = plus(convolved(node, x, weight, node.optional(2)), addend, node)
    return node.choice("activation", ACTIVATIONS, "")(y, *node.get("activation_params", ()))


converts(MS + "FusedConv")(lambda node: fused_conv(node, node.input(0), node.input(1), node.optional(3)))


@converts(MS + "FusedGemm")
def _fused_gemm(node: Node) -> Tensor:
    given = (node[f"activation_{name}"] for name in ("alpha", "beta", "gamma"))
    return node.choice("activation", ACTIVATIONS, "")(as_standard("Gemm", node), *(x for x in given if x is not None))


@converts(MS + "FusedMatMul", MS + "TransposeMatMul")
def _fused_matmul(node: Node) -> Tensor:
    def turned(x: Tensor, side: str) -> Tensor:
        x = moveaxis(x, 0, -2) if node[f"transBatch{side}"] else x
        return swapaxes(x, -1, -2) if node[f"trans{side}"] and x.ndim > 1 else x

    a, b = stretched_together([*map(turned, node.of_one_dtype(0, 1), "AB")], core=2)
    return a @ b if node["alpha"] == 1 else a @ b * node["alpha"]


@converts(MS + "NhwcConv")
def _nhwc_conv(node: Node) -> Tensor:
    x, weight = (moveaxis(node.input(position), -1, 1) for position in (0, 1))
    return moveaxis(convolved(node, x, weight, node.optional(2)), 1, -1)


converts(MS + "NhwcMaxPool")(lambda node: moveaxis(as_standard("MaxPool", node, moveaxis(node.input(0), -1, 1)), 1, -1))


def experts(node: Node, normalize: bool, *layers: Any) -> Tensor:
    """`layers` are the weights and the bias of the first layer, then those of the second."""
    x, activation = node.input(0), node["activation_type"]
    if activation == "swiglu" and node["swiglu_fusion"] != 1:
        raise node.unsupported("a gate that is not interleaved with its values, which onnxruntime's CPU kernel lacks,")
    options = {"k": node["k"], "normalize": normalize, "limit": node["swiglu_limit"]}
    options |= {"activation": activation, "alpha": node["activation_alpha"], "beta": node["activation_beta"]}
    tokens = x.reshape([dims.product(x.shape[:-1]), x.shape[-1]])
    return routed_experts(tokens, node.input(1), *layers, **options).reshape(x.shape)


@converts(MS + "MoE")
def _mixture_of_experts(node: Node) -> Tensor:
    size, up, down = node.input(0).shape[-1], node.input(2), node.input(4)
    # Older files name the last two sizes the other way round, for the same data.
    up, down = up.reshape([up.shape[0], -1, size]), down.reshape([down.shape[0], size, -1])
    layers = up, node.optional(3), down, node.optional(5)
    return experts(node, bool(node["normalize_routing_weights"]), *layers)


@converts(MS + "MoEGroupRouter")
def _group_router(node: Node) -> Any:
    x, bias = node.input(0), node.input(1)
    logits = x.reshape([dims.product(x.shape[:-1]), x.shape[-1]])
    if node.wants(0):
        options = (node[name] for name in ("top_k", "n_group", "topk_group", "group_topk", "router_sentinel"))
        return route_by_groups(logits, bias, *options), None, None
    logits = logits.astype(bias.dtype)
    scores = activations.sigmoid(logits if node.optional(2) is None else logits @ node.input(2).astype(bias.dtype).T)
    return None, plus(scores, bias, node), scores
