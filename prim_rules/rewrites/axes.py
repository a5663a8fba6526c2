"""Slices, pads and shapes along one axis, which many rewrites are made of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pir import Tensor
from pir.dims import Dim, Shape, SymDim
from pir.ops import pad_constant, slice_axes
from pir.ops.movement import reshaped


def is_static(sizes: Iterable[Dim]) -> bool:
    return not any(isinstance(size, SymDim) for size in sizes)


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def sliced(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    starts, steps = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, step)
    return slice_axes(x, starts, replaced(x.shape, axis, count), steps)


def padded(x: Tensor, axis: int, low: Dim, high: Dim, value: Tensor | int = 0) -> Tensor:
    return pad_constant(x, replaced([0] * x.ndim, axis, low), replaced([0] * x.ndim, axis, high), value)


def with_rank(x: Tensor, ndim: int) -> Tensor:
    return reshaped(x, (1,) * (ndim - x.ndim) + x.shape)


def touched_axes(x: Tensor, starts: Shape, counts: Shape, steps: Sequence[int]) -> list[int]:
    """The axes of which a window is not the whole."""
    return [axis for axis in range(x.ndim) if (starts[axis], counts[axis], steps[axis]) != (0, x.shape[axis], 1)]
