"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.errors import ArgumentError, ShapeError
from pir.ops import moveaxis, pad_constant, rsqrt, scan, sqrt, stop_gradient, sum_to, windows, with_shape, zeros_like
from pir.ops.movement import reshaped
from pir.types import as_axis, as_shape, shape_text
from prim_rules.arguments import divided, number, static_int, whole
from prim_rules.elementwise import guarded_sqrt
from prim_rules.layouts import channels_first, in_format, per_channel, with_bias
from prim_rules.precision import real_valued
from prim_rules.reductions import mean

__all__ = [
    "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm", "spectral_norm", "weight_norm",
]  # fmt: skip


def _unit_square(x: Tensor, axes: Any, epsilon: float) -> Tensor:
    return x * rsqrt(mean(x * x, axes, keepdim=True) + number(epsilon, "epsilon", at_least=0))


def _standardised(x: Tensor, axes: Any, epsilon: float) -> Tensor:
    return _unit_square(x - mean(x, axes, keepdim=True), axes, epsilon)  # two passes: E[x²] - E[x]² would cancel


def norm_statistics(x: Tensor, axes: Any, epsilon: float, centred: bool = True) -> tuple[Tensor, Tensor]:
    """What a layer norm subtracts and what it then multiplies by, in float32 at least. An RMS norm is not `centred`."""
    x = x.astype(dtypes.promote(x.dtype, dtypes.FLOAT32))
    centre = mean(x, axes, keepdim=True)
    factor = rsqrt(mean((x - centre if centred else x) ** 2, axes, keepdim=True) + epsilon)
    return centre if centred else zeros_like(centre), factor


def _last_axes(x: Tensor, normalized_shape: Any, name: str) -> tuple[Tensor, tuple[int, ...]]:
    shape = as_shape(normalized_shape)
    if not 0 < len(shape) <= x.ndim:
        raise ShapeError(f"{name}: normalized_shape must be the last sizes of {x.type}, but is {shape_text(shape)}")
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    return with_shape(x, x.shape[: axes[0]] + shape, f"{name}: x, by normalized_shape,"), axes


def _per_element(factor: Tensor, shape: Any, name: str) -> Tensor:
    what = f"{name}, one for each normalised element,"
    if factor.ndim == 1 < len(shape):  # Paddle keeps the factors of several axes flat
        return reshaped(with_shape(factor, [dims.product(shape)], what), shape)
    return with_shape(factor, shape, what)


def _scaled_by_channel(y: Tensor, weight: Tensor | None, bias: Tensor | None, name: str) -> Tensor:
    return with_bias(y if weight is None else y * per_channel(weight, y, f"{name}: weight"), bias, name)


