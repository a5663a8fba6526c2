"""Writes inside branches and loops: in place where that is safe, and never seen through another name."""

import random

import numpy as np
import pytest

import pirkit as pk
from tests.backend.programs import built

_SHAPE = (64, 64)  # large enough for state to be written in place


def test_a_branch_in_a_loop_writes_in_place():
    def fill(table):
        def step(row, table):
            def write():
                return pk.cond(row < 40, lambda: pk.set_value(table, row, table[row - 2] + 1), lambda: table)

            return row + 1, pk.cond(row % 2 == 0, write, lambda: table)

        return pk.while_loop(lambda row, _: row < 50, step, [pk.ones((), "int64"), table])[1]

    prog, feed = built(fill, np.zeros((50, 4096), "float32"))
    run = pk.compile(prog)
    assert run(feed)["y0"][:, 7].tolist() == [row // 2 if row % 2 == 0 and row < 40 else 0 for row in range(50)]
    assert not feed["x0"].any()
    assert run.peak_bytes(feed) < 1.2 * feed["x0"].nbytes


def _shuffled(tables, flags, rng, depth):
    """The tables after some random writes, swaps, branches and loops."""
    tables = list(tables)
    for _ in range(rng.randint(1, 3)):
        one, other = rng.sample(range(len(tables)), 2)
        action = rng.choice(["write"] * 4 + ["flat write", "alias", "swap"] + ["branch", "branch", "loop"] * depth)
        if action == "write":
            tables[one] = pk.set_value(tables[one], rng.randrange(3), tables[other][rng.randrange(3)] + 1)
        elif action == "flat write":
            tables[one] = pk.set_value(tables[one].reshape((-1,)), rng.randrange(3), 7).reshape(_SHAPE)
        elif action == "alias":
            tables[one] = tables[other]
        elif action == "swap":
            tables[one], tables[other] = tables[other], tables[one]
        elif action == "loop":
            tables = pk.scan(lambda now, _: (_shuffled(now, flags, rng, depth - 1), None), tables, flags[:2])[0]
        else:
            branches = [lambda now=tables: _shuffled(now, flags, rng, depth - 1), lambda now=tables: now]
            tables = pk.cond(flags[rng.randrange(3)], branches[0], rng.choice(branches))
        tables = list(tables)
    return tables


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 400))])
def test_random_writes_match_the_interpreter_and_are_undone_by_a_failure(seed):
    rng, table = random.Random(seed), np.arange(4096, dtype="float32").reshape(_SHAPE)
    with pk.Program() as prog:
        kept, given = prog.buffer("kept", table), prog.input("given", _SHAPE, "float32")
        before = [kept, given * 2, given]
        after = _shuffled(before, prog.input("flags", [3], "bool"), rng, depth=2)
        for number, tensor in enumerate(rng.sample([*before, *after[1:] * 2], 2)):
            prog.output(f"y{number}", tensor)
        prog.output("looked", after[0][prog.input("look", [], "int64")])
        prog.update(kept, after[0])
    reference, run, history = prog.clone(), pk.compile(prog), []
    for flags in np.random.default_rng(seed).random((4, 3)) < 0.6:
        feed = {"given": -table, "flags": flags, "look": np.array(1)}
        history.append((run(feed), pk.interpret(reference, feed)))
        with pytest.raises(IndexError):
            run(feed | {"look": np.array(99)})
        np.testing.assert_array_equal(feed["given"], -table)
    np.testing.assert_array_equal(prog.state["kept"], reference.state["kept"])
    for actual, expected in history:
        np.testing.assert_equal(actual, expected)


def test_a_write_through_a_view_costs_what_it_writes():
    with pk.Program() as prog:
        cache = prog.buffer("cache", np.zeros((2, 512, 64), "float32"))
        cache[1][prog.input("place", [], "int64")] = 3
    run, feed = pk.compile(prog), {"place": np.array(7)}
    run(feed)
    assert prog.state["cache"].sum() == prog.state["cache"][1, 7].sum() == 3 * 64
    assert run.peak_bytes(feed) < 5_000
