import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case

X = normal(2, 1, 3, 4)


def numpy_pad(pairs, mode, **options):
    return lambda x, *_, **__: np.pad(x, pairs, mode, **options)


SAMPLES = [
    Case(pk.pad, X, [1, 3, 2, 0], "reflect", reference=numpy_pad([(0, 0), (0, 0), (2, 0), (1, 3)], "reflect")),
    Case(pk.pad, normal(1, 2), [2, 1, 5, 4], "reflect", reference=numpy_pad([(2, 1), (5, 4)], "reflect")),
    Case(pk.pad, X[0], [4, 1], "circular", data_format="NLC", reference=numpy_pad([(0, 0), (4, 1), (0, 0)], "wrap")),
    Case(pk.pad, X[0], [2, 1], "replicate", reference=numpy_pad([(0, 0), (0, 0), (2, 1)], "edge")),
    Case(
        pk.pad,
        normal(2, 3),
        [1, 0, 0, 2],
        value=7,
        reference=numpy_pad([(1, 0), (0, 2)], "constant", constant_values=7),
    ),
    Case(pk.pad, normal(5), [-2, 4], "circular", reference=lambda x, *_: np.pad(x[2:], (0, 4), "wrap")),
]
