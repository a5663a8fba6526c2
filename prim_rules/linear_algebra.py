"""Products of vectors and matrices, and determinants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.errors import ArgumentError, ShapeError
from pir.ops import (
    abs,
    arange,
    broadcast_together,
    expand_dims,
    log,
    moveaxis,
    ones,
    prod,
    require,
    scan,
    sum,
    swapaxes,
    take_along_axis,
    where,
    with_shape,
    zeros,
)
from pir.ops.operands import broadcast, promoted
from pir.types import as_axes, as_axis
from prim_rules.arguments import has_matrices, has_rank, number
from prim_rules.elementwise import int_if_whole, sign
from prim_rules.precision import real_valued, rounded_once
from prim_rules.reductions import argmax
from prim_rules.shapes import flatten, roll, stack

__all__ = ["addmm", "baddbmm", "bmm", "cross", "det", "dot", "inner", "kron", "mv", "outer", "slogdet", "tensordot"]


def _times(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else x * int_if_whole(factor)


def _plus_scaled(product: Tensor, alpha: float, input: Tensor, beta: float, name: str) -> Tensor:
    addend = broadcast(input, product.shape, f"{name}: input, which is added to the product")
    scaled = _times(number(alpha, f"{name}: alpha"), product)
    return scaled if beta == 0 else scaled + _times(number(beta, f"{name}: beta"), addend)


@register_composite("addmm")
@rounded_once
def addmm(input: Tensor, x: Tensor, y: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta * input + alpha * x @ y for matrices. `input` broadcasts to the product; at beta 0 it is not read."""
    has_rank(x, (2,), "addmm: x")
    has_rank(y, (2,), "addmm: y")
    input, x, y = promoted(input, x, y)
    return _plus_scaled(x @ y, alpha, input, beta, "addmm")


@register_composite("bmm")
def bmm(x: Tensor, y: Tensor) -> Tensor:
    """The products of two batches of matrices, [b, m, k] and [b, k, n]. The batch does not broadcast."""
    has_rank(x, (3,), "bmm: x")
    has_rank(y, (3,), "bmm: y")
    return x @ with_shape(y, (x.shape[0], x.shape[2], y.shape[2]), f"bmm: for x of {x.type}, y")


