import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import floats, op_names, program_of


def stateful():
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        used, other = prog.parameter("used", floats(1, 2)), prog.parameter("other", floats(3, 4))
        prog.buffer("idle", floats(0))
        seen = prog.buffer("seen", floats(0, 0))
        prog.update(seen, seen - x)
        pk.tanh(pk.softmax(x))
        prog.output("a", x * used)
        prog.output("b", x + other)
    return prog


def test_dead_ops_go_and_state_stays(run):
    prog = stateful()
    pk.prune(prog)
    assert op_names(prog.entry) == ["sub", "mul", "add"]
    assert list(prog.state) == ["used", "other", "idle", "seen"]
    run(prog, {"x": floats(1, 2)})
    assert prog.state["seen"].tolist() == [-1, -2]


def test_outputs_and_keep_state():
    prog = stateful()
    pk.prune(prog, ["a"], keep_state=False)
    pk.verify(prog)
    assert op_names(prog.entry) == ["sub", "mul"]
    assert (list(prog.parameters), list(prog.buffers), list(prog.state)) == (["used"], ["seen"], ["used", "seen"])
    assert list(pk.interpret(prog, {"x": floats(1, 2)})) == ["a"]


def test_an_unknown_output_changes_nothing():
    prog = stateful()
    with pytest.raises(pk.PirError, match="no output named 'c'; it has 'a', 'b'"):
        pk.prune(prog, ["a", "c"])
    assert str(prog) == str(stateful())


def pruned(function, *arrays):
    """The op counts after prune, which must not change the results."""
    prog, feed = program_of(function, *arrays)
    before = pk.interpret(prog, feed)
    pk.prune(prog)
    pk.verify(prog)
    np.testing.assert_equal(pk.interpret(prog, feed), before)
    return prog.op_counts()


def test_a_branch_loses_unused_results_and_what_fed_them():
    def function(x):
        outer = pk.sin(x)
        return pk.cond(x[0] > 0, lambda: (outer[:1], pk.exp(x)), lambda: (pk.cos(x), -x))[1]

    counts = pruned(function, floats(1, 2))
    assert (counts["sin"], counts["cos"], counts["exp"]) == (0, 0, 1)


def test_a_loop_carries_only_what_its_results_and_condition_need():
    def function(x):
        def body(i, wanted, feeding, idle):
            return i + 1, wanted + feeding, pk.cos(feeding), pk.sin(idle) + wanted

        return pk.while_loop(lambda i, *_: i < 3, body, [0, x, x, pk.exp(x)])[1]

    counts = pruned(function, floats(1, 2))
    assert (counts["sin"], counts["exp"], counts["cos"]) == (0, 0, 1)


def test_a_scan_drops_unused_sequences_and_stacks():
    def function(x):
        def step(carry, pair):
            return (carry[0] + pair[0], pk.sin(carry[1])), (carry[0], pk.cos(pair[1]))

        return pk.scan(step, (0.0, 1.0), (x, pk.exp(x)))[1][0]

    assert not pruned(function, floats(1, 2, 3)).keys() & {"sin", "cos", "exp"}


@pytest.mark.parametrize(
    "measured",
    [
        lambda x: x[x > 0],
        lambda x: pk.cond(x[0] > 0, lambda: (x[:1], x), lambda: (x, x))[0],
        lambda x: pk.while_loop(lambda y, i: i < 2, lambda y, i: (pk.concatenate([y, y]), i + 1), [x, 0])[0],
    ],
)
def test_an_op_stays_for_a_size_that_it_finds(measured):
    def function(x):
        size = measured(x).shape[0]
        return pk.cond(True, lambda: pk.ones([size]).sum(), lambda: 0.0)

    assert pruned(function, floats(1, -2, 3))["cond"] >= 1


def test_a_requirement_stays():
    def function(x):
        pk.require(x.shape[0], ">=", 2, "two at least")
        return x

    prog, feed = program_of(function, floats(1), shapes=[["n"]])
    pk.prune(prog)
    with pytest.raises(ValueError, match="two at least: 1 is less than 2"):
        pk.interpret(prog, feed)
