from scipy import special

import pirkit as pk
from tests.rules.sample_arrays import floats, integers
from tests.rules.sample_table import by_formula

X = floats(-5, -0.6, 1.1, 6)


def legendre(x, n, kind):
    return special.eval_legendre(n, x)


SAMPLES = [
    by_formula(pk.erfcx, X[1:], formula=special.erfcx),
    by_formula(pk.log_ndtr, X, formula=special.log_ndtr),
    by_formula(pk.erfinv, floats(-0.9, 0.2), formula=special.erfinv),
    by_formula(pk.ndtri, floats(0.1, 0.6), formula=special.ndtri),
    by_formula(pk.bessel, X, "i", 1, True, formula=lambda x, *_: special.i1e(x)),
    by_formula(pk.spherical_bessel_j0, floats(-5, 0, 2), formula=lambda x: special.spherical_jn(0, abs(x))),
    by_formula(pk.airy_ai, X, formula=lambda x: special.airy(x)[0]),
    by_formula(pk.orthogonal_polynomial, X, integers(0, 5, 4), "legendre_p", formula=legendre),
]
