"""Where NumPy would keep a view's elements, which decides whether reshaping it gives a view or a copy."""

from __future__ import annotations

from pir import dims
from pir.dims import Dim, Shape


def dense_strides(shape: Shape, unit: Dim = 1) -> Shape:
    """Of a tensor in row-major order whose last axis has the stride `unit`."""
    return tuple(unit * dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape), strict=True))


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """None if no strides reach the same elements in `new_shape`. A symbolic size is taken to be above 1."""
    if 0 in shape or is_dense(shape, strides):
        return dense_strides(new_shape)
    remaining = list(new_shape)
    found: Shape = ()
    for size, unit in _even_runs(shape, strides):
        taken: Shape = ()
        while remaining and dims.product(taken) != size:
            taken = (remaining.pop(), *taken)
        if dims.product(taken) != size:
            return None
        found = dense_strides(taken, unit) + found
    return (0,) * len(remaining) + found


def _even_runs(shape: Shape, strides: Shape) -> list[tuple[Dim, Dim]]:
    """From the last axis back, the size and stride of each group of axes that steps evenly through memory."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    return runs
