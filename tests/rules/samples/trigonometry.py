import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import between, floats, normal
from tests.rules.sample_table import Case

X, UNIT = normal(3, 5, scale=2), between(-0.95, 0.95, 3, 5)

SAMPLES = [
    Case(pk.tan, UNIT, reference=np.tan),
    Case(pk.asin, UNIT, reference=np.arcsin),
    Case(pk.acos, UNIT, reference=np.arccos),
    Case(pk.atan, X, reference=np.arctan),
    Case(pk.sinh, X, reference=np.sinh),
    Case(pk.cosh, X, reference=np.cosh),
    Case(pk.asinh, X, reference=np.arcsinh),
    Case(pk.acosh, between(1.1, 9, 3, 5), reference=np.arccosh),
    Case(pk.atanh, UNIT, reference=np.arctanh),
    Case(pk.sinc, floats(-2.7, 0, 0.004, 0.3, 11.5), reference=np.sinc),
    Case(pk.deg2rad, X, reference=np.deg2rad),
    Case(pk.rad2deg, X, reference=np.rad2deg),
]
