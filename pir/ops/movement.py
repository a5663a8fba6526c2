"""Ops that rearrange elements and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import dims
from pir.dims import Dim, Shape
from pir.errors import ArgumentError, ShapeError
from pir.ops.operands import Operand, as_tensor, broadcast, cast, located, promoted, simplest, with_shape
from pir.strides import reshaped_strides
from pir.tensor import Tensor, as_view, backs_method, emit
from pir.types import as_axes, as_axis, as_dims, as_shape, one_or_several, shape_text

__all__ = [
    "reshape", "transpose", "swapaxes", "moveaxis", "expand_dims", "broadcast_to", "concatenate", "pad_constant",
    "windows", "fold_windows", "sum_to",
]  # fmt: skip


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The bare primitive, left out where it would change nothing."""
    return x if x.shape == tuple(shape) else emit("reshape", x, shape=tuple(shape))


def transposed(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The bare primitive, left out where it would change nothing."""
    return x if list(axes) == list(range(x.ndim)) else emit("transpose", x, axes=tuple(axes))


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


@backs_method
def reshape(x: Operand, shape: Any) -> Tensor:
    """The same elements in another shape, of which one size may be -1."""
    x = as_tensor(x)
    sizes = as_dims(shape)
    if sizes.count(-1) == 1:
        known = dims.product(size for size in sizes if size != -1)
        if known == 0:
            raise located(ShapeError(f"reshape: -1 is ambiguous in {shape_text(sizes)}, which has no elements"))
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    sizes = as_shape(sizes)
    strides = reshaped_strides(x.shape, x._strides, sizes)
    if strides is None:
        return reshaped(x, sizes).copy()
    return as_view(x, lambda base: reshaped(base, sizes), lambda base, new: reshaped(new, base.shape), strides)


@backs_method
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes; by default, reverse them."""
    x = as_tensor(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        hint = "; to exchange two, write x.swapaxes(a, b)" * (len(order) == 2)
        raise located(ShapeError(f"transpose: {list(order)} must name all the axes of {x.type}{hint}"))
    inverse, strides = inverse_permutation(order), tuple(x._strides[axis] for axis in order)
    return as_view(x, lambda base: transposed(base, order), lambda _, new: transposed(new, inverse), strides)


@backs_method
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [b if axis == a else a if axis == b else axis for axis in range(x.ndim)])


def moveaxis(x: Operand, source: Any, destination: Any) -> Tensor:
    """Move axes to new places; the others keep their order."""
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise located(ArgumentError(f"moveaxis: {source} and {destination} must name as many axes"))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def expand_dims(x: Operand, axis: Any) -> Tensor:
    """Insert axes of size 1 at these places of the result."""
    x = as_tensor(x)
    places = one_or_several(axis)
    ndim = x.ndim + len(places)
    new, sizes = as_axes(places, ndim), iter(x.shape)
    return reshape(x, [1 if place in new else next(sizes) for place in range(ndim)])


def broadcast_to(x: Operand, shape: Any) -> Tensor:
    """Repeat `x` along new leading axes and along its axes of size 1."""
    x, sizes = as_tensor(x), as_shape(shape)
    own = tuple(0 if size == 1 else stride for size, stride in zip(x.shape, x._strides, strict=True))
    return as_view(x, lambda base: broadcast(base, sizes, "broadcast_to"), None, (0,) * (len(sizes) - x.ndim) + own)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """The adjoint of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return reshaped(emit("reduce_sum", x, axes=axes) if axes else x, shape)


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    if not len(tensors):
        raise located(ArgumentError("concatenate needs at least one tensor"))
    parts = promoted(*tensors)
    if any(part.ndim != parts[0].ndim for part in parts):
        raise located(ShapeError(f"concatenate: the ranks differ: {', '.join(str(part.type) for part in parts)}"))
    axis = as_axis(axis, parts[0].ndim)
    common = [simplest(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    parts = [
        with_shape(part, [*common[:axis], part.shape[axis], *common[axis + 1 :]], f"concatenate: tensor {position}")
        for position, part in enumerate(parts)
    ]
    return parts[0].copy() if len(parts) == 1 else emit("concat", *parts, axis=axis)


def pad_constant(x: Tensor, low: Sequence[Dim], high: Sequence[Dim], value: Operand = 0) -> Tensor:
    """Put `low` and `high` copies of a scalar before and after each axis. A negative amount crops."""
    if all(amount == 0 for amount in (*low, *high)) and len(low) == len(high) == x.ndim:
        return x.copy()
    return emit("pad", x, cast(value, x.dtype), low=as_dims(low), high=as_dims(high))


def windows(
    x: Tensor, axes: Sequence[int], window: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Sliding windows: each of `axes` comes to count windows, and the places within one are new last axes."""
    return emit(
        "unfold",
        x,
        axes=as_axes(axes, x.ndim),
        window=as_dims(window),
        strides=tuple(strides),
        dilations=tuple(dilations),
    )


def fold_windows(
    x: Tensor, axes: Sequence[int], sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """The adjoint of `windows`: add the windows up in a tensor whose `axes` have `sizes`."""
    axes = as_axes(axes, x.ndim - len(axes))
    return emit("fold", x, axes=axes, sizes=as_dims(sizes), strides=tuple(strides), dilations=tuple(dilations))
