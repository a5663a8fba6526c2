import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import in_float64, integers, normal
from tests.rules.sample_table import Case

A, B = normal(3, 4), normal(4, 5)
BATCHES = normal(2, 3, 4), normal(2, 4, 5)
affine = in_float64(lambda input, x, y, beta=1, alpha=1: beta * input + alpha * (x @ y))

SAMPLES = [
    Case(pk.addmm, normal(5), A, B, 0.5, -2, reference=affine),
    Case(pk.addmm, integers(0, 9, 2, 1), integers(0, 9, 2, 3), integers(0, 9, 3, 2), reference=affine),
    Case(pk.bmm, *BATCHES, reference=np.matmul),
    Case(pk.baddbmm, normal(3, 1), *BATCHES, alpha=0.25, reference=affine),
    Case(pk.mv, A, normal(4), reference=np.matmul),
    Case(pk.dot, A, normal(3, 4, seed=1), reference=lambda x, y: np.einsum("ij,ij->i", x, y)),
    Case(pk.inner, BATCHES[0], B.T, reference=np.inner),
    Case(pk.outer, normal(2, 3), normal(4), reference=np.outer),
    Case(pk.kron, normal(2, 3), normal(4), reference=np.kron),
    Case(pk.tensordot, *BATCHES, [[2, 0], [1, 0]], reference=np.tensordot),
    Case(pk.tensordot, BATCHES[0], A, reference=np.tensordot),
    Case(pk.cross, normal(4, 3), normal(4, 3, seed=1), axis=1, reference=np.cross),
    Case(pk.det, normal(2, 4, 4), reference=np.linalg.det),
    Case(pk.det, np.arange(9.0).reshape(3, 3), reference=np.linalg.det).checked_with(atol=1e-12, derivatives=1),
    Case(pk.det, normal(2, 0, 0), reference=np.linalg.det),
    Case(pk.slogdet, normal(4, 3, 3), reference=lambda x: np.stack(np.linalg.slogdet(x))),
]
