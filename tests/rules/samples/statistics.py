import numpy as np

import pirkit as pk
from prim_rules.statistics import corrected_var
from tests.rules.sample_arrays import in_float64, normal
from tests.rules.sample_table import Case

X = normal(2, 3, 4)

SAMPLES = [
    Case(pk.var, X, (0, 2), reference=in_float64(lambda x, axis: x.var(axis, ddof=1))),
    Case(pk.var, X, 1, False, True, reference=in_float64(lambda x, *_: x.var(1, keepdims=True))),
    Case(corrected_var, X, 1.5, -1, reference=in_float64(lambda x, ddof, axis: x.var(axis, ddof=ddof))),
    Case(pk.std, X, reference=in_float64(lambda x: x.std(ddof=1))),
    Case(pk.quantile, X, [0, 0.3, 1], axis=(0, 2), reference=in_float64(np.quantile)),
    Case(pk.median, X, -1, True, reference=lambda x, *_: np.median(x, -1, keepdims=True)),
    Case(pk.median, np.where(X > 1, np.nan, X), 1, reference=np.median),
]
