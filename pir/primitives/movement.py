"""Primitives that rearrange elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import Dim, Shape
from pir.dtypes import Array
from pir.ops import as_tensor, ones, pad_constant, slice_axes, sum_to, where, zeros, zeros_like
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.primitive import AxisMap, define, normal_samples
from pir.primitives.checks import expect, expect_axes, expect_dims, expect_dtype, expect_steps
from pir.requirement import Requirement
from pir.tensor import Tensor, emit
from pir.types import TensorType, shape_text


def _untouched(keeps: list[bool]) -> tuple[int | None, ...]:
    return tuple(axis if keep else None for axis, keep in enumerate(keeps))


_MOST_SUMMED_SIZES = 8


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    expect_dims("reshape", None, shape=shape)
    return x.with_shape(shape)


def _reshape_requires(x: TensorType, *, shape: Shape) -> Iterator[Requirement]:
    if (size := dims.product(shape)) != x.size:
        yield Requirement(x.size, "==", size, f"reshape: {x} and {shape_text(shape)} must have as many elements")


def _reshape_axes(x: TensorType, *, shape: Shape) -> AxisMap:
    """An axis carries over if it has the same size and the same number of elements before it."""
    before, after = (
        [(dims.product(sizes[:axis]), size) if size != 1 else None for axis, size in enumerate(sizes)]
        for sizes in (x.shape, shape)
    )
    shared = [label for label in before if before.count(label) == after.count(label) == 1]
    old, new = (tuple(label if label in shared else None for label in labels) for labels in (before, after))
    return AxisMap((old,), new)


define(
    "reshape",
    _reshape_type,
    lambda x, *, shape: x.reshape(shape),
    vjp=lambda g, y, x, *, shape: reshaped(g, x.shape),
    axes=_reshape_axes,
    requires=_reshape_requires,
    samples=normal_samples(([(2, 6)], {"shape": (3, 1, 4)}), ([()], {"shape": (1,)}), ([(0, 2)], {"shape": (3, 0)})),
)


def _transpose_type(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    permutes = all(type(axis) is int for axis in axes) and sorted(axes) == list(range(x.ndim))
    expect(permutes, "transpose", f"axes must permute those of {x}", axes)
    return x.with_shape(x.shape[axis] for axis in axes)


define(
    "transpose",
    _transpose_type,
    lambda x, *, axes: x.transpose(axes),
    vjp=lambda g, y, x, *, axes: transposed(g, inverse_permutation(axes)),
    axes=lambda x, *, axes: AxisMap((tuple(range(x.ndim)),), axes),
    samples=normal_samples(([(2, 3, 4)], {"axes": (2, 0, 1)}), ([(2, 3, 4)], {"axes": (1, 0, 2)})),
)


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    expect_dims("broadcast", None, shape=shape)
    fits = x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
    expect(fits, "broadcast", f"each size must be 1 or that of {shape_text(shape)}", x)
    return x.with_shape(shape)


def _broadcast_axes(x: TensorType, *, shape: Shape) -> AxisMap:
    labels = tuple(axis if size == shape[axis] else None for axis, size in enumerate(x.shape, len(shape) - x.ndim))
    return AxisMap((labels,), tuple(range(len(shape))))


define(
    "broadcast",
    _broadcast_type,
    lambda x, *, shape: np.broadcast_to(x, shape),
    vjp=lambda g, y, x, *, shape: sum_to(g, x.shape),
    axes=_broadcast_axes,
    samples=normal_samples(([(3, 1)], {"shape": (2, 3, 4)}), ([()], {"shape": (5,)})),
)


def _stretch_type(x: TensorType, *, shape: Shape) -> TensorType:
    """A broadcast for which only a run tells whether an axis has one element or already its size in `shape`."""
    expect_dims("stretch", x.ndim, shape=shape)
    return x.with_shape(shape)


def _stretch_requires(x: TensorType, *, shape: Shape) -> Iterator[Requirement]:
    for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
        if have != want:
            yield Requirement(have, "broadcasts", want, f"axis {axis} of {x} does not broadcast to its partner's size")


def _stretch_vjp(g: Tensor, y: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
        if have != want:
            high = [have - want if each == axis else 0 for each in range(x.ndim)]
            g = where(as_tensor(have) == 1, g.sum(axis, keepdim=True), pad_constant(g, [0] * x.ndim, high))
    return g


def _stretch_axes(x: TensorType, *, shape: Shape) -> AxisMap:
    labels = _untouched([have == want for have, want in zip(x.shape, shape, strict=True)])
    return AxisMap((labels,), labels)


define(
    "stretch",
    _stretch_type,
    lambda x, *, shape: np.broadcast_to(x, shape),
    vjp=_stretch_vjp,
    axes=_stretch_axes,
    requires=_stretch_requires,
    samples=normal_samples(([(3, 1)], {"shape": (3, 4)}), ([(1, 2)], {"shape": (0, 2)})),
)


def _window_requires(name: str, x: TensorType, starts: Shape, sizes: Shape, steps: Any) -> Iterator[Requirement]:
    for axis, (extent, start, size, step) in enumerate(zip(x.shape, starts, sizes, steps, strict=True)):
        if (start, size, step) != (0, extent, 1):
            end = start + (size - 1) * step
            first, last = (start, end) if step > 0 else (end, start)
            if dims.is_nonnegative(first) and dims.is_nonnegative(extent - last - 1):
                continue
            used = dims.dim_min(size, 1)  # an empty window may lie anywhere
            message = f"{name}: the window must lie inside axis {axis} of {x}"
            yield Requirement(first * used, ">=", 0, message)
            yield Requirement(extent * used, ">=", (last + 1) * used, message)


def _window_index(starts: Any, sizes: Any, steps: Any) -> tuple[Any, ...]:
    index = []
    for start, size, step in zip(starts, sizes, steps, strict=True):
        stop = start + size * step
        index.append(slice(start, stop if stop >= 0 else None, step) if size else slice(0, 0))
    return (*index, ...)


def _window_labels(x: TensorType, starts: Shape, sizes: Shape, steps: Any) -> tuple[int | None, ...]:
    return _untouched([window == [0, n, 1] for n, *window in zip(x.shape, starts, sizes, steps, strict=True)])


def _slice_type(x: TensorType, *, starts: Shape, sizes: Shape, steps: Any) -> TensorType:
    expect_dims("slice", x.ndim, starts=starts, sizes=sizes)
    expect_steps("slice", x.ndim, signed=True, steps=steps)
    return x.with_shape(sizes)


def _slice_vjp(g: Tensor, y: Tensor, x: Tensor, *, starts: Shape, sizes: Shape, steps: Any) -> Tensor:
    if all(step == 1 for step in steps):  # a pad fuses into its user
        after = [extent - start - size for extent, start, size in zip(x.shape, starts, sizes, strict=True)]
        return pad_constant(g, starts, after)
    return emit("update_slice", zeros_like(x), g, starts=starts, steps=steps)


def _slice_axes(x: TensorType, **window: Any) -> AxisMap:
    labels = _window_labels(x, **window)
    return AxisMap((labels,), labels)


define(
    "slice",
    _slice_type,
    lambda x, **window: x[_window_index(**window)],
    vjp=_slice_vjp,
    axes=_slice_axes,
    requires=lambda x, **window: _window_requires("slice", x, **window),
    samples=normal_samples(
        ([(4, 5)], {"starts": (1, 0), "sizes": (2, 5), "steps": (1, 1)}),
        ([(4, 7)], {"starts": (3, 1), "sizes": (4, 3), "steps": (-1, 2)}),
    ),
)


def _update_slice_type(x: TensorType, update: TensorType, *, starts: Shape, steps: Any) -> TensorType:
    expect_dtype("update_slice", dtypes.STORABLE, x, update)
    expect(x.ndim == update.ndim, "update_slice", "the operands must have one rank", x, update)
    _slice_type(x, starts=starts, sizes=update.shape, steps=steps)
    return x


def _update_slice(x: Array, update: Array, *, starts: Any, steps: Any) -> Array:
    result = x.copy()
    result[_window_index(starts, update.shape, steps)] = update
    return result


def _update_slice_vjp(g: Tensor, y: Tensor, x: Tensor, update: Tensor, *, starts: Shape, steps: Any) -> Any:
    passed = slice_axes(g, starts, update.shape, steps)  # before the write, which can then be in place
    return emit("update_slice", g, zeros_like(update), starts=starts, steps=steps), passed


def _update_slice_axes(x: TensorType, update: TensorType, *, starts: Shape, steps: Any) -> AxisMap:
    labels = _window_labels(x, starts, update.shape, steps)
    return AxisMap((labels, labels), labels)


define(
    "update_slice",
    _update_slice_type,
    _update_slice,
    vjp=_update_slice_vjp,
    axes=_update_slice_axes,
    requires=lambda x, update, *, starts, steps: _window_requires("update_slice", x, starts, update.shape, steps),
    samples=normal_samples(
        ([(4, 5), (1, 5)], {"starts": (2, 0), "steps": (1, 1)}),
        ([(4, 7), (2, 3)], {"starts": (3, 1), "steps": (-2, 2)}),
    ),
)


def _pad_type(x: TensorType, value: TensorType, *, low: Shape, high: Shape) -> TensorType:
    expect_dtype("pad", dtypes.STORABLE, x, value)
    expect(not value.ndim, "pad", "the value must be 0-d", value)
    expect_dims("pad", x.ndim, low=low, high=high)
    return x.with_shape(a + size + b for a, size, b in zip(low, x.shape, high, strict=True))


def _pad(x: Array, value: Array, *, low: Any, high: Any) -> Array:
    result = np.full([a + size + b for a, size, b in zip(low, x.shape, high, strict=True)], value, x.dtype)
    sizes = [max(size + min(a, 0) + min(b, 0), 0) for a, size, b in zip(low, x.shape, high, strict=True)]
    steps = [1] * x.ndim
    kept = x[_window_index([max(-a, 0) for a in low], sizes, steps)]
    result[_window_index([max(a, 0) for a in low], sizes, steps)] = kept
    return result


def _pad_vjp(g: Tensor, y: Tensor, x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> tuple[Tensor, Tensor]:
    inside = pad_constant(ones(x.shape, dtypes.BOOL), low, high, False)
    return pad_constant(g, [-a for a in low], [-b for b in high]), where(inside, zeros((), g.dtype), g).sum()


def _pad_axes(x: TensorType, value: TensorType, *, low: Shape, high: Shape) -> AxisMap:
    labels = _untouched([amounts == (0, 0) for amounts in zip(low, high, strict=True)])
    return AxisMap((labels, ()), labels)


define(
    "pad",
    _pad_type,
    _pad,
    vjp=_pad_vjp,
    axes=_pad_axes,
    samples=normal_samples(
        ([(2, 3), ()], {"low": (1, 2), "high": (0, 3)}),
        ([(4, 3), ()], {"low": (-1, 0), "high": (2, 0)}),
        ([(0, 3), ()], {"low": (1, 0), "high": (1, -1)}),
    ),
)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    expect_dtype("concat", dtypes.STORABLE, *parts)
    expect_axes("concat", (axis,), min(part.ndim for part in parts))
    others = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    expect(len(others) == 1, "concat", f"shapes may differ on axis {axis} only", *parts)
    before, after = others.pop()
    return parts[0].with_shape((*before, dims.total(part.shape[axis] for part in parts), *after))


def _concat_vjp(g: Tensor, y: Tensor, *parts: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Many parts of dynamic sizes are cut in halves first, or each start would be a sum of all the sizes before it."""
    starts: list[Dim] = [0] * g.ndim
    gradients: list[Tensor] = []
    if len(dims.terms(g.shape[axis])) > _MOST_SUMMED_SIZES and len(parts) > 2:
        for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
            size = dims.total(part.shape[axis] for part in half)
            window = slice_axes(g, starts, (*g.shape[:axis], size, *g.shape[axis + 1 :]))
            gradients += _concat_vjp(window, y, *half, axis=axis)
            starts[axis] += size
        return tuple(gradients)
    for part in parts:
        gradients.append(slice_axes(g, starts, part.shape))
        starts[axis] += part.shape[axis]
    return tuple(gradients)


def _concat_axes(*parts: TensorType, axis: int) -> AxisMap:
    labels = _untouched([other != axis for other in range(parts[0].ndim)])
    return AxisMap((labels,) * len(parts), labels)


define(
    "concat",
    _concat_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    vjp=_concat_vjp,
    axes=_concat_axes,
    samples=normal_samples(([(2, 3), (2, 0), (2, 18)], {"axis": 1}), ([(1, 3), (2, 3)], {"axis": 0})),
)
