"""Steps from given gradients, clipped by their norm, and left out where that is not finite."""

import numpy as np
import pytest

import pirkit as pk
from tests.training.derivatives import normal

torch = pytest.importorskip("torch")

W, B, *BATCHES = normal((3, 4), 4, *[(6, 3)] * 5)
BATCHES[1] = BATCHES[1] * np.nan
BATCHES[3] = BATCHES[3] / 100
OPTIMISERS = {"sgd": {"lr": 0.1, "momentum": 0.9}, "adamw": {"lr": 0.1}}


def trained_in_pytorch(name):
    w, b = params = [torch.tensor(array, requires_grad=True) for array in (W, B / 10)]
    optimiser = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name](params, **OPTIMISERS[name])
    norms = []
    for x in BATCHES:
        optimiser.zero_grad()
        (torch.tensor(x) @ w + b).square().mean().backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(params, 1.0)))
        if np.isfinite(norms[-1]):
            optimiser.step()
    assert np.nanmin(norms) < 1 < np.nanmax(norms)
    return [each.detach().numpy() for each in params], norms


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_step_under_cond(name):
    with pk.Program() as prog:
        params = {"weight": prog.parameter("w", W), "bias": prog.parameter("b", B / 10)}
        loss = pk.mean((prog.input("x", [6, 3], "float64") @ params["weight"] + params["bias"]) ** 2)
        grads, norm = pk.clip_by_global_norm(dict(zip(params, pk.grad(loss, params), strict=True)), 1.0)
        pk.cond(
            pk.isfinite(norm), lambda: getattr(pk, name)(None, params, grads=grads, **OPTIMISERS[name]), lambda: None
        )
        prog.output("norm", norm)
    weights, norms = trained_in_pytorch(name)
    np.testing.assert_allclose([pk.interpret(prog, {"x": x})["norm"] for x in BATCHES], norms, rtol=1e-5)
    for ours, theirs in zip("wb", weights, strict=True):
        np.testing.assert_allclose(prog.state[ours], theirs, atol=1e-6)  # PyTorch adds 1e-6 to the norm


def test_a_step_under_if_is_one_graph():
    layer = pk.Layer()
    layer.w, layer.b = layer.create_parameter(W), layer.create_parameter(B / 10)

    @pk.to_static(full_graph=True)
    def step(x):
        loss = pk.mean((x @ layer.w + layer.b) ** 2)
        grads, norm = pk.clip_by_global_norm(pk.grad(loss, layer.parameters()), 1.0)
        if pk.isfinite(norm):
            pk.adamw(loss, layer.parameters(), lr=0.1, grads=grads)

    for x in BATCHES:
        step(x)
    assert not step.explain().effects and step.state_dict()["layer.w.step"] == len(BATCHES) - 1
    for ours, theirs in zip(layer.parameters(), trained_in_pytorch("adamw")[0], strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-6)


def test_both_branches_share_the_optimiser_and_see_earlier_writes():
    with pk.Program() as prog:
        w = prog.parameter("w", 2.0)
        w *= 2
        loss = w * w
        pk.cond(prog.input("fast", [], "bool"), lambda: pk.sgd(loss, [w], 0.25, 0.5), lambda: pk.sgd(loss, [w], 0, 0.5))
        with pytest.raises(pk.PirError, match="optimised twice"):
            pk.sgd(loss, [w], 0.1, 0.5)
    pk.interpret(prog, {"fast": False})
    assert dict(prog.state) == {"w": 4, "w.momentum": 8}
    pk.interpret(prog, {"fast": True})
    assert dict(prog.state) == {"w": 8 - 0.25 * 20, "w.momentum": 20}


def test_a_step_in_a_branch_loses_no_update():
    with pk.Program() as prog:
        w = prog.parameter("w", 2.0)
        prog.update(w, w * 2)
        with pytest.raises(pk.PirError, match="would lose the earlier update"):
            pk.cond(w > 0, lambda: pk.sgd(w * w, [w], 0.1), lambda: None)


@pytest.mark.parametrize(("size", "limit", "length"), [(1e30, 10, 10), (0, 0, 0), (1, np.inf, 5), (1, 0, 0)])
def test_clipping_at_the_edges(size, limit, length):
    (a, none, b), norm = pk.clip_by_global_norm([np.float32(3 * size), None, np.float32(4 * size)], limit)
    assert none is None
    np.testing.assert_allclose([a, b, norm], [0.6 * length, 0.8 * length, 5 * size], rtol=1e-6)
