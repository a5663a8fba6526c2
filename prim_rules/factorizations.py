"""Factorisations of the matrices in the last two axes, and what they solve. Each is a loop over columns.

A step goes over its whole matrix, so LU and the triangular solver halve one of a large fixed size, and leave most of
the work to matrix products.
"""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim, Shape
from pir.dtypes import DTypeLike
from pir.ops import (
    abs,
    arange,
    argsort,
    broadcast_to,
    concatenate,
    cumsum,
    floor,
    log,
    max,
    maximum,
    moveaxis,
    read_dim,
    scan,
    sqrt,
    stop_gradient,
    sum,
    swapaxes,
    take,
    take_along_axis,
    where,
    with_shape,
    zeros,
)
from pir.ops.operands import broadcast_shapes, promoted
from prim_rules.arguments import has_matrices
from prim_rules.creation import eye
from prim_rules.diagonals import diagonal, tril, triu
from prim_rules.elementwise import signbit
from prim_rules.precision import real_valued
from prim_rules.reductions import argmax
from prim_rules.shapes import narrow, stack, unbind

__all__ = ["cholesky", "lu_factor", "matrix_exp", "qr", "solve", "solve_triangular"]

_NARROWEST_BLOCK, _MOST_BLOCKS = 32, 16
_MOST_UNROLLED = 4


