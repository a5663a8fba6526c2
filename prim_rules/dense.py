"""Layers made of a weight matrix."""

from __future__ import annotations

from pir import Tensor, dtypes, register_composite
from pir.errors import ShapeError
from pir.ops import expand_dims, gather_axes, where
from pir.ops.operands import broadcast, require_position
from prim_rules.precision import rounded_once

__all__ = ["embedding", "linear"]


@rounded_once  # a product that is rounded before the bias cancels most of it would keep few digits
def _product_plus(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = x @ weight
    return y + broadcast(bias, y.shape, "linear: bias")


@register_composite("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias, with a weight of shape [in, out]."""
    if weight.ndim != 2:
        raise ShapeError(f"linear: weight must be a matrix [in, out], but is {weight.type}")
    return x @ weight if bias is None else _product_plus(x, weight, bias)


@register_composite("embedding")
def embedding(x: Tensor, weight: Tensor, padding_idx: int | None = None, sparse: bool = False) -> Tensor:
    """The rows of `weight` that the ids `x` name; zeros for `padding_idx`. A negative id is out of range.

    `sparse` only says how Paddle stores the gradient; its values are the same.
    """
    if weight.ndim != 2:
        raise ShapeError(f"embedding: weight must be a matrix [ids, size], but is {weight.type}")
    rows = gather_axes(weight, [x], [0], wrap=False)
    if padding_idx is None:
        return rows
    return where(expand_dims(is_padding(x, weight, padding_idx, "embedding"), -1), 0, rows)


def is_padding(ids: Tensor, weight: Tensor, padding_idx: int, name: str) -> Tensor:
    """Which of the ids name the row `padding_idx`, which may count from the end."""
    require_position(padding_idx, weight.shape[0], f"{name}: padding_idx")
    found: Tensor = ids.astype(dtypes.INT64) == (padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx)
    return found
