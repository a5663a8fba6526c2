"""sgd, adamw and batch_norm's state over several steps, against PyTorch."""

import numpy as np
import pytest

import pirkit as pk
from pir.composite import Composite
from tests.training.derivatives import normal

X, W, B = normal((6, 3), (3, 4), 4)
LABELS = np.array([0, 3, 1, -100, 2, 3])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
    ],
)
def test_steps_match_pytorch(name, settings):
    torch = pytest.importorskip("torch")
    with pk.Program() as prog:
        w, b, unused = prog.parameter("w", W), prog.parameter("b", B), prog.parameter("unused", B)
        loss = pk.cross_entropy(X @ w + b, LABELS, label_smoothing=0.1)
        getattr(pk, name.lower())(loss, [w, b, unused, w], prog.input("lr", [], "float64"), **settings)
    theirs = [torch.tensor(array, requires_grad=True) for array in (W, B, B)]
    optimiser = getattr(torch.optim, name)(theirs, **settings)
    for lr in (0.1, 0.05, 0.2, 0.1):
        pk.interpret(prog, {"lr": np.array(lr)})
        optimiser.param_groups[0]["lr"] = lr
        optimiser.zero_grad()
        logits = torch.tensor(X) @ theirs[0] + theirs[1]
        torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS), label_smoothing=0.1).backward()
        optimiser.step()
    for ours, expected in zip(prog.parameters, theirs, strict=True):
        np.testing.assert_allclose(prog.state[ours], expected.detach(), rtol=1e-10)


@pytest.mark.parametrize("choose", [lambda table: table, list, lambda table: table.values()])
def test_parameters_by_name_or_value_and_frozen_ones_stay(choose):
    with pk.Program() as prog:
        loss = prog.parameter("w", 2.0) * prog.parameter("frozen", 3.0, trainable=False)
        pk.sgd(loss, choose(prog.parameters), lr=0.5)
    pk.interpret(prog, {})
    assert dict(prog.state) == {"w": 0.5, "frozen": 3}


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(("write_first", "expected"), [(True, 6 - 0.25 * 12), (False, 6 - 0.25 * 4)])
def test_a_write_to_a_parameter_is_not_lost(write_first, expected, by_name):
    with pk.Program() as prog:
        w = prog.parameter("w", 2.0)
        before = w * w
        w *= 3
        pk.sgd(w * w if write_first else before, ["w" if by_name else w], lr=0.25)
    pk.interpret(prog, {})
    assert prog.state["w"] == expected


def test_half_precision_has_its_moments_in_float32(run):
    with pk.Program() as prog:
        pk.adamw(prog.parameter("w", np.float16([1])) * 1e-4, ["w"], lr=0.25, weight_decay=0)
    run(prog)
    assert prog.state["w.exp_avg_sq"].dtype == np.float32
    np.testing.assert_array_equal(prog.state["w"], np.float16([0.75]), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, loss: pk.sgd(w, [w], 0.1), "one element"),
        (lambda w, loss: pk.sgd(loss, [w], -0.1), "lr must be"),
        (lambda w, loss: pk.sgd(loss, [w], w), "lr must have one element"),
        (lambda w, loss: pk.sgd(loss, [w], 0.1, nesterov=True), "needs a momentum"),
        (lambda w, loss: pk.sgd(loss, [loss], 0.1), "no parameter"),
        (lambda w, loss: pk.sgd(loss, ["weights"], 0.1), "did you mean 'weight'"),
        (lambda w, loss: pk.sgd(loss, [], 0.1), "depends on none"),
        (lambda w, loss: pk.sgd(loss, [w], 0.1, 0.9), "already has 'weight.momentum'"),
        (lambda w, loss: pk.adamw(loss, [w], betas=(0.9, 1)), r"betas\[1\]"),
        (lambda w, loss: pk.cond(True, lambda: pk.adamw(loss, [w]), lambda: None), "inside a rule, a branch"),
    ],
)
def test_bad_arguments_leave_the_program_alone(call, message):
    with pk.Program() as prog:
        w = prog.parameter("weight", B)
        prog.buffer("weight.momentum", B)
        loss = w.sum()
        before = str(prog)
        with pytest.raises(pk.PirError, match=message):
            call(w, loss)
    assert str(prog) == before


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
