"""The basic rules where a plain formula goes wrong: extreme values, kinks, masks, empty tensors, bad arguments."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import pirkit as pk
from tests.ir.programs import program_of
from tests.rules.sample_arrays import floats, normal

inf, nan = np.inf, np.nan


def program(function, *arrays, order=0):
    """A program that gives `function` of its inputs, or that many derivatives of its sum by the first; and a feed."""

    def derivative(*inputs):
        y = function(*inputs)
        for _ in range(order):
            (y,) = pk.grad(y.sum(), inputs[:1])
        return y

    return program_of(derivative, *(x if isinstance(x, np.ndarray) else np.asarray(x, "float32") for x in arrays))


def interpreted(function, *arrays, order=0):
    return pk.interpret(*program(function, *arrays, order=order))["y0"]


def assert_close(result, expected, rtol=1e-5):
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=rtol, atol=1e-37)


def table(**rows):
    return pytest.mark.parametrize(("function", "arrays", "expected"), rows.values(), ids=rows)


@table(
    softplus=(pk.softplus, [[100, -80, inf, -inf]], [100, np.exp(-80), inf, 0]),
    expm1=(pk.expm1, [[1e-8]], [1e-8]),
    half_sum=(pk.sum, [np.ones(4096, "float16")], 4096),
    half_mean=(pk.mean, [np.full(4096, 60000, "float16")], 60000),
    long_sum=(lambda x: pk.broadcast_to(x, [2**25]).sum(), [1], 2**25),
    dropped_infinity=(lambda x: pk.dropout(x, 1), [[1, 2, inf]], [0, 0, 0]),
    nothing_dropped=(lambda x: pk.dropout(x, 0), [[1, nan, inf]], [1, nan, inf]),
    offset_layer_norm=(
        lambda x: pk.layer_norm(x, [4]),
        [40000 + floats(0, 1, 2, 3)],
        [-1.341635, -0.447212, 0.447212, 1.341635],
    ),
    empty_softmax=(pk.softmax, [np.zeros((2, 0), "float32")], np.zeros((2, 0))),
    scalar_softmax=(pk.softmax, [3], 1),
    scalar_log_softmax=(lambda x: pk.log_softmax(x, 0), [3], 0),
    masked_softmax=(pk.softmax, [[1e30, -inf, 1e30]], [0.5, 0, 0.5]),
    certain_log_softmax=(pk.log_softmax, [[0, -20, -inf]], [-np.exp(-20), -20, -inf]),
    unlikely_log_softmax=(pk.log_softmax, [[0, -200]], [0, -200]),
    sigmoid_at_the_ends=(pk.sigmoid, [[-inf, inf, nan]], [0, 1, nan]),
    times_zero=(lambda x: x * 0, [[nan, inf, 1]], [nan, nan, 0]),
    min_of_nan=(pk.min, [[nan, 1]], nan),
    relu_of_nan=(pk.relu, [[nan, -inf]], [nan, 0]),
    max_of_nan=(pk.max, [[1, nan]], nan),
    root_of_square=(lambda x: pk.sqrt(pk.square(x)), [-3], 3),
    offset_variance=(pk.var, [[40000, 40001, 40002, 40003]], 5 / 3),
    huge_and_tiny_norm=(pk.p_norm, [[[3e30, 4e30], [3e-30, 4e-30], [inf, 1]]], [5e30, 5e-30, inf]),
    logsumexp=(lambda x: pk.logsumexp(x, 1), [[[1e4, 1e4], [-inf, -inf], [inf, 0]]], [1e4 + np.log(2), -inf, inf]),
    unread_addend=(lambda c, x: pk.addmm(c, x, x, beta=0), [[[nan]], [[3]]], [[9]]),
)
def test_value_on_both_runners(run, function, arrays, expected):
    prog, feed = program(function, *arrays)
    pk.PassManager([pk.to_prim, pk.simplify, pk.prune])(prog)
    y = run(prog, feed)["y0"]
    assert y.dtype == feed["x0"].dtype
    assert_close(y, expected, rtol=2e-6)


@table(
    softplus=(pk.softplus, [[0, 100, -200]], [0.5, 1, 0]),
    relu=(pk.relu, [[0]], [0]),
    sigmoid=(pk.sigmoid, [[-100, 100]], [0, 0]),
    clip=(lambda x: pk.clip(x, -1, 1), [[-2, -1, 0, 1, 2]], [0, 1, 1, 1, 0]),
    prod=(pk.prod, [[0, 2, 3]], [6, 0, 0]),
    norm=(pk.norm, [[0, 0]], [0, 0]),
    dropped_infinity=(lambda x: pk.dropout(x, 1), [[1, 2, inf]], [0, 0, 0]),
    scalar_softmax=(pk.softmax, [3], 0),
    scalar_log_softmax=(pk.log_softmax, [3], 0),
)
def test_gradient_on_both_runners(run, function, arrays, expected):
    assert_close(run(*program(function, *arrays, order=1))["y0"], expected, rtol=1e-6)


@table(
    elu=(pk.elu, [[0, 100, -200]], [1, 1, 0]),
    leaky_relu=(pk.leaky_relu, [[0]], [0.01]),
    relu6=(pk.relu6, [[0, 6]], [0, 0]),
    hardswish=(pk.hardswish, [[-3, 3]], [0, 1]),
    mish=(pk.mish, [[100, -200]], [1, 0]),
    log_sigmoid=(pk.log_sigmoid, [[0, -200, 200]], [0.5, 1, 0]),
    asin=(pk.asin, [[-1, 0, 1]], [inf, 1, inf]),
    asinh=(pk.asinh, [[0, 1e30, -1e30]], [1, 1e-30, 1e-30]),
    logit=(pk.logit, [[0, 0.5, 1]], [inf, 4, inf]),
    logaddexp=(pk.logaddexp, [[1, -inf], [1, 0]], [0.5, 0]),
    hypot=(pk.hypot, [[0, 3e30], [0, 4e30]], [0, 0.6]),
    root_norm=(lambda x: pk.p_norm(x, 0.5), [[0, 4]], [0, 1]),
    constant_std=(pk.std, [[2, 2]], [0, 0]),
    masked_logsumexp=(pk.logsumexp, [[-inf, -inf]], [0, 0]),
    cumprod=(pk.cumprod, [[2, 0, 3]], [1, 8, 0]),
    singular_det=(pk.det, [[[0, 1], [0, 2]]], [[2, 0], [-1, 0]]),
    certain_bce=(pk.bce_loss, [[0, 1, 0], [0, 1, 1]], [0, 0, -1e12]),
    logits=(pk.sigmoid_cross_entropy_with_logits, [[0, 200, -200, nan], [1, 0, 1, -100]], [-0.5, 1, -1, 0]),
    absent_class=(lambda x, y: pk.kl_div(x, y, "sum"), [[-inf, 0], [0, 1]], [0, -1]),
    huber=(pk.huber_loss, [[inf, 0], [0, 0]], [1, 0]),
    tied_ranking=(pk.margin_ranking_loss, [[0, 0], [0, 0], [1, -1]], [-0.5, 0.5]),
    hinge_at_its_margin=(pk.hinge_embedding_loss, [[1, 1], [1, -1]], [0.5, -0.5]),
    orthogonal_pair=(pk.cosine_embedding_loss, [[[1, 0]], [[0, 1]], [-1]], [[0, 1]]),
    triplet_at_its_margin=(lambda *x: pk.triplet_margin_loss(*x, epsilon=0), [[[0]], [[1]], [[-2]]], [[-2]]),
)
def test_gradient(function, arrays, expected):
    assert_close(interpreted(function, *arrays, order=1), expected)


@table(
    softplus=(pk.softplus, [[0]], [0.25]),
    asinh=(pk.asinh, [[0]], [0]),
    cosh=(pk.cosh, [[0]], [1]),
    logaddexp=(pk.logaddexp, [[1], [1]], [0.25]),
)
def test_second_derivative_where_branches_meet(function, arrays, expected):
    assert_close(interpreted(function, *arrays, order=2), expected)


def mean_of_writes(x, values):
    return pk.put_along_axis(x, [0, 0], values, 0, "mean", include_self=False)


@table(
    empty_mean=(pk.mean, [[]], nan),
    lone_variance=(pk.var, [[1]], nan),
    empty_norm=(lambda x: pk.norm(x, inf), [[]], 0),
    empty_logsumexp=(pk.logsumexp, [[]], -inf),
    huge_std=(pk.std, [[-1e30, 0, 1e30]], 1e30),
    median_of_infinities=(lambda x: pk.median(x, 1), [[[inf, inf], [-inf, 1]]], [inf, -inf]),
    crossed_bounds=(lambda x: pk.clip(x, 2, 1), [[0, 3, nan]], [1, 1, nan]),
    nan_bound=(pk.clip, [[0], [nan]], [nan]),
    lerp_ends=(pk.lerp, [[1e20, 1], [1, 1e20], [1, 0]], [1, 1]),
    zero_before_overflow=(pk.cumprod, [[0, 1e30, 1e30, 1e30]], [0, 0, 0, 0]),
    underflowing_prefix=(pk.logcumsumexp, [[-1e3, 1e3]], [-1e3, 1e3]),
    certain_bce=(pk.bce_loss, [[0, 1, 0], [0, 1, 1]], [0, 0, 100]),
    absent_class=(lambda x, y: pk.kl_div(x, y, "none"), [[-inf, nan], [0, 0]], [0, 0]),
    ignored_row=(pk.nll_loss, [[[nan, -inf], [-1, -2]], np.array([-100, 1])], 2),
    masked_nan=(lambda x, mask: pk.masked_fill(x, mask, 0), [[nan, 1], np.array([True, False])], [0, 1]),
    triangle_hides_nan=(pk.tril, [[[1, nan], [2, 3]]], [[1, 0], [2, 3]]),
    padding_hides_nan=(lambda w, ids: pk.embedding(ids, w, 0), [[[nan], [1]], np.array([0, 1])], [[0], [1]]),
    half_terms=(lambda x: pk.add_n([x, x, -x]), [floats(60000, dtype="float16")], [60000]),
    half_bias=(pk.linear, [np.float16([2048, 1]), np.float16([[1], [1]]), np.float16([-2048])], [1]),
    half_conv_bias=(
        pk.conv1d,
        [np.float16([[[2048, 1]]]), np.ones((1, 1, 2), "float16"), np.float16([-2048])],
        [[[1]]],
    ),
    half_index_add=(
        lambda x, at: pk.index_add(x, at, 0, pk.ones_like(at)),
        [np.float16([0]), np.zeros(4096, int)],
        [4096],
    ),
    half_fold=(lambda x: pk.fold(x, [5], [3])[0, 0, 2], [np.float16([[[0, 0, 1], [0, 2048, 0], [1, 0, 0]]])], 2050),
    narrow_mean=(mean_of_writes, [np.int8([1, 2]), np.int8([100, 100])], [100, 2]),
    half_mean_of_writes=(mean_of_writes, [np.float16([1, 2]), np.float16([6e4, 6e4])], [6e4, 2]),
    median_of_extremes=(pk.median, [[-3e38, 3e38]], 0),
    last_row_pads_a_bag=(lambda w: pk.embedding_bag([0, 1], w, [0], "sum", padding_idx=-1), [[[1], [10]]], [[1]]),
    nan_names_no_pixel=(lambda x, grid: pk.grid_sample(x, grid, "nearest"), [[[[1, 2]]], [[[nan]]]], [[[0]]]),
    counts_in_a_list=(lambda x: pk.repeat_interleave(x, [1, 2]), [[5, 6]], [5, 6, 6]),
    squeeze_leaves_other_sizes=(lambda x: pk.squeeze(x, [0, 1]), [[[1, 2]]], [1, 2]),
)
def test_value(function, arrays, expected):
    assert_close(interpreted(function, *arrays), expected)


SIZES = np.concatenate([np.geomspace(1e-30, 1e38, 300), np.linspace(0, 10, 101), [0.9999999, 1.0000001, 89.2, inf]])
FUNCTIONS = {
    "acos": np.arccos, "acosh": np.arccosh, "asin": np.arcsin, "asinh": np.arcsinh, "atan": np.arctan,
    "atanh": np.arctanh, "ceil": np.ceil, "cosh": np.cosh, "erfc": special.erfc, "log10": np.log10, "log2": np.log2,
    "log_sigmoid": special.log_expit, "logit": special.logit, "sinh": np.sinh, "trunc": np.trunc,
}  # fmt: skip


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 1e-3), ("float32", 1e-5), ("float64", 1e-13)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_error_over_the_whole_range(name, dtype, rtol):
    with np.errstate(all="ignore"):
        x = np.concatenate([SIZES, -SIZES, [nan]]).astype(dtype)
        expected = FUNCTIONS[name](x.astype("float64")).astype(dtype)
    result = interpreted(getattr(pk, name), x)
    assert result.dtype == dtype
    np.testing.assert_allclose(result, expected, rtol=rtol, atol=np.finfo(dtype).tiny)


def test_logarithms_are_exact_at_powers_of_their_base():
    np.testing.assert_array_equal(interpreted(pk.log2, np.exp2(np.arange(-99, 99), dtype="float32")), range(-99, 99))
    np.testing.assert_array_equal(interpreted(pk.log10, 10.0 ** np.arange(23)), range(23))


@pytest.mark.parametrize(
    "name",
    ["celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6",
     "selu", "sign", "silu", "softplus", "softshrink", "softsign", "thresholded_relu"],
)  # fmt: skip
def test_nan_passes(name):
    assert np.isnan(interpreted(getattr(pk, name), nan))


def test_plain_maths_takes_integers_and_numbers_as_numpy_does():
    assert_close(interpreted(pk.atan, np.array([1, 2])), np.arctan([1, 2]), rtol=1e-14)
    assert_close(interpreted(lambda: pk.hypot(3, 4)), 5)


@given(
    st.integers(1, 4), st.integers(0, 9), st.integers(0, 9), st.sampled_from(["reflect", "replicate", "circular"])
)  # fmt: skip
def test_padding_of_a_symbolic_axis_is_numpys(size, before, after, mode):
    with pk.Program() as prog:
        prog.output("y", pk.pad(prog.input("x", ["n"], "float32"), [before, after], mode))
    x = normal(size)
    expected = np.pad(x, (before, after), {"replicate": "edge", "circular": "wrap"}.get(mode, mode))
    np.testing.assert_array_equal(pk.interpret(prog, {"x": x})["y"], expected)


@given(st.integers(0, 4), st.integers(0, 4), st.integers(-5, 5))
def test_diagonals_and_rolls_of_symbolic_axes_are_numpys(rows, columns, offset):
    names = ["diagonal", "tril", "triu", "roll"]
    with pk.Program() as prog:
        x = prog.input("x", ["rows", "columns"], "float32")
        for name in names:
            prog.output(name, getattr(pk, name)(x, offset))
    x = normal(rows, columns)
    for name, result in pk.interpret(prog, {"x": x}).items():
        np.testing.assert_array_equal(result, getattr(np, name)(x, offset), strict=True)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, **seed: pk.dropout(x, **seed),
        lambda x, **seed: pk.uniform(x.shape, **seed),
        lambda x, **seed: pk.normal(x, **seed),
        lambda x, **seed: pk.bernoulli(x / 2, **seed),
    ],
)
def test_only_a_seed_repeats_a_draw(draw):
    prog, feed = program(lambda x: pk.stack([draw(x, seed=7), draw(x), draw(x)]), np.ones(64, "float32"))
    first, second = (pk.interpret(prog, feed)["y0"] for _ in range(2))
    np.testing.assert_array_equal(first[0], second[0])
    assert len({row.tobytes() for row in [*first, *second]}) == 5


def test_hard_gumbel_softmax_is_one_hot_with_the_soft_gradient():
    x, weights = normal(5, 3), normal(3)
    np.testing.assert_array_equal(np.sort(interpreted(lambda x: pk.gumbel_softmax(x, hard=True), x)), [[0, 0, 1]] * 5)
    hard = interpreted(lambda x: pk.gumbel_softmax(x, hard=True, seed=1) * weights, x, order=1)
    assert_close(hard, interpreted(lambda x: pk.gumbel_softmax(x, seed=1) * weights, x, order=1))


M = np.ones((2, 3), "float32")
IDS = np.array([0, 3])


@pytest.mark.parametrize(
    ("function", "arrays", "message"),
    [
        (pk.addmm, [np.ones((2, 1), "float32"), [[2]], [[3]]], "addmm: input.*does not broadcast"),
        (lambda c, x: pk.addmm(c, x, x, beta=0), [M, [[2]]], "addmm: input"),
        (pk.bmm, [np.ones((2, 2, 3)), np.ones((1, 3, 2))], "bmm: .*must have shape"),
        (pk.det, [M], "square"),
        (lambda x: pk.softmax(x, 1), [3], "axis 1 is out of range"),
        (lambda x: pk.log_softmax(x, 1), [3], "axis 1 is out of range"),
        (pk.softmax, [IDS], "floating-point"),
        (lambda x: pk.gelu(x, "tanh"), [M], "approximate"),
        (lambda x: pk.celu(x, 0), [M], "alpha must not be 0"),
        (lambda x: pk.hardtanh(x, 1, 0), [M], "max must be at least 1"),
        (lambda x: pk.softshrink(x, -1), [M], "threshold must be at least 0"),
        (pk.glu, [M], "multiple of 2"),
        (pk.prelu, [M, [1, 2]], "prelu: weight"),
        (lambda x: pk.dropout(x, 1.5), [M], "p must be a number from 0 to 1"),
        (lambda x: pk.dropout(x, mode="up"), [M], "mode must be one of"),
        (lambda x: pk.flatten(x, 1, 0), [M], "must not come after"),
        (lambda x: pk.split(x, [4, -1], 1), [M], "must add up"),
        (lambda x, y: pk.stack([x, y]), [M, M.T], "tensor 1 must have shape"),
        (lambda x, y: pk.add_n([x, y]), [M, M[0]], "tensor 1 must have shape"),
        (lambda x: pk.expand(x, [-1, 2, 3]), [M], "cannot be expanded"),
        (lambda x: pk.tile(x, [-1]), [M], "at least 0"),
        (lambda x: pk.pad(x, [1, 1, 1]), [M], "pairs"),
        (lambda x: pk.pad(x, [1, 1], "reflect"), [[]], "needs an element"),
        (lambda x: pk.masked_fill(x, x, 0), [M], "mask must be bool"),
        (lambda x: pk.norm(x, "nuc"), [M], "p must be a number or 'fro'"),
        (lambda x: pk.quantile(x, 2), [M], "from 0 to 1"),
        (lambda x: pk.tril(x, x[0, 0]), [M], "tril: diagonal must be integer"),
        (lambda x: pk.nll_loss(x, [0, 1], ignore_index=0.5), [M], "ignore_index must be an int"),
        (pk.argmax, [[]], "must not be empty"),
        (lambda x: pk.mse_loss(x, x, "avg"), [M], "reduction must be one of"),
        (pk.bce_loss, [M, M[0]], "the label, like the input"),
        (lambda: pk.randint(3, 3), [], "high must be above low"),
        (lambda: pk.randint(300, dtype="int8"), [], "must fit in int8"),
        (lambda: pk.randint(5, dtype="bool"), [], "must fit in bool"),
        (lambda: pk.randperm(300, "int8"), [], "must fit in int8"),
        (lambda: pk.randperm(3000, "float16"), [], "must fit in float16"),
        (lambda x: pk.cummax(x, 0, "int8"), [M], "32 or 64 bits"),
        (lambda x: pk.unique(x, return_counts=True, dtype="int8"), [M], "32 or 64 bits"),
        (lambda x: pk.unflatten(x, 0, [0, -1]), [[]], "-1 is ambiguous"),
        (lambda w: pk.embedding_bag([0], w, [0], padding_idx=2), [M], "embedding_bag: padding_idx"),
    ],
)
def test_bad_arguments_are_refused_when_the_op_is_built(function, arrays, message):
    with pytest.raises(pk.PirError, match=message):
        program(function, *arrays)


@pytest.mark.parametrize(
    ("function", "arrays", "error"),
    [
        (lambda ids: pk.one_hot(ids, 3), [IDS], IndexError),
        (lambda ids: pk.one_hot(ids, 4), [-IDS], IndexError),
        (pk.index_sample, [M, IDS[:, None]], IndexError),
        (pk.index_select, [M, IDS], IndexError),
        (pk.nll_loss, [M, IDS], IndexError),
        (lambda w: pk.embedding_bag([0, 1, 1], w, [0, 2, 1]), [M], IndexError),
        (pk.multinomial, [[0, 0]], IndexError),
        (pk.repeat_interleave, [[1, 2], np.array([3, -1])], ValueError),
    ],
)
def test_bad_data_is_refused_at_the_run(function, arrays, error):
    with pytest.raises(error) as caught:
        interpreted(function, *arrays)
    assert isinstance(caught.value, pk.PirError)
