"""Gradients and writes at the places where compilers are known to go wrong, interpreted and compiled."""

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import program_of
from tests.training.derivatives import gradient_of

inf, nan = np.inf, np.nan


def results(run, function, *data):
    return list(run(*program_of(function, *[np.array(each, "float32") for each in data])).values())


def scalar_write(x):
    y = 2 * x
    y[1] = 10
    return y


def masked_write(x):
    y = x * x
    y[x > 1] = 0
    return y


def write_after_use(x):
    y = pk.exp(x)
    used = y * y
    y[0] = 100
    y += 1
    return used


def write_through_view(x):
    y = x.reshape(2, 2) * 3
    y[0][1] = 5
    return y


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: pk.grad(x**5, [x])[0], 1, 20),
        (scalar_write, [1, 2, 3], [2, 0, 2]),
        (masked_write, [1, 2, -3], [2, 0, -6]),
        (write_after_use, [0, 0], [2, 2]),
        (write_through_view, [1, 2, 3, 4], [3, 0, 3, 3]),
        (lambda x: pk.recompute(lambda x: pk.min(pk.arctan2(x, 1)), x), [0.3, 0.7], [0.917431, 0]),
    ],
)
def test_gradient(run, function, x, expected):
    np.testing.assert_allclose(results(run, gradient_of(function), x)[0], expected, rtol=1e-6, atol=1e-30)


def test_gradient_of_a_strided_broadcast_write(run):
    def function(x, v):
        y = x.copy()
        y[0:2, 1::2] = v
        return pk.grad(y, [x, v], np.arange(1, 13, dtype="float32").reshape(3, 4))

    dx, dv = results(run, function, np.ones((3, 4)), [0, 0])
    assert dx.tolist() == [[1, 0, 3, 0], [5, 0, 7, 0], [9, 10, 11, 12]]
    assert dv.tolist() == [8, 12]


def test_the_last_of_duplicate_writes_wins_and_gets_the_gradient(run):
    def function(x, v):
        y = pk.set_value(x, [1, 0, 1], v)
        return y, *pk.grad(y, [x, v], [10, 20, 30])

    assert [each.tolist() for each in results(run, function, [1, 2, 3], [4, 5, 6])] == [
        [5, 6, 3],
        [0, 0, 30],
        [0, 10, 20],
    ]


def test_a_write_reads_the_old_content(run):
    def function(x):
        assert x.inplace_version == 0
        x[1:] = x[:-1]
        assert x.inplace_version == 1
        return x

    assert results(run, function, [1, 2, 3])[0].tolist() == [1, 1, 2]


def test_a_buffer_copied_before_it_is_written(run):
    with pk.Program() as prog:
        source, target = prog.buffer("s", np.float32([1])), prog.buffer("d", np.float32([0]))
        target[:] = source
        source += 1
    run(prog)
    assert (prog.state["d"], prog.state["s"]) == (1, 2)


def test_a_buffer_written_after_use_keeps_the_gradient(run):
    with pk.Program() as prog:
        b, w = prog.buffer("b", np.float32(2)), prog.parameter("w", np.float32(5))
        y = (b + 1) * w
        b += 10
        prog.output("dw", pk.grad(y, [w])[0])
    assert [run(prog)["dw"], run(prog)["dw"]] == [3, 13]


def test_recompute_repeats_the_dropout_mask(run):
    def function(x):
        y = pk.recompute(pk.dropout, x, 0.5)
        return y, *pk.grad(y.sum(), [x])

    y, gradient = results(run, function, np.ones(64))
    assert set(y) == {0, 2}
    np.testing.assert_array_equal(gradient, y)


def test_recompute_moves_running_statistics_once(run):
    with pk.Program() as prog:
        x = prog.input("x", [2, 1], "float32")
        mean, variance = prog.buffer("mean", np.float32([0])), prog.buffer("variance", np.float32([1]))
        y = pk.recompute(lambda x: pk.batch_norm(x, mean, variance, training=True), x)
        prog.output("dx", pk.grad(y**3, [x])[0])
    run(prog, {"x": np.float32([[1], [5]])})
    np.testing.assert_allclose([prog.state["mean"], prog.state["variance"]], [[0.3], [1.3]], rtol=1e-6)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_ignored_sample_leaks_nothing(run, smoothing):
    def function(x):
        loss = pk.cross_entropy(x, np.array([0, -100]), label_smoothing=smoothing)
        return loss, *pk.grad(loss, [x])

    loss, gradient = results(run, function, [[7, 7], [nan, inf]])
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)
    np.testing.assert_allclose(gradient, np.array([[-1, 1], [0, 0]]) * (1 - smoothing) / 2, rtol=1e-6)


def test_cross_entropy_of_extreme_logits(run):
    def function(x):
        hard = pk.cross_entropy(x, np.array([1]))
        return hard, pk.cross_entropy(x, np.float32([[0, 1, 0]]), soft_label=True), *pk.grad(hard, [x])

    assert [each.tolist() for each in results(run, function, [[1e4, 0, -inf]])] == [1e4, 1e4, [[1, -1, 0]]]


@pytest.mark.parametrize("labels", [[-100, -100], []])
def test_cross_entropy_of_no_samples_is_zero(run, labels):
    def function(x):
        loss = pk.cross_entropy(x, np.array(labels, "int64"))
        return loss, *pk.grad(loss, [x])

    assert not any(each.any() for each in results(run, function, np.ones((len(labels), 3))))


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_that_is_no_class_is_an_error_even_for_the_gradient_alone(run, label):
    prog, feed = program_of(lambda x, y: pk.grad(pk.cross_entropy(x, y), [x]), np.ones((1, 3), "float32"), [label])
    with pytest.raises(IndexError, match=f"index {label} is out of range"):
        run(prog, feed)
