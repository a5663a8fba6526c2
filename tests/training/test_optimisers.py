"""sgd and adamw over several steps, against PyTorch."""

import numpy as np
import pytest

import pirkit as pk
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


@pytest.mark.parametrize("call", [lambda fn: fn(), pk.recompute])
def test_a_write_inside_a_recomputed_function_changes_no_step(call):
    def tripled():
        w[...] = w * 3
        return w, w * w

    with pk.Program() as prog:
        w = prog.parameter("w", 2.0)
        pk.sgd(call(tripled)[1], [w], lr=0.25)
    pk.interpret(prog, {})
    assert prog.state["w"] == 6 - 0.25 * 12


@pytest.mark.parametrize("by_name", [False, True])
def test_a_loss_that_reads_a_parameter_on_both_sides_of_a_write_is_refused(by_name):
    with pk.Program() as prog:
        w = prog.parameter("w", 2.0)
        early = w * w
        w *= 3
        loss, harmless = early + w, pk.stop_gradient(early) + w
        before = str(prog)
        with pytest.raises(pk.PirError, match="reads 'w' both before and after a write"):
            pk.sgd(loss, ["w" if by_name else w], lr=0.25)
        assert str(prog) == before
        pk.sgd(harmless, [w], lr=0.25)
    pk.interpret(prog, {})
    assert prog.state["w"] == 6 - 0.25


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
        (lambda w, loss: pk.scan(lambda *_: pk.adamw(loss, [w]), None, None, 2), "inside a rule or a loop"),
        (lambda w, loss: pk.sgd(None, [w], 0.1, grads=[w, w]), "must hold 1 gradients"),
        (lambda w, loss: pk.sgd(None, [w], 0.1, grads=[loss]), r"that of 'weight' must have shape \[4\]"),
        (lambda w, loss: pk.sgd(None, [w], 0.1, grads={"w": w}), "the same names"),
        (lambda w, loss: pk.sgd(None, [w], 0.1, grads=[None]), "a gradient for none"),
        (lambda w, loss: pk.clip_by_global_norm([w], -1), "max_norm must be"),
        (lambda w, loss: pk.clip_by_global_norm([], 1), "floating-point tensors"),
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
