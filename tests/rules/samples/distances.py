import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def cdist(x, y, p=2.0):
    return np.linalg.norm(x[..., None, :] - y[..., None, :, :], p, axis=-1)


def pdist(x, p=2.0):
    return cdist(x, x, p)[np.triu_indices(len(x), 1)]


SAMPLES = [
    Case(pk.cdist, normal(2, 3, 5), normal(4, 5), reference=cdist),
    Case(pk.cdist, normal(3, 5), normal(4, 5), p=1.0, reference=cdist),
    Case(pk.pdist, normal(4, 3), p=3.0, reference=pdist),
]
