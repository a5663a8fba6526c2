"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims
from pir.ops.movement import reshaped
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converts, pull_back
from prim_rules.batch_norm import normalised_batch
from prim_rules.normalizations import standardized_gradients
from prim_rules.precision import computed_in


def _statistics(x: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    """The mean and the reciprocal of the deviation, which PyTorch hands to the backward op."""
    x = pk.cast(x, computed_in(x.dtype))
    return [pk.mean(x, axes, keepdim=True), pk.rsqrt(pk.var(x, axes, False, keepdim=True) + epsilon)]


def _with_statistics(call: Call, y: Tensor, statistics: Sequence[Tensor]) -> list[Tensor]:
    shapes = map(call.shape_of, call.example[1:])
    return [y, *(reshaped(each, shape) for each, shape in zip(statistics, shapes, strict=False))]


def _gradients(
    call: Call, cotangent: Tensor, x: Tensor, axes: Any, statistics: Any, weight: Any, factors: Any, wanted: Any
) -> list[Tensor | None]:
    """For x, the weight and the bias, the last two broadcasting to x in the shape `factors`."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    mean, scale = (reshaped(each, kept) for each in statistics)
    weight = pk.ones(factors, x.dtype) if weight is None else reshaped(weight, factors)
    found = standardized_gradients(
        pk.cast(x, computed_in(x.dtype)), reshaped(cotangent, x.shape), mean, scale, weight, axes
    )
    return _where_wanted(call, found, wanted)


def _where_wanted(call: Call, gradients: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        reshaped(gradient, call.shape_of(example)) if is_wanted and example is not None else None
        for gradient, example, is_wanted in zip(gradients, call.example, wanted, strict=True)
    ]


@converts("layer_norm")
def layer_norm(call: Call, x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float, _: bool = False) -> Tensor:
    return pk.layer_norm(x, shape, weight, bias, epsilon)


@converts("native_layer_norm")
def native_layer_norm(call: Call, x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float) -> list[Tensor]:
    y = layer_norm(call, x, shape, weight, bias, epsilon)
    return _with_statistics(call, y, _statistics(x, list(range(-len(shape), 0)), epsilon))


@converts("native_layer_norm_backward")
def layer_norm_backward(call: Call, cotangent: Tensor, x: Tensor, shape: Any, *rest: Any) -> list[Tensor | None]:
    mean, scale, weight, _, wanted = rest
    axes = list(range(x.ndim - len(shape), x.ndim))
    return _gradients(call, cotangent, x, axes, (mean, scale), weight, x.shape[axes[0] :], wanted)


@converts("rms_norm")
def rms_norm(call: Call, x: Tensor, shape: Any, weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = float(np.finfo(computed_in(x.dtype)).eps) if epsilon is None else epsilon
    return pk.rms_norm(x, shape, weight, epsilon)


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return reshaped(x, [x.shape[0], groups, x.shape[1] // groups, dims.product(x.shape[2:])])


@converts("native_group_norm")
def group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    groups, epsilon = rest[-2:]
    y = pk.group_norm(x, groups, epsilon, weight, bias)
    return _with_statistics(call, y, _statistics(_in_groups(x, groups), [2, 3], epsilon))


@converts("native_group_norm_backward")
def group_norm_backward(call: Call, cotangent: Tensor, x: Tensor, *rest: Any) -> list[Tensor | None]:
    mean, scale, weight, *_, groups, wanted = rest
    x = _in_groups(x, groups)
    return _gradients(call, cotangent, x, [2, 3], (mean, scale), weight, [*x.shape[1:3], 1], wanted)


def _batch_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@converts("_native_batch_norm_legit_functional")
def batch_norm(call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> list[Tensor]:
    """After y and the batch's statistics come the new running ones, in which PyTorch's variance is unbiased."""
    training, momentum, epsilon = rest
    y = normalised_batch(x, mean, variance, weight, bias, training, epsilon=epsilon)
    if not training:
        unused = [pk.zeros(call.shape_of(example), x.dtype) for example in call.example[1:3]]
        return [y, *unused, mean, variance][: len(call.example)]
    results = _with_statistics(call, y, _statistics(x, _batch_axes(x), epsilon))
    if len(call.example) == len(results):
        return results
    x = pk.stop_gradient(pk.cast(x, computed_in(x.dtype)))
    seen = (mean, pk.mean(x, _batch_axes(x))), (variance, pk.var(x, _batch_axes(x)))
    return results + [old * (1 - momentum) + new * momentum for old, new in seen]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(call: Call, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    return batch_norm(call, x, weight, bias, None, None, *rest)


@converts("_native_batch_norm_legit_no_training")
def batch_norm_in_inference(call: Call, *arguments: Any) -> list[Tensor]:
    return batch_norm(call, *arguments[:5], False, *arguments[5:])


@converts("native_batch_norm_backward")
def batch_norm_backward(call: Call, cotangent: Tensor, x: Tensor, weight: Any, *rest: Any) -> list[Tensor | None]:
    mean, variance, *statistics, training, epsilon, wanted = rest
    channels = x.shape[1]
    if training:
        return _gradients(
            call, cotangent, x, _batch_axes(x), statistics, weight, [channels, *[1] * (x.ndim - 2)], wanted
        )
    weight = pk.ones([channels], x.dtype) if weight is None else weight

    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return normalised_batch(x, mean, variance, weight, bias, epsilon=epsilon)

    return _where_wanted(call, pull_back(forward, cotangent, x, weight, pk.zeros_like(weight), wanted=wanted), wanted)
