"""Hyper-connections: a residual that is several streams, [..., streams, size]."""

from __future__ import annotations

from pir import Tensor, register_composite
from pir.ops import expand_dims, maximum, sqrt, swapaxes, with_shape
from pir.ops.operands import broadcast
from prim_rules.activations import sigmoid
from prim_rules.arguments import has_matrices
from prim_rules.elementwise import sign
from prim_rules.normalizations import rms_norm
from prim_rules.precision import real_valued


def _for_each_stream(x: Tensor, streams: Tensor, what: str) -> Tensor:
    has_matrices(streams, what)
    return expand_dims(with_shape(x, [*streams.shape[:-2], streams.shape[-1]], what), -2)


@register_composite("stream_rms_norm")
@real_valued
def stream_rms_norm(streams: Tensor, weight: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    """`rms_norm` of each stream, with a weight[streams, size] or [size]."""
    y = rms_norm(streams, streams.shape[-1:], None, epsilon)
    return y if weight is None else y * broadcast(weight, streams.shape[-2:], "stream_rms_norm: weight")


@register_composite("merge_streams")
@real_valued
def merge_streams(streams: Tensor, gates: Tensor, scale: float = 1.0) -> Tensor:
    """A layer's input: `scale` times the sum of the streams, weighted by `gates`, which broadcast to them."""
    has_matrices(streams, "merge_streams: streams")
    return (streams * broadcast(gates, streams.shape, "merge_streams: gates")).sum(-2) * scale


@register_composite("update_streams")
@real_valued
def update_streams(streams: Tensor, update: Tensor, gates: Tensor, mixing: Tensor | None = None) -> Tensor:
    """The streams, mixed by mixing[..., from, to], plus a layer's output[..., size] times `gates`."""
    update = _for_each_stream(update, streams, "update_streams: update")
    if mixing is not None:
        mixing = with_shape(mixing, [*streams.shape[:-1], streams.shape[-2]], "update_streams: mixing")
        streams = swapaxes(mixing, -1, -2) @ streams
    return streams + update * broadcast(gates, streams.shape, "update_streams: gates")


@register_composite("engram_gate")
@real_valued
def engram_gate(
    key: Tensor, query: Tensor, value: Tensor, key_weight: Tensor, query_weight: Tensor, epsilon: float = 1e-5
) -> Tensor:
    """value[..., size] for each stream, times the sigmoid of the signed root of its normalised key's score."""
    value, query = (
        _for_each_stream(value, key, "engram_gate: value"),
        with_shape(query, key.shape, "engram_gate: query"),
    )
    products = stream_rms_norm(key, key_weight, epsilon) * stream_rms_norm(query, query_weight, epsilon)
    score = products.sum(-1, keepdim=True) * key.shape[-1] ** -0.5
    return sigmoid(sign(score) * sqrt(maximum(abs(score), 1e-6))) * value
