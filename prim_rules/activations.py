"""Activation functions. Each passes NaN on, and at a kink has the gradient that PyTorch gives."""

from __future__ import annotations

import math

from pir import Tensor, register_composite
from pir.attributes import frozen
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError
from pir.ops import abs, erf, exp, expm1, iota, log1p, logistic, max, require, stop_gradient, sum, tanh, where
from pir.ops.operands import broadcast
from pir.types import as_axis, reduction_axes
from prim_rules.arguments import number, one_of, whole
from prim_rules.layouts import is_channels_last
from prim_rules.precision import real_valued
from prim_rules.reductions import argmax
from prim_rules.shapes import split, unflatten

__all__ = [
    "celu", "elu", "gelu", "glu", "hardmax", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "log_sigmoid", "log_softmax", "maxout", "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softmax",
    "softplus", "softshrink", "softsign", "stanh", "swiglu", "swish", "tanhshrink", "thresholded_relu",
]  # fmt: skip


@register_composite("relu")
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return where(x <= 0, 0, x)  # NaN passes, and the gradient at 0 is 0


@register_composite("relu6")
def relu6(x: Tensor) -> Tensor:
    """min(max(x, 0), 6)."""
    return hardtanh(x, 0, 6)


@register_composite("hardtanh")
def hardtanh(x: Tensor, min: float = -1.0, max: float = 1.0) -> Tensor:
    """Limit x to [min, max]. Unlike that of `clip`, the gradient at a bound is 0."""
    number(max, "hardtanh: max", at_least=number(min, "hardtanh: min"))
    min, max = frozen((min, max))  # Python's numbers widen no dtype, and its ints keep an integer x one
    return where(x <= min, min, where(x >= max, max, x))


