"""Factorisations and solvers. PyTorch's results are LAPACK's: pivots count from 1, and `info` names a failed step."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, dtypes
from pir.errors import ArgumentError
from pirkit import ops as pk
from pirkit.formats.torch_import.gradient_marks import with_gradient, without_gradient
from pirkit.formats.torch_import.table import CONVERTERS, FASTER_IN_PYTORCH, Call, converts, demand
from prim_rules.factorizations import (
    corner,
    householder_factor,
    householder_multiply,
    lu_solve,
    mirrored,
    reordered,
    row_order,
    summed_to,
)

_SINGULAR = "the matrix must not be singular"


def _mirrored_if(condition: bool, x: Tensor) -> Tensor:
    return mirrored(x) if condition else x


def _unit(x: Tensor) -> Tensor:
    return pk.eye(x.shape[-2], dtype=x.dtype)


def _nothing(x: Tensor) -> Tensor:
    return pk.zeros([0], x.dtype)


def _info(has_failed: Tensor, is_checked: bool, message: str) -> Tensor:
    """The first step that failed, or 0."""
    if is_checked:
        demand(~pk.any(has_failed), message)
    return pk.where(pk.any(has_failed, -1), pk.sum(pk.cumsum(has_failed, -1) == 0, -1) + 1, 0)


def _diagonal(x: Tensor) -> Tensor:
    return pk.diagonal(x, 0, -2, -1)


@converts("linalg_cholesky_ex")
def cholesky(call: Call, x: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    """PyTorch reads one triangle, and shares the gradient between both."""
    (x,) = with_gradient([x], [x], lambda g, *_: [(g[0] + mirrored(g[0])) / 2])
    factor = pk.cholesky(_mirrored_if(upper, x))
    info = _info(~(_diagonal(factor) > 0), check_errors, "cholesky: the matrix must be positive definite")
    return _mirrored_if(upper, factor), info


converts("cholesky")(lambda call, x, upper: cholesky(call, x, upper, True)[0])


@converts("cholesky_solve")
def cholesky_solve(call: Call, y: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """PyTorch's gradient also reaches the triangle that is not read."""

    def solved(lower: Tensor, y: Tensor) -> Tensor:
        return pk.solve_triangular(mirrored(lower), pk.solve_triangular(lower, y, upper=False))

    def backward(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        back = solved(inputs[0], cotangents[0])
        half = back @ mirrored(outputs[0])
        return [summed_to(-(half + mirrored(half)) @ inputs[0], inputs[0]), summed_to(back, inputs[1])]

    lower = _mirrored_if(upper, factor)
    result: Tensor = with_gradient([solved(lower, y)], [lower, y], backward)[0]
    return result


@converts("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Tensor, upper: bool) -> Tensor:
    demand(pk.all(_diagonal(factor) != 0), _SINGULAR)
    return cholesky_solve(call, _unit(factor), factor, upper)


@converts("linalg_solve_triangular")
def solve_triangular(call: Call, x: Tensor, y: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    solved = pk.solve_triangular(_mirrored_if(not left, x), _mirrored_if(not left, y), upper == left, unitriangular)
    return _mirrored_if(not left, solved)


@converts("triangular_solve")
def triangular_solve(call: Call, y: Tensor, x: Tensor, upper: bool, transpose: bool, is_unit: bool) -> list[Tensor]:
    solved = pk.solve_triangular(_mirrored_if(transpose, x), y, upper != transpose, is_unit)
    return [solved, pk.broadcast_to(x, call.shape_of(call.example[1]))]


@converts("linalg_lu_factor_ex")
def lu_factor(call: Call, x: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise ArgumentError("PyTorch has no LU factorisation without pivots on the CPU")
    factors, pivots = pk.lu_factor(x)
    return factors, pivots + 1, _info(_diagonal(factors) == 0, check_errors, _SINGULAR)


def _order(factors: Tensor, pivots: Tensor) -> Tensor:
    demand(pk.all((pivots >= 1) & (pivots <= factors.shape[-2])), "a pivot must be the number of a row, from 1")
    return row_order(pk.cast(pivots, dtypes.INT64) - 1, factors.shape[-2])


@converts("lu_unpack")
def lu_unpack(call: Call, factors: Tensor, pivots: Tensor, with_data: bool, with_pivots: bool) -> list[Tensor]:
    rows, columns = factors.shape[-2:]
    rank, results = dims.dim_min(rows, columns), [_nothing(factors)] * 3
    if with_pivots:
        results[0] = mirrored(reordered(_unit(factors), _order(factors, pivots)))
    if with_data:
        results[1] = pk.tril(corner(factors, rows, rank), -1) + pk.eye(rows, rank, factors.dtype)
        results[2] = pk.triu(corner(factors, rank, columns))
    return results


converts("linalg_lu")(lambda call, x, pivot: lu_unpack(call, *lu_factor(call, x, pivot)[:2], True, True))


@converts("linalg_lu_solve")
def solve_factored(call: Call, factors: Tensor, pivots: Tensor, y: Tensor, left: bool, adjoint: bool) -> Tensor:
    order, y = _order(factors, pivots), _mirrored_if(not left, y)
    if left != adjoint:
        return _mirrored_if(not left, lu_solve(factors, order, y))
    solved = pk.solve_triangular(mirrored(factors), pk.solve_triangular(mirrored(factors), y, False), True, True)
    return _mirrored_if(not left, reordered(solved, pk.argsort(order)))


@converts("_linalg_solve_ex")
def solve(call: Call, x: Tensor, y: Tensor, left: bool, check_errors: bool) -> list[Tensor]:
    has_vectors = y.ndim == 1 or y.shape == x.shape[:-1]
    solved = pk.solve(_mirrored_if(not left, x), y[..., None] if has_vectors else _mirrored_if(not left, y))
    return [solved[..., 0] if has_vectors else _mirrored_if(not left, solved), *lu_factor(call, x, True, check_errors)]


converts("linalg_inv_ex")(
    lambda call, x, check_errors: [pk.solve(x, _unit(x)), lu_factor(call, x, True, check_errors)[2]]
)
converts("_linalg_det")(lambda call, x: [pk.det(x), *lu_factor(call, x)[:2]])
converts("_linalg_slogdet")(lambda call, x: [*pk.unbind(pk.slogdet(x)), *lu_factor(call, x)[:2]])
converts("linalg_matrix_exp")(lambda call, x: pk.matrix_exp(x))


@converts("geqrf")
def geqrf(call: Call, x: Tensor) -> list[Tensor]:
    return [without_gradient(each, [x], "geqrf has none in PyTorch") for each in householder_factor(x)]


@converts("linalg_qr")
def qr(call: Call, x: Tensor, mode: str) -> Any:
    if mode != "complete" or dims.dim_min(*x.shape[-2:]) == x.shape[-2]:
        q, r = pk.qr(x)
        return _nothing(x) if mode == "r" else q, r
    factors, scales = householder_factor(x)
    results = householder_multiply(factors, scales, _unit(x)), pk.triu(factors)
    return [without_gradient(each, [x], "the complete QR of a tall matrix has none") for each in results]


@converts("linalg_householder_product")
def householder_product(call: Call, factors: Tensor, scales: Tensor) -> Tensor:
    return householder_multiply(factors, scales, pk.eye(factors.shape[-2], factors.shape[-1], factors.dtype))


@converts("ormqr")
def ormqr(call: Call, factors: Tensor, scales: Tensor, y: Tensor, left: bool, transpose: bool) -> Tensor:
    return _mirrored_if(not left, householder_multiply(factors, scales, _mirrored_if(not left, y), transpose == left))


FASTER_IN_PYTORCH.update(op for op, function in CONVERTERS.items() if function.__module__ == __name__)
