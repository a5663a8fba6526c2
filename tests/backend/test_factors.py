"""Chains of small products as one product by factors: fast transforms against NumPy, and random chains."""

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.loops.forms import Factored
from prim_rules.signal import dft, stft
from tests.backend.programs import assert_compiles_right, built, kernel_count, normal
from tests.backend.test_product_forms import forms_of


@pytest.mark.parametrize("length", [175, 1024])
def test_each_width_takes_an_stft_with_any_count_of_frames(length):
    window = normal(length)
    prog, _ = built(lambda x, w: stft(x, 50, length, w), normal(1), window, shapes=[["batch", "time", 1], [length]])
    assert forms_of(prog) == [Factored]
    runs = [pk.compile(prog, threads=threads) for threads in (1, 3)]
    for batch, frames in [(1, 1), (0, 3), (3, 11), (2, 200)]:
        x = normal(batch, length + 50 * (frames - 1), 1)
        one, three = (run({"x0": x, "x1": window})["y0"] for run in runs)
        cut = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype(float), length, 1)[:, ::50]
        np.testing.assert_allclose(one @ [1, 1j], np.fft.rfft(cut * window), atol=2e-6 * length**0.5)
        np.testing.assert_array_equal(one, three)


def test_an_stft_is_one_kernel_in_which_a_nan_stays_in_its_frames():
    x = normal(1, 4000, 1)
    x[0, 1000] = np.nan
    prog, feed = built(lambda x: stft(x, 160, 400, pk.constant(normal(400))), x)
    assert kernel_count(prog) == 1
    assert np.isnan(pk.compile(prog)(feed)["y0"]).any((0, 2, 3)).nonzero()[0].tolist() == [4, 5, 6]


@pytest.mark.parametrize("axis", [0, 1])
def test_each_width_takes_a_complex_transform_along_any_axis(axis):
    x = np.moveaxis(normal(360, 9, 2, dtype="float64"), 0, axis)
    prog, feed = built(lambda x: dft(x, axis=axis, inverse=True), x)
    assert forms_of(prog) == [Factored]
    np.testing.assert_allclose(pk.compile(prog)(feed)["y0"] @ [1, 1j], np.fft.ifft(x @ [1, 1j], axis=axis), atol=1e-15)


def random_chain(x, rng):
    """Its moves may also cut, merge or multiply the axis that started as the rows."""
    for _ in range(3):
        x = pk.transpose(x, rng.permutation(x.ndim).tolist())
        batch = x.shape[:-2] if rng.random() < 0.5 else ()
        x = x @ pk.constant(rng.standard_normal((*batch, x.shape[-1], rng.choice([3, 8, 33]))).astype("float32"))
        axis = int(rng.integers(x.ndim))
        match rng.integers(4):
            case 0:
                x = pk.take(x, pk.constant(rng.integers(x.shape[axis], size=5)), axis)
            case 1:
                x = x[(slice(None),) * axis + (slice(None, None, -2),)]
            case 2:
                x = x.reshape([*x.shape[:-2], x.shape[-1], x.shape[-2]])
    return x


def test_random_chains():
    found = 0
    for seed in range(5):
        prog, feed = built(lambda x, seed=seed: random_chain(x, np.random.default_rng(seed)), normal(4, 19, 5, 6))
        assert_compiles_right(prog, feed)
        found += Factored in forms_of(prog)
    assert found >= 3


def test_whole_rows_stay_ordinary_products():
    prog, _ = built(lambda x: x @ pk.constant(normal(64, 8)) @ pk.constant(normal(8, 64)), normal(50, 64))
    assert Factored not in forms_of(prog)


def test_attention_keeps_its_product_with_the_values():
    def attend(scores, v):
        return pk.transpose(pk.softmax(scores) @ v, [1, 0, 2]).reshape([32, 32]) @ pk.constant(normal(32, 32))

    assert Factored not in forms_of(built(attend, normal(4, 32, 32), normal(4, 32, 8))[0])
