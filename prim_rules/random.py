"""Rules that draw random numbers. With a `seed`, a rule draws the same numbers at every run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from pir import Tensor, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError
from pir.ops import (
    arange,
    argsort,
    broadcast_to,
    broadcast_together,
    cos,
    cumsum,
    expand_dims,
    floor,
    full,
    gather_axes,
    log,
    log1p,
    maximum,
    random_uniform,
    require,
    sqrt,
    stop_gradient,
    sum,
    where,
    zeros_like,
)
from pir.ops.operands import Operand, promoted
from pir.types import as_shape, reduction_axes
from prim_rules.activations import hardmax, softmax
from prim_rules.arguments import has_dtype, has_rank, in_range, number, one_of, share, whole
from prim_rules.elementwise import isfinite
from prim_rules.precision import computed_in, or_float32, real_valued
from prim_rules.shapes import narrow

__all__ = [
    "bernoulli", "dropout", "gumbel_softmax", "multinomial", "normal", "rand", "randint", "randn", "randperm",
    "uniform",
]  # fmt: skip


@register_composite("dropout")
@real_valued
def dropout(
    x: Tensor,
    p: float | Tensor = 0.5,
    axis: Any = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    *,
    seed: int | None = None,
    return_mask: bool = False,
) -> Any:
    """Zero each element with probability `p`, whatever it held.

    "upscale_in_train" divides what is kept by 1 - p; "downscale_in_infer" multiplies by 1 - p when not training.
    With `axis`, the mask varies along those axes only. With `seed`, it is the same at every run.
    With `return_mask`, the result is (y, mask), where the bool mask marks what was kept.
    A `p` that is a tensor has one element, and gets no gradient.
    """
    p = _probability(p)
    one_of(mode, ("upscale_in_train", "downscale_in_infer"), "dropout: mode")
    varying = reduction_axes(axis, x.ndim)
    upscale, known = mode == "upscale_in_train", None if isinstance(p, Tensor) else p
    kept: Tensor | bool
    if not training or known == 0:
        y, kept = x if upscale or known == 0 else x * (1 - p), True
    elif known == 1:
        y, kept = zeros_like(x), False
    else:
        draws = random_uniform([size if i in varying else 1 for i, size in enumerate(x.shape)], seed=seed)
        kept = broadcast_to(draws >= p, x.shape)
        share_kept = where(p == 1, 1, 1 - p) if known is None else 1 - known
        y = where(kept, x * (1 / share_kept) if upscale else x, 0)
    return (y, full(x.shape, kept, dtypes.BOOL)) if return_mask else y


def _probability(p: Any) -> Any:
    if not isinstance(p, Tensor):
        return share(p, "dropout: p")
    if p.size != 1:
        raise ArgumentError(f"dropout: p must have one element, but is {p.type}")
    return in_range(stop_gradient(p.reshape(()).astype(dtypes.to_float(p.dtype))), 0, 1, "dropout: p")


@register_composite("uniform")
def uniform(
    shape: Any, dtype: DTypeLike | None = None, min: float = -1.0, max: float = 1.0, seed: int | None = 0
) -> Tensor:
    """Uniform between `min` and `max`. As in Paddle, a `seed` of 0 is no seed."""
    low, dtype = number(min, "uniform: min"), or_float32(dtype)
    high = number(max, "uniform: max", at_least=low)
    draws = random_uniform(shape, dtype, seed or None)
    return draws if (low, high) == (0, 1) else (low + (high - low) * draws.astype(computed_in(dtype))).astype(dtype)


@register_composite("rand")
def rand(shape: Any, dtype: DTypeLike | None = None, *, seed: int | None = None) -> Tensor:
    """Uniform in [0, 1)."""
    return random_uniform(shape, or_float32(dtype), seed)


@register_composite("randn")
def randn(shape: Any, dtype: DTypeLike | None = None, *, seed: int | None = None) -> Tensor:
    """Normal with mean 0 and variance 1, by the Box-Muller transform."""
    dtype = or_float32(dtype)
    radial, angular = random_uniform([2, *as_shape(shape)], computed_in(dtype), seed)
    return (sqrt(-2 * log1p(-radial)) * cos(2 * math.pi * angular)).astype(dtype)


@register_composite("normal")
def normal(mean: Operand = 0.0, std: Operand = 1.0, shape: Any = None, *, seed: int | None = None) -> Tensor:
    """Normal with `mean` and `std`, numbers or tensors, through which gradients flow. `shape` defaults to theirs."""
    if not isinstance(std, Tensor):
        number(std, "normal: std", at_least=0)
    elif std.dtype != dtypes.BOOL:
        std = in_range(std, 0, None, "normal: std", allows_nan=True)
    mean, std = broadcast_together(*promoted(mean, std, floating=True), name="normal")
    shape = mean.shape if shape is None else as_shape(shape)
    noise = randn(shape, computed_in(mean.dtype), seed=seed)
    return (broadcast_to(mean, shape) + std * noise).astype(mean.dtype)


def _require_exact(least: Dim, most: Dim, dtype: dtypes.DType, name: str) -> None:
    """Demand that `dtype` tells apart all the integers that may be drawn."""
    if dtype in dtypes.FLOATS:
        highest = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        lowest = -highest
    else:
        lowest, highest = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
    require(least, ">=", lowest, f"{name}: the least result must fit in {dtype}")
    require(highest, ">=", most, f"{name}: the largest result must fit in {dtype}")


@register_composite("randint")
def randint(
    low: int = 0,
    high: int | None = None,
    shape: Sequence[Dim] = (1,),
    dtype: DTypeLike | None = None,
    *,
    seed: int | None = None,
) -> Tensor:
    """Uniform integers in [low, high), or in [0, low). They are int64 by default."""
    start, stop = (whole(bound, "randint: a bound") for bound in ((0, low) if high is None else (low, high)))
    dtype = dtypes.INT64 if dtype is None else dtypes.as_dtype(dtype)
    require(stop, ">=", start + 1, "randint: high must be above low")
    require(2**53, ">=", stop - start, "randint: the range must hold at most 2**53 integers")
    _require_exact(start, stop - 1, dtype, "randint")
    offsets = floor(random_uniform(shape, dtypes.FLOAT64, seed) * (stop - start)).astype(dtypes.INT64)
    return (offsets + start).astype(dtype)


@register_composite("randperm")
def randperm(n: Dim, dtype: DTypeLike = "int64", *, seed: int | None = None) -> Tensor:
    """The numbers from 0 to n - 1 in a random order."""
    count = whole(n, "randperm: n", at_least=0)
    _require_exact(0, count - 1, dtypes.as_dtype(dtype), "randperm")
    return argsort(random_uniform([count], dtypes.FLOAT64, seed)).astype(dtype)


@register_composite("bernoulli")
@real_valued
def bernoulli(x: Tensor, *, seed: int | None = None) -> Tensor:
    """1 with the probability x, else 0. An x outside [0, 1] is an error."""
    return (random_uniform(x.shape, x.dtype, seed) < in_range(x, 0, 1, "bernoulli: each probability")).astype(x.dtype)


def _gumbel_noise(like: Tensor, seed: int | None) -> Tensor:
    return -log(-log(maximum(random_uniform(like.shape, like.dtype, seed), 1e-30)))  # a draw of 0 would give -inf


@register_composite("gumbel_softmax")
@real_valued
def gumbel_softmax(
    x: Tensor, temperature: float = 1.0, hard: bool = False, axis: int = -1, *, seed: int | None = None
) -> Tensor:
    """The softmax of x plus Gumbel noise. If `hard`, a one-hot sample that has the gradient of that softmax."""
    soft = softmax((x + _gumbel_noise(x, seed)) / number(temperature, "gumbel_softmax: temperature", above=0), axis)
    return hardmax(soft, axis) + (soft - stop_gradient(soft)) if hard else soft


@register_composite("multinomial")
def multinomial(x: Tensor, num_samples: Dim = 1, replacement: bool = False, *, seed: int | None = None) -> Tensor:
    """For each row of weights, int64 positions drawn in proportion to them.

    A row with a weight that is negative or not finite, or with too few above 0, raises IndexError at the run.
    """
    has_dtype(x, dtypes.FLOATS, "multinomial: x")
    has_rank(x, (1, 2), "multinomial: x")
    count, weights = whole(num_samples, "multinomial: num_samples", at_least=1), x.astype(dtypes.FLOAT64)
    needed = 1 if replacement else count
    require(x.shape[-1], ">=", needed, "multinomial: there are too few weights to draw from")
    if replacement:
        ends = cumsum(weights, -1)
        total = narrow(ends, x.ndim - 1, x.shape[-1] - 1, 1)
        draws = random_uniform([*x.shape[:-1], count], dtypes.FLOAT64, seed) * total
        drawn = sum(expand_dims(ends, -2) <= expand_dims(draws, -1), -1)
    else:
        ranking = argsort(log(weights) + _gumbel_noise(weights, seed), descending=True)
        drawn = narrow(ranking, x.ndim - 1, 0, count)
    is_valid = ((weights >= 0) & isfinite(weights)).all(-1, True) & (sum(weights > 0, -1, keepdim=True) >= needed)
    return gather_axes(arange(x.shape[-1]), [where(is_valid, drawn, -1)], [0], wrap=False)
