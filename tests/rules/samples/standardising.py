import numpy as np

from prim_rules.standardising import standardised_gradients
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case

X = normal(3, 5)


def through_the_jacobian(x, cotangent, centre, scale, weight, axis):
    unit, size = (x - centre) * scale, x.shape[1]
    jacobian = (np.eye(size, dtype=x.dtype) - (1 + unit[:, :, None] * unit[:, None, :]) / size) * scale[:, :, None]
    return np.einsum("nij,nj->ni", jacobian, cotangent * weight), (cotangent * unit).sum(0), cotangent.sum(0)


SAMPLES = [
    Case(
        standardised_gradients,
        X,
        normal(3, 5, seed=1),
        X.mean(1, keepdims=True),
        1 / X.std(1, keepdims=True),
        normal(5),
        axis=[1],
        reference=through_the_jacobian,
    ),
]
