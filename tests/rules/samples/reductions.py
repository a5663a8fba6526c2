import numpy as np
from scipy import special

import pirkit as pk
from prim_rules import reductions as rules
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case

X = normal(2, 3, 4)
HOLES = np.where(X > 0.7, np.nan, X)


def numpy(function):
    """NumPy's reduction, under Paddle's names."""
    return lambda x, axis=None, keepdim=False: function(x, axis=axis, keepdims=keepdim)


SAMPLES = [
    Case(pk.mean, X, (0, 2), keepdim=True, reference=numpy(np.mean)),
    Case(pk.mean, normal(), reference=np.mean),
    Case(pk.mean, normal(3, 5, dtype="float16", scale=2e4), [], reference=lambda x, _: np.mean(x)),
    Case(rules.mean_all, X, reference=np.mean),
    Case(pk.nansum, HOLES, 1, reference=numpy(np.nansum)),
    Case(pk.nanmean, HOLES, (1, 2), reference=numpy(np.nanmean)),
    Case(pk.count_nonzero, integers(0, 3, 3, 4), -1, reference=numpy(np.count_nonzero)),
    Case(pk.logsumexp, X * 100, -1, reference=numpy(special.logsumexp)),
    Case(pk.logsumexp, X, keepdim=True, reference=numpy(special.logsumexp)),
    Case(pk.any, X > 1, 1, reference=numpy(np.any)),
    Case(pk.any, normal(2, 0), 1, reference=numpy(np.any)),
    Case(pk.all, X < 1, (0, 1), keepdim=True, reference=numpy(np.all)),
    Case(pk.allclose, X, X + np.float32(0.01), atol=0.02, reference=np.allclose),
    Case(pk.argmax, HOLES, 2, reference=numpy(np.argmax)),
    Case(pk.argmin, integers(0, 3, 3, 4), keepdim=True, reference=numpy(np.argmin)),
]
