"""Branches, loops, range checks and writes to the state run within one native call."""

import random

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.native import StepTable
from tests.backend.programs import built, kernels_of, normal


@pytest.fixture
def native_calls(monkeypatch):
    calls, run = [], StepTable.run
    monkeypatch.setattr(StepTable, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


def test_a_program_with_all_of_them_is_one_call(native_calls):
    with pk.Program() as prog:
        xs, p = prog.input("xs", ["n", 8], "float32"), prog.input("p", [], "float32")
        seen = prog.buffer("seen", np.zeros((4096, 8), "float32"))

        def step(total, x):
            (halved,) = pk.while_loop(lambda x: x.max() > 0.1, lambda x: [x / 2], [x])
            return pk.cond(x[0] > 0, lambda: total + halved, lambda: total), halved

        total, ys = pk.scan(step, pk.zeros(8), xs)
        seen[3] = total * pk.bernoulli(p)
        prog.output("ys", ys)
    reference, run = prog.clone(), pk.compile(prog)
    for rows in (5, 0, 40):
        feed = {"xs": normal(rows, 8), "p": np.float32(1)}
        native_calls.clear()
        np.testing.assert_equal(run(feed), pk.interpret(reference, feed))
        np.testing.assert_array_equal(prog.state["seen"], reference.state["seen"])
    assert len(native_calls) == 1
    with pytest.raises(ValueError, match=r"from 0 to 1, but got 1.5\n.*test_control_flow.py"):
        run(feed | {"p": np.float32(1.5)})


def _moved(rows, table, rng, depth):
    """The rows after some steps that pass them through regions in every order, changed or not."""
    rows = list(rows)
    for _ in range(rng.randint(1, 2)):
        action = rng.choice(["add", "write", "shuffle", "outer"] + ["branch", "scan", "while"] * depth)
        one, other = rng.sample(range(3), 2)

        def inner(now):
            return _moved(now, table, rng, depth - 1)

        def scanned(now, x, place=other, pick=one):
            after = inner([*now[:place], rng.choice([now[place], x, x + now[place]]), *now[place + 1 :]])
            return after, rng.choice([now[pick], after[pick], x, table[0]])

        if action == "add":
            rows[one] = rows[one] + rows[other]
        elif action == "write":
            rows[one] = pk.set_value(rows[one], rng.randrange(3), rows[other][0] + 1)
        elif action == "shuffle":
            rows = rng.choice([rng.sample(rows, 3), rng.choices(rows, k=3)])
        elif action == "outer":
            rows[one] = table[other]
        elif action == "branch":
            branches = [lambda now=rows: inner(now), lambda now=rows: inner(now), lambda now=rows: now]
            rows = list(pk.cond(rows[one][0] % 2 == 0, *rng.sample(branches, 2)))
        elif action == "scan":
            rows, ys = pk.scan(scanned, rows, table, reverse=rng.random() < 0.5)
            rows = [row + ys[1] if place == one else row for place, row in enumerate(rows)]
        else:
            start = [rows[one][1] % 4, *rows]
            rows = pk.while_loop(
                lambda n, *_: n > 0, lambda n, *now: [n - 1, *inner(now)], start, rng.choice([2, None])
            )
            rows = list(rows[1:])
    return rows


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 400))])
def test_values_pass_through_nested_regions_as_in_the_interpreter(seed):
    rng = random.Random(seed)
    with pk.Program() as prog:
        table = prog.input("table", ["n", "m"], "int64")
        before = [table[0], table[1] * 3, table[2] - 1]
        for number, row in enumerate([*_moved(before, table, rng, depth=3), rng.choice(before)]):
            prog.output(f"y{number}", row)
    run = pk.compile(prog)
    for shape in [(3, 3), (4, 21), (3, 5)]:
        feed = {"table": np.random.default_rng(seed).integers(0, 99, shape)}
        np.testing.assert_equal(run(feed), pk.interpret(prog, feed))


def test_a_requirement_counts_only_in_the_branch_that_is_taken():
    prog, _ = built(
        lambda x: pk.cond(x[0] > 0, lambda: x.reshape(-1, 4).max(0).sum(), x.sum), normal(8), shapes=[("n",)]
    )
    run = pk.compile(prog)
    assert run({"x0": -np.ones(7, "float32")})["y0"] == -7
    with pytest.raises(pk.PirError, match="n = 7"):
        run({"x0": np.ones(7, "float32")})
    assert run({"x0": np.ones(8, "float32")})["y0"] == 4