@register_composite("layer_norm")
@real_valued
def layer_norm(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """Give the last axes, of `normalized_shape`, mean 0 and variance 1; then scale and shift."""
    x, axes = _last_axes(x, normalized_shape, "layer_norm")
    y, shape = _standardised(x, axes, epsilon), x.shape[axes[0] :]
    if weight is not None:
        y = y * _per_element(weight, shape, "layer_norm: weight")
    return y if bias is None else y + _per_element(bias, shape, "layer_norm: bias")


@register_composite("rms_norm")
@real_valued
def rms_norm(x: Tensor, normalized_shape: Any, weight: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    """Give the last axes, of `normalized_shape`, a mean square of 1; then scale."""
    x, axes = _last_axes(x, normalized_shape, "rms_norm")
    y = _unit_square(x, axes, epsilon)
    return y if weight is None else y * _per_element(weight, x.shape[axes[0] :], "rms_norm: weight")


@register_composite("group_norm")
@real_valued
def group_norm(
    x: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """Give each sample's groups of channels mean 0 and variance 1; then scale and shift each channel."""
    x = channels_first(x, data_format, "group_norm")
    groups = static_int(num_groups, "group_norm: num_groups", at_least=1)
    members = divided(x.shape[1], groups, "group_norm: the number of channels")
    grouped = reshaped(x, [x.shape[0], groups, members, *x.shape[2:]])
    y = reshaped(_standardised(grouped, tuple(range(2, grouped.ndim)), epsilon), x.shape)
    return in_format(_scaled_by_channel(y, weight, bias, "group_norm"), data_format)


@register_composite("instance_norm")
@real_valued
def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
) -> Tensor:
    """Give each channel of each sample mean 0 and variance 1; then scale and shift it.

    The running statistics are read when `use_input_stats` is false. As in Paddle they are never updated,
    so `momentum` has no effect.
    """
    x, eps = channels_first(x, data_format, "instance_norm"), number(eps, "instance_norm: eps", at_least=0)
    if use_input_stats:
        if x.ndim == 2:
            raise ShapeError(f"instance_norm: x must have an axis beside batch and channels, but is {x.type}")
        y = _standardised(x, tuple(range(2, x.ndim)), eps)
    elif running_mean is None or running_var is None:
        raise ArgumentError("instance_norm: use_input_stats=False needs running_mean and running_var")
    else:
        centred = x - per_channel(running_mean, x, "instance_norm: running_mean")
        y = centred * rsqrt(per_channel(running_var, x, "instance_norm: running_var") + eps)
    return in_format(_scaled_by_channel(y, weight, bias, "instance_norm"), data_format)


@register_composite("standardized_gradients")
@real_valued
def standardized_gradients(
    x: Tensor, cotangent: Tensor, center: Tensor, scale: Tensor, weight: Tensor, axis: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of (x - center) * scale * weight + bias for x, the weight and the bias.

    It serves a front end whose backward pass is given saved statistics: `center` is the mean of x over `axis`,
    and `scale` the reciprocal of its deviation, both with the axes kept.
    """
    unit, pulled = (x - center) * scale, cotangent * weight
    through_statistics = mean(pulled, axis, keepdim=True) + unit * mean(pulled * unit, axis, keepdim=True)
    of_x = (pulled - through_statistics) * scale
    return of_x, sum_to(cotangent * unit, weight.shape), sum_to(cotangent, weight.shape)


@register_composite("local_response_norm")
@real_valued
def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, data_format: str = "NCHW"
) -> Tensor:
    """x / (k + alpha * the mean of x² over `size` neighbouring channels) ** beta."""
    x = channels_first(x, data_format, "local_response_norm")
    size = static_int(size, "local_response_norm: size", at_least=1)
    before, after = ([0, amount, *[0] * (x.ndim - 2)] for amount in (size // 2, (size - 1) // 2))
    energy = windows(pad_constant(x * x, before, after), [1], [size], [1], [1]).sum(-1)
    return in_format(x * (k + energy * (alpha / size)) ** -beta, data_format)


@register_composite("mean_variance_norm")
@real_valued
def mean_variance_norm(x: Tensor, axis: Any = None, epsilon: float = 1e-9) -> Tensor:
    """(x - mean) / (standard deviation + epsilon) over `axis`: one axis, several, or None for all."""
    centred = x - mean(x, axis, keepdim=True)
    return centred / (guarded_sqrt(mean(centred * centred, axis, keepdim=True)) + epsilon)


@register_composite("weight_norm")
@real_valued
def weight_norm(v: Tensor, g: Tensor, axis: int | None = 0) -> Tensor:
    """Rescale each slice of `v` along `axis`, or with None all of it, to the length that `g` gives."""
    kept = None if axis is None else as_axis(axis, v.ndim)
    lengths = [size if each == kept else 1 for each, size in enumerate(v.shape)]
    g = with_shape(reshaped(g, [g.size]), [dims.product(lengths)], "weight_norm: g, flattened,")
    squares = (v * v).sum([each for each in range(v.ndim) if each != kept], keepdim=True)
    return v * (reshaped(g, lengths) * rsqrt(squares))


@register_composite("spectral_norm")
@real_valued
def spectral_norm(
    weight: Tensor, u: Tensor, v: Tensor, axis: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> Tensor:
    """Divide `weight`, seen as a matrix with `axis` for its rows, by an estimate of its largest singular value.

    `u` and `v` are guesses at the singular vectors. Power iteration improves them, and they take no gradient.
    """
    rows = moveaxis(weight, axis, 0)
    matrix = reshaped(rows, [rows.shape[0], dims.product(rows.shape[1:])])
    fixed = stop_gradient(matrix)

    def unit(x: Tensor) -> Tensor:
        return x / (sqrt((x * x).sum()) + eps)

    def improved(vectors: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        right = unit(vectors[0] @ fixed)
        return (unit(fixed @ right), right), None

    u = with_shape(u, matrix.shape[:1], "spectral_norm: u, one for each row,")
    v = with_shape(v, matrix.shape[1:], "spectral_norm: v, one for each column,")
    count = whole(power_iters, "spectral_norm: power_iters", at_least=0)
    (u, v), _ = scan(improved, (stop_gradient(u), stop_gradient(v)), None, count)
    return weight / (u @ matrix @ v)