def _block_size(size: Dim) -> Dim:
    """The most columns that one loop takes."""
    return dims.dim_max(_NARROWEST_BLOCK, -(-size // _MOST_BLOCKS)) if isinstance(size, int) else size


def _first_half(size: Dim, block: Dim) -> int:
    """Of so many columns, in whole blocks; or 0 if one loop takes them all."""
    return -(-size // block) // 2 * block if isinstance(size, int) and isinstance(block, int) else 0


def mirrored(x: Tensor) -> Tensor:
    return swapaxes(x, -1, -2)


def _corner(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
    return narrow(narrow(x, x.ndim - 2, 0, rows), x.ndim - 1, 0, columns)


def _square(x: Tensor, name: str) -> Tensor:
    has_matrices(x, f"{name}: x")
    return with_shape(x, (*x.shape[:-1], x.shape[-2]), f"{name}: x, of square matrices,")


def _places(x: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each row, as a column, and of each column."""
    return arange(x.shape[-2])[:, None], arange(x.shape[-1])


def _row(x: Tensor, k: Tensor) -> Tensor:
    return take(x, k.reshape([1]), -2)


def _column(x: Tensor, k: Tensor) -> Tensor:
    return take(x, k.reshape([1]), -1)


def _right_sides(x: Tensor, y: Tensor, name: str) -> Tensor:
    """`y`, with a row for each of x's, and the batch of both."""
    has_matrices(y, f"{name}: y")
    y = with_shape(y, (*y.shape[:-2], x.shape[-2], y.shape[-1]), f"{name}: for x of {x.type}, y")
    return broadcast_to(y, (*broadcast_shapes([x.shape[:-2], y.shape[:-2]], name), *y.shape[-2:]))


def _summed_to(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of its broadcast."""
    shape: Shape = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return (sum(gradient, axes) if axes else gradient).reshape(x.shape).astype(x.dtype)


def _triangle(x: Tensor, upper: bool, strict: bool = False) -> Tensor:
    return triu(x, int(strict)) if upper else tril(x, -int(strict))


def _solve_triangular_vjp(g: Tensor, solved: Tensor, x: Tensor, y: Tensor, upper: bool, unitriangular: bool) -> Any:
    back = solve_triangular(mirrored(x), g, not upper, unitriangular)
    return _summed_to(_triangle(-back @ mirrored(solved), upper, unitriangular), x), _summed_to(back, y)


@register_composite("solve_triangular", vjp=_solve_triangular_vjp)
@real_valued
def solve_triangular(x: Tensor, y: Tensor, upper: bool = True, unitriangular: bool = False) -> Tensor:
    """The z of x @ z = y. Only one triangle of x is read, and with `unitriangular` its diagonal counts as ones."""
    x, y = promoted(_square(x, "solve_triangular"), y)
    return _substituted(x, _right_sides(x, y, "solve_triangular"), upper, unitriangular, _block_size(x.shape[-1]))


def _substituted(x: Tensor, y: Tensor, upper: bool, unitriangular: bool, block: Dim) -> Tensor:
    if half := _first_half(x.shape[-1], block):
        order = -1 if upper else 1
        first, second = [slice(half), slice(half, None)][::order]
        known = _substituted(x[..., first, first], y[..., first, :], upper, unitriangular, block)
        rest = y[..., second, :] - x[..., second, first] @ known
        return concatenate(
            [known, _substituted(x[..., second, second], rest, upper, unitriangular, block)][::order], -2
        )
    rows = _places(x)[0]

    def substitute(rest: Tensor, k: Tensor) -> tuple[Tensor, None]:
        is_open, column = rows < k if upper else rows > k, _column(x, k)
        known = _row(rest, k) if unitriangular else _row(rest, k) / _row(column, k)
        return where(is_open, rest - where(is_open, column, 0) * known, where(rows == k, known, rest)), None

    solved: Tensor = scan(substitute, y, arange(x.shape[-1]), reverse=upper)[0]
    return solved


def _cholesky_vjp(g: Tensor, factor: Tensor, x: Tensor, symmetric: bool) -> Tensor:
    inner = mirrored(factor) @ tril(g)
    half = solve_triangular(mirrored(factor), tril(inner) + mirrored(tril(inner, -1)))
    whole = solve_triangular(mirrored(factor), mirrored(half))
    lower = (tril(whole) + tril(whole, -1)) / 2
    return (lower + mirrored(lower)) / 2 if symmetric else lower


@register_composite("cholesky", vjp=_cholesky_vjp)
@real_valued
def cholesky(x: Tensor, symmetric: bool = False) -> Tensor:
    """The lower triangular L of x = L @ L.T, from x's lower triangle. If x is not positive definite, L holds NaN.

    With `symmetric` the two triangles share the gradient, as in PyTorch.
    """
    x = _square(x, "cholesky")
    rows, columns = _places(x)

    def eliminate(rest: Tensor, k: Tensor) -> tuple[Tensor, None]:
        column = _column(rest, k)
        column = where(rows >= k, column, 0) / sqrt(_row(column, k))
        return where(columns > k, rest - column * mirrored(column), where(columns == k, column, rest)), None

    return tril(scan(eliminate, x, arange(x.shape[-1]))[0])


def _cholesky_solve_vjp(g: Tensor, solved: Tensor, factor: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    back = cholesky_solve(factor, g)
    half = back @ mirrored(solved)
    return _summed_to(-(half + mirrored(half)) @ factor, factor), _summed_to(back, y)


@register_composite("cholesky_solve", vjp=_cholesky_solve_vjp)
@real_valued
def cholesky_solve(factor: Tensor, y: Tensor) -> Tensor:
    """The z of factor @ factor.T @ z = y. The upper triangle is not read, but has a gradient, as in PyTorch."""
    return solve_triangular(mirrored(factor), solve_triangular(factor, y, upper=False))


def _swapped(places: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return where(places == first, second, where(places == second, first, places))


@register_composite("lu_factor")
@real_valued
def lu_factor(x: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussian elimination with row pivots: L, without its unit diagonal, and U in one matrix, and the pivots.

    Step k swapped row k with row `pivots[k]`, counted from 0.
    """
    has_matrices(x, "lu_factor: x")
    if (steps := dims.dim_min(*x.shape[-2:])) == 0:
        return x.copy(), zeros([*x.shape[:-2], 0], dtypes.INT64)
    return _eliminated(x, _block_size(steps))


def _eliminated(x: Tensor, block: Dim) -> tuple[Tensor, Tensor]:
    steps = dims.dim_min(*x.shape[-2:])
    if half := _first_half(steps, block):
        left, first = _eliminated(x[..., :half], block)
        right = _reordered(x[..., half:], _row_order(first, x.shape[-2]))
        above = _substituted(left[..., :half, :], right[..., :half, :], False, True, block)
        below, second = _eliminated(right[..., half:, :] - left[..., half:, :] @ above, block)
        beside = _reordered(left[..., half:, :], _row_order(second, below.shape[-2]))
        halves = [concatenate([left[..., :half, :], above], -1), concatenate([beside, below], -1)]
        return concatenate(halves, -2), concatenate([first, second + half], -1)
    rows, columns = _places(x)

    def eliminate(rest: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        best = argmax(where(rows >= k, abs(_column(rest, k)), -1), -2, keepdim=True)
        rest = take_along_axis(rest, _swapped(rows, k, best), -2)
        row, column = _row(rest, k), _column(rest, k)
        factors = column / where(_column(row, k) == 0, 1, _column(row, k))
        below = where(columns > k, rest - factors * row, where(columns == k, factors, rest))
        return where(rows > k, below, rest), best.reshape(x.shape[:-2])

    factors, pivots = scan(eliminate, x, arange(steps))
    return factors, moveaxis(pivots, 0, -1)


def _row_order(pivots: Tensor, count: Dim) -> Tensor:
    """Which of `count` rows stands in each place after the swaps of `lu_factor`."""
    places = broadcast_to(arange(count), (*pivots.shape[:-1], count))

    def swap(order: Tensor, k: Tensor) -> tuple[Tensor, None]:
        return take_along_axis(order, _swapped(places, k, _column(pivots, k)), -1), None

    order: Tensor = scan(swap, places, arange(pivots.shape[-1]))[0]
    return order


def _reordered(y: Tensor, order: Tensor) -> Tensor:
    """The rows of `y` in that order. The batches broadcast."""
    shape = (*broadcast_shapes([y.shape[:-2], order.shape[:-1]], "solve"), *y.shape[-2:])
    return take_along_axis(broadcast_to(y, shape), broadcast_to(order[..., None], shape), -2)


@register_composite("lu_solve")
@real_valued
def lu_solve(factors: Tensor, pivots: Tensor, y: Tensor, transposed: bool = False) -> Tensor:
    """The z of x @ z = y, or of x.T @ z = y, from the results of `lu_factor(x)`."""
    order = _row_order(pivots, factors.shape[-2])
    if not transposed:
        return solve_triangular(factors, solve_triangular(factors, _reordered(y, order), False, True))
    solved = solve_triangular(mirrored(factors), solve_triangular(mirrored(factors), y, False), True, True)
    return _reordered(solved, argsort(order))


@register_composite("lu_triangles")
def lu_triangles(factors: Tensor) -> tuple[Tensor, Tensor]:
    """L and U, from the one matrix in which `lu_factor` gives them."""
    has_matrices(factors, "lu_triangles: factors")
    rows, columns = factors.shape[-2:]
    rank = dims.dim_min(rows, columns)
    return tril(_corner(factors, rows, rank), -1) + eye(rows, rank, factors.dtype), triu(
        _corner(factors, rank, columns)
    )


@register_composite("lu_permutation")
def lu_permutation(pivots: Tensor, count: Dim, dtype: DTypeLike | None = None) -> Tensor:
    """The P of x = P @ L @ U, from the pivots of `lu_factor`, for an x of `count` rows."""
    return mirrored(_reordered(eye(count, dtype=dtype), _row_order(pivots, count)))


@register_composite("failed_step")
def failed_step(has_failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first true element along the last axis, counted from 1, or 0 if there is none."""
    return where(has_failed.any(-1), sum(cumsum(has_failed, -1) == 0, -1) + 1, 0)


def _solved_across_batch(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The same elimination, written out with the batch last: so short a row would leave most of a vector idle."""
    rows = unbind(moveaxis(concatenate([x, y], -1), (-2, -1), (0, 1)))
    heads: list[Tensor] = []
    while rows:
        head, *rows = rows
        for place, row in enumerate(rows):
            is_larger = abs(row[0]) > abs(head[0])
            head, rows[place] = where(is_larger, row, head), where(is_larger, head, row)
        rows = [row[1:] - row[0] / where(head[0] == 0, 1, head[0]) * head[1:] for row in rows]
        heads.append(head)
    solved: list[Tensor] = []
    for head in reversed(heads):
        rest = head[len(solved) + 1 :]
        for place, known in reversed(list(enumerate(solved, 1))):
            rest = rest - head[place] * known
        solved.insert(0, rest / head[0])
    return moveaxis(stack(solved), (0, 1), (-2, -1)), stack([head[0] == 0 for head in heads], -1)


def _solve_vjp(g: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    back = solve(mirrored(x), g[0])
    return _summed_to(-back @ mirrored(output[0]), x), _summed_to(back, y)


@register_composite("solve_with_status", vjp=_solve_vjp)
@real_valued
def solve_with_status(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`solve`, and for each column of x whether its pivot is 0."""
    x, y = promoted(_square(x, "solve"), y)
    y, size = _right_sides(x, y, "solve"), x.shape[-1]
    if isinstance(size, int) and 0 < size <= _MOST_UNROLLED and x.ndim > 2 and x.shape[:-2] == y.shape[:-2]:
        return _solved_across_batch(x, y)
    factors, pivots = lu_factor(x)
    return lu_solve(factors, pivots, y), diagonal(factors, 0, -2, -1) == 0


@register_composite("solve")
@real_valued
def solve(x: Tensor, y: Tensor) -> Tensor:
    """The z of x @ z = y, for matrices y. A singular x gives inf or NaN."""
    return solve_with_status(x, y)[0]


@register_composite("householder_factor")
@real_valued
def householder_factor(x: Tensor) -> tuple[Tensor, Tensor]:
    """As LAPACK's geqrf: R, with the vector of a reflection below each diagonal element, and their scales."""
    rows, columns = _places(x)

    def reflect(rest: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        column = where(rows >= k, _column(rest, k), 0)
        head, is_done = _row(column, k), sum((rows > k) & (column != 0), -2, keepdim=True) == 0
        unit = where(is_done, 1, stop_gradient(max(abs(column), -2, keepdim=True)))
        length = unit * sqrt(where(is_done, 1, sum((column / unit) ** 2, -2, keepdim=True)))
        peak = where(signbit(head), length, -length)
        vector, scale = where(rows == k, 1, column / (head - peak)), where(is_done, 0, 1 - head / peak)
        stored = where(rows > k, vector, where((rows == k) & ~is_done, peak, rest))
        rest = where(columns > k, _reflected(rest, vector, scale), where(columns == k, stored, rest))
        return rest, scale.reshape(x.shape[:-2])

    if (steps := dims.dim_min(*x.shape[-2:])) == 0:
        return x.copy(), zeros([*x.shape[:-2], 0], x.dtype)
    factors, scales = scan(reflect, x, arange(steps))
    return factors, moveaxis(scales, 0, -1)


def _reflected(y: Tensor, vector: Tensor, scale: Tensor) -> Tensor:
    return y - scale * vector * (mirrored(vector) @ y)


@register_composite("householder_multiply")
@real_valued
def householder_multiply(factors: Tensor, scales: Tensor, y: Tensor, transposed: bool = False) -> Tensor:
    """Q @ y, for the Q that the results of `householder_factor` stand for."""
    rows = _places(factors)[0]

    def reflect(y: Tensor, k: Tensor) -> tuple[Tensor, None]:
        vector = where(rows > k, _column(factors, k), (rows == k).astype(y.dtype))
        return _reflected(y, vector, _column(scales, k)[..., None]), None

    product: Tensor = scan(reflect, _right_sides(factors, y, "qr"), arange(scales.shape[-1]), reverse=not transposed)[0]
    return product


def _qr_vjp(g: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
    """The loop's own derivative is wrong where a column needs no reflection. Columns beyond a square only follow Q."""
    (q, r), rank = output, output[0].shape[-1]
    is_beyond = _places(x)[1] >= rank
    of_q, of_r = g[0] + x @ mirrored(where(is_beyond, g[1], 0)), triu(_corner(g[1], rank, rank))
    inner = _corner(r, rank, rank) @ mirrored(of_r) - mirrored(of_q) @ q
    within = solve_triangular(_corner(r, rank, rank), mirrored(of_q + q @ (tril(inner) + mirrored(tril(inner, -1)))))
    return mirrored(within) @ eye(rank, x.shape[-1], x.dtype) + q @ where(is_beyond, g[1], 0)


@register_composite("qr", vjp=_qr_vjp)
@real_valued
def qr(x: Tensor) -> tuple[Tensor, Tensor]:
    """Q with orthonormal columns and upper triangular R, of x = Q @ R: the reduced form, with LAPACK's signs."""
    has_matrices(x, "qr: x")
    factors, scales = householder_factor(x)
    rank = scales.shape[-1]
    q = householder_multiply(factors, scales, eye(x.shape[-2], rank, x.dtype))
    return q, triu(_corner(factors, rank, x.shape[-1]))


@register_composite("matrix_exp")
@real_valued
def matrix_exp(x: Tensor) -> Tensor:
    """The matrix exponential, in float64: Taylor's series of a small fraction of x, squared until it is whole."""
    x = _square(x, "matrix_exp").astype(dtypes.FLOAT64)
    size = stop_gradient(sum(abs(x), (-2, -1), keepdim=True))
    halvings = floor(log(maximum(where(size < 1e300, size, 0), 0.4)) / math.log(2) + 2)
    small, unit = x / 2**halvings, eye(x.shape[-1], dtype=x.dtype)
    orders = arange(1, 16).astype(x.dtype)
    series = scan(lambda y, k: (unit + small @ y / k, None), broadcast_to(unit, x.shape), orders, reverse=True)[0]
    most = max(concatenate([halvings.reshape([halvings.size]), zeros([1], x.dtype)]))
    steps = arange(read_dim(most.astype(dtypes.INT64))).astype(x.dtype)
    power: Tensor = scan(lambda y, k: (where(k < halvings, y @ y, y), None), series, steps)[0]
    return power
