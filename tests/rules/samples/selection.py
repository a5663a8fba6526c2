import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case

X = normal(3, 4)


def masked_scatter(x, mask, value):
    x[mask] = value.ravel()[: mask.sum()]
    return x


SAMPLES = [
    Case(pk.masked_scatter, X, X > 0, normal(5, 6), reference=masked_scatter),
    Case(pk.index_select, X, np.array([3, 0, 0, 1, 2], "int32"), axis=1, reference=np.take),
    Case(pk.index_sample, X, integers(0, 4, 3, 5), reference=lambda x, index: np.take_along_axis(x, index, 1)),
    Case(pk.masked_fill, X, X[0] > 0, -np.inf, reference=lambda x, mask, value: np.where(mask, value, x)),
    Case(pk.masked_fill, X, X > 0, normal(), reference=lambda x, mask, value: np.where(mask, value, x)),
    Case(pk.masked_select, X, X > 0, reference=lambda x, mask: x[mask]),
]
