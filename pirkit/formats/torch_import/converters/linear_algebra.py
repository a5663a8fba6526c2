"""Factorisations and solvers. PyTorch's results are LAPACK's: pivots count from 1, and `info` names a failed step."""

from __future__ import annotations

import functools
from typing import Any

from pir import Tensor, dims, dtypes
from pir.errors import ArgumentError
from pirkit import ops as pk
from pirkit.formats.torch_import.gradient_marks import without_gradient
from pirkit.formats.torch_import.table import CONVERTERS, FASTER_IN_PYTORCH, Call, converts, converts_complex, demand
from prim_rules import factorizations as rules
from prim_rules.complex_functions import complex_solve
from prim_rules.complex_numbers import Complex
from prim_rules.factorizations import mirrored

_SINGULAR = "the matrix must not be singular"


def _mirrored_if(condition: bool, x: Tensor) -> Tensor:
    return mirrored(x) if condition else x


def _unit(x: Tensor) -> Tensor:
    return pk.eye(x.shape[-2], dtype=x.dtype)


def _nothing(x: Tensor) -> Tensor:
    return pk.zeros([0], x.dtype)


def _info(has_failed: Tensor, is_checked: bool, message: str) -> Tensor:
    if is_checked:
        demand(~pk.any(has_failed), message)
    return rules.failed_step(has_failed)


def _diagonal(x: Tensor) -> Tensor:
    return pk.diagonal(x, 0, -2, -1)


@converts("linalg_cholesky_ex")
def cholesky(call: Call, x: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    factor = pk.cholesky(_mirrored_if(upper, x), symmetric=True)
    info = _info(~(_diagonal(factor) > 0), check_errors, "cholesky: the matrix must be positive definite")
    return _mirrored_if(upper, factor), info


converts("cholesky")(lambda call, x, upper: cholesky(call, x, upper, True)[0])


@converts("cholesky_solve")
def cholesky_solve(call: Call, y: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return rules.cholesky_solve(_mirrored_if(upper, factor), y)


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


def _from_zero(factors: Tensor, pivots: Tensor) -> Tensor:
    demand(pk.all((pivots >= 1) & (pivots <= factors.shape[-2])), "a pivot must be the number of a row, from 1")
    return pk.cast(pivots, dtypes.INT64) - 1


@converts("lu_unpack")
def lu_unpack(call: Call, factors: Tensor, pivots: Tensor, with_data: bool, with_pivots: bool) -> list[Tensor]:
    results = [_nothing(factors)] * 3
    if with_pivots:
        results[0] = rules.lu_permutation(_from_zero(factors, pivots), factors.shape[-2], factors.dtype)
    if with_data:
        results[1:] = rules.lu_triangles(factors)
    return results


converts("linalg_lu")(lambda call, x, pivot: lu_unpack(call, *lu_factor(call, x, pivot)[:2], True, True))


@converts("linalg_lu_solve")
def solve_factored(call: Call, factors: Tensor, pivots: Tensor, y: Tensor, left: bool, adjoint: bool) -> Tensor:
    solved = rules.lu_solve(factors, _from_zero(factors, pivots), _mirrored_if(not left, y), left == adjoint)
    return _mirrored_if(not left, solved)


def _has_vectors(x: Tensor, y: Tensor) -> bool:
    return y.ndim == 1 or y.shape == x.shape[:-1]


@converts("_linalg_solve_ex")
def solve(call: Call, x: Tensor, y: Tensor, left: bool, check_errors: bool) -> list[Tensor]:
    """The second factorisation is pruned unless it is read."""
    has_vectors, turned = _has_vectors(x, y), functools.partial(_mirrored_if, not left)
    solved, has_failed = rules.solve_with_status(turned(x), y[..., None] if has_vectors else turned(y))
    factors, pivots, info = lu_factor(call, x, True, check_errors and not left)
    info = _info(has_failed, check_errors, _SINGULAR) if left else info
    return [solved[..., 0] if has_vectors else turned(solved), factors, pivots, info]


@converts("linalg_inv_ex")
def invert(call: Call, x: Tensor, check_errors: bool) -> list[Tensor]:
    inverse, has_failed = rules.solve_with_status(x, _unit(x))
    return [inverse, _info(has_failed, check_errors, _SINGULAR)]


@converts_complex("_linalg_solve_ex")
def solve_complex(call: Call, x: Complex, y: Complex, left: bool, check_errors: bool) -> list[Any]:
    """Only PyTorch's own backward pass would read the factors and the pivots."""
    has_vectors, turned = _has_vectors(x.real, y.real), functools.partial(_mirrored_if, not left)
    x, y = x.map(turned), y.map(lambda part: part[..., None] if has_vectors else turned(part))
    real, imag, has_failed = complex_solve(x.real, x.imag, y.real, y.imag)
    solved = Complex(real, imag).map(lambda part: part[..., 0] if has_vectors else turned(part))
    return [solved, None, None, _info(has_failed, check_errors, _SINGULAR)]


@converts_complex("linalg_inv_ex")
def invert_complex(call: Call, x: Complex, check_errors: bool) -> list[Any]:
    unit = _unit(x.real)
    real, imag, has_failed = complex_solve(x.real, x.imag, unit, pk.zeros_like(unit))
    return [Complex(real, imag), _info(has_failed, check_errors, _SINGULAR)]


converts("_linalg_det")(lambda call, x: [pk.det(x), *lu_factor(call, x)[:2]])
converts("_linalg_slogdet")(lambda call, x: [*pk.unbind(pk.slogdet(x)), *lu_factor(call, x)[:2]])
converts("linalg_matrix_exp")(lambda call, x: pk.matrix_exp(x))


@converts("geqrf")
def geqrf(call: Call, x: Tensor) -> list[Tensor]:
    return [without_gradient(each, [x], "geqrf has none in PyTorch") for each in rules.householder_factor(x)]


@converts("linalg_qr")
def qr(call: Call, x: Tensor, mode: str) -> Any:
    if mode != "complete" or dims.dim_min(*x.shape[-2:]) == x.shape[-2]:
        q, r = pk.qr(x)
        return _nothing(x) if mode == "r" else q, r
    factors, scales = rules.householder_factor(x)
    results = rules.householder_multiply(factors, scales, _unit(x)), pk.triu(factors)
    return [without_gradient(each, [x], "the complete QR of a tall matrix has none") for each in results]


@converts("linalg_householder_product")
def householder_product(call: Call, factors: Tensor, scales: Tensor) -> Tensor:
    return rules.householder_multiply(factors, scales, pk.eye(factors.shape[-2], factors.shape[-1], factors.dtype))


@converts("ormqr")
def ormqr(call: Call, factors: Tensor, scales: Tensor, y: Tensor, left: bool, transpose: bool) -> Tensor:
    product = rules.householder_multiply(factors, scales, _mirrored_if(not left, y), transpose == left)
    return _mirrored_if(not left, product)


FASTER_IN_PYTORCH.update(op for op, function in CONVERTERS.items() if function.__module__ == __name__)
