import numpy as np

import pirkit as pk
from tests.rules.sample_table import Case

rng = np.random.default_rng(0)
x, cube = rng.standard_normal((3, 4)), rng.standard_normal((3, 4, 2))


def assigned(x, index, value):
    result = x.copy()
    result[index] = value
    return result


SAMPLES = [
    Case(pk.set_value, x, 1, 10.0, reference=assigned),
    Case(pk.set_value, x, (slice(0, 2), slice(1, 4, 2)), rng.standard_normal(2), reference=assigned),
    Case(pk.set_value, cube, (slice(None, None, -2), None, ..., -1), np.array(0.5), reference=assigned),
    Case(pk.set_value, x, np.array([2, 0, -1]), rng.standard_normal((3, 4)), reference=assigned),
    Case(pk.set_value, cube, (np.array([0, 2]), slice(None), np.array([1, 1])), np.array(2.0), reference=assigned),
    Case(pk.set_value, x, x > 0, -1.0, reference=assigned),
    Case(pk.set_value, np.arange(6).reshape(2, 3), (0, slice(1, 3)), np.array([7.9, -2.5]), reference=assigned),
]
