"""The elementary functions keep their error bounds, against NumPy and SciPy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The reference, and the bound on the float32 error in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 1.5),
    "tanh": (np.tanh, 3),
    "logistic": (special.expit, 3),
    "erf": (special.erf, 3),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
}
EXACT = [0.0, -0.0, np.inf, -np.inf, np.nan]


def ulps(got, exact):
    """The error of each float32 result; infinite where one that should not be finite is not the right one."""
    rounded = exact.astype(np.float32)
    last_place = np.ldexp(1.0, np.maximum(np.frexp(np.maximum(abs(exact), 1e-300))[1] - 24, -149))
    error = np.nan_to_num(abs(got - exact) / last_place, nan=np.inf)
    return np.where(
        np.isfinite(rounded), error, np.where((got == rounded) | ((got != got) & (exact != exact)), 0, np.inf)
    )


def samples():
    ends = [88.72284, 87.33655, 103.97208, 104, 89, 20, 17.32868, 10, 9.01091, 4.5, 3.91921, 1, 2.0**-25, 2.0**-126]
    ends += [2.0**-149 * 64, 2.0**20, 3.4028e38, *(np.arange(1, 200) * np.pi / 2)]
    around = (np.array(ends, np.float32).view(np.int32)[:, None] + np.arange(-64, 64, dtype=np.int32)).view(np.float32)
    everywhere = np.arange(0, 1 << 32, 16411).astype(np.uint32).view(np.float32)
    usual = np.random.default_rng(0).normal(0, 2, 100_000).astype(np.float32)
    return np.concatenate([around.ravel(), -around.ravel(), everywhere, usual, np.finfo(np.float32).max[None]])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_error_bound(evaluate, name):
    reference, bound = FUNCTIONS[name]
    x = samples()
    (got,) = evaluate({f"{name}(a)": np.float32}, x).values()
    error = ulps(got, reference(x.astype(np.float64)))
    assert error.max() <= bound, f"at {x[error.argmax()]!r}"


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_error_bound_on_every_61st_float(evaluate, name):
    reference, bound = FUNCTIONS[name]
    for start in range(0, 1 << 32, 61 << 18):
        x = np.arange(start, start + (61 << 18), 61).astype(np.uint32).view(np.float32)
        (got,) = evaluate({f"{name}(a)": np.float32}, x).values()
        assert ulps(got, reference(x.astype(np.float64))).max() <= bound


def test_zeros_infinities_and_nan_are_exact(check):
    x = np.array(EXACT, np.float32)
    check({f"{name}(a)": f(x.astype(np.float64)).astype(np.float32) for name, (f, _) in FUNCTIONS.items()}, x, lanes=1)


def test_the_lane_count_changes_nothing(evaluate, check):
    x = samples()
    expressions = {f"{name}(a)": np.float32 for name in FUNCTIONS}
    check(evaluate(expressions, x, lanes=1), x, lanes=32)


def test_float64(evaluate):
    x = np.concatenate([EXACT, np.random.default_rng(0).normal(0, 5, 1000), [-700, 700, 1e-300]])
    results = evaluate({f"{name}(a)": np.float64 for name in FUNCTIONS}, x, lanes=2)
    for got, (reference, _) in zip(results.values(), FUNCTIONS.values(), strict=True):
        np.testing.assert_allclose(got, reference(x), rtol=1e-15)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("erf", "logistic")])
def test_float64_error_bound(evaluate, name):
    """The reference is NumPy's long double. Where that is only a double, its own error is within the bound too."""
    rng = np.random.default_rng(0)
    everywhere = rng.integers(0, 1 << 64, 50_000, np.uint64).view(np.float64)
    ends = np.array([709.782712893384, 745.1332191019411, 708.4, 40, 20, 1, 2.0**-54, 2.0**20, 5e-324, 0.5 * np.log(2)])
    ends = np.concatenate([ends, np.arange(1, 660_000, 101) * (np.pi / 2)])
    around = np.concatenate([np.nextafter(ends, 0), ends, np.nextafter(ends, np.inf)])
    x = np.concatenate([EXACT, everywhere, around, -around, *(rng.normal(0, size, 30_000) for size in (0.5, 4, 300))])
    (got,) = evaluate({f"{name}(a)": np.float64}, x, lanes=8).values()
    exact = FUNCTIONS[name][0](x.astype(np.longdouble))
    rounded = exact.astype(np.float64)
    is_special = ~np.isfinite(rounded) | (x == 0)
    np.testing.assert_array_equal(got[is_special], rounded[is_special])
    np.testing.assert_array_equal(np.signbit(got[x == 0]), np.signbit(rounded[x == 0]))
    assert (abs(got - exact) / np.spacing(abs(rounded)))[~is_special].max() <= (4 if name == "tanh" else 3)


def pairs():
    rng = np.random.default_rng(0)
    edges = [*EXACT, *(sign * x for x in (0.5, 1, 2, 3, 2.5, 1e-45, 1e-38, 3e38, 2**24 - 1, 2**26) for sign in (1, -1))]
    everywhere = rng.integers(0, 1 << 32, (2, 50_000), np.uint32).view(np.float32)
    near_one = [1 + rng.normal(0, 1e-5, 20_000), rng.normal(0, 3e6, 20_000)]
    whole = [rng.normal(0, 3, 20_000), rng.integers(-40, 40, 20_000)]
    usual = rng.normal(0, [[1], [3]], (2, 50_000))
    grid = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return np.concatenate([grid, everywhere, near_one, whole, usual, usual * [[1e6], [1]]], 1).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "reference", "bound"), [("atan2", np.arctan2, 4), ("power", np.float_power, 0.51), ("fmod", np.fmod, 0)]
)
def test_float32_functions_of_two(evaluate, name, reference, bound):
    a, b = pairs()
    (got,) = evaluate({f"{name}(a, b)": np.float32}, a, b).values()
    exact = reference(a.astype(np.float64), b.astype(np.float64))
    error = ulps(got, exact)
    assert error.max() <= bound, f"at {a[error.argmax()]!r}, {b[error.argmax()]!r}"
    np.testing.assert_array_equal(np.signbit(got[exact == exact]), np.signbit(exact[exact == exact]))


def test_float64_atan2(evaluate):
    a, b = pairs().astype(np.float64)
    (got,) = evaluate({"atan2(a, b)": np.float64}, a, b, lanes=8).values()
    np.testing.assert_allclose(got, np.arctan2(a, b), rtol=1e-15)


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_halves_compute_in_float32(evaluate, check, half):
    x = np.arange(1 << 16, dtype=np.uint16).view(half)
    check({"exp(a)": evaluate({"exp(a)": np.float32}, x.astype(np.float32))["exp(a)"].astype(half)}, x)
