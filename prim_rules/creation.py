"""Rules that make tensors from sizes, bounds and ids."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DTypeLike
from pir.ops import (
    arange,
    broadcast_to,
    cast,
    constant,
    expand_dims,
    full,
    gather_axes,
    iota,
    maximum,
    moveaxis,
    read_dim,
    where,
)
from prim_rules.arguments import has_dtype, has_rank, tensor_list, whole
from prim_rules.precision import or_float32

__all__ = ["eye", "full_like", "linspace", "logspace", "meshgrid", "numel", "one_hot", "sequence_mask"]


@register_composite("full_like")
def full_like(x: Tensor, fill_value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of the shape and dtype of `x`, filled with `fill_value`."""
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@register_composite("numel")
def numel(x: Tensor) -> Tensor:
    """The number of elements, as a 0-d int64 tensor."""
    return constant(x.size, dtypes.INT64)


@register_composite("eye")
def eye(num_rows: Dim, num_columns: Dim | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """A matrix with ones on the diagonal and zeros elsewhere."""
    rows = whole(num_rows, "eye: num_rows", at_least=0)
    shape = rows, rows if num_columns is None else whole(num_columns, "eye: num_columns", at_least=0)
    return (iota(shape, 0) == iota(shape, 1)).astype(or_float32(dtype))


@register_composite("linspace")
def linspace(start: Any, stop: Any, num: Dim, dtype: DTypeLike | None = None) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, both included."""
    count = whole(num, "linspace: num", at_least=0)
    first, last = (cast(bound, dtypes.FLOAT64).reshape(()) for bound in (start, stop))
    gaps, position = dims.dim_max(count - 1, 1), arange(count)
    values = first + position.astype(dtypes.FLOAT64) * ((last - first) / gaps)
    return where(position == gaps, last, values).astype(or_float32(dtype))


@register_composite("logspace")
def logspace(start: Any, stop: Any, num: Dim, base: Any = 10.0, dtype: DTypeLike | None = None) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return (cast(base, dtypes.FLOAT64) ** linspace(start, stop, num, dtypes.FLOAT64)).astype(or_float32(dtype))


@register_composite("meshgrid")
def meshgrid(*args: Any) -> list[Tensor]:
    """For vectors, given one by one or as a list, the grids of their combinations: vector i varies along axis i."""
    vectors = tensor_list(args[0] if len(args) == 1 and not isinstance(args[0], Tensor) else args, "meshgrid: args")
    for vector in vectors:
        has_rank(vector, (0, 1), "meshgrid: each tensor")
    shape = [vector.size for vector in vectors]
    return [
        broadcast_to(vector.reshape([vector.size] + [1] * (len(shape) - 1 - axis)), shape).copy()
        for axis, vector in enumerate(vectors)
    ]


@register_composite("one_hot")
def one_hot(x: Tensor, num_classes: Dim) -> Tensor:
    """A new last axis of float32 that is 1 at each id and 0 elsewhere. An id out of range raises IndexError."""
    has_dtype(x, dtypes.INTEGERS, "one_hot: x")
    classes = arange(whole(num_classes, "one_hot: num_classes", at_least=0))
    ids = gather_axes(classes, [x], [0], wrap=False)  # the same ids, checked
    return (expand_dims(ids, -1) == classes).astype(dtypes.FLOAT32)


@register_composite("mark_ids")
def mark_ids(x: Tensor, depth: Dim, off: Tensor, on: Tensor, axis: int = -1, wrap: bool = True) -> Tensor:
    """A new `axis` that holds `on` at each id and `off` elsewhere. An id out of range marks nothing.

    With `wrap` a negative id counts from the end.
    """
    has_dtype(x, dtypes.INTEGERS, "mark_ids: x")
    ids, depth = x.astype(dtypes.INT64), whole(depth, "mark_ids: depth")
    ids = where(ids < 0, ids + depth, ids) if wrap else ids
    return moveaxis(where(ids[..., None] == arange(depth), on, off), -1, axis)


@register_composite("sequence_mask")
def sequence_mask(x: Tensor, maxlen: Dim | None = None, dtype: DTypeLike = "int64") -> Tensor:
    """A new last axis, of size `maxlen` or the largest length, that is 1 before each of the lengths `x`."""
    has_dtype(x, dtypes.INTEGERS, "sequence_mask: x")
    size = read_dim(maximum(x.max(), 0)) if maxlen is None else whole(maxlen, "sequence_mask: maxlen", at_least=0)
    return (arange(size) < expand_dims(x.astype(dtypes.INT64), -1)).astype(dtype)
