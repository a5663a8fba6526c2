from scipy import special

import pirkit as pk
from tests.rules.sample_arrays import floats
from tests.rules.sample_table import by_formula

X = floats(-2.4, 0.3, 1.2, 14)

SAMPLES = [
    by_formula(pk.lgamma, X, formula=special.gammaln),
    by_formula(pk.digamma, X, formula=special.digamma),
    by_formula(pk.polygamma, X, 2, formula=lambda x, n: special.polygamma(n, x)),
    by_formula(pk.zeta, floats(1.5, 4), floats(0.7, 12), formula=special.zeta),
    by_formula(pk.igamma, floats(0.4, 3, 20), floats(1.1, 5, 17), formula=special.gammainc),
]
