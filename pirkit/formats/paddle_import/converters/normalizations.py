"""Normalisation layers."""

from __future__ import annotations

from typing import Any

from pir import Tensor, ops
from pir.types import as_axis
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts, direct
from prim_rules.batch_norm import normalised_batch, running_statistics

direct("spectral_norm", rules.spectral_norm, "power_iters", "eps", axis="dim")


def _channel_side(node: Node) -> str:
    return "NHWC" if node["data_format"].endswith("C") and node["data_format"] != "NC" else "NCHW"


@converts("batch_norm", "sync_batch_norm")
def _batch_norm(node: Node) -> tuple[Tensor, ...]:
    x, mean, variance, weight, bias = node.inputs
    training = not node["use_global_stats"] and (not node["is_test"] or node["trainable_statistics"])
    layout = _channel_side(node)
    y = normalised_batch(x, mean, variance, weight, bias, training, node["momentum"], node["epsilon"], layout)
    if not training:
        return y, mean, variance
    return y, *map(ops.stop_gradient, running_statistics(x, mean, variance, node["momentum"], layout))


@converts("layer_norm")
def _layer_norm(node: Node) -> Any:
    x, weight, bias = node.inputs
    axes = list(range(as_axis(node["begin_norm_axis"], x.ndim), x.ndim))
    y = rules.layer_norm(x, x.shape[axes[0] :], weight, bias, node["epsilon"])
    return (y, rules.mean(x, axes), rules.var(x, axes, unbiased=False)) if node.wants(1) or node.wants(2) else y


@converts("group_norm")
def _group_norm(node: Node) -> Tensor:
    x, weight, bias = node.inputs
    return rules.group_norm(x, node["groups"], node["epsilon"], weight, bias, _channel_side(node))


@converts("instance_norm")
def _instance_norm(node: Node) -> Tensor:
    x, weight, bias = node.inputs
    return rules.instance_norm(x, weight=weight, bias=bias, eps=node["epsilon"])
