"""A plan that is read from the disk runs as a new one does, and only for the program that it was made for."""

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend import plan_cache
from pirkit.backend.native import cache_usage
from tests.backend.programs import normal


@pytest.fixture(autouse=True)
def plans_made(monkeypatch, tmp_path):
    made, planned = [], plan_cache.planned
    monkeypatch.delenv("PIRKIT_VERIFY_KERNELS")
    monkeypatch.setenv("PIRKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plan_cache, "_FEWEST_OPS", 0)
    monkeypatch.setattr(plan_cache, "planned", lambda *arguments: made.append(1) or planned(*arguments))
    return made


def program(weight=1.0, scale=2.0, table=0.0, rows="n", name="y", is_updated=True, swap=False):
    with pk.Program() as prog:
        x, ids = prog.input("x", [rows, 160], "float32"), prog.input("ids", [2], "int64")
        w, seen = (
            prog.parameter("w", normal(160, 160) * weight / 9),
            prog.buffer("seen", np.zeros((99, 160), "float32")),
        )
        h = pk.softmax(x @ w) * scale + pk.constant(np.float32([*range(159), table]))
        h, _ = pk.scan(lambda h, _: (pk.cond(h.sum() > 0, pk.negative, pk.tanh, h), None), h, None, length=3)
        if is_updated:
            seen[ids[0]] = h[0]
        a, b = h, h[ids[1]] + seen[3]
        prog.output(name, b - a if swap else a - b)
    return prog


def assert_runs_right(prog):
    reference, run = prog.clone(), pk.compile(prog)
    feed = {"x": normal(4, 160), "ids": np.array([3, 1])}
    for (name, actual), expected in zip(run(feed).items(), pk.interpret(reference, feed).items(), strict=True):
        assert name == expected[0]
        np.testing.assert_allclose(actual, expected[1], rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError, match="test_plan_cache.py"):
        run(feed | {"ids": np.array([5, 7])})
    for name in ("w", "seen"):
        np.testing.assert_allclose(prog.state[name], reference.state[name], rtol=1e-4, atol=1e-4)
    return run.source(), run.peak_bytes(feed)


def test_a_plan_serves_other_weights_with_its_errors_and_its_undoing(plans_made):
    assert assert_runs_right(program()) == assert_runs_right(program(weight=-3))
    assert len(plans_made) == 1


def test_any_other_change_makes_a_new_plan(plans_made):
    changes = [{}, {"scale": 3.0}, {"table": 9.0}, {"rows": 4}, {"name": "z"}, {"is_updated": False}, {"swap": True}]
    for change in changes * 2:
        assert_runs_right(program(**change))
    assert len(plans_made) == len(changes)


def test_a_damaged_plan_is_made_again_and_plans_are_no_kernels(plans_made):
    pk.compile(program())
    usage = cache_usage()
    (entry,) = usage.directory.iterdir()
    assert usage.kernels == 0 < usage.size
    entry.write_bytes(entry.read_bytes()[:-1])
    assert_runs_right(program())
    assert len(plans_made) == 2


def test_convs_sorts_draws_and_sizes_from_data(plans_made):
    with pk.Program() as prog:
        x = prog.input("x", [1, 3, 9, 9], "float32")
        y = pk.dropout(pk.conv2d(x, prog.parameter("w", normal(4, 3, 3, 3))))
        prog.output("y", pk.sort(y[y > 0]))
    first, second = (pk.compile(prog.clone())({"x": normal(1, 3, 9, 9)}) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert len(plans_made) == 1 and first["y"].size
