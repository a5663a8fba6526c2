"""`recompute` changes what is stored, and no value."""

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import program_of
from tests.training.derivatives import assert_matches_differences, gradient_of, normal, run


def closure(x, w):
    return pk.recompute(lambda a: pk.tanh(a * w) * w, x)


def no_arguments(x, w):
    return pk.recompute(lambda: pk.softmax(x * w)) * x


def several_results(x, w):
    def function(a, *, scale):
        hidden = pk.sin(a * w)
        return {"hidden": hidden, "rest": [hidden * scale, a, hidden, pk.argmax(a), None, "text", pk.sqrt(a - a)]}

    returned = pk.recompute(function, x, scale=3)
    assert returned["rest"][4:6] == [None, "text"]
    return returned["hidden"] * returned["rest"][0] + returned["rest"][1] * returned["rest"][2]


def nested(x, w):
    return pk.recompute(lambda a: pk.sin(closure(closure(a, w), a)), x)


def in_a_loop(x, w):
    return pk.scan(lambda carry, item: (closure(carry, w) + item, None), x, x)[0]


def around_a_loop(x, w):
    return pk.recompute(in_a_loop, x, w)


def with_a_write(x, w):
    outer = x * 2

    def function(a):
        outer[0] = (a * w).sum()
        return pk.sin(outer)

    return pk.recompute(function, x) * outer


def with_a_mask(x, w):
    return pk.sin(pk.recompute(lambda a: (a * w)[a > 0] ** 2, x))


@pytest.mark.parametrize(
    "function", [closure, no_arguments, several_results, nested, in_a_loop, around_a_loop, with_a_write, with_a_mask]
)
def test_first_and_second_derivatives(function):
    assert_matches_differences(function, *normal(3, 3), shapes=[["n"], ["n"]], order=2)


def test_the_gradient_of_a_value_inside_the_function():
    def function(x):
        inside = []

        def body(a):
            inside.append(a * a)
            return 3 * inside[0]

        return pk.grad(pk.recompute(body, x), [inside[0], x])

    assert run(function, 2.0) == [3, 12]


def test_the_gradient_of_one_result_that_feeds_another():
    def function(x):
        def body(a):
            hidden = a * a
            return hidden, 3 * hidden

        hidden, y = pk.recompute(pk.recompute, body, x)
        return pk.grad(y + hidden, [hidden, x])

    assert run(function, 2.0) == [4, 16]


def test_a_write_to_a_result_reaches_what_it_views():
    def function(x):
        row, doubled = pk.recompute(lambda a: (a[0], a.__imul__(2)), x)
        row[1] = 5
        doubled[1, 0] = 7
        return x

    assert run(function, np.ones((2, 2)))[0].tolist() == [[2, 5], [7, 2]]


def test_a_result_that_is_a_view_is_recomputed():
    prog, feed = program_of(gradient_of(lambda x: pk.recompute(lambda a: pk.exp(a)[::-1][:2], x)), np.zeros(3))
    assert [op.name for op in prog.entry].count("exp") == 2
    assert pk.interpret(prog, feed)["y0"].tolist() == [0, 1, 1]


@pytest.mark.parametrize("lower_first", [False, True])
def test_simplify_does_not_undo_it(lower_first):
    prog, _ = program_of(lambda x: pk.recompute(lambda a: pk.dropout(pk.softmax(a)), x), *normal(4))
    forward = prog.clone()
    pk.to_prim(forward)
    if lower_first:
        pk.to_prim(prog)
        pk.simplify(prog)
        prog = pk.parse(str(prog))
    with prog:
        prog.output("dx", pk.grad(pk.sin(prog.outputs["y0"]), prog.inputs.values())[0])
    pk.to_prim(prog)
    pk.simplify(prog)
    once, twice = ([op.name for op in each.entry] for each in (forward, prog))
    for name in ("exp", "random_bits"):
        assert twice.count(name) == 2 * once.count(name) > 0


def test_each_part_is_recomputed_just_before_its_gradient():
    prog, _ = program_of(gradient_of(lambda x: pk.recompute(pk.tanh, pk.recompute(pk.exp, x))), *normal(4))
    steps = [op.name for op in prog.entry if op.name in ("exp", "tanh", "sub", "barrier")]
    assert steps == ["exp", "tanh", "barrier", "tanh", "sub", "barrier", "exp"]


def test_state_declared_and_updated_inside(run):
    def function(x):
        calls = prog.buffer("calls", np.float32(1))
        prog.update(calls, calls + 1)
        return pk.exp(prog.parameter("w", np.float32(0)) * calls) * x.astype("float32")

    with pk.Program() as prog:
        y = pk.recompute(function, prog.input("x", [], "int64"))
        prog.output("dw", pk.grad(y, prog.parameters.values())[0])
    assert [run(prog, {"x": np.array(5)})["dw"] for _ in range(2)] == [5, 10]
    assert prog.state["calls"] == 3


def test_a_function_that_raises_leaves_nothing():
    with pk.Program() as prog:
        x = prog.input("x", [3], "float32")
        with pytest.raises(pk.PirError, match="broadcast"):
            pk.recompute(lambda a: pk.exp(a) + pk.ones([4]), x)
        with pytest.raises(pk.PirError, match="must be a function"):
            pk.recompute(x)
        with pytest.raises(pk.PirError, match="must return a Tensor"):
            pk.recompute(lambda a: {pk.exp(a)}, x)
    assert not prog.op_counts()


@pytest.mark.parametrize("is_tied", [False, True])
def test_chunks_of_a_loss_plan_less_than_the_whole(is_tied):
    def planned(chunks, rows, width, classes):
        rng = np.random.default_rng(0)
        feed = {"h": rng.standard_normal((rows, width), "float32"), "label": rng.integers(classes, size=rows)}
        with pk.Program() as prog:
            h, label = (prog.input(name, array.shape, array.dtype) for name, array in feed.items())
            w = prog.parameter("w", rng.standard_normal((classes, width) if is_tied else (width, classes), "float32"))

            def loss(h, label):
                return pk.cross_entropy(h @ (w.T if is_tied else w), label, reduction="sum")

            parts = zip(pk.split(h, chunks), pk.split(label, chunks), strict=True)
            total = loss(h, label) if chunks == 1 else sum(pk.recompute(loss, *part) for part in parts)
            prog.output("dw", pk.grad(total, [w])[0])
        return prog, pk.compile(prog), feed

    whole, chunked = (step.peak_bytes(feed) for _, step, feed in (planned(n, 1024, 256, 4000) for n in (1, 8)))
    assert chunked < 0.6 * whole
    prog, step, feed = planned(4, 16, 8, 12)
    np.testing.assert_allclose(step(feed)["dw"], pk.interpret(prog, feed)["dw"], atol=1e-5)
