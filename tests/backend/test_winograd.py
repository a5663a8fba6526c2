"""Winograd's error bound and its treatment of inf and NaN, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import pirkit as pk
from pirkit.backend.loops.forms import Winograd
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal
from tests.backend.test_product_forms import forms_of

BOUND = 2**-18
"""Of an output's error, over the largest sum of |x| * |w| within three places of it.

The transforms magnify float32's rounding, 2**-24, by less than 64.
"""


def in_torch(x, w, padding):
    return torch.nn.functional.conv2d(torch.from_numpy(x).double(), torch.from_numpy(w).double(), padding=padding)


def compiled(w, padding):
    shapes = [["batch", w.shape[1], "height", "width"], w.shape]
    prog, _ = built(lambda x, w: pk.conv2d(x, w, padding=padding), normal(1), w, shapes=shapes)
    assert forms_of(prog) == [Winograd]
    return [pk.compile(prog, threads=threads) for threads in (1, 3)]


@pytest.mark.parametrize(("channels", "filters", "padding"), [(16, 16, 1), (37, 70, 0), (256, 24, 2)])
def test_each_width_keeps_the_error_bound(channels, filters, padding):
    w = normal(filters, channels, 3, 3)
    runs = compiled(w, padding)
    for shape in [(1, 3, 3), (2, 120, 3), (3, 9, 14), (1, 5, 203)]:
        plain = normal(shape[0], channels, *shape[1:])
        for x in (plain, np.abs(plain) + 100, plain * 10 ** (3 * normal(*shape[1:]))):
            one, three = (run({"x0": x, "x1": w})["y0"] for run in runs)
            sizes = torch.nn.functional.max_pool2d(in_torch(np.abs(x), np.abs(w), padding), (1, 7), 1, (0, 3))
            assert (np.abs(one - in_torch(x, w, padding).numpy()) / sizes.numpy()).max() <= BOUND
            np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("is_in_weight", [False, True])
def test_inf_and_nan_arise_only_where_they_would_directly(odd, is_in_weight):
    x, w = np.tanh(normal(2, 16, 30, 21)), np.tanh(normal(40, 16, 3, 3)) / 2
    (w if is_in_weight else x)[1, 5, 2, [1] if is_in_weight else [0, 10, 20]] = odd
    one, three = (run({"x0": x, "x1": w})["y0"] for run in compiled(w, 0))
    expected = in_torch(x, w, 0).float().numpy()
    for kind in (np.isnan, np.isposinf, np.isneginf):
        np.testing.assert_array_equal(kind(one), kind(expected))
    np.testing.assert_allclose(one[0, 2:], expected[0, 2:], atol=1e-4)
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("groups", [1, 4, 16])
def test_a_group_norm_between_convs_keeps_the_channels_last(groups):
    def block(x, w, scale):
        y = pk.conv2d(x, w, padding=1)
        grouped = y.reshape(2, groups, -1)
        centred = grouped - grouped.mean(2, keepdim=True)
        y = (centred / pk.sqrt((centred * centred).mean(2, keepdim=True))).reshape(y.shape)
        return pk.conv2d(y * scale, w)

    prog, feed = built(block, normal(2, 16, 12, 13), normal(16, 16, 3, 3), normal(16, 1, 1))
    assert_compiles_right(prog, feed)
    assert not any(value.shape == (2, 16, 12, 13) for kernel in kernels_of(prog) for value in kernel.writes)


def test_a_bias_along_as_many_places_as_a_group_has_channels():
    def block(x, w, bias):
        y = pk.conv2d(x, w)
        return (y.reshape(1, 2, 4, 4) + bias).reshape(y.shape)

    assert_compiles_right(*built(block, normal(1, 3, 2, 2), normal(8, 3, 1, 1), normal(4)))
