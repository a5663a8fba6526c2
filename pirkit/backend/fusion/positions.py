"""How a position in a movement op's result maps to one in its operand, with as few splits of axes as can be."""

from __future__ import annotations

import itertools
from collections.abc import Container
from typing import Any

from pir import dims
from pir.dims import Dim, Shape
from pir.dtypes import INT64
from pirkit.backend.loops.index import ZERO, Axis, Digit, Index, Position
from pirkit.backend.loops.ir import Apply, Checked, Expression, Number


def split_runs(position: Position, shape: Shape, chosen: Container[int]) -> list[tuple[bool, Position]]:
    """The position along each run of axes that are all chosen or all not."""
    runs = run_sizes(shape, chosen)
    return list(zip((is_chosen for is_chosen, _ in runs), position.cut([size for _, size in runs]), strict=True))


def run_sizes(shape: Shape, chosen: Container[int]) -> list[tuple[bool, Dim]]:
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    runs = itertools.groupby(axes, lambda axis: axis in chosen)
    return [(is_chosen, dims.product(shape[axis] for axis in run)) for is_chosen, run in runs]


def split_axes(position: Position, shape: Shape, chosen: Container[int]) -> list[Position]:
    """The position along each chosen axis. A run of others stays whole, at the first of them, to spare splits."""
    sizes = list(shape)
    for axis in reversed(range(1, len(shape))):
        if axis not in chosen and axis - 1 not in chosen:
            sizes[axis - 1 : axis + 1] = sizes[axis - 1] * sizes[axis], 1
    return position.cut(sizes)


def window_position(position: Position, sizes: Shape, whole: Shape, starts: Shape, steps: Any) -> Position:
    """Where the element at `position` of a slice of shape `sizes` lies in the whole."""
    sliced = [axis for axis, size in enumerate(whole) if (starts[axis], sizes[axis], steps[axis]) != (0, size, 1)]
    parts = split_axes(position, sizes, sliced)
    for axis in sliced:
        parts[axis] = Position.at(parts[axis].flat * steps[axis] + starts[axis], whole[axis])
    return Position.joined(parts)


def unfolded_position(position: Position, windows: Shape, plain: Shape, **geometry: Any) -> Position:
    """Where the element at `position` of a tensor's windows lies in the tensor."""
    axes, rank = geometry["axes"], len(plain)
    parts = split_axes(position, windows, [*axes, *range(rank, len(windows))])
    for axis, tap, stride, dilation in zip(axes, parts[rank:], geometry["strides"], geometry["dilations"], strict=True):
        parts[axis] = Position.at(parts[axis].flat * stride + tap.flat * dilation, plain[axis])
    return Position.joined(parts[:rank])


def divided(axis: Axis, sizes: Shape) -> Position:
    """The place along an axis as one in a tensor of these `sizes`, by quotients and remainders."""
    *inner, outermost = [size for size in reversed(sizes) if size != 1] or [1]
    rest: Expression = Number(Index.of(axis))
    places: list[tuple[Expression, Dim]] = []
    for size in inner:
        places.append((Apply("mod", (rest, Number(ZERO + size)), INT64), size))
        rest = Apply("floordiv", (rest, Number(ZERO + size)), INT64)
    return Position(
        Digit(Index.of(Checked(place, size, False, None, digit_of=axis)), size)
        for place, size in [(rest, outermost), *places[::-1]]
    )
