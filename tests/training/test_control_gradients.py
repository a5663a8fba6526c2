"""Gradients through cond, scan and while, against finite differences."""

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import program_of
from tests.training.derivatives import assert_matches_differences, gradient_of, normal, run


def branches(x, w):
    return pk.cond(x.sum() > 0, lambda a: pk.sin(a) * w, lambda a: a * a, x)


def other_branch(x, w):
    return branches(-x, w)


def branches_of_two_sizes(x, w):
    return pk.sin(pk.cond(w.sum() > -100, lambda: pk.concatenate([x, x * w]), lambda: x))


def mask_in_a_branch(x, w):
    return pk.cond(w.sum() > -100, lambda: (x * w)[x > 0] ** 2, lambda: x).sum()


def recurrence(x, w, reverse=False):
    def step(carry, row):
        hidden = pk.tanh(carry["h"] * w + row)
        return {"h": hidden, "n": carry["n"] + 1}, hidden * carry["n"].astype("float64")

    last, ys = pk.scan(step, {"h": w * 0.5, "n": 0}, x[:, None] * w, reverse=reverse)
    return last["h"].sum() + pk.sin(ys).sum()


def reversed_recurrence(x, w):
    return recurrence(x, w, reverse=True)


def rotating_carry(x, w):
    """The gradient reaches x only after three iterations."""
    (first, _, _), _ = pk.scan(lambda c, _: ((c[1] * w, c[2], pk.sin(c[0])), None), (w, w, x), None, length=4)
    return first


def empty_scan(x, w):
    return pk.scan(lambda carry, row: (carry * row * w, None), x * x, x[:0])[0]


def nested(x, w):
    def outer(carry, item):
        def inner(total, factor):
            return pk.cond(factor > 0, lambda: pk.sin(total) * factor, lambda: total + item * factor), None

        return pk.scan(inner, carry, w)[0], carry

    last, ys = pk.scan(outer, x[0], x)
    return last * ys


def until_large(x, w):
    _, y = pk.while_loop(lambda n, y: (y * y).sum() < 60, lambda n, y: (n + 1, y * 1.7 + pk.sin(y * w)), (0, x), 50)
    return y


def cut_short(x, w):
    return pk.while_loop(lambda y: True, lambda y: pk.sin(y * w), x, max_iterations=3)


def never_entered(x, w):
    return pk.while_loop(lambda y: y.sum() > 100, lambda y: y * w, x * x, max_iterations=3)


def growing(x, w):
    def body(n, items):
        return n + 1, pk.concatenate([pk.sin(items), (items.sum() * w[n])[None]])

    return pk.while_loop(lambda n, items: n < 3, body, (0, x), max_iterations=5)[1] ** 2


def writing_loop(x, w):
    table = pk.zeros([3], "float64")

    def body(n):
        table[n] = table.sum() * w[n] + x[n]
        return n + 1

    pk.while_loop(lambda n: n < 3, body, 0, max_iterations=3)
    return table * table


def while_in_scan(x, w):
    return pk.scan(lambda carry, item: (cut_short(carry, w) + item, None), x, x)[0]


CASES = [
    branches, other_branch, branches_of_two_sizes, mask_in_a_branch, recurrence, reversed_recurrence, rotating_carry,
    empty_scan, nested, until_large, cut_short, never_entered, growing, writing_loop, while_in_scan,
]  # fmt: skip


@pytest.mark.parametrize("function", CASES)
def test_first_and_second_derivatives(function):
    assert_matches_differences(function, *normal(3, 3), order=2)


@pytest.mark.parametrize("function", [branches, recurrence, until_large, growing, nested])
def test_symbolic_sizes(function):
    assert_matches_differences(function, *normal(3, 3, seed=1), shapes=[["n"], ["n"]])


@pytest.mark.parametrize("function", [branches, mask_in_a_branch, recurrence, until_large, growing])
def test_compiled(function):
    assert_matches_differences(function, *normal(3, 3), compiled=True)


@pytest.mark.parametrize("function", [recurrence, until_large, growing])
def test_inside_a_composite(scratch_rules, function):
    assert_matches_differences(pk.register_composite(function), *normal(3, 3))


def test_the_branch_not_taken_leaks_nothing():
    def guarded(x):
        return pk.cond(x > 0, lambda: pk.sqrt(x), lambda: 3 * x)

    assert run(gradient_of(guarded), -1.0) == [3]


def test_iterations_not_run_leak_nothing():
    def squarings(x):
        return pk.while_loop(lambda y: y < 100, lambda y: y * y, x, max_iterations=10**9)

    assert run(gradient_of(squarings), 2.0) == [8 * 2.0**7]


def test_a_loop_without_a_limit_says_so_and_leaves_the_program_alone():
    with pk.Program() as prog:
        x = prog.input("x", [], "float32")
        y = pk.sin(pk.while_loop(lambda y: y < 9, lambda y: y * x, x))
        before = str(prog)
        with pytest.raises(pk.PirError, match="max_iterations"):
            pk.grad(y, [x])
    assert str(prog) == before
    pk.verify(prog)


def test_a_loop_without_a_limit_may_lie_off_the_path():
    def function(x, w):
        _, scale = pk.while_loop(lambda a, b: a < 9, lambda a, b: (a + x * x, b * 2), (x, w))
        return pk.grad(scale * x, [x])

    assert run(function, 2.0, 1.0) == [4]


def test_dropout_in_a_loop_repeats_its_masks():
    def function(x):
        _, ys = pk.scan(lambda carry, row: (carry, pk.dropout(row)), None, x)
        return ys, *pk.grad(ys, [x])

    ys, gradient = run(function, np.ones((4, 32)))
    np.testing.assert_array_equal(gradient, ys)
    assert len({row.tobytes() for row in ys}) == 4


def test_grad_inside_a_loop_reaches_outer_values():
    def descend(x, w):
        target = pk.sin(w)
        return pk.scan(lambda at, _: (at - 0.1 * sum(pk.grad((at * target) ** 4, [at, w])), None), x, None, length=3)[0]

    assert_matches_differences(descend, *normal(3, 3))


@pytest.mark.parametrize("function", CASES)
def test_nothing_dead_is_appended(function):
    def with_gradient(x, w):
        y = function(x, w)
        return y, *pk.grad(y, [x])

    forward, whole = (program_of(each, *normal(3, 3))[0] for each in (function, with_gradient))
    appended = whole.op_counts().total() - forward.op_counts().total()
    pk.prune(forward)
    pk.prune(whole)
    assert whole.op_counts().total() - forward.op_counts().total() >= appended
