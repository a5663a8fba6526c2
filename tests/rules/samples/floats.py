import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import floats
from tests.rules.sample_table import Case

X = floats(-5, 0.3, 70)

SAMPLES = [
    Case(pk.ldexp, X, np.array([-3, 0, 9]), reference=np.ldexp),
    Case(pk.frexp, X, reference=np.frexp),
    Case(pk.nextafter, X, floats(0, 1, 2), reference=np.nextafter),
]
