"""Weights are packed once, held once, and packed again when they are assigned."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.runtime.memory import Slab
from pirkit.backend.runtime.runner import Runner
from tests.backend.programs import assert_compiles_right, built, normal


def layers(count=2, width=160):
    with pk.Program() as prog:
        y = prog.input("x", ["rows", width], "float32")
        for number in range(count):
            y = y @ prog.parameter(f"w{number}", normal(width, width) / (width + number))
        prog.output("y", y)
    return prog, {"x": normal(3, width)}


def assert_runs_right(run, prog, feed):
    expected = np.linalg.multi_dot([feed["x"].astype("float64"), *prog.clone().state.values()])
    np.testing.assert_allclose(run(feed)["y"], expected, atol=1e-5 * abs(expected).max())


@pytest.fixture
def packed(monkeypatch):
    """The arrays that preludes are run on."""
    arrays, run = [], Runner.run

    def watched(runner, values, sizes, workspace):
        if isinstance(workspace.pool, Slab):
            arrays.extend(array.copy() for array in values.values())
        return run(runner, values, sizes, workspace)

    monkeypatch.setattr(Runner, "run", watched)
    return arrays


@pytest.mark.parametrize(
    ("function", "x_shape", "w_shape", "dtype"),
    [
        (lambda x, w: x @ w, (3, 128), (128, 256), "float32"),
        (lambda x, w: x @ w.T, (3, 131), (201, 131), "float32"),
        (lambda x, w: x @ w, (2, 3, 90), (2, 90, 101), "float64"),
        (lambda x, w: x @ w.reshape(150, 150), (3, 150), (22500,), "int64"),
        (pk.conv2d, (1, 40, 5, 5), (50, 40, 3, 3), "float32"),
        (lambda x, w: pk.conv2d(x, w, groups=2), (1, 80, 5, 5), (54, 40, 3, 3), "float32"),
    ],
)
def test_a_packed_weight_is_let_go_of_and_reads_as_before(function, x_shape, w_shape, dtype):
    weight = (normal(*w_shape) * 9).astype(dtype)
    with pk.Program() as prog:
        prog.output("y", function(prog.input("x", x_shape, dtype), prog.parameter("w", weight)))
    feed = {"x": normal(*x_shape).astype(dtype)}
    pk.compile(prog)(feed)
    assert prog.state.held("w")[0] is None
    assert_compiles_right(prog, feed)
    np.testing.assert_array_equal(prog.state["w"], weight, strict=True)


@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (lambda x, w: x @ w + w[:3], False),
        (lambda x, w: x @ w @ w.T, False),
        (lambda x, w: x @ w + (x[:, :, None] * w).max(1), True),
        (lambda x, w: x @ (w * 2), True),
        (lambda x, w: x[:, 1:] @ w[1:], True),
    ],
)
def test_a_weight_stays_if_runs_read_it_or_no_packed_form_gives_it_back(function, stays):
    with pk.Program() as prog:
        prog.output("y", function(prog.input("x", [3, 160], "float32"), prog.parameter("w", normal(160, 160))))
    run, feed = pk.compile(prog), {"x": normal(3, 160)}
    run(feed)
    assert (prog.state.held("w")[0] is not None) == stays
    prog.state["w"] = np.ones((160, 160), "float32")
    np.testing.assert_allclose(run(feed)["y"], pk.interpret(prog, feed)["y"], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("firsts", "most_copies"), [([0, 0, 0], 1.2), (range(8), 2.2)])
def test_memory_does_not_grow_with_assignments(firsts, most_copies):
    pk.compile(layers(8, 512)[0])(feed := {"x": normal(3, 512)})  # so that no kernel is compiled below
    tracemalloc.start()
    try:
        prog, _ = layers(8, 512)
        run = pk.compile(prog)
        for first in firsts:
            run(feed)
            prog.state.update({name: -prog.state[name] for name in list(prog.state)[first:]})
        run(feed)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < most_copies * 8 * 512 * 512 * 4
    finally:
        tracemalloc.stop()


def test_only_an_assigned_weight_is_packed_again(packed):
    prog, feed = layers()
    first, second = pk.compile(prog), pk.compile(prog, threads=1)
    for run in (first, second):
        assert_runs_right(run, prog, feed)
    packed.clear()
    prog.state["w0"], prog.state["w1"] = prog.state["w1"], prog.state["w0"]
    for _ in range(2):
        for run in (first, second):
            assert_runs_right(run, prog, feed)
        prog.state["w1"] = np.eye(160, dtype="float32")
    assert [np.array_equal(array, np.eye(160)) for array in packed] == [False] * 4 + [True] * 2


def test_a_packed_weight_can_be_saved_and_trained(tmp_path):
    (prog, feed), (twin, _) = layers(), layers()
    evaluate = pk.compile(prog)
    evaluate(feed)
    for name in ("model.pir", "model.onnx"):
        pk.save(prog, tmp_path / name)
        np.testing.assert_equal(dict(pk.load(tmp_path / name).state), dict(twin.state))
        assert prog.state.held("w0")[0] is None
    for each in (prog, twin):
        with each:
            pk.sgd(pk.sum(each.outputs["y"]), each.parameters, lr=0.1)
    step, twins_step = pk.compile(prog), pk.compile(twin)
    for _ in range(3):
        step(feed), twins_step(feed)
        assert_runs_right(evaluate, twin, feed)
    np.testing.assert_equal(dict(prog.state), dict(twin.state))


def test_threads_read_and_assign_while_others_run():
    prog, feed = layers()
    run, weights = pk.compile(prog), dict(prog.clone().state)
    expected = run(feed)["y"]

    def work(number):
        if number % 3 == 0:  # the product of the two is as before
            prog.state.update({name: array * (-1) ** number for name, array in weights.items()})
        return np.array_equal(abs(prog.state["w1"]), abs(weights["w1"])) and np.array_equal(run(feed)["y"], expected)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(200)))


def test_state_that_was_declared_anew_is_not_read_as_the_old():
    with pk.Program() as prog:
        prog.output("y", prog.parameter("w", normal(3)) + prog.input("x", [3], "float32"))
    run = pk.compile(prog)
    pk.prune(prog, [], keep_state=False)
    prog.parameter("w", np.ones(1, "int8"))
    with pytest.raises(pk.PirError, match="compile it again"):
        run({"x": normal(3)})


@pytest.mark.parametrize("rows", [1, 9])
def test_a_large_matrix_that_is_computed_from_nothing(rows):
    def products(x):
        return x @ pk.ones([300, 200], "float32"), x @ pk.eye(300), x @ pk.tril(pk.ones([300, 300], "float32"))

    assert_compiles_right(*built(products, normal(rows, 300)))
