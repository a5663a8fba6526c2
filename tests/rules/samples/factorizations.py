import numpy as np
import scipy.linalg

import pirkit as pk
from prim_rules import factorizations as rules
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case, by_formula

A = normal(3, 3)
POSITIVE = A @ A.T + np.eye(3, dtype="float32")


def lu_factor(x):
    factors, pivots = scipy.linalg.lu_factor(x)
    return factors, pivots.astype(np.int64)


def triangles(factors):
    rank = min(factors.shape)
    return np.tril(factors, -1)[:, :rank] + np.eye(len(factors), rank, dtype=factors.dtype), np.triu(factors)[:rank]


def reflected(factors, scales, y, transposed):
    return scipy.linalg.lapack.dormqr("L", "NT"[transposed], factors, scales, y, 64)[0]


def symmetric_cholesky(x, symmetric):
    return np.linalg.cholesky((x + x.T) / 2)


def product_solved(factor, y):
    return np.linalg.solve(factor @ factor.T, y)


def lu_solve(factors, pivots, y, transposed):
    return scipy.linalg.lu_solve((factors, pivots), y, transposed)


TALL = normal(4, 3)
SAMPLES = [
    by_formula(pk.solve_triangular, POSITIVE, normal(3, 2), formula=scipy.linalg.solve_triangular),
    by_formula(pk.cholesky, POSITIVE, formula=np.linalg.cholesky),
    by_formula(pk.cholesky, POSITIVE, True, formula=symmetric_cholesky).checked_with(surrogate=symmetric_cholesky),
    by_formula(rules.cholesky_solve, np.tril(POSITIVE), normal(3, 2), formula=product_solved).checked_with(
        surrogate=product_solved
    ),
    Case(pk.lu_factor, A, reference=lu_factor),
    *(by_formula(rules.lu_solve, *lu_factor(A), normal(3, 2), flag, formula=lu_solve) for flag in (False, True)),
    Case(rules.lu_triangles, TALL, reference=triangles),
    Case(
        rules.lu_permutation, np.array([2, 2, 3]), 4, reference=lambda *_: np.eye(4, dtype="float32")[:, [2, 0, 3, 1]]
    ),
    Case(rules.failed_step, np.array([[0, 1, 1], [0, 0, 0]], bool), reference=lambda _: np.array([2, 0])),
    Case(rules.householder_factor, TALL, reference=lambda x: scipy.linalg.qr(x, mode="raw")[0]),
    by_formula(rules.householder_multiply, TALL, normal(3), normal(4, 2), True, formula=reflected),
    by_formula(pk.solve, A, normal(3, 2), formula=np.linalg.solve),
    Case(rules.solve_with_status, A, normal(3, 2), reference=lambda x, y: (np.linalg.solve(x, y), np.zeros(3, bool))),
    Case(pk.qr, normal(2, 3), reference=lambda x: tuple(np.linalg.qr(x))),
    by_formula(pk.matrix_exp, A, formula=scipy.linalg.expm),
]
