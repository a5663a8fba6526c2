"""Steps, writes and gradients take effect in the order of the Python that made them."""

import numpy as np
import pytest

import pirkit as pk
from tests.training.derivatives import normal

X, W = normal((5, 3), (3, 2))
OPTIMISERS = {"sgd": ("SGD", {}), "momentum": ("SGD", {"momentum": 0.9}), "adamw": ("AdamW", {})}
NAMINGS = {
    "handle": lambda prog, w: w,
    "name": lambda prog, w: "w",
    "value": lambda prog, w: prog.parameters["w"],
    "mark": lambda prog, w: pk.shard_tensor(w, pk.ProcessMesh([0], dim_names=["x"]), [pk.Replicate()]),
}


@pytest.mark.parametrize("naming", NAMINGS.values(), ids=NAMINGS)
@pytest.mark.parametrize(("name", "settings"), OPTIMISERS.values(), ids=OPTIMISERS)
def test_what_follows_a_step_sees_it(name, settings, naming):
    torch = pytest.importorskip("torch")
    with pk.Program() as prog:
        w = prog.parameter("w", W)
        given, row = naming(prog, w), w[0]
        loss = pk.tanh(X @ w).sum()
        getattr(pk, name.lower())(loss, [given], lr=0.1, **settings)
        prog.output("after", X @ w)
        (given if isinstance(given, pk.Tensor) else w)[1] += 1
        row *= 0.5
        w *= 0.9
        prog.output("gradient", pk.grad(loss, [w])[0])
    theirs = torch.tensor(W, requires_grad=True)
    optimiser = getattr(torch.optim, name)([theirs], lr=0.1, **settings)
    for _ in range(3):
        results = pk.interpret(prog, {})
        optimiser.zero_grad()
        torch.tanh(torch.tensor(X) @ theirs).sum().backward()
        optimiser.step()
        np.testing.assert_allclose(results["after"], X @ theirs.detach().numpy())
        np.testing.assert_allclose(results["gradient"], theirs.grad)
        theirs.data[1] += 1
        theirs.data[0] *= 0.5
        theirs.data *= 0.9
        np.testing.assert_allclose(prog.state["w"], theirs.detach())


@pytest.mark.parametrize("by_name", [False, True])
def test_each_step_of_a_run_takes_its_own_gradient(by_name, run):
    with pk.Program() as prog:
        w = prog.parameter("w", 1.0)
        params = ["w" if by_name else w]
        pk.sgd(w * w, params, lr=0.25)
        first, second = w * w, w**3
        pk.sgd(first, params, lr=0.25)
        pk.sgd(second, params, lr=0.25)
        with pytest.raises(pk.PirError, match="both before and after"):
            pk.sgd(first + w, params, lr=0.25)
    run(prog)
    assert prog.state["w"] == 0.5 - 0.25 * (2 * 0.5) - 0.25 * (3 * 0.5**2)


def test_a_gradient_passes_through_a_step_only_from_its_update():
    with pk.Program() as prog:
        critic, actor = prog.parameter("critic", 1.0), prog.parameter("actor", 2.0)
        pk.sgd(critic * actor, [critic], lr=0.25)
        prog.output("plain", pk.grad(critic * actor, [actor])[0])
        prog.output("unrolled", pk.grad(actor * prog.updates["critic"], [actor])[0])
    assert pk.interpret(prog, {}) == {"plain": 0.5, "unrolled": 0.5 - 0.25 * 2}


def test_a_write_follows_the_statistics_that_batch_norm_was_given_by_value():
    with pk.Program() as prog:
        mean, _ = prog.buffer("mean", np.zeros(3)), prog.buffer("variance", np.ones(3))
        pk.batch_norm(X, *prog.buffers.values(), training=True, momentum=0.5)
        mean *= 2
    pk.interpret(prog, {})
    np.testing.assert_allclose(prog.state["mean"], X.mean(0))


def test_a_gradient_is_taken_at_the_value_that_was_read():
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        head, first = x[:1], (x * x).sum()
        of_head = (5 * head).sum()
        x *= 3
        second = (x * x).sum()
        x[0] = 0
        for place, (y, source) in enumerate([(first, x), (second, x), (of_head, head)]):
            prog.output(f"y{place}", pk.grad(y, [source])[0])
        with pytest.raises(pk.PirError, match="both before and after a write"):
            pk.grad(first + second, [x])
    assert [y.tolist() for y in pk.interpret(prog, {"x": [1, 2]}).values()] == [[2, 4], [6, 12], [5]]


def scalar_layer(*names):
    layer = pk.Layer()
    for name in names:
        setattr(layer, name, layer.create_parameter(np.float64(1)))
    return layer


@pytest.mark.parametrize("breaks", [False, True])
def test_a_captured_function_sees_its_own_step(breaks):
    layer = scalar_layer("w")

    @pk.to_static
    def step():
        before = layer.w * layer.w
        pk.sgd(before, layer.parameters(), lr=0.25)
        after = float(layer.w * layer.w) if breaks else layer.w * layer.w
        layer.w = layer.w * 3
        return before, after, pk.grad(before, layer.parameters())[0]

    assert [step(), step()] == [(1, 0.25, 2), (2.25, 0.5625, 3)]


def test_layers_that_one_function_trains_have_their_own_moments():
    step = pk.to_static(lambda layer: pk.sgd(layer.w * 1, layer.parameters(), lr=1.0, momentum=0.5))
    layers = scalar_layer("w"), scalar_layer("w")
    for layer in layers * 2:
        step(layer)
    assert [layer.w.numpy() for layer in layers] == [1 - 1 - 1.5] * 2


@pytest.mark.parametrize("late", ["a", "b"])
def test_a_parameter_that_thaws_counts_its_own_steps(late):
    torch = pytest.importorskip("torch")
    layer = scalar_layer("a", "b")
    step = pk.to_static(lambda: pk.adamw(layer.a**2 * layer.b, layer.parameters(), lr=0.1))
    theirs = {name: torch.ones((), dtype=torch.float64, requires_grad=True) for name in "ab"}
    optimiser = torch.optim.AdamW(theirs.values(), lr=0.1)
    for trainable in (False, False, True, True):
        getattr(layer, late).trainable = theirs[late].requires_grad = trainable
        step()
        optimiser.zero_grad()
        (theirs["a"] ** 2 * theirs["b"]).backward()
        optimiser.step()
    np.testing.assert_allclose(list(layer.state_dict().values()), [each.item() for each in theirs.values()])
