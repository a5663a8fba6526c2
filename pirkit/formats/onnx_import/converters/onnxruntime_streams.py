"""onnxruntime's ops for hyper-connections. With `num_branches`, the streams lie side by side along the last axis."""

from __future__ import annotations

from typing import Any

from pir import Tensor
from pir.ops import expand_dims
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.onnxruntime_ops import MS
from prim_rules.arguments import divided, has_matrices
from prim_rules.hyper_connections import engram_gate, merge_streams, stream_rms_norm, update_streams


def _streams(node: Node) -> Tensor:
    x, count = node.input(0), node["num_branches"]
    if count and x.ndim:
        x = x.reshape([*x.shape[:-1], count, divided(x.shape[-1], count, f"{node.op_type}: the hidden size")])
    has_matrices(x, f"{node.op_type}: the streams")
    return x


def _gates(gates: Tensor, streams: Tensor) -> Tensor:
    if gates.ndim == streams.ndim:
        return gates
    is_flattened = gates.shape[-1:] == (streams.shape[-2] * streams.shape[-1],)
    return gates.reshape(streams.shape) if is_flattened else expand_dims(gates, -1)


@converts(MS + "BranchwiseRMSNorm")
def _branchwise_rms_norm(node: Node) -> Tensor:
    streams, weight = _streams(node), node.optional(1)
    weight = None if weight is None else weight.reshape([-1, streams.shape[-1]])
    return stream_rms_norm(streams, weight, node["epsilon"]).reshape(node.input(0).shape)


@converts(MS + "HyperConnectionPreMix")
def _pre_mix(node: Node) -> Tensor:
    streams = _streams(node)
    return merge_streams(streams, _gates(node.input(1), streams), node["reduction_scale"])


@converts(MS + "HyperConnectionPostMix")
def _post_mix(node: Node) -> Tensor:
    streams = _streams(node)
    y = update_streams(streams, node.input(1), _gates(node.input(2), streams), node.optional(3))
    return y.reshape(node.input(0).shape)


@converts(MS + "EngramGate")
def _engram_gate(node: Node) -> Any:
    key, query, value, key_weight, query_weight = node.of_one_dtype(0, 1, 2, 3, 4)
    y = engram_gate(key, query, value, key_weight, query_weight, node["epsilon"])
    return y, stream_rms_norm(y, node.input(5), node["epsilon"]) if node.wants(1) else None
