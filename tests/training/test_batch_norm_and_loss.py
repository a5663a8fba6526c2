"""batch_norm's running statistics, and the arguments of batch_norm and cross_entropy."""

import numpy as np
import pytest

import pirkit as pk
from pir.composite import Composite
from tests.training.derivatives import normal

X, B = normal((6, 3), 4)
LABELS = np.array([0, 3, 1, -100, 2, 3])


@pytest.mark.parametrize("as_values", [False, True])
def test_batch_norm_moves_its_buffers_at_each_use(run, as_values):
    with pk.Program() as prog:
        x = prog.input("x", ["batch", 3], "float64")
        statistics = [prog.buffer("mean", np.zeros(3)), prog.buffer("variance", np.ones(3))]
        for _ in range(2):
            pk.batch_norm(x, *(prog.buffers.values() if as_values else statistics), training=True, momentum=0.5)
        pk.batch_norm(x, *statistics)
    run(prog, {"x": X})
    run(prog, {"x": X[:0]})
    np.testing.assert_allclose(prog.state["mean"], 0.75 * X.mean(0))
    np.testing.assert_allclose(prog.state["variance"], 0.25 + 0.75 * X.var(0))


def test_batch_norm_refuses_statistics_that_it_cannot_update():
    with pk.Program() as prog, pytest.raises(pk.PirError, match="must be buffers"):
        pk.batch_norm(prog.input("x", [6, 4], "float64"), B, B, training=True)
    assert not prog.op_counts()


def test_batch_norm_in_a_rule_does_not_drop_its_update():
    rule = Composite("block", lambda x, mean, variance: pk.batch_norm(x, mean, variance, training=True))
    with pk.Program() as prog, pytest.raises(pk.PirError, match="cannot update running statistics"):
        rule(prog.input("x", [6, 4], "float64"), prog.buffer("mean", B), prog.buffer("variance", B))


def test_labels_weights_and_statistics_may_be_lists():
    with pk.Program() as prog:
        x = prog.input("x", [2, 2], "float64")
        prog.output("loss", pk.cross_entropy(x, [0, 1], weight=[0.1, 3], reduction="none"))
        prog.output("y", pk.batch_norm(x, [1, 2], [4, 16], bias=[0.1, 0], epsilon=0))
    found = pk.interpret(prog, {"x": np.zeros((2, 2))})
    np.testing.assert_allclose(found["loss"], np.log(2) * np.array([0.1, 3]), rtol=1e-14)
    np.testing.assert_allclose(found["y"], [[-0.4, -0.5]] * 2, rtol=1e-14)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.cross_entropy(X, LABELS, ignore_index=None), "ignore_index must be an int"),
        (lambda: pk.batch_norm(X, None, None, training=True, epsilon=-1), "epsilon must be at least 0"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pk.Program(), pytest.raises(pk.PirError, match=message):
        call()


def test_the_gradient_of_cross_entropy_needs_no_scatter():
    with pk.Program() as prog:
        x = prog.input("x", [6, 4], "float32")
        prog.output("dx", pk.grad(pk.cross_entropy(x, LABELS), [x])[0])
    pk.to_prim(prog)
    assert "scatter" not in prog.op_counts()
