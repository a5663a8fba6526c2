import numpy as np
import scipy.linalg

import pirkit as pk
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case, by_formula

A = normal(3, 3)
POSITIVE = A @ A.T + np.eye(3, dtype="float32")


def lu_factor(x):
    factors, pivots = scipy.linalg.lu_factor(x)
    return factors, pivots.astype(np.int64)


SAMPLES = [
    by_formula(pk.solve_triangular, POSITIVE, normal(3, 2), formula=scipy.linalg.solve_triangular),
    by_formula(pk.cholesky, POSITIVE, formula=np.linalg.cholesky),
    Case(pk.lu_factor, A, reference=lu_factor),
    by_formula(pk.solve, A, normal(3, 2), formula=np.linalg.solve),
    Case(pk.qr, normal(2, 3), reference=lambda x: tuple(np.linalg.qr(x))),
    by_formula(pk.matrix_exp, A, formula=scipy.linalg.expm),
]
