"""Layers made of a weight matrix."""

from __future__ import annotations

from pir import Tensor, dtypes, register_composite
from pir.errors import ShapeError
from pir.ops import expand_dims, gather_axes, require, where
from pir.ops.operands import broadcast

__all__ = ["embedding", "linear"]


@register_composite("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias, with a weight of shape [in, out]."""
    if weight.ndim != 2:
        raise ShapeError(f"linear: weight must be a matrix [in, out], but is {weight.type}")
    if bias is not None and x.dtype in dtypes.HALVES and x.dtype == weight.dtype == bias.dtype:
        # A product that is rounded before the bias cancels most of it would keep few digits.
        return linear(*(each.astype(dtypes.FLOAT32) for each in (x, weight, bias))).astype(x.dtype)
    y = x @ weight
    return y if bias is None else y + broadcast(bias, y.shape, "linear: bias")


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
    require(padding_idx, "indexes", weight.shape[0], "embedding: padding_idx")
    padding = padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx
    return where(expand_dims(x.astype("int64") == padding, -1), 0, rows)