@register_composite("baddbmm")
@rounded_once
def baddbmm(input: Tensor, x: Tensor, y: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta * input + alpha * bmm(x, y). `input` broadcasts to the product; at beta 0 it is not read."""
    input, x, y = promoted(input, x, y)
    return _plus_scaled(bmm(x, y), alpha, input, beta, "baddbmm")


@register_composite("mv")
def mv(x: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    has_rank(x, (2,), "mv: x")
    has_rank(vec, (1,), "mv: vec")
    return x @ vec


@register_composite("dot")
@rounded_once
def dot(x: Tensor, y: Tensor) -> Tensor:
    """The dot product of two vectors, or, as in Paddle and unlike in NumPy, of each pair of rows of two matrices."""
    has_rank(x, (1, 2), "dot: x")
    x, y = promoted(x, with_shape(y, x.shape, "dot: y, like x,"))
    return sum(x * y, -1, dtype=x.dtype)


@register_composite("inner")
def inner(x: Tensor, y: Tensor) -> Tensor:
    """Sum the products over the last axes, for every pair of places on the others."""
    return tensordot(x, y, [[-1], [-1]]) if x.ndim and y.ndim else x * y


@register_composite("outer")
def outer(x: Tensor, y: Tensor) -> Tensor:
    """The matrix of the products of each element of x with each of y."""
    return x.reshape([x.size, 1]) * y.reshape([1, y.size])


@register_composite("kron")
def kron(x: Tensor, y: Tensor) -> Tensor:
    """The Kronecker product: a block of y for each element of x."""
    rank = max(x.ndim, y.ndim)
    blocks, within = ((1,) * (rank - each.ndim) + each.shape for each in (x, y))
    spread_x = x.reshape([each for size in blocks for each in (size, 1)])
    spread_y = y.reshape([each for size in within for each in (1, size)])
    return (spread_x * spread_y).reshape([a * b for a, b in zip(blocks, within, strict=True)])


@register_composite("tensordot")
def tensordot(x: Tensor, y: Tensor, axes: Any = 2) -> Tensor:
    """Sum the products over pairs of axes.

    `axes` counts the last axes of x and the first of y; or lists axes for both; or holds a list for each.
    """
    if not isinstance(axes, Sequence):
        if axes < 0:
            raise ArgumentError(f"tensordot: axes must not be negative, but is {axes}")
        axes = [range(-axes, 0), range(axes)]
    elif not axes or not isinstance(axes[0], Sequence):
        axes = [axes, axes]
    of_x, of_y = as_axes(axes[0], x.ndim), as_axes(axes[-1], y.ndim)
    if (count := len(of_x)) != len(of_y) or len(axes) > 2:
        raise ArgumentError(f"tensordot: axes must pair axes of x with axes of y, but is {axes}")
    x, y = moveaxis(x, of_x, range(-count, 0)), moveaxis(y, of_y, range(count))
    rows, shared, columns = x.shape[: x.ndim - count], x.shape[x.ndim - count :], y.shape[count:]
    y = with_shape(y, shared + columns, "tensordot: y, with the paired axes first,")
    height, depth, width = map(dims.product, (rows, shared, columns))
    return (x.reshape([height, depth]) @ y.reshape([depth, width])).reshape(rows + columns)


@register_composite("cross")
@rounded_once
def cross(x: Tensor, y: Tensor, axis: int | None = None) -> Tensor:
    """The cross product of vectors along `axis`, by default the first of size 3."""
    x, y = broadcast_together(*promoted(x, y), name="cross")
    if axis is None and 3 not in x.shape:
        raise ShapeError(f"cross: without an axis, one must have the static size 3, but x is {x.type}")
    axis = x.shape.index(3) if axis is None else as_axis(axis, x.ndim)
    require(x.shape[axis], "==", 3, "cross: the vectors must have 3 elements")
    return roll(x, -1, axis) * roll(y, 1, axis) - roll(x, 1, axis) * roll(y, -1, axis)


def _eliminate(state: tuple[Tensor, Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Take out the row and the column of the largest element that is left, and give it with its cofactor's sign."""
    matrix, rows_left, columns_left = state
    size = matrix.shape[-1]
    candidates = where(rows_left & columns_left, abs(matrix), -1)
    place = expand_dims(argmax(flatten(candidates, -2), -1), [-2, -1])
    i, j = place // size, place % size
    row, column = take_along_axis(matrix, i, -2), take_along_axis(matrix, j, -1)
    pivot = take_along_axis(row, j, -1)
    column_numbers = arange(size).reshape([1, size])
    row_numbers = swapaxes(column_numbers, 0, 1)
    swaps = sum(rows_left & (row_numbers < i), (-2, -1)) + sum(columns_left & (column_numbers < j), (-2, -1))
    rest = matrix - column / where(pivot == 0, 1, pivot) * row
    pivot = pivot.reshape(swaps.shape)
    state = rest, rows_left & (row_numbers != i), columns_left & (column_numbers != j)
    return state, where(swaps % 2 == 0, pivot, -pivot)


def _pivots(x: Tensor, name: str) -> Tensor:
    """Factors of the determinant, on a new first axis.

    With full pivoting the zeros come last, so the gradient is the cofactor matrix even where x is singular.
    """
    has_matrices(x, f"{name}: x")
    batch, size = x.shape[:-2], x.shape[-2]
    x = with_shape(x, (*batch, size, size), f"{name}: x, of square matrices,")
    if size == 0:
        return zeros([0, *batch], x.dtype)
    state = x, ones([*batch, size, 1], dtypes.BOOL), ones([*batch, 1, size], dtypes.BOOL)
    pivots: Tensor = scan(_eliminate, state, None, length=size)[1]
    return pivots


@register_composite("det")
@real_valued
def det(x: Tensor) -> Tensor:
    """The determinants of the matrices in the last two axes."""
    return prod(_pivots(x, "det"), 0)


@register_composite("slogdet")
@real_valued
def slogdet(x: Tensor) -> Tensor:
    """The sign of the determinant and the logarithm of its magnitude, stacked on a new first axis."""
    pivots = _pivots(x, "slogdet")
    return stack([prod(sign(pivots), 0), sum(log(abs(pivots)), 0)])
