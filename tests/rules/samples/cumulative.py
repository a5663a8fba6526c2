import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import floats, integers, normal
from tests.rules.sample_table import Case

X = normal(3, 4)


def running(extreme):
    def reference(x, axis):
        values = extreme.accumulate(x, axis)
        return values, np.maximum.accumulate(np.where(x == values, np.indices(x.shape)[axis], 0), axis)

    return reference


SAMPLES = [
    Case(pk.cumprod, X, 1, reference=np.cumprod),
    Case(pk.cumprod, floats(2, 0, 3, 0.5), reference=np.cumprod),
    Case(pk.cumprod, integers(1, 5, 0, 2, dtype="int32"), 0, reference=np.cumprod),
    Case(pk.logcumsumexp, X * 100, 0, reference=np.logaddexp.accumulate),
    Case(pk.cummax, X, 1, reference=running(np.maximum)),
    Case(pk.cummin, integers(0, 3, 5, 2), 0, reference=running(np.minimum)),
    Case(pk.diff, X, 2, prepend=normal(3, 1), reference=np.diff),
    Case(pk.diff, X > 0, 4, 0, reference=np.diff),
]