def test_a_branch_that_no_memory_would_hold_counts_only_if_it_is_taken():
    def cubic(x):
        return pk.cumsum(x[:, None, None] * x[:, None] * x, 0).max()

    prog, _ = built(lambda x: pk.cond(x[0] > 0, lambda: cubic(x), x.sum), normal(8), shapes=[("n",)])
    run, ones = pk.compile(prog), np.ones(100_000, "float32")
    assert run({"x0": -ones})["y0"] == -100_000
    with pytest.raises(MemoryError):
        run({"x0": ones})
    assert run({"x0": ones[:5]})["y0"] == 5


def test_a_write_is_undone_though_its_indices_were_overwritten():
    with pk.Program() as prog:
        kept, places = prog.buffer("kept", np.arange(5000)), prog.input("places", [3], "int64") + 1
        kept[places] = -1
        places[0] = kept.min() + prog.input("look", [], "int64")
        prog.output("y", kept[places])
    with pytest.raises(IndexError):
        pk.compile(prog)({"places": np.array([1, 2, 3]), "look": np.array(9999)})
    np.testing.assert_array_equal(prog.state["kept"], np.arange(5000))


def test_an_inner_loop_writes_the_outer_loops_variable_in_place():
    def fill(table):
        def fill_row(table, row):
            def fill_cell(table, column):
                return pk.set_value(table, (row, column), table[row - 1, column] + 1), None

            return pk.scan(fill_cell, table, pk.arange(3))

        return pk.scan(fill_row, table, pk.arange(1, 50))[0]

    prog, feed = built(fill, np.zeros((50, 4096), "float32"))
    run = pk.compile(prog)
    assert run(feed)["y0"][:, 2].tolist() == list(range(50))
    assert run.peak_bytes(feed) < 1.2 * feed["x0"].nbytes


def _swapping(pair, x):
    a, b = pair
    return (b, a * 0.5 + b * x), a


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("step", "is_one_kernel"),
    [
        (_swapping, True),
        (
            lambda pair, x: ((pair[1] * 0.5, pair[0] + pk.arange(x.shape[0]).astype("float32")[:, None]), pair[1] - x),
            True,
        ),
        (lambda pair, x: ((pair[0][::-1] + x, pair[1]), x * 2), False),
    ],
    ids=["swapping", "broadcasting", "reversing"],
)
def test_a_scan_whose_elements_never_meet_is_one_kernel(step, is_one_kernel, reverse):
    def scanned(a, b, xs):
        last, ys = pk.scan(step, (a, b), xs, reverse=reverse)
        return *last, ys

    prog, _ = built(scanned, normal(2, 3), normal(2, 3), normal(1, 2, 3), shapes=[("n", "m")] * 2 + [("t", "n", "m")])
    run = pk.compile(prog, threads=2)
    for shape in [(4, 1, 1), (0, 2, 3), (9, 3, 37), (7, 2, 19), (12, 5, 3000)]:
        feed = {"x0": normal(*shape[1:]), "x1": -normal(*shape[1:]), "x2": normal(*shape) / 4}
        for actual, expected in zip(run(feed).values(), pk.interpret(prog, feed).values(), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    assert any(op.name == "scan" for kernel in kernels_of(prog) for op in kernel.ops) == is_one_kernel


@pytest.mark.parametrize(("shape", "axis"), [((3000,), 0), ((5, 300), 1), ((300, 70), 0)])
def test_running_products_and_maxima(shape, axis):
    x = 1 + normal(*shape) / 100
    prog, feed = built(lambda x: (pk.cumprod(x, axis), *pk.cummax(x, axis)), x)
    products, largest, places = pk.compile(prog)(feed).values()
    np.testing.assert_allclose(products, np.cumprod(x, axis, "float64"), rtol=1e-4)
    np.testing.assert_array_equal(largest, np.maximum.accumulate(x, axis))
    np.testing.assert_array_equal(np.take_along_axis(x, places, axis), largest)


@pytest.mark.parametrize(("ours", "running"), [(pk.cummax, np.maximum), (pk.cummin, np.minimum)])
def test_running_extremes_keep_the_last_tie_and_the_last_nan(ours, running):
    prog, _ = built(lambda x: ours(x, 1), normal(1), shapes=[("n", "t")])
    run = pk.compile(prog)
    for rows in (1, 20, 70):
        x = normal(rows, 50).round()
        x[0, [30, 40]] = np.nan
        values, places = run({"x0": x}).values()
        np.testing.assert_array_equal(values, running.accumulate(x, 1))
        is_best = (x == values) | np.isnan(x)
        np.testing.assert_array_equal(places, np.maximum.accumulate(is_best * np.arange(50), 1))
