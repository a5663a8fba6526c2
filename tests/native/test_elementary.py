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


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_halves_compute_in_float32(evaluate, check, half):
    x = np.arange(1 << 16, dtype=np.uint16).view(half)
    check({"exp(a)": evaluate({"exp(a)": np.float32}, x.astype(np.float32))["exp(a)"].astype(half)}, x)
