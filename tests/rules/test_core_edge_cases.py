"""Inputs that have bitten other compilers, for the core rules and passes."""

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import assert_same, computed, floats, program_of

nan, inf = np.nan, np.inf


def lowered(prog):
    pk.PassManager([pk.to_prim, pk.simplify, pk.prune])(prog)
    return prog


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: pk.layer_norm(x, [4]), 40000 + floats(0, 1, 2, 3), [-1.341635, -0.447212, 0.447212, 1.341635]),
        (pk.expm1, floats(1e-8), [1e-8]),
        (pk.sum, np.ones(4096, "float16"), 4096),
        (pk.mean, np.full(4096, 100, "float16"), 100),
        (lambda x: pk.broadcast_to(x, [2**25]).sum(), floats(1), 2**25),
        (lambda x: pk.dropout(x, p=1), floats(1, 2, inf), [0, 0, 0]),
        (lambda x: pk.dropout(x, p=0), floats(1, nan, inf), [1, nan, inf]),
        (pk.softmax, np.zeros((2, 0), "float32"), np.zeros((2, 0))),
        (pk.softmax, np.float32(3), 1),
        (lambda x: pk.log_softmax(x, 0), np.float32(3), 0),
        (pk.softmax, floats(1e4, -inf, 1e4), [0.5, 0, 0.5]),
        (pk.log_softmax, floats(0, -200), [0, -200]),
        (pk.sigmoid, floats(-inf, inf, nan), [0, 1, nan]),
        (lambda x: x * 0, floats(nan, inf, 1), [nan, nan, 0]),
        (lambda x: pk.sqrt(x * x), floats(-3), [3]),
        (pk.relu, floats(nan, -inf), [nan, 0]),
        (pk.max, floats(1, nan), nan),
        (pk.min, floats(nan, 1), nan),
    ],
)  # fmt: skip
def test_values(run, function, x, expected):
    prog, feed = program_of(function, x)
    np.testing.assert_allclose(run(lowered(prog), feed)["y0"], np.array(expected, x.dtype), rtol=2e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: pk.dropout(x, p=1), floats(1, 2, inf)),
        (pk.softmax, np.float32(3)),
        (pk.log_softmax, np.float32(3)),
        (pk.relu, floats(0)),
        (pk.sigmoid, floats(-100)),
    ],
)
def test_gradients_that_are_zero(run, function, x):
    np.testing.assert_allclose(computed(lambda x: pk.grad(function(x), [x]), x, run=run), 0 * (x > 0), atol=1e-30)


@pytest.mark.parametrize("function", [pk.softmax, pk.log_softmax])
def test_a_0d_input_has_no_axis_1(function):
    with pytest.raises(pk.PirError, match="axis 1 is out of range"):
        program_of(lambda x: function(x, 1), np.float32(3))


def test_mean_over_a_symbolic_size(run):
    prog, _ = program_of(lambda x: pk.mean(x, 0), floats(1), shapes=[["n"]])
    assert_same([run(prog, {"x0": x})["y0"] for x in (floats(1, 2), floats(1, 2, 6), floats())], floats(1.5, 3, nan))


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_eval_mode_leaves_no_random_op(mode):
    prog, _ = program_of(lambda x: pk.dropout(x, training=False, mode=mode), floats(1))
    pk.to_prim(prog)
    assert "random_bits" not in prog.op_counts()


def test_passes_move_no_random_number(run):
    def function(x):
        pk.dropout(x)
        return pk.dropout(x), pk.dropout(x)

    prog, feed = program_of(function, np.ones(64, "float32"))
    expected, got = pk.interpret(prog.clone(), feed), run(lowered(prog), feed)
    np.testing.assert_equal(got, expected)
    assert not np.array_equal(got["y0"], got["y1"])


@pytest.mark.parametrize("id_", [3, -1])
def test_an_id_outside_the_embedding_is_an_index_error(run, id_):
    with pytest.raises(IndexError):
        computed(pk.embedding, np.array([0, id_]), np.ones((3, 2), "float32"), run=run)


@pytest.mark.parametrize("p", [0, 0.25, 1])
@pytest.mark.parametrize("options", [{"seed": 1}, {"training": False, "mode": "downscale_in_infer"}])
def test_dropout_takes_p_as_a_tensor(p, options):
    def function(x, rate):
        results = [pk.dropout(x, each, **options) for each in (rate, p)]
        return [*results, *(pk.grad(y.sum(), [x])[0] for y in results)]

    y, expected, gradient, expected_gradient = computed(function, np.arange(20, dtype="float32"), floats(p))
    assert_same(y, expected)
    assert_same(gradient, expected_gradient)