@register_composite("thresholded_relu")
def thresholded_relu(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    """x above `threshold`, else `value`."""
    return where(x <= number(threshold, "thresholded_relu: threshold"), number(value, "thresholded_relu: value"), x)


@register_composite("leaky_relu")
@real_valued
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x above 0, else negative_slope * x."""
    return where(x > 0, x, x * number(negative_slope, "leaky_relu: negative_slope"))


@register_composite("prelu")
def prelu(x: Tensor, weight: Tensor, data_format: str = "NCHW") -> Tensor:
    """x above 0, else weight * x. A vector holds one slope, or one for each channel; other weights broadcast."""
    channels_last = is_channels_last(data_format, "prelu")
    if weight.size == 1:
        weight = weight.reshape(())
    elif weight.ndim == 1 and not channels_last:
        weight = weight.reshape([weight.size] + [1] * (x.ndim - 2))
    return where(x > 0, x, x * broadcast(weight, x.shape, "prelu: weight"))


def _exponential_below_zero(x: Tensor, alpha: float, rate: float = 1) -> Tensor:
    below = where(x > 0, 0, x)  # or exp would overflow, and its gradient be NaN, where it is not used
    return where(x > 0, x, alpha * expm1(below if rate == 1 else below * rate))


@register_composite("elu")
@real_valued
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x above 0, else alpha * (exp(x) - 1)."""
    return _exponential_below_zero(x, number(alpha, "elu: alpha"))


@register_composite("celu")
@real_valued
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x above 0, else alpha * (exp(x / alpha) - 1)."""
    if (alpha := number(alpha, "celu: alpha")) == 0:
        raise ArgumentError("celu: alpha must not be 0")
    return _exponential_below_zero(x, alpha, 1 / alpha)


@register_composite("selu")
@real_valued
def selu(x: Tensor, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    """scale * elu(x, alpha)."""
    return number(scale, "selu: scale") * _exponential_below_zero(x, number(alpha, "selu: alpha"))


@register_composite("sigmoid")
@real_valued
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return logistic(x)


@register_composite("hardsigmoid")
@real_valued
def hardsigmoid(x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    """slope * x + offset, limited to [0, 1]."""
    return hardtanh(x * number(slope, "hardsigmoid: slope") + number(offset, "hardsigmoid: offset"), 0, 1)


@register_composite("silu")
@real_valued
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@register_composite("swish")
@real_valued
def swish(x: Tensor, beta: float = 1.0) -> Tensor:
    """x * sigmoid(beta * x)."""
    return silu(x) if beta == 1 else x * sigmoid(x * number(beta, "swish: beta"))


@register_composite("hardswish")
@real_valued
def hardswish(x: Tensor) -> Tensor:
    """x * relu6(x + 3) / 6."""
    return x * (relu6(x + 3) * (1 / 6))


@register_composite("gelu")
@real_valued
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """x times the normal distribution function at x, or its approximation by tanh."""
    one_of(approximate, (True, False), "gelu: approximate")
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def log1p_exp(x: Tensor) -> Tensor:
    """log(1 + exp(x)) without overflow. Each branch is the whole smooth function, so all derivatives hold at 0."""
    return where(x > 0, x, 0) + log1p(exp(where(x > 0, -x, x)))


@register_composite("softplus")
@real_valued
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """log(1 + exp(beta * x)) / beta; x itself where beta * x exceeds `threshold`."""
    if (beta := number(beta, "softplus: beta")) == 0:
        raise ArgumentError("softplus: beta must not be 0")
    scaled = x if beta == 1 else x * beta
    smooth = log1p_exp(scaled) if beta == 1 else log1p_exp(scaled) / beta
    return smooth if threshold == math.inf else where(scaled > number(threshold, "softplus: threshold"), x, smooth)


@register_composite("log_sigmoid")
@real_valued
def log_sigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x)), without its underflow."""
    return -log1p_exp(-x)


@register_composite("mish")
@real_valued
def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))."""
    return x * tanh(log1p_exp(x))


@register_composite("softsign")
@real_valued
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return x / (1 + abs(x))


@register_composite("stanh")
@real_valued
def stanh(x: Tensor, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    """scale_b * tanh(scale_a * x)."""
    return number(scale_b, "stanh: scale_b") * tanh(x * number(scale_a, "stanh: scale_a"))


@register_composite("hardshrink")
@real_valued
def hardshrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """0 within `threshold` of 0, else x."""
    return where(abs(x) <= number(threshold, "hardshrink: threshold"), 0, x)


@register_composite("softshrink")
@real_valued
def softshrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """Move x towards 0 by `threshold`, but not past it."""
    threshold = number(threshold, "softshrink: threshold", at_least=0)
    return where(abs(x) <= threshold, 0, where(x > 0, x - threshold, x + threshold))


@register_composite("shrink")
def shrink(x: Tensor, threshold: float, bias: float) -> Tensor:
    """0 within `threshold` of 0, and otherwise x moved towards 0 by `bias`. It takes integers too."""
    threshold, bias = number(threshold, "shrink: threshold"), number(bias, "shrink: bias")
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0)).astype(x.dtype)


@register_composite("tanhshrink")
@real_valued
def tanhshrink(x: Tensor) -> Tensor:
    """x - tanh(x)."""
    return x - tanh(x)


@register_composite("glu")
@real_valued
def glu(x: Tensor, axis: int = -1) -> Tensor:
    """a * sigmoid(b), for the halves a and b of `axis`."""
    value, gate = split(x, 2, axis)
    return value * sigmoid(gate)


@register_composite("swiglu")
@real_valued
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """silu(x) * y. Without y, they are the halves of the last axis."""
    gate, value = split(x, 2, -1) if y is None else (x, y)
    return silu(gate) * value


@register_composite("maxout")
def maxout(x: Tensor, groups: int, axis: int = 1) -> Tensor:
    """The largest of each run of `groups` channels."""
    axis, run = as_axis(axis, x.ndim), whole(groups, "maxout: groups", at_least=1)
    require(x.shape[axis] % run, "==", 0, f"maxout: the number of channels must be a multiple of groups, {run}")
    return max(unflatten(x, axis, [-1, run]), axis + 1)


def below_largest(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """x - max(x), which exp cannot overflow. The shift cancels in a softmax, so it needs no gradient."""
    return x - stop_gradient(max(x, axes, keepdim=True))


@real_valued
def _softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    weights = exp(below_largest(x, axes))
    return weights * (1 / sum(weights, axes, keepdim=True))  # one division a row


@real_valued
def _log_softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shifted = below_largest(x, axes)
    # The largest element adds 1 to the sum, which would round away the rest, and so a log-probability near 0.
    is_largest = (shifted == 0).astype(x.dtype)
    excess = sum(exp(shifted) - is_largest, axes, keepdim=True) + (sum(is_largest, axes, keepdim=True) - 1)
    return shifted - log1p(excess)


@register_composite("softmax")
def softmax(x: Tensor, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """Exponentiate and normalise along `axis`, after a cast to `dtype`. A 0-d input gives 1."""
    return _softmax(x if dtype is None else x.astype(dtype), reduction_axes(axis, x.ndim))


@register_composite("safe_softmax")
def safe_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`softmax`, but a row that is -inf throughout gives zeros."""
    is_masked = (x == -math.inf).all(axis, keepdim=True)
    return where(is_masked, 0, softmax(where(is_masked, 0, x), axis))


@register_composite("log_softmax")
def log_softmax(x: Tensor, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of softmax, without its underflow. A 0-d input gives 0."""
    return _log_softmax(x if dtype is None else x.astype(dtype), reduction_axes(axis, x.ndim))


@register_composite("hardmax")
def hardmax(x: Tensor, axis: int = -1) -> Tensor:
    """1 at the first largest element along `axis`, and 0 elsewhere."""
    rows = x.reshape(x.shape or (1,))
    if rows.shape[as_axis(axis, rows.ndim)] == 0:
        return x
    chosen: Tensor = iota(rows.shape, axis) == argmax(rows, axis, keepdim=True)
    return chosen.astype(x.dtype).reshape(x.shape)
