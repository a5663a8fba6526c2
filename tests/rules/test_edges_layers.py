"""The layer rules at their edges: unstable input, masks, ties, empty tensors, and arguments that they refuse."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pirkit as pk
from pir import trees
from prim_rules.normalizations import mean_variance_norm
from tests.ir.programs import program_of
from tests.rules.layer_references import F, torch
from tests.rules.sample_arrays import normal

nan, inf = np.nan, np.inf


def results(function, *arrays, run=pk.interpret, symbolic=False):
    arrays = [np.asarray(x, "float32") if isinstance(x, list) else x for x in arrays]
    shapes = [[f"x{i}_{axis}" for axis in range(x.ndim)] for i, x in enumerate(arrays)] if symbolic else None
    return list(run(*program_of(lambda *inputs: trees.leaves(function(*inputs)), *arrays, shapes=shapes)).values())


def with_gradients(function, count=1):
    def both(*inputs):
        y = trees.leaves(function(*inputs))[0]
        return y, pk.grad(y.sum(), list(inputs[:count]))

    return both


def test_normalisations_of_large_close_values(run):
    def norms(x):
        return pk.layer_norm(x, 4), pk.group_norm(x, 1), pk.instance_norm(x), mean_variance_norm(x)

    for y in results(norms, [[[40000, 40001, 40002, 40003]]], run=run):
        assert_allclose(y.ravel(), [-1.341635, -0.447212, 0.447212, 1.341635], rtol=1e-5)


def test_lp_pool_neither_overflows_nor_has_a_nan_gradient_at_zero():
    y, dx = results(with_gradients(lambda x: pk.lp_pool1d(x, 2, 2)), [[[3e30, 4e30, 0, 0]]])
    assert_allclose(y.ravel(), [5e30, 0], rtol=1e-6)
    assert_allclose(dx.ravel(), [0.6, 0.8, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("mask", [np.array([[True, True], [False, False]]), [[0, 0], [-inf, -inf]]])
def test_a_query_that_sees_no_key_gives_zero(run, mask):
    attend = with_gradients(pk.scaled_dot_product_attention, 3)
    y, dq, dk, dv = results(attend, [[1], [1]], [[1], [1]], [[1], [3]], mask, run=run)
    assert_array_equal(y, [[2], [0]])
    assert_array_equal(np.hstack([dq, dk, dv]), [[0, -0.5, 0.5], [0, 0.5, 0.5]])


@pytest.mark.parametrize("mask", [np.array([True, False, True]), [0, -inf, 0]])
def test_hidden_keys_and_values_do_not_leak(mask):
    y, dq, dk, dv = results(with_gradients(pk.attention, 3), [[1]], [[1], [nan], [1]], [[1], [inf], [3]], mask)
    assert_array_equal(np.vstack([y, dq, dk, dv]).ravel(), [2, 0, -0.5, 0, 0.5, 0.5, 0, 0.5])


def test_causal_attention_does_not_leak_a_later_key_or_an_unreached_value():
    (y,) = results(lambda *x: pk.attention(*x, is_causal=True), [[1], [1]], [[1], [nan], [1]], [[5], [6], [nan]])
    assert_array_equal(y, [[5], [nan]])


def test_a_hidden_query_does_not_leak_into_gradients():
    mask = np.array([[True], [False]])
    y, dq, dk, dv = results(with_gradients(pk.attention, 3), [[1], [nan]], [[1]], [[3]], mask)
    assert_array_equal(np.vstack([y, dq, dk, dv]).ravel(), [3, 0, 0, 0, 0, 1])


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_over_no_keys_is_zero(is_causal):
    (y,) = results(lambda *x: pk.attention(*x, is_causal=is_causal), normal(2, 3), normal(0, 3), normal(0, 4))
    assert_array_equal(y, np.zeros((2, 4)))


def test_attention_dropout_drops_weights_and_only_in_training():
    def attend(q, k, v):
        return [pk.scaled_dot_product_attention(q, k, v, dropout_p=0.5, training=mode) for mode in (True, False)]

    trained, plain = results(attend, np.zeros((500, 1), "float32"), normal(4, 1), np.eye(4, dtype="float32"))
    assert set(trained.ravel()) == {0, 0.5}
    assert abs(trained.mean() - 0.25) < 0.03
    assert_array_equal(plain, 0.25)


def test_decoding_with_a_cache_equals_causal_attention():
    def both(q, k, v):
        keys, values, steps = k[:, :, :0], v[:, :, :0], []
        for at in (slice(0, 2), slice(2, 3), slice(3, 5)):
            y, keys, values = pk.cached_attention(q[:, :, at], k[:, :, at], v[:, :, at], keys, values, is_causal=True)
            steps.append(y)
        return pk.concatenate(steps, 2), pk.attention(q, k, v, is_causal=True)

    assert_allclose(*results(both, normal(2, 4, 5, 3), normal(2, 2, 5, 3), normal(2, 2, 5, 6)), atol=1e-6)


def test_max_pool_keeps_nan_and_never_chooses_padding(run):
    y, position = results(lambda x: pk.max_pool1d(x, 2, 2, 1, True), [[[-inf, 1, nan, 2, 2]]], run=run)
    assert_array_equal(y.ravel(), [-inf, nan, 2])
    assert_array_equal(position.ravel(), [0, 2, 3])


@pytest.mark.parametrize(
    "pool", [lambda x: pk.max_pool1d(x, 2), lambda x: pk.adaptive_max_pool1d(x, 2), lambda x: pk.lp_pool1d(x, inf, 2)]
)
def test_the_gradient_of_max_pool_goes_to_the_first_of_a_tie(pool):
    assert_array_equal(results(with_gradients(pool), [[[1, 1, 0, 2]]])[1].ravel(), [1, 0, 0, 1])


def test_max_unpool_refuses_a_position_out_of_range(run):
    with pytest.raises(IndexError):
        results(lambda x, at: pk.max_unpool1d(x, at, 2), [[[1]]], np.array([[[2]]]), run=run)


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 4), st.integers(0, 2), st.booleans(), st.booleans())
def test_pooling_has_pytorchs_geometry(size, kernel, stride, padding, ceil_mode, symbolic):
    assume(2 * padding <= kernel <= size + 2 * padding)
    x, geometry = normal(1, 2, size), (kernel, stride, padding)

    def pools(x):
        averages = [pk.avg_pool1d(x, *geometry, exclusive, ceil_mode) for exclusive in (False, True)]
        return pk.max_pool1d(x, *geometry, True, ceil_mode), averages, pk.adaptive_avg_pool1d(x, kernel)

    t = torch.from_numpy(x)
    averages = [F.avg_pool1d(t, *geometry, ceil_mode, counted) for counted in (True, False)]
    expected = [*F.max_pool1d(t, *geometry, 1, ceil_mode, True), *averages, F.adaptive_avg_pool1d(t, kernel)]
    for y, wanted in zip(results(pools, x, symbolic=symbolic), expected, strict=True):
        assert_allclose(y, wanted.numpy(), atol=1e-6, strict=True)


@given(st.integers(1, 9), st.integers(1, 14), st.sampled_from(["bilinear", "bicubic"]), st.booleans(), st.booleans())
def test_interpolate_matches_pytorch_at_any_size(size, wanted, mode, antialias, symbolic):
    x, options = normal(1, 2, 3, size), {"size": (3, wanted), "mode": mode, "antialias": antialias}
    (y,) = results(lambda x: pk.interpolate(x, **options), x, symbolic=symbolic)
    assert_allclose(y, F.interpolate(torch.from_numpy(x).double(), **options).numpy(), atol=1e-5)


@given(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=4), st.permutations("abcd"), st.integers(0, 4))
def test_einsum_matches_numpy(terms, order, kept):
    equation = ",".join(terms) + "->" + "".join([letter for letter in order if letter in "".join(terms)][:kept])
    arrays = [normal(*(1 + "abcd".index(letter) for letter in term), dtype="float64") for term in terms]
    (y,) = results(lambda *x: pk.einsum(equation, *x), *arrays)
    assert_allclose(y, np.einsum(equation, *arrays), atol=1e-12, strict=True)


def test_grid_sample_far_outside_reads_no_pixel(run):
    grid = [[[[inf, 0], [-1e30, 0], [5, 5]]]]
    assert_array_equal(results(pk.grid_sample, [[[[nan, inf], [inf, nan]]]], grid, run=run)[0], 0)


def test_padding_of_a_sequence_reaches_neither_outputs_nor_gradients():
    def layer(ih, hh, x, lengths):
        return pk.lstm(x, None, ih, hh, sequence_length=lengths, is_reverse=True)

    weights, lengths = (normal(8, 1), normal(8, 2)), np.array([1])
    y, *gradients = results(with_gradients(layer, 2), *weights, [[[1], [nan]]], lengths)
    short, *expected = results(with_gradients(layer, 2), *weights, [[[1]]], lengths)
    assert_allclose(y, np.concatenate([short, np.zeros_like(short)], 1))
    assert_allclose(np.hstack(gradients), np.hstack(expected))


def test_an_empty_sequence_leaves_the_state():
    y, h = results(pk.gru, normal(2, 0, 3), normal(2, 4), normal(12, 3), normal(12, 4))
    assert y.shape == (2, 0, 4)
    assert_array_equal(h, normal(2, 4))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projected_lstm_matches_pytorch():
    net, x = torch.nn.LSTM(3, 5, proj_size=2, bias=False, batch_first=True), normal(2, 4, 3)
    weights = [parameter.detach().numpy() for parameter in net.parameters()]
    y, *_ = results(lambda x, ih, hh, ho: pk.lstm(x, None, ih, hh, weight_ho=ho.T), x, *weights)
    assert_allclose(y, net(torch.from_numpy(x))[0].detach().numpy(), atol=1e-6)


def test_quantize_rounds_halves_to_even_and_saturates(run):
    x, scale = [1, 3, -5, 1e9, -inf], np.array(2, "float32")
    assert_array_equal(results(pk.quantize_linear, x, scale, np.array(1, "int8"), run=run)[0], [1, 3, -1, 127, -128])


def test_the_gradient_of_fake_quantize_passes_only_in_range():
    y, dx = results(with_gradients(lambda x, scale: pk.fake_quantize(x, scale, None, -2, 2)), [-9, 0.7, 9], [0.5])
    assert_array_equal([y, dx], [[-1, 0.5, 1], [0, 1, 0]])


IMAGE = (2, 4, 6, 6)
REFUSED = {
    "weight, one for each normalised": lambda z: pk.layer_norm(z(IMAGE), [6, 6], z([6])),
    "multiple of 3": lambda z: pk.group_norm(z(IMAGE), 3),
    "floating-point": lambda z: pk.rms_norm(z([4], "int32"), 4),
    "epsilon": lambda z: pk.layer_norm(z([4]), 4, epsilon=-1),
    "needs running_mean": lambda z: pk.instance_norm(z(IMAGE), use_input_stats=False),
    "x must have shape": lambda z: pk.conv2d(z(IMAGE), z([3, 5, 1, 1])),
    "bias, one for each channel": lambda z: pk.conv2d(z(IMAGE), z([3, 4, 1, 1]), z([1])),
    "whole window": lambda z: pk.conv2d(z(IMAGE), z([3, 4, 7, 7])),
    "stride must be": lambda z: pk.conv2d(z(IMAGE), z([3, 4, 1, 1]), stride=0),
    "padding must be": lambda z: pk.max_pool2d(z(IMAGE), 2, padding=[1, 1, 1]),
    "batch and channel": lambda z: pk.max_pool2d(z(IMAGE), 2, padding=[[0, 0], [1, 1], [0, 0], [0, 0]]),
    "smaller than the window": lambda z: pk.avg_pool2d(z(IMAGE), 2, padding=2),
    "data_format": lambda z: pk.avg_pool2d(z(IMAGE), 2, data_format="NCL"),
    "less than a stride": lambda z: pk.conv2d_transpose(z(IMAGE), z([4, 1, 1, 1]), stride=2, output_padding=2),
    "column for each patch": lambda z: pk.fold(z([1, 4, 5]), [3, 3], 2),
    "either size or": lambda z: pk.interpolate(z(IMAGE)),
    "linear or cubic": lambda z: pk.interpolate(z(IMAGE), 3, align_corners=True),
    "empty axis": lambda z: pk.interpolate(z([1, 1, 0]), 3),
    "query heads": lambda z: pk.attention(z([4, 2, 2]), z([3, 2, 2]), z([3, 2, 2])),
    "bool or floating-point": lambda z: pk.attention(z([2, 2]), z([2, 2]), z([2, 2]), z([2, 2], "int64")),
    "the mask must have shape": lambda z: pk.attention(z([2, 2]), z([3, 2]), z([3, 2]), z([2, 2], "bool")),
    r"must be \(h, c\)": lambda z: pk.lstm_cell(z([1, 2]), z([1, 1]), z([4, 2]), z([4, 1])),
    "must hold 2": lambda z: pk.gru(z([1, 1, 1]), None, z([3, 1]), z([3, 1]), activations=["tanh"] * 3),
    "window must be a pair": lambda z: pk.attention(z([2, 2]), z([2, 2]), z([2, 2]), window=3),
    "offset must be an int": lambda z: pk.attention(z([2, 2]), z([2, 2]), z([2, 2]), is_causal=True, offset=0.5),
    "boxes_num must be integer": lambda z: pk.roi_pool(z(IMAGE), z([2, 4]), z([2]), 1),
    "rnn: dropout_p": lambda z: pk.rnn(z([1, 1, 1]), None, [[z([1, 1]), z([1, 1])]], "RNN_TANH", dropout_p=7),
    "must agree": lambda z: pk.einsum("ij,jk", z([2, 3]), z([4, 5])),
    "distinct letters": lambda z: pk.einsum("i->ij", z([2])),
    "one for each slice": lambda z: pk.quantize_linear(z([2, 3]), z([2])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_by_name(message):
    with pk.Program(), pytest.raises(pk.PirError, match=message):
        REFUSED[message](pk.zeros)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: pk.conv2d(x, x[:, :2], groups=n),
        lambda x, n: pk.conv2d_transpose(x, x.reshape(4, 2, 6, 6), groups=n),
        lambda x, n: pk.deform_conv2d(x, x.reshape(2, 144, 1, 1)[:, :72], x[:, :2], groups=n),
        lambda x, n: pk.attention(x, x, x, window=(n, None)),
        lambda x, n: pk.gather_nd(x, np.zeros((2, 4, 1), int), n),
        lambda x, n: pk.hardtanh(x, -n, n),
        lambda x, n: pk.nan_to_num(x, n, n, n),
    ],
)
def test_a_numpy_int_as_a_setting_means_what_a_python_int_does(call):
    assert_array_equal(*results(lambda x: [call(x, np.int64(2)), call(x, 2)], normal(*IMAGE)), strict=True)


def test_a_requirement_on_a_symbolic_size_is_checked_at_the_run(run):
    with pytest.raises(pk.PirError, match="multiple of 2"):
        results(lambda x: pk.pixel_unshuffle(x, 2), normal(1, 1, 4, 5), run=run, symbolic=True)


def test_grouped_convolutions_take_sizes_that_are_all_symbolic():
    def both(x, weight):
        return pk.conv1d(x, weight, groups=2), pk.conv1d_transpose(x, weight, groups=2)

    x, weight = normal(2, 4, 5), normal(4, 2, 3)
    for y, oracle in zip(results(both, x, weight, symbolic=True), (F.conv1d, F.conv_transpose1d), strict=True):
        assert_allclose(y, oracle(torch.from_numpy(x), torch.from_numpy(weight), groups=2).numpy(), atol=1e-5)


@pytest.mark.parametrize("sizes", [(7, 5), ("height", "width")])
def test_a_window_far_larger_than_the_image_takes_no_more_memory_than_it(sizes):
    """EfficientNet pools globally by a window of 1280."""
    x = np.random.default_rng(0).standard_normal((1, 3, 7, 5)).astype("float32")
    with pk.Program() as prog:
        image = prog.input("x", [1, 3, *sizes], "float32")
        prog.output("mean", pk.avg_pool2d(image, 10**6, ceil_mode=True, exclusive=False))
        prog.output("max", pk.max_pool2d(image, 10**6, 2 * 10**6, ceil_mode=True, dilation=2))
    for results in (pk.interpret(prog, {"x": x}), pk.compile(prog)({"x": x})):
        np.testing.assert_allclose(results["mean"], x.mean((2, 3), "float64", keepdims=True), rtol=1e-5)
        np.testing.assert_array_equal(results["max"], x[:, :, ::2, ::2].max((2, 3), keepdims=True))
