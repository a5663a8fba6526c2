"""Rules that reshape, join, split, repeat and reorder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim, SymDim
from pir.errors import ArgumentError, ShapeError
from pir.ops import (
    arange,
    broadcast_to,
    concatenate,
    constant,
    cumsum,
    expand_dims,
    gather_axes,
    ones_like,
    read_dim,
    require,
    scatter_axes,
    slice_axes,
    swapaxes,
    where,
    with_shape,
    zeros,
)
from pir.ops.operands import promoted
from pir.types import as_axes, as_axis, as_dims, as_shape, reduction_axes, shape_text
from prim_rules.arguments import has_dtype, has_rank, static_int, tensor_list, whole

__all__ = [
    "chunk", "concat", "expand", "expand_as", "flatten", "flip", "repeat_interleave", "roll", "rot90", "split",
    "squeeze", "stack", "tile", "unbind", "unflatten", "unsqueeze",
]  # fmt: skip


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Sequence) else [items]


def narrow(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    """`size` elements from `start` along one axis. Nothing is clamped."""
    starts: list[Dim] = [0] * x.ndim
    sizes = list(x.shape)
    starts[axis], sizes[axis] = start, size
    return slice_axes(x, starts, sizes)


def marks_reached(marks: Tensor, size: Dim) -> Tensor:
    """For each of `size` positions, how many of `marks`, from 0 to `size`, lie at or before it."""
    blank, steps = zeros([size + 1], dtypes.INT64), ones_like(marks, dtypes.INT64)
    return narrow(cumsum(scatter_axes(blank, steps, [marks], [0], wrap=False, combine="add")), 0, 0, size)


@register_composite("flatten")
def flatten(x: Tensor, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `stop_axis`, both included. A 0-d tensor becomes a vector."""
    shape = x.shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(stop_axis, len(shape))
    if start > stop:
        raise ArgumentError(f"flatten: start_axis must not come after stop_axis, but they are {start} and {stop}")
    return x.reshape([*shape[:start], dims.product(shape[start : stop + 1]), *shape[stop + 1 :]])


