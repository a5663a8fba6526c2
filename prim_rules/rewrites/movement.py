"""Ops that rearrange elements."""

from __future__ import annotations

import string
from collections.abc import Sequence

from pir import Tensor, dims, dtypes
from pir.dims import Dim, Shape
from pir.ops import (
    concatenate,
    constant,
    cumsum,
    full,
    gather_axes,
    iota,
    ones,
    scatter_axes,
    slice_axes,
    take,
)
from pir.ops.movement import reshaped
from prim_rules.einsum import einsum
from prim_rules.elementwise import trunc_divide
from prim_rules.rewrites.axes import is_static, padded, replaced, sliced, touched_axes, with_rank
from prim_rules.rewrites.registry import (
    result_type,
    rewrite,
)
from prim_rules.shapes import split, tile

_MOST_COPIES = 256


@rewrite("reshape", needs=["broadcast"], label="broadcast, for leading axes of size 1")
def _reshape_by_broadcast(x: Tensor, *, shape: Shape) -> Tensor | None:
    """Leading axes of size 1 need no op."""
    added = len(shape) - x.ndim
    return full(shape, x) if added > 0 and shape == (1,) * added + x.shape else None


@rewrite("reshape", needs=["gather"], label="gather, for dynamic sizes")
def _reshape_by_gather(x: Tensor, *, shape: Shape) -> Tensor | None:
    """Only the axes between those that both shapes begin and end with are indexed."""
    if is_static(shape) or [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        return None
    front, back, most = 0, 0, min(x.ndim, len(shape)) - 1
    while front < most and x.shape[front] == shape[front]:
        front += 1
    while front + back < most and x.shape[-1 - back] == shape[-1 - back]:
        back += 1
    old, new = x.shape[front : x.ndim - back], shape[front : len(shape) - back]
    if not old:
        return None
    offsets = [iota(new, axis) * dims.product(new[axis + 1 :]) for axis in range(len(new))]
    rest, indices = sum(offsets[1:], offsets[0]), list[Tensor]()
    for extent in reversed(old[1:]):
        quotient = trunc_divide(rest, constant(extent))
        rest, indices = quotient, [rest - quotient * extent, *indices]
    return gather_axes(x, [rest, *indices], range(front, front + len(old)), wrap=False)


@rewrite("transpose", needs=["einsum"], label="einsum")
def _transpose_by_einsum(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    letters = string.ascii_lowercase[: x.ndim]
    return einsum(f"{letters}->{''.join(letters[axis] for axis in axes)}", x)


@rewrite("transpose", label="gather")
def _transpose_by_gather(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    shape = result_type().shape
    offsets = [iota(shape, place) * dims.product(x.shape[axis + 1 :]) for place, axis in enumerate(axes)]
    return take(reshaped(x, [x.size]), sum(offsets[1:], offsets[0]), 0)


@rewrite("broadcast", needs=["tile"], label="tile")
def _repeat_by_tile(x: Tensor, *, shape: Shape) -> Tensor:
    x = with_rank(x, len(shape))
    return tile(x, [1 if have == want else want for have, want in zip(x.shape, shape, strict=True)])


@rewrite("broadcast", label="concat")
def _repeat_by_concat(x: Tensor, *, shape: Shape) -> Tensor | None:
    x = with_rank(x, len(shape))
    for axis, extent in enumerate(shape):
        if x.shape[axis] != extent:
            if not isinstance(extent, int) or not 0 < extent <= _MOST_COPIES:
                return None
            x = concatenate([x] * extent, axis)
    return x


@rewrite("broadcast", "stretch", needs=["gather"], label="gather")
def repeat_by_gather(x: Tensor, *, shape: Shape) -> Tensor:
    x = with_rank(x, len(shape))
    for axis, extent in enumerate(shape):
        if x.shape[axis] != extent:
            x = gather_axes(x, [iota([extent], 0) * dims.dim_min(x.shape[axis] - 1, 1)], [axis], wrap=False)
    return x


@rewrite("iota", label="a cumsum of ones")
def _running_count(*, size: Dim) -> Tensor:
    return cumsum(ones([size], dtypes.INT64), 0) - 1


@rewrite("slice", label="gather")
def _slice_by_gather(x: Tensor, *, starts: Shape, sizes: Shape, steps: Sequence[int]) -> Tensor:
    for axis in touched_axes(x, starts, sizes, steps):
        x = take(x, iota([sizes[axis]], 0) * steps[axis] + starts[axis], axis)
    return x


@rewrite("slice", label="a reshape and a slice, for a step")
def _step_by_reshape(x: Tensor, *, starts: Shape, sizes: Shape, steps: Sequence[int]) -> Tensor | None:
    """The axis is cut into rows of `step` elements, and each gives its first."""
    axis = next((axis for axis, step in enumerate(steps) if step > 1), None)
    if axis is None or not is_static((*starts, *sizes, *x.shape)) or 0 in sizes:
        return None
    count, step = sizes[axis], steps[axis]
    span = min(count * step, x.shape[axis] - starts[axis])
    x = padded(sliced(x, axis, starts[axis], span), axis, 0, count * step - span)
    firsts = sliced(reshaped(x, [*x.shape[:axis], count, step, *x.shape[axis + 1 :]]), axis + 1, 0, 1)
    x = reshaped(firsts, replaced(x.shape, axis, count))
    return slice_axes(x, replaced(starts, axis, 0), sizes, replaced(steps, axis, 1))


@rewrite("slice", needs=["split"], label="split")
def _slice_by_split(x: Tensor, *, starts: Shape, steps: Sequence[int], **window: Shape) -> Tensor | None:
    counts = window["sizes"]
    if any(step != 1 for step in steps) or not is_static((*starts, *x.shape, *counts)) or 0 in counts:
        return None
    for axis in touched_axes(x, starts, counts, steps):
        lengths = [n for n in (starts[axis], counts[axis], x.shape[axis] - starts[axis] - counts[axis]) if n]
        x = split(x, lengths, axis)[bool(starts[axis])]
    return x


@rewrite("update_slice", label="slices and concat")
def _update_by_concat(x: Tensor, update: Tensor, *, starts: Shape, steps: Sequence[int]) -> Tensor | None:
    if any(step != 1 for step in steps):
        return None
    if not all(dims.is_nonnegative(update.shape[axis] - 1) for axis in touched_axes(x, starts, update.shape, steps)):
        return None  # an empty window may lie outside x
    for axis in touched_axes(x, starts, update.shape, steps):
        # The slab is whole along the axes that are done, and as narrow as the update along the others.
        slab = slice_axes(
            x, [0] * (axis + 1) + list(starts[axis + 1 :]), x.shape[: axis + 1] + update.shape[axis + 1 :]
        )
        end = starts[axis] + update.shape[axis]
        parts = [sliced(slab, axis, 0, starts[axis]), update, sliced(slab, axis, end, x.shape[axis] - end)]
        update = concatenate(parts, axis)
    return update


@rewrite("update_slice", label="scatter")
def _update_by_scatter(x: Tensor, update: Tensor, *, starts: Shape, steps: Sequence[int]) -> Tensor:
    touched = touched_axes(x, starts, update.shape, steps)
    if not touched:
        return update
    axes = range(touched[0], touched[-1] + 1)
    grid = [update.shape[axis] for axis in axes]
    indices = [iota(grid, place) * steps[axis] + starts[axis] for place, axis in enumerate(axes)]
    return scatter_axes(x, update, indices, axes, wrap=False)


def cropped(x: Tensor, low: Shape, high: Shape) -> tuple[Tensor, Sequence[Dim], Sequence[Dim]]:
    """What negative amounts of padding leave of x, and the amounts that remain to be added."""
    if all(map(dims.is_nonnegative, low + high)):
        return x, low, high
    starts, kept, before, after = [], [], [], []
    for a, extent, b in zip(low, x.shape, high, strict=True):
        starts.append(dims.dim_max(-a, 0))
        kept.append(dims.dim_max(extent + dims.dim_min(a, 0) + dims.dim_min(b, 0), 0))
        before.append(dims.dim_min(dims.dim_max(a, 0), a + extent + b) if a != 0 else 0)
        after.append(a + extent + b - kept[-1] - before[-1])
    return slice_axes(x, starts, kept), before, after


@rewrite("pad", label="concat")
def _pad_by_concat(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor:
    x, fronts, backs = cropped(x, low, high)
    for axis, (a, b) in enumerate(zip(fronts, backs, strict=True)):
        before, after = (full(replaced(x.shape, axis, amount), value) for amount in (a, b))
        x = concatenate([before, x, after], axis) if (a, b) != (0, 0) else x
    return reshaped(x, result_type().shape)


@rewrite("concat", label="a sum of padded parts")
def _concat_by_pad(*parts: Tensor, axis: int) -> Tensor | None:
    """Adding -0.0 changes nothing."""
    if parts[0].dtype == dtypes.BOOL:
        return None
    start, spread = 0, []
    for part in parts:
        rest = result_type().shape[axis] - start - part.shape[axis]
        spread.append(padded(part, axis, start, rest, constant(-0.0, part.dtype)))
        start += part.shape[axis]
    return sum(spread[1:], spread[0])
