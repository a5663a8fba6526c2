"""`compile(prog, memory_budget=)` and `recompute`, judged by the planned peak."""

import numpy as np
import pytest

import pirkit as pk

WIDTH = 16


def training_step(rows, wrap=lambda layer, x: layer(x)):
    rng = np.random.default_rng(0)

    def layer(x):
        up, down = (
            prog.parameter(f"w{len(prog.parameters)}", rng.normal(0, 0.1, shape).astype("float32"))
            for shape in [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
        )
        return x + pk.dropout(pk.tanh(x @ up) @ down, 0.25)

    with pk.Program() as prog:
        x = prog.input("x", [rows, WIDTH], "float32")
        for _ in range(10):
            x = wrap(layer, x)
        loss = pk.mean(x * x)
        pk.sgd(loss, prog.parameters, 0.1)
        prog.output("loss", loss)
    return prog


def feed(rows):
    return {"x": np.random.default_rng(1).standard_normal((rows, WIDTH), np.float32)}


def plain_peak(rows):
    return pk.compile(training_step(rows)).peak_bytes(feed(rows))


def assert_trains_as_the_interpreter(prog, executable, rows):
    reference = prog.clone()
    for each in rows:
        np.testing.assert_allclose(executable(feed(each))["loss"], pk.interpret(reference, feed(each))["loss"], 1e-5)
    for name, array in reference.state.items():
        np.testing.assert_allclose(prog.state[name], array, atol=1e-6)


def test_recompute_lowers_the_peak():
    assert pk.compile(training_step(4096, pk.recompute)).peak_bytes(feed(4096)) < 0.5 * plain_peak(4096)


@pytest.mark.parametrize("share", [0.9, 0.45])
def test_the_planned_peak_fits(share):
    budget = int(share * plain_peak(4096))
    assert pk.compile(training_step(4096), memory_budget=budget).peak_bytes(feed(4096)) <= budget


def test_it_does_as_well_as_recompute_placed_by_hand():
    budget = pk.compile(training_step(4096, pk.recompute)).peak_bytes(feed(4096))
    assert pk.compile(training_step(4096), memory_budget=budget).peak_bytes(feed(4096)) <= budget


def test_a_budget_that_is_met_already_changes_nothing():
    budget = plain_peak(4096)
    assert pk.compile(training_step(4096), memory_budget=budget).peak_bytes(feed(4096)) == budget


def test_symbolic_sizes_are_decided_at_the_call():
    prog, budget = training_step("rows"), plain_peak(4096) // 2
    executable = pk.compile(prog, memory_budget=budget)
    assert executable.peak_bytes(feed(4096)) <= budget
    assert_trains_as_the_interpreter(prog, executable, [4096, 8, 4000])
    before = prog.state["w0"]
    with pytest.raises(pk.PirError, match="cannot be met at rows = 100000"):
        executable(feed(100_000))
    np.testing.assert_array_equal(prog.state["w0"], before)


def test_a_budget_that_cannot_be_met():
    with pytest.raises(pk.PirError, match=r"memory_budget of 1,000 bytes cannot be met.*least.* is [\d,]+"):
        pk.compile(training_step(4096), memory_budget=1000)


@pytest.mark.parametrize("budget", [-1, "1GB", True, float("nan")])
def test_a_budget_that_is_no_size(budget):
    with pytest.raises(pk.PirError, match="number of bytes"):
        pk.compile(training_step(4), memory_budget=budget)
