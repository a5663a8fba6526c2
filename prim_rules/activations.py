"""Activation functions."""

from __future__ import annotations

import math

from pir import Tensor, register_composite
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError
from pir.ops import erf, exp, log, logistic, max, stop_gradient, sum, tanh, where
from pir.types import reduction_axes
from prim_rules.precision import real_valued

__all__ = ["gelu", "log_softmax", "relu", "sigmoid", "silu", "softmax"]


@register_composite("relu")
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return where(x <= 0, 0, x)  # NaN passes, and the gradient at 0 is 0


@register_composite("sigmoid")
@real_valued
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return logistic(x)


@register_composite("silu")
@real_valued
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@register_composite("gelu")
@real_valued
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """x times the normal distribution function at x, or its approximation by tanh."""
    if approximate not in (True, False):
        raise ArgumentError(f"gelu: approximate must be True or False, but is {approximate!r}")
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _shifted(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    # The shift cancels in the result, so it needs no gradient.
    return x - stop_gradient(max(x, axes, keepdim=True))


@real_valued
def _softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    weights = exp(_shifted(x, axes))
    return weights * (1 / sum(weights, axes, keepdim=True))  # one division a row


@real_valued
def _log_softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shifted = _shifted(x, axes)
    return shifted - log(sum(exp(shifted), axes, keepdim=True))


@register_composite("softmax")
def softmax(x: Tensor, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """Exponentiate and normalise along `axis`, after a cast to `dtype`. A 0-d input gives 1."""
    return _softmax(x if dtype is None else x.astype(dtype), reduction_axes(axis, x.ndim))


@register_composite("log_softmax")
def log_softmax(x: Tensor, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of softmax, without its underflow. A 0-d input gives 0."""
    return _log_softmax(x if dtype is None else x.astype(dtype), reduction_axes(axis, x.ndim))
