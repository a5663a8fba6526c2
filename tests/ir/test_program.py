"""Declarations, feeds, state and the random stream."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import floats, program_of


def counter():
    with pk.Program() as prog:
        count = prog.buffer("count", floats(0, 0))
        prog.output("before", count)
        count += pk.take(floats(1, 10), prog.input("which", [], "int64"))
    return prog


def noisy(seed=0):
    with pk.Program(seed=seed) as prog:
        prog.output("y", pk.dropout(pk.ones([64])))
    return prog


def test_the_example_of_the_design():
    @pk.register_composite("squared_relu", reference=lambda x: np.maximum(x, 0) ** 2, override=True)
    def squared_relu(x):
        y = pk.relu(x)
        return y * y

    with pk.Program(seed=0) as prog:
        x = prog.input("x", ["batch", 8], "float32")
        w = prog.parameter("w", np.ones((8, 8), "float32"))
        prog.buffer("unused", np.zeros(3, "float32"))
        h = pk.dropout(pk.layer_norm(x @ w, [8]), p=0.1)
        prog.output("y", pk.mean(pk.softmax(squared_relu(h)), axis=-1))

    report = pk.to_prim(prog)
    pk.prune(prog)
    assert set(prog.op_counts()) <= pk.PRIMITIVES
    y = pk.compile(prog)({"x": np.ones((4, 8), "float32")})["y"]
    pk.op_check(squared_relu, np.random.default_rng(0).standard_normal((3, 4)))
    np.testing.assert_allclose(y, np.full(4, 1 / 8, "float32"), rtol=1e-6, strict=True)
    assert "squared_relu" in str(report)
    assert list(prog.buffers) == ["unused"]


def test_importing_loads_no_heavy_package():
    heavy = {"numba", "llvmlite", "onnx", "torch", "scipy", "networkx", "rich", "mpi4py"}
    script = f"import sys, pirkit; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).strip() == b"[]"


def test_an_update_applies_after_the_run_and_snapshots_stay(run):
    prog = counter()
    snapshot = prog.state["count"]
    assert [run(prog, {"which": which})["before"][0] for which in (0, 1, 0)] == [0, 1, 11]
    assert (snapshot.tolist(), prog.state["count"].tolist()) == ([0, 0], [12, 12])
    with pytest.raises(ValueError, match="read-only"):
        snapshot[0] = 1


def test_assigned_state_is_copied_and_reaches_an_executable():
    prog, given = counter(), floats(5, 6)
    executable = pk.compile(prog)
    executable({"which": 0})
    prog.state["count"] = given
    given[0] = -1
    assert executable({"which": 0})["before"].tolist() == [5, 6]
    assert given.tolist() == [-1, 6]


def test_a_run_that_raises_changes_no_state(run):
    prog = counter()
    with pytest.raises(IndexError):
        run(prog, {"which": 2})
    assert prog.state["count"].tolist() == [0, 0]


def test_runs_that_update_take_turns(run):
    prog = counter()
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: run(prog, {"which": 0})["before"][0], range(20))
    assert sorted(seen) == list(range(20))


def test_a_write_reads_what_was_there_before_later_writes(run):
    with pk.Program() as prog:
        source, copy = prog.buffer("s", floats(1)), prog.buffer("d", floats(0))
        copy[:] = source
        source += 1
    run(prog)
    assert (prog.state["d"], prog.state["s"]) == (1, 2)
    assert prog.buffers["s"].op is None


def test_a_clone_is_independent():
    prog = counter()
    twin = prog.clone()
    pk.interpret(twin, {"which": 1})
    with twin:
        twin.output("more", 1)
    assert (prog.state["count"][0], twin.state["count"][0]) == (0, 10)
    assert list(prog.outputs) == ["before"]


def test_the_random_stream_advances_is_cloned_and_restarts(run):
    prog = noisy()
    first, twin = run(prog)["y"], prog.clone()
    second = run(prog)["y"]
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, run(noisy(seed=1))["y"])
    np.testing.assert_array_equal(run(twin)["y"], second)
    prog.seed = 0
    np.testing.assert_array_equal(run(prog)["y"], first)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x0": floats(1)}, "missing input 'x1'"),
        ({"x0": floats(1), "x1": floats(1), "X1": 1}, "unknown input 'X1'; did you mean 'x1'"),
        ({"x0": np.ones(1), "x1": floats(1)}, "'x0' must be float32, but is float64"),
        ({"x0": floats(1), "x1": floats(1, 2)}, r"'x1' must have shape \[n\] \(n = 1 from input 'x0'\)"),
        ({"x0": floats([1]), "x1": floats(1)}, r"'x0' must have shape \[n\], but has \[1, 1\]"),
        ({"x0": "text", "x1": floats(1)}, "'x0' must be an array of numbers"),
        ([floats(1), floats(1)], "pass a mapping"),
    ],
)
def test_a_bad_feed_is_named(run, feed, message):
    prog, _ = program_of(pk.add, floats(1), floats(1), shapes=[["n"], ["n"]])
    with pytest.raises(pk.PirError, match=message):
        run(prog, feed)


def test_a_feed_may_have_any_layout(run):
    prog, _ = program_of(pk.negative, np.ones((2, 3), "float32"))
    x = np.arange(12, dtype=">f4").reshape(3, 4)[::-1, ::2].T
    np.testing.assert_array_equal(run(prog, {"x0": x})["y0"], -x)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda prog: prog.input("count", [1], "float32"), "already uses that name"),
        (lambda prog: prog.output("before", 1), "already uses that name"),
        (lambda prog: prog.input("x", [-1], "float32"), "name a dynamic size"),
        (lambda prog: prog.input("x", [1], "flaot32"), "did you mean 'float32'"),
        (lambda prog: prog.update(prog.inputs["which"], 1), "only a parameter or buffer"),
        (lambda prog: prog.update(prog.buffers["count"], floats(1, 2, 3)), r"must have shape \[2\]"),
        (lambda prog: prog.output("y", counter().outputs["before"]), "another program"),
        (lambda prog: prog.state.__setitem__("count", floats(1)), r"must have shape \[2\]"),
        (lambda prog: prog.state["cuont"], "did you mean 'count'"),
        (lambda prog: pk.exp(prog.buffers["count"]), "no program is open"),
    ],
)
def test_a_bad_declaration_is_named(action, message):
    with pytest.raises(pk.PirError, match=message):
        action(counter())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_the_state_is_a_snapshot(duplicate, run):
    with pk.Program() as prog:
        count = prog.buffer("count", np.int64(0))
        count += 1
    snapshot = duplicate(prog.state)
    run(prog)
    assert (snapshot["count"], prog.state["count"]) == (0, 1)
