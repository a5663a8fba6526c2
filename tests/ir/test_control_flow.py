import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import computed, floats, program_of


def test_cond_runs_only_the_chosen_branch(run):
    def function(x, i):
        return pk.cond(i < 2, lambda: x[i] * 2, lambda: -1.0)

    assert computed(function, floats(3, 4), np.int64(1), run=run) == 8
    assert computed(function, floats(3, 4), np.int64(7), run=run) == -1


def test_branches_may_differ_in_size(run):
    prog, feed = program_of(lambda x, p: pk.cond(p, lambda y: y[:1], pk.relu, x) + 1, floats(-1, 2, 3), True)
    assert run(prog, feed)["y0"].tolist() == [0]
    assert run(prog, {**feed, "x1": False})["y0"].tolist() == [1, 3, 4]


def test_while_counts_collatz_steps(run):
    def steps(start):
        def step(n, count):
            return pk.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return pk.while_loop(lambda n, count: n > 1, step, [start, 0])[1]

    assert [computed(steps, np.int64(start), run=run) for start in (1, 6)] == [0, 8]


def test_a_loop_may_grow_a_tensor(run):
    def fibonacci(x):
        return pk.while_loop(lambda x: x[-1] < 10, lambda x: pk.concatenate([x, x[-2:].sum(keepdim=True)]), x)

    assert computed(fibonacci, floats(1, 1), run=run).tolist() == [1, 1, 2, 3, 5, 8, 13]


def test_max_iterations_ends_a_loop():
    assert computed(lambda x: pk.while_loop(lambda x: x > 0, lambda x: x * 2, x, max_iterations=3), np.int64(1)) == 8


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 3])
def test_scan_is_a_running_sum(run, reverse, length):
    def function(xs):
        return pk.scan(lambda total, x: (total + x, total + x), pk.zeros([2]), xs, reverse=reverse)

    xs, order = np.arange(2 * length, dtype=np.float32).reshape(length, 2), slice(None, None, -1 if reverse else 1)
    total, running = computed(function, xs, shapes=[["n", 2]], run=run)
    np.testing.assert_array_equal(total, xs.sum(0))
    np.testing.assert_array_equal(running, xs[order].cumsum(0)[order])


def test_a_region_may_write_to_outer_tensors_and_buffers(run):
    with pk.Program() as prog:
        calls, squares = prog.buffer("calls", np.int64(0)), pk.zeros([4], "int64")

        def step(i):
            squares[i] = i * i
            pk.cond(i > 1, lambda: calls.__iadd__(1), lambda: calls)
            return i + 1

        pk.while_loop(lambda i: i < 4, step, 0)
        prog.output("squares", squares)
    assert run(prog)["squares"].tolist() == [0, 1, 4, 9]
    assert prog.state["calls"] == 2


def test_each_iteration_draws_anew():
    masks = computed(lambda x: pk.scan(lambda _, row: (None, pk.dropout(row)), None, x)[1], np.ones((3, 64), "f4"))
    assert len({mask.tobytes() for mask in masks}) == 3


def test_a_size_from_data_flows_through_later_ops(run):
    prog, _ = program_of(lambda x: pk.softmax(x[x > 0]) * x[x > 0].shape[0], floats(0, 0, 0))
    for x, count in [(floats(2, -1, 2), 2), (floats(-1, -1, -1), 0)]:
        assert run(prog, {"x0": x})["y0"].tolist() == [1] * count


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: pk.cond(x > 0, lambda: x, lambda: x), "exactly one element"),
        (lambda x: pk.cond(True, lambda: x, lambda: (x, x)), "same structure"),
        (lambda x: pk.cond(True, lambda: x, lambda: x > 0), "one dtype"),
        (lambda x: pk.cond(True, lambda: x, x.sum), "one rank"),
        (lambda x: pk.while_loop(lambda x: x[0] > 0, lambda x: x > 0, x), r"enters as float32\[2\] but leaves as bool"),
        (lambda x: pk.scan(lambda c, y: c + y, 0.0, x), r"must return \(carry, y\)"),
        (lambda x: pk.scan(lambda c, y: (c, x[x > y]), 0.0, x), "cannot depend on data"),
        (lambda x: pk.scan(lambda c, _: (c, None), x, None, length=-1), "must not be negative"),
    ],
)
def test_ill_formed_control_flow_is_refused_and_leaves_nothing(build, message):
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        with pytest.raises(pk.PirError, match=message):
            build(x)
    pk.verify(prog)
    assert prog.blocks == [prog.entry]
    assert all(user.block is prog.entry for user in x.value.users)


def test_a_value_cannot_escape_its_region():
    def function(x):
        escaped = []
        pk.cond(True, lambda: escaped.append(x + 1), lambda: None)
        return escaped[0] * 2

    with pytest.raises(pk.PirError, match="inside a branch or loop that did not return it"):
        computed(function, floats(1))


@pytest.mark.parametrize(("start", "dtype"), [(0.1, "float64"), (0.5, "float16"), (1, "uint8")])
def test_a_variable_that_starts_as_a_python_scalar_takes_the_dtype_of_the_body(start, dtype):
    def function(x):
        _, last = pk.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, x[i]), [0, start])
        _, previous = pk.scan(lambda carry, each: (each, carry), start, x)
        return last, previous

    last, previous = computed(function, np.array([3, 4], dtype))
    np.testing.assert_array_equal(last, np.array(4, dtype), strict=True)
    np.testing.assert_array_equal(previous, np.array([start, 3], dtype), strict=True)


def test_a_loop_can_run_until_a_size_is_reached():
    def function(x):
        return pk.while_loop(lambda y: pk.less(y.shape[0], 5), lambda y: pk.concatenate([y, y]), x)

    assert computed(function, floats(1, 2)).tolist() == [1, 2] * 4


@pytest.mark.parametrize(
    "function", [lambda x: pk.cond(True, x, x), lambda x: pk.while_loop(x, abs, [x]), lambda x: pk.scan(None, x, x)]
)
def test_control_flow_takes_functions(function):
    with pytest.raises(pk.PirError, match="must be a function"):
        program_of(function, floats(1))
