"""Normalisation layers."""

from __future__ import annotations

from typing import Any

from pir import Tensor, register_composite
from pir.errors import ShapeError
from pir.ops import rsqrt, with_shape
from pir.types import as_shape, shape_text
from prim_rules.precision import real_valued
from prim_rules.reductions import mean

__all__ = ["layer_norm"]


@register_composite("layer_norm")
@real_valued
def layer_norm(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """Give the last axes, of `normalized_shape`, mean 0 and variance 1; then scale and shift."""
    shape = as_shape(normalized_shape)
    if not 0 < len(shape) <= x.ndim:
        raise ShapeError(f"layer_norm: normalized_shape must be the last sizes of {x.type}, but is {shape_text(shape)}")
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    x = with_shape(x, x.shape[: axes[0]] + shape, "layer_norm: x, by normalized_shape,")
    centred = x - mean(x, axes, keepdim=True)  # two passes: E[x²] - E[x]² would cancel
    y = centred * rsqrt(mean(centred * centred, axes, keepdim=True) + epsilon)
    if weight is not None:
        y = y * _per_element(weight, shape, "weight")
    return y if bias is None else y + _per_element(bias, shape, "bias")


def _per_element(factor: Tensor, shape: Any, name: str) -> Tensor:
    """Paddle keeps the factors of several axes flat."""
    if factor.ndim == 1 < len(shape):
        return factor.reshape(shape)
    return with_shape(factor, shape, f"layer_norm: {name}, one for each normalised element,")