@register_composite("unflatten")
def unflatten(x: Tensor, axis: int, shape: Any) -> Tensor:
    """Split one axis into several, of which one size may be -1."""
    axis, sizes = as_axis(axis, x.ndim), as_dims(shape)
    if sizes.count(-1) == 1:
        known = dims.product(size for size in sizes if size != -1)
        if known == 0:
            raise ShapeError(f"unflatten: -1 is ambiguous in {shape_text(sizes)}, which has no elements")
        sizes = tuple(x.shape[axis] // known if size == -1 else size for size in sizes)
    require(
        dims.product(as_shape(sizes)), "==", x.shape[axis], "unflatten: the sizes must multiply to that of the axis"
    )
    return x.reshape([*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


@register_composite("squeeze")
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    """Drop the axes of size 1 among `axis`, or among all. Those of another size stay.

    A symbolic size stays unless `axis` names it; then it must be 1.
    """
    named = () if axis is None else reduction_axes(axis, x.ndim)
    symbolic = [each for each in named if isinstance(x.shape[each], SymDim)]
    for each in symbolic:
        require(x.shape[each], "==", 1, f"squeeze: axis {each} must have size 1")
    dropped = {each for each in named or range(x.ndim) if x.shape[each] == 1}.union(symbolic)
    return x.reshape([size for each, size in enumerate(x.shape) if each not in dropped])


@register_composite("unsqueeze")
def unsqueeze(x: Tensor, axis: Any) -> Tensor:
    """Insert an axis of size 1 at each of `axis`, one after the other."""
    shape = list(x.shape)
    for each in _listed(axis):
        shape.insert(as_axis(each, len(shape) + 1), 1)
    return x.reshape(shape)


def concat(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Paddle's name for `concatenate`."""
    return concatenate(x, axis)


@register_composite("stack")
def stack(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = promoted(*tensor_list(x, "stack: x"))
    parts = [with_shape(part, parts[0].shape, f"stack: like the first, tensor {i}") for i, part in enumerate(parts)]
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@register_composite("unbind")
def unbind(input: Tensor, axis: int = 0) -> list[Tensor]:
    """The slices along `axis`, without that axis. Its size must be static."""
    axis = as_axis(axis, input.ndim)
    require(input.shape[axis], ">=", 1, "unbind: the axis must not be empty")
    return [input[(slice(None),) * axis + (position, ...)] for position in range(input.shape[axis])]


@register_composite("split")
def split(x: Tensor, num_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut `axis` into a number of equal parts, or into parts of given sizes, of which one may be -1."""
    axis = as_axis(axis, x.ndim)
    extent = x.shape[axis]
    if isinstance(num_or_sections, Sequence):
        sizes = list(as_dims(num_or_sections))
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = extent - sum(size for size in sizes if size != -1)
        message = f"split: the sections {shape_text(sizes)} must add up to the size of axis {axis}"
    else:
        count = static_int(num_or_sections, "split: the number of parts", at_least=1)
        sizes = [extent // count] * count
        message = f"split: the size of axis {axis} must be a multiple of {count}"
    require(sum(sizes), "==", extent, message)
    for size in sizes:
        require(size, ">=", 0, message)
    parts: list[Tensor] = []
    start: Dim = 0
    for size in sizes:
        parts.append(narrow(x, axis, start, size))
        start += size
    return parts


@register_composite("chunk")
def chunk(x: Tensor, chunks: int, axis: int = 0) -> list[Tensor]:
    """Cut `axis` into `chunks` equal parts."""
    return split(x, static_int(chunks, "chunk: chunks", at_least=1), axis)


@register_composite("expand")
def expand(x: Tensor, shape: Any) -> Tensor:
    """Broadcast to `shape`, in which -1 keeps the size that `x` has."""
    sizes = as_dims(shape)
    new = len(sizes) - x.ndim
    if new < 0 or -1 in sizes[:new]:
        raise ShapeError(f"expand: {x.type} cannot be expanded to {shape_text(sizes)}")
    return broadcast_to(x, [x.shape[axis - new] if size == -1 else size for axis, size in enumerate(sizes)])


@register_composite("expand_as")
def expand_as(x: Tensor, y: Tensor) -> Tensor:
    """Broadcast `x` to the shape of `y`."""
    return broadcast_to(x, y.shape)


@register_composite("tile")
def tile(x: Tensor, repeat_times: Any) -> Tensor:
    """Repeat the whole of `x` along each axis. The shorter of the shape and `repeat_times` gets leading ones."""
    times = [whole(count, "tile: each of repeat_times", at_least=0) for count in _listed(repeat_times)]
    rank = max(x.ndim, len(times))
    pairs = list(zip([1] * (rank - len(times)) + times, (1,) * (rank - x.ndim) + x.shape, strict=True))
    spaced = x.reshape([each for count, size in pairs for each in ([size] if count == 1 else [1, size])])
    copies = broadcast_to(spaced, [each for count, size in pairs for each in ([size] if count == 1 else [count, size])])
    return copies.reshape([count * size for count, size in pairs]).copy()


@register_composite("repeat_interleave")
def repeat_interleave(x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    """Repeat each element along `axis`, or of the flattened tensor, `repeats` times: an int, or a count for each."""
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    axis = as_axis(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(repeats, Tensor | list | tuple):
        return gather_axes(x, [_repeated_positions(constant(repeats), size)], [axis])
    count = whole(repeats, "repeat_interleave: repeats", at_least=0)
    copies = broadcast_to(expand_dims(x, axis + 1), [*before, size, count, *after])
    return copies.reshape([*before, size * count, *after]).copy()


def _repeated_positions(repeats: Tensor, size: Dim) -> Tensor:
    has_dtype(repeats, dtypes.INTEGERS, "repeat_interleave: repeats")
    has_rank(repeats, (0, 1), "repeat_interleave: repeats")
    counts = broadcast_to(repeats.astype(dtypes.INT64), [size])
    total = read_dim(where(counts.min() < 0, counts.min(), counts.sum()))  # which refuses a negative count
    return marks_reached(cumsum(counts), total)  # the position moves on wherever a run of copies ends


@register_composite("flip")
def flip(x: Tensor, axis: Any) -> Tensor:
    """Reverse the order along each of `axis`."""
    axes = reduction_axes(axis, x.ndim)
    starts = [size - 1 if each in axes else 0 for each, size in enumerate(x.shape)]
    return slice_axes(x, starts, x.shape, [-1 if each in axes else 1 for each in range(x.ndim)])


@register_composite("roll")
def roll(x: Tensor, shifts: Any, axis: Any = None) -> Tensor:
    """Shift along each of `axis`, or along the flattened tensor; what leaves at one end comes in at the other."""
    if axis is None:
        return roll(x.reshape([x.size]), shifts, 0).reshape(x.shape).copy()
    shifts, axes = _listed(shifts), _listed(axis)
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll: each axis needs one shift, but they are {axes} and {shifts}")
    for shift, each in zip(shifts, axes, strict=True):
        each = as_axis(each, x.ndim)
        sources = (arange(x.shape[each]) - whole(shift, "roll: a shift")) % x.shape[each]
        x = gather_axes(x, [sources], [each], wrap=False)
    return x


@register_composite("rot90")
def rot90(x: Tensor, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """Make `k` quarter turns, from the first of `axes` towards the second."""
    plane = as_axes(axes, x.ndim)
    if len(plane) != 2:
        raise ArgumentError(f"rot90: axes must be two axes, but is {axes!r}")
    turns = static_int(k, "rot90: k") % 4
    flipped = flip(x, [(), plane[1:], plane, plane[:1]][turns])
    return swapaxes(flipped, *plane).copy() if turns % 2 else flipped
