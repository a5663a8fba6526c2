"""The special functions against SciPy in float64, over their whole domains."""

from functools import partial

import numpy as np
import pytest
from scipy import special

import pirkit as pk

POSITIVE = np.concatenate([np.geomspace(1e-300, 1e300, 41), np.geomspace(1e-6, 700, 150), np.linspace(0.03, 30, 300)])
REAL = np.concatenate([POSITIVE, -POSITIVE])
MODERATE = REAL[np.abs(REAL) < 1e3]
SHARES = np.concatenate([POSITIVE[POSITIVE < 1], 1 - np.geomspace(1e-16, 0.5, 60), [0, 1, 1.5, -2, np.nan]])
FRACTIONS = MODERATE[(MODERATE > 0) | (np.round(MODERATE) != MODERATE)]
SHAPES = np.concatenate([[1e-12, 1e-7], np.geomspace(1e-3, 1e4, 30)])[:, None]
PLACES = np.abs(SHAPES + np.sqrt(SHAPES + 1) * np.linspace(-9, 20, 59))


def edges(points, *more):
    return np.concatenate([points, more, [np.nan]])


def evaluated(rule, *arrays):
    with pk.Program() as prog:
        prog.output("y", rule(*(prog.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays))))
    return pk.interpret(prog, {f"x{i}": x for i, x in enumerate(arrays)})["y"]


def bessel(*arguments):
    return lambda x: pk.bessel(x, *arguments)


# A function that crosses zero where no digit marks the place is held to an absolute error there.
FUNCTIONS = {
    "lgamma": (pk.lgamma, special.gammaln, [edges(POSITIVE, 0, 1, 2, np.inf)], 0),
    "lgamma, by a zero": (pk.lgamma, lambda x: special.digamma(2) * (x - 2), [2 + np.array([1e-14, -1e-13])], 0),
    "lgamma, negative": (pk.lgamma, special.gammaln, [np.append(-POSITIVE, -1e306)], 1e-14),
    "digamma": (pk.digamma, special.digamma, [edges(REAL, 0, -3, np.inf)], 1e-12),
    "polygamma": (partial(pk.polygamma, n=3), partial(special.polygamma, 3), [edges(FRACTIONS, 0, -2, 1e30)], 0),
    "zeta": (pk.zeta, special.zeta, [np.array([[0.5], [1], [1.001], [2], [3.5], [20], [60]]), FRACTIONS], 1e-300),
    "igamma": (pk.igamma, special.gammainc, [SHAPES, PLACES], 1e-300),
    "igammac": (partial(pk.igamma, upper=True), special.gammaincc, [SHAPES, PLACES], 1e-300),
    "igamma, edges": (pk.igamma, special.gammainc, [np.array([[0], [-1], [3], [np.inf]]), edges([], 0, 1, np.inf)], 0),
    "erfcx": (pk.erfcx, special.erfcx, [edges(REAL, 0, np.inf, -np.inf)], 0),
    "log_ndtr": (pk.log_ndtr, special.log_ndtr, [edges(REAL, 0, np.inf, -np.inf)], 1e-300),
    "erfinv": (pk.erfinv, special.erfinv, [np.concatenate([SHARES, -SHARES])], 0),
    "ndtri": (pk.ndtri, special.ndtri, [SHARES], 0),
    "airy_ai": (pk.airy_ai, lambda x: special.airy(x)[0], [edges(MODERATE[MODERATE > 0], 0)], 1e-300),
    "airy_ai, negative": (pk.airy_ai, lambda x: special.airy(x)[0], [MODERATE[MODERATE < 0]], 1e-12),
    **{f"j{n}": (bessel("j", n), partial(special.jv, n), [edges(MODERATE, 0, 1e8)], 1e-14) for n in (0, 1)},
    **{f"y{n}": (bessel("y", n), partial(special.yv, n), [edges(MODERATE, 0, 1e8)], 1e-14) for n in (0, 1)},
    **{
        name: (bessel(name[0], int(name[1]), "e" in name), getattr(special, name), [edges(REAL, 0)], 1e-300)
        for name in ("i0", "i1", "i0e", "i1e", "k0", "k1", "k0e", "k1e")
    },
}


@pytest.mark.parametrize(("rule", "reference", "arrays", "atol"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_whole_domain(rule, reference, arrays, atol):
    # SciPy's own incomplete gamma function has fewer digits in the far tails.
    rtol = 1e-10 if reference in (special.gammainc, special.gammaincc) else 1e-12
    np.testing.assert_allclose(evaluated(rule, *arrays), reference(*arrays), rtol, atol)


def neighbours(x, count=40):
    return (np.float32(x).view("int32") + np.arange(-count, count, dtype="int32")).view("float32")


SINGLES = np.concatenate([np.geomspace(1e-45, 1, 999), np.linspace(0, 1, 9999), 1 - np.geomspace(1e-8, 1, 999), [1.5]])
AT_ZEROS = np.concatenate([neighbours(x) for x in (1, 2, -2.4570247, -2.7476826, -3.1435809, -4)])


@pytest.mark.parametrize(
    ("rule", "reference", "x", "units"),
    [
        (pk.erfinv, special.erfinv, np.concatenate([SINGLES, -SINGLES]), 4),
        (pk.ndtri, special.ndtri, edges(SINGLES, -1), 4),
        (pk.lgamma, special.gammaln, edges(AT_ZEROS, *SINGLES, *(SINGLES * 30), *(SINGLES * -30), 1e36, np.inf), 3),
    ],
    ids=["erfinv", "ndtri", "lgamma"],
)
def test_float32_has_its_own_shorter_formula(rule, reference, x, units):
    x = x.astype("float32")
    np.testing.assert_allclose(evaluated(rule, x), reference(x.astype(float)), units * 2.0**-23, 2.0**-149)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", [pk.erfinv, pk.asinh, pk.trunc, pk.round, lambda x: pk.fmod(x, -0.3)])
def test_an_odd_function_keeps_the_sign_of_zero(rule, dtype):
    assert np.signbit(evaluated(rule, np.array([0.0, -0.0], dtype))).tolist() == [False, True]


@pytest.mark.parametrize("exponent", [-2, -3])
def test_a_small_negative_power_overflows_and_underflows_only_with_its_result(exponent):
    x = edges(REAL[(abs(REAL) > 1e-45) & (abs(REAL) < 1e38)], 0, -0.0, -np.inf, 3e19, -1e13, 6e-20).astype("float32")
    with np.errstate(all="ignore"):
        expected = (x.astype(float) ** exponent).astype("float32")
    np.testing.assert_allclose(evaluated(lambda x: x**exponent, x), expected, 2.0**-22, 2.0**-149)


def test_integers_and_half_precision():
    np.testing.assert_allclose(evaluated(pk.lgamma, np.arange(1, 6)), np.log([1, 1, 2, 6, 24]), 1e-6)
    assert evaluated(pk.erfinv, np.float16([0.5])) == np.float16(special.erfinv(0.5))


@pytest.mark.parametrize(
    ("rule", "at", "slope"),
    [
        (pk.erfinv, 0, np.pi**0.5 / 2),
        (pk.lgamma, 1, -np.euler_gamma),
        (bessel("i", 1), 0, 0.5),
        (pk.ndtri, 0.5, 2.50662827),
    ],
)
def test_the_gradient_where_branches_meet(rule, at, slope):
    np.testing.assert_allclose(evaluated(lambda x: pk.grad(rule(x).sum(), [x])[0], np.float64([at])), slope)
