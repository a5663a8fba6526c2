import numpy as np
from scipy import special

import pirkit as pk
from prim_rules.elementwise import remainder_by_fmod, round_to_decimals
from tests.rules.sample_arrays import between, floats, in_float64, integers, normal
from tests.rules.sample_table import Case

X, Y = normal(3, 5, scale=2), normal(5, scale=2)
POSITIVE = between(0.1, 9, 3, 5)
ODD = floats(-np.inf, -2.5, -0.0, 0, 1.5, np.inf, np.nan)
INTEGERS = np.array([-128, -7, -6, 0, 7, 127], "int8"), np.array([3, 2, 3, -5, -2, -128], "int8")

SAMPLES = [
    Case(pk.clip, X, -1, 0.5, reference=np.clip),
    Case(pk.clip, X, Y, np.float32(1), reference=np.clip),
    Case(pk.clip, integers(0, 9, 6, dtype="uint8"), -1, 4, reference=lambda x, *_: np.minimum(x, 4)),
    Case(pk.sign, ODD, reference=np.sign),
    Case(pk.sign, np.array([0, 200], "uint8"), reference=np.sign),
    Case(pk.signbit, ODD, reference=np.signbit),
    Case(pk.copysign, X, Y, reference=np.copysign),
    Case(pk.ceil, X, reference=np.ceil),
    Case(pk.trunc, X, reference=np.trunc),
    *(Case(round_to_decimals, X * 9, decimals, reference=np.round) for decimals in (1, -1)),
    Case(pk.frac, X, reference=lambda x: np.modf(x)[0]),
    Case(pk.fmod, X, Y, reference=np.fmod),
    Case(pk.fmod, *INTEGERS, reference=np.fmod),
    Case(remainder_by_fmod, X, Y, reference=np.remainder),
    Case(pk.trunc_divide, *INTEGERS, reference=lambda x, y: np.trunc(x / y).astype(x.dtype)),
    Case(pk.reciprocal, POSITIVE, reference=np.reciprocal),
    Case(pk.square, X, reference=np.square),
    Case(pk.scale, X, 2.5, 1, False, reference=lambda x, scale, bias, _: scale * (x + bias)),
    Case(pk.add_n, [X, POSITIVE, X], reference=lambda xs: np.sum(xs, 0)),
    Case(pk.lerp, X, Y, between(-0.5, 1.5, 3, 1), reference=in_float64(lambda x, y, w: (1 - w) * x + w * y)),
    Case(pk.heaviside, ODD, floats(0.5), reference=np.heaviside),
    Case(pk.fmax, ODD, ODD[::-1], reference=np.fmax),
    Case(pk.fmin, ODD, ODD[::-1], reference=np.fmin),
    Case(pk.isnan, ODD, reference=np.isnan),
    Case(pk.isinf, ODD, reference=np.isinf),
    Case(pk.isfinite, ODD, reference=np.isfinite),
    Case(pk.isclose, ODD[:, None], ODD * np.float32(1.05), rtol=0.1, equal_nan=True, reference=np.isclose),
    Case(pk.nan_to_num, ODD, nan=2, posinf=3, neginf=-4, reference=np.nan_to_num),
    Case(pk.exp2, X, reference=np.exp2),
    Case(pk.log2, POSITIVE, reference=np.log2),
    Case(pk.log10, POSITIVE, reference=np.log10),
    Case(pk.logaddexp, X * 50, Y, reference=np.logaddexp),
    Case(pk.logaddexp, ODD[:, None], ODD, reference=np.logaddexp),
    Case(pk.logit, between(0, 1, 9), 0.2, reference=in_float64(lambda x, eps: special.logit(x.clip(eps, 1 - eps)))),
    Case(pk.xlogy, X, POSITIVE, reference=special.xlogy),
    Case(pk.hypot, X, Y, reference=np.hypot),
    Case(pk.erfc, X, reference=special.erfc),
]
