"""Normalisations."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.ops import rsqrt, zeros_like
from pir.ops.operands import broadcast
from pir.types import as_axis
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.batch_norm import normalised_batch, running_statistics
from prim_rules.normalizations import (
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    mean_variance_norm,
    norm_statistics,
    rms_norm,
)
from prim_rules.norms import normalize
from prim_rules.shapes import flip, repeat_interleave


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> Any:
    x, scale, bias = node.in_precision(node.input(0), "stash_type"), node.input(1), node.optional(2)
    axes = tuple(range(as_axis(node["axis"], x.ndim), x.ndim))
    shape, epsilon = x.shape[axes[0] :], node["epsilon"]
    if all(factor is None or factor.shape == shape for factor in (scale, bias)):
        y = layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = layer_norm(x, shape, epsilon=epsilon) * broadcast(scale, x.shape, "LayerNormalization: the scale")
        y = y if bias is None else y + broadcast(bias, x.shape, "LayerNormalization: the bias")
    y = y.astype(node.input(0).dtype)
    if not node.wants(1) and not node.wants(2):
        return y
    return y, *(statistic.astype(node.dtype("stash_type")) for statistic in norm_statistics(x, axes, epsilon))


@converts("RMSNormalization")
def _rms_normalization(node: Node) -> Tensor:
    x, scale = node.in_precision(node.input(0), "stash_type"), node.input(1)
    shape = x.shape[as_axis(node["axis"], x.ndim) :]
    if scale.shape == shape and scale.dtype == x.dtype:
        return rms_norm(x, shape, scale, node["epsilon"])
    y = rms_norm(x, shape, epsilon=node["epsilon"]) * broadcast(scale, x.shape, "RMSNormalization: the scale")
    return y.astype(scale.dtype)


@converts("GroupNormalization")
def _group_normalization(node: Node) -> Tensor:
    x, scale, bias = node.input(0), node.input(1), node.input(2)
    groups = node["num_groups"]
    if node.opset < 21 and x.ndim > 1 and groups > 0:  # there was a factor for each group
        scale, bias = (repeat_interleave(factor, x.shape[1] // groups, 0) for factor in (scale, bias))
    return group_norm(node.in_precision(x, "stash_type"), groups, node["epsilon"], scale, bias).astype(x.dtype)


@converts("InstanceNormalization")
def _instance_normalization(node: Node) -> Tensor:
    return instance_norm(node.input(0), weight=node.input(1), bias=node.input(2), eps=node["epsilon"])


@converts("BatchNormalization")
def _batch_normalization(node: Node) -> Any:
    original, *factors = (node.input(position) for position in range(5))
    x = original.reshape(-1, 1) if original.ndim == 1 else original
    if node.get("spatial", 1) == 0:  # up to opset 8: factors for each element of a sample
        x, factors = x.reshape(x.shape[0], factors[0].size), [factor.reshape(factor.size) for factor in factors]
    scale, bias, running_mean, running_var = factors
    training = bool(node["training_mode"]) if node.opset >= 14 else any(map(node.wants, range(1, 5)))
    y = normalised_batch(x, running_mean, running_var, scale, bias, training=training, epsilon=node["epsilon"])
    y = y if y.shape == original.shape else y.reshape(original.shape)
    if not training:
        return y
    statistics = list(running_statistics(x, running_mean, running_var, node["momentum"]))
    if node.wants(3) or node.wants(4):  # the standard leaves them open; these are onnxruntime's and cuDNN's
        mean, variance = running_statistics(x, zeros_like(running_mean), zeros_like(running_var), 0.0)
        statistics += [mean, rsqrt(variance + node["epsilon"])]
    return y, *(each.reshape(node.input(3).shape) for each in statistics)


@converts("LRN")
def _lrn(node: Node) -> Tensor:
    x, options = node.input(0), (node["size"], node["alpha"], node["beta"], node["bias"])
    if node["size"] % 2:
        return local_response_norm(x, *options)
    return flip(local_response_norm(flip(x, 1), *options), 1)  # an even window leans the other way


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Tensor:
    x = node.input(0)
    least = float(np.finfo(dtypes.promote(x.dtype, dtypes.FLOAT32)).tiny)  # only so that a norm of 0 gives 0
    return normalize(x, node["p"], node["axis"], least)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Tensor:
    return mean_variance_norm(node.input(0), node["axes"] or None, node.get("epsilon", 1e-9))
