"""Rules that pick or replace elements by an index or a mask."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes, register_composite
from pir.ops import broadcast_to, broadcast_together, cast, cumsum, gather_axes, pad_constant, take, where, with_shape
from prim_rules.arguments import has_dtype, has_rank

__all__ = ["index_sample", "index_select", "masked_fill", "masked_scatter", "masked_select"]

_MASK = frozenset({dtypes.BOOL})


@register_composite("index_select")
def index_select(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    """The slices along `axis` that the vector `index` names. A negative index counts from the end."""
    has_rank(index, (0, 1), "index_select: index")
    return take(x, index.reshape([index.size]), axis)


@register_composite("index_sample")
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    """x[i, index[i, j]], for two matrices with as many rows."""
    has_rank(x, (2,), "index_sample: x")
    has_rank(index, (2,), "index_sample: index")
    index = with_shape(index, (x.shape[0], index.shape[1]), "index_sample: index, a row for each of x,")
    return gather_axes(x, [index], [1], batch=1, wrap=False)


@register_composite("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    """`x` with `value`, in its dtype, wherever `mask` is true. The three broadcast."""
    has_dtype(mask, _MASK, "masked_fill: mask")
    return where(mask, cast(value, x.dtype), x)


@register_composite("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """The vector of the elements where `mask` is true. Its length is a new symbolic size."""
    has_dtype(mask, _MASK, "masked_select: mask")
    x, mask = broadcast_together(x, mask, name="masked_select")
    return x.reshape([x.size])[mask.reshape([x.size])]


@register_composite("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """`x` with the elements of `value`, in order, where `mask` is true. Too few of them raise IndexError."""
    has_dtype(mask, _MASK, "masked_scatter: mask")
    mask = broadcast_to(mask, x.shape)
    # A first element for the places that take none, so that `value` may be empty.
    supply = pad_constant(cast(value, x.dtype).reshape([value.size]), [1], [0])
    return where(mask, take(supply, cumsum(mask).reshape(x.shape)), x)
