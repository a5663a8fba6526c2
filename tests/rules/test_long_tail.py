"""Fourier transforms, factorisations and the parts of floats, beyond the sizes and values of their samples."""

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg

import pirkit as pk
from prim_rules.factorizations import solve_with_status
from prim_rules.signal import dft
from tests.rules.sample_arrays import normal
from tests.rules.test_special_functions import evaluated


def transform(length):
    with pk.Program() as prog:
        prog.output("y", dft(prog.input("x", [2, length, 2], "float64")))
    return prog


@pytest.mark.parametrize(
    ("declared", "lengths"), [(n, [n]) for n in (1024, 1110, 20011, 3 * 4096, 12 * 67)] + [("n", [1, 2, 97, 20011])]
)
def test_a_transform_of_any_length(declared, lengths):
    prog = transform(declared)
    for length in lengths:
        x = normal(2, length, 2, dtype="float64")
        found = pk.interpret(prog, {"x": x})["y"] @ [1, 1j]
        np.testing.assert_allclose(found, np.fft.fft(x @ [1, 1j]), atol=1e-12 * length**0.5)


@pytest.mark.parametrize("length", [2**20, 2**20 - 3])
def test_a_long_transform_takes_n_log_n_products(length):
    prog = transform(length)
    pk.to_prim(prog)
    products = sum(
        np.prod(op.results[0].shape) * op.operands[0].shape[-1] for op in prog.entry.ops if op.name == "matmul"
    )
    # Each 5 bits cost 4 real products of 32 terms. A prime length takes 3 transforms of twice its size, on 2 signals.
    assert 0 < products <= (4 * 32 / 5) * (3 * 2 * 2) * length * np.log2(length)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_parts_and_neighbours_of_floats(dtype):
    limits = ml_dtypes.finfo(dtype)
    sizes = np.array(
        [0, limits.smallest_subnormal, limits.tiny, 0.75, 1, 1 - limits.epsneg, 8, limits.max, np.inf], dtype
    )
    x = np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])
    with np.errstate(all="ignore"):
        pairs = [(evaluated(pk.nextafter, x[:, None], x), np.nextafter(x[:, None], x))]
        pairs += [(evaluated(lambda x, i=i: pk.frexp(x)[i], x), np.frexp(x.astype(float))[i]) for i in (0, 1)]
    for found, expected in pairs:
        np.testing.assert_array_equal(found.astype(float), expected.astype(float))


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_qr_at_any_scale(scale):
    x = normal(9, 6, scale=scale)
    for place, expected in enumerate(np.linalg.qr(x.astype(float))):
        found = evaluated(lambda x, place=place: pk.qr(x)[place], x)
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("shape", [(100, 100), (130, 70), (70, 130), (530, 530)])
def test_a_large_lu_factorisation_in_blocks(shape):
    x = normal(*shape, dtype="float64")
    x[:, 40] = 0
    with pk.Program() as prog:
        for name, y in zip("fp", pk.lu_factor(prog.input("x", shape, "float64")), strict=True):
            prog.output(name, y)
    for found, expected in zip(pk.interpret(prog, {"x": x}).values(), scipy.linalg.lapack.dgetrf(x), strict=False):
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_large_systems_in_blocks():
    x, y = normal(2, 100, 100, dtype="float64") + 9 * np.eye(100), normal(3, 1, 100, 2, dtype="float64")
    np.testing.assert_allclose(evaluated(pk.solve, x, y), np.linalg.solve(x, y), atol=1e-9)
    unread = np.where(np.tri(100, k=-1), np.nan, x)
    np.testing.assert_allclose(evaluated(pk.solve_triangular, unread, y), np.linalg.solve(np.triu(x), y), atol=1e-12)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_batch_of_small_systems(size):
    x, y = normal(5, 9, size, size, dtype="float64"), normal(size, 6, dtype="float64")
    x[0] = np.eye(size)[::-1]  # which needs pivots
    np.testing.assert_allclose(evaluated(pk.solve, x, y), np.linalg.solve(x, y), 1e-9)
    x[1, 2, :, -1] = 0
    assert np.argwhere(evaluated(lambda *xs: solve_with_status(*xs)[1], x, y)).tolist() == [[1, 2, size - 1]]


def test_each_matrix_of_a_batch_is_scaled_for_its_own_exponential():
    x = normal(4, 5, 5, dtype="float64") * np.array([0, 1e-9, 1, 40])[:, None, None]
    np.testing.assert_allclose(evaluated(pk.matrix_exp, x), scipy.linalg.expm(x), 1e-10)


@pytest.mark.parametrize("length", [37, 96, 175, 400, 2048])
def test_transforms_in_steps(length):
    x, z = normal(length - 5, 3, 1, dtype="float64"), normal(2, length, 2, dtype="float64")
    with pk.Program() as prog:
        real, both = prog.input("x", x.shape, "float64"), prog.input("z", ["n", length, 2], "float64")
        prog.output("half", dft(real, length, 0, onesided=True))
        prog.output("whole", dft(real, length, 0))
        prog.output("inverse", dft(both, inverse=True))
        prog.output("real", dft(both, length, inverse=True, onesided=True) * pk.constant([1.0, 0.0], "float64"))
        prog.output(
            "even", dft(both[:, :9, :1], length, inverse=True, onesided=True) * pk.constant([1.0, 0.0], "float64")
        )
    found, signal = pk.interpret(prog, {"x": x, "z": z}).values(), z @ [1, 1j]
    expected = np.fft.rfft(x[..., 0], length, 0), np.fft.fft(x[..., 0], length, 0), np.fft.ifft(signal)
    reals = np.fft.irfft(signal, length), np.fft.irfft(signal.real[:, :9], length)
    for ours, theirs in zip(found, [*expected, *reals], strict=True):
        np.testing.assert_allclose(ours @ [1, 1j], theirs, atol=1e-11)
