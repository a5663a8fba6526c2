"""The functions of complex numbers against NumPy: on the branch cuts, at zeros of both signs and near overflow."""

import numpy as np
import pytest

import pirkit as pk
from prim_rules import complex_functions
from prim_rules.complex_numbers import Complex
from tests.rules.test_special_functions import evaluated

CUT = ["sqrt", "log", "log2", "log10", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
ENTIRE = ["exp", "sin", "cos", "tan", "sinh", "cosh", "tanh"]


def grid(dtype):
    limits = np.finfo(dtype)
    edge = np.log(limits.max)
    small = [0, limits.smallest_subnormal, limits.tiny, 1e-25, 1e-9, 1e-3, 0.3, 1 - limits.epsneg, 1, 1 + limits.eps]
    sizes = np.array([*small, np.pi / 2, 3, 19, 21, edge + 0.3, 1.5 * edge, 1e9, 2e9, 1e25, limits.max], dtype)
    z = np.empty([2 * len(sizes)] * 2, "complex128")
    z.real, z.imag = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    return z.ravel()


def computed(name, z, dtype):
    def parts(real, imag):
        y = getattr(complex_functions, name)(Complex(real, imag))
        return pk.stack([y.real, y.imag], -1)

    return evaluated(parts, z.real.astype(dtype), z.imag.astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CUT + ENTIRE)
def test_the_whole_plane(name, dtype):
    z, limits = grid(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)(z).view(float).reshape(-1, 2).astype(dtype)
    found, is_finite = computed(name, z, dtype), np.isfinite(expected)
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
    size = np.where(is_finite, abs(expected), 0).max(1, keepdims=True)
    error = abs(np.where(is_finite, found, 0) - np.where(is_finite, expected, 0))
    assert list(z[~(error <= 8 * (limits.eps * size + limits.smallest_subnormal)).all(1)]) == []
    assert list(z[(np.signbit(found) != np.signbit(expected)).any(1)]) == []


@pytest.mark.parametrize(("name", "second"), [("expm1", 0.5), ("log1p", -0.5)])
def test_no_digit_is_lost_near_zero(name, second):
    z = 1e-9 * np.exp(1j * np.arange(7))
    np.testing.assert_allclose(computed(name, z, "float64") @ [1, 1j], z + second * z * z, 1e-15)
