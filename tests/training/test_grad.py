"""What `grad` promises of straight-line programs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pirkit as pk
from tests.ir.programs import program_of
from tests.training.derivatives import assert_matches_differences, gradient_of, normal, run

STEPS = [
    lambda a, b: a * b,
    lambda a, b: a - pk.sin(b),
    lambda a, b: pk.softmax(a + b, 0),
    lambda a, b: pk.layer_norm(a, [3], b[0], b[1], epsilon=0.1),
    lambda a, b: pk.tanh(a @ b.T @ a),
    lambda a, b: a / (2 + b.mean(1, keepdim=True) ** 2),
    lambda a, b: pk.set_value(a, (slice(None), [2, 2]), b[:, :2]),
    lambda a, b: pk.gelu(a)[::-1] + b[1],
    lambda a, b: pk.recompute(lambda c: pk.silu(c) * b, a),
]
RECIPES = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=5)


def from_recipe(recipe):
    def function(*values):
        for step, first, second in recipe:
            values = (step(values[first % len(values)], values[second % len(values)]), *values)
        return pk.sin(values[0])

    return function


@given(RECIPES)
def test_random_programs_match_finite_differences(recipe):
    assert_matches_differences(from_recipe(recipe), *normal((2, 3), (2, 3)), shapes=[["n", 3], ["n", 3]])


@given(RECIPES)
def test_lowering_first_changes_no_bit(recipe):
    results = []
    for lower_first in (False, True):
        prog, feed = program_of(from_recipe(recipe), *normal((2, 3), (2, 3)))
        if lower_first:
            pk.to_prim(prog)
        with prog:
            for name, gradient in zip("ab", pk.grad(prog.outputs["y0"], prog.inputs.values()), strict=True):
                prog.output(name, gradient)
        pk.to_prim(prog)
        pk.verify(prog)
        results.append(pk.interpret(prog, feed))
    np.testing.assert_equal(*results)


def test_broadcasting_and_third_derivatives():
    def function(x, w, b):
        return pk.softmax(x * w + b) * x

    assert_matches_differences(function, *normal((2, 1, 3), (2, 1), ()), order=3, shapes=[["n", 1, "k"], ["m", 1], []])


def test_a_cotangent_weighs_the_result():
    x, weights = normal(3, 3)
    np.testing.assert_allclose(run(lambda x, g: pk.grad(x * x, [x], g), x, weights), [2 * x * weights])
    np.testing.assert_allclose(run(lambda x: pk.grad([x * x, x], x, [weights, 3]), x), [2 * x * weights + 3])


def test_an_intermediate_value_and_its_source():
    def function(x):
        h = pk.exp(x)
        return pk.grad(h * h + x, [h, x, h.value])

    np.testing.assert_allclose(run(function, 1.0), [2 * np.e, 2 * np.e**2 + 1, 2 * np.e])


@pytest.mark.parametrize("cut", [pk.stop_gradient, pk.floor, lambda x: x.astype("int32").astype("float32")])
def test_no_path_gives_zeros_and_no_arithmetic(cut):
    prog, feed = program_of(lambda x, unused: pk.grad(pk.sqrt(cut(x)), [x, unused]), *np.zeros((2, 3), "float32"))
    np.testing.assert_equal(list(pk.interpret(prog, feed).values()), np.zeros((2, 3)))
    pk.prune(prog)
    assert set(prog.op_counts()) == {"constant", "broadcast"}


def test_only_the_wanted_gradient_is_computed():
    prog, _ = program_of(lambda x, w: pk.grad(pk.linear(x, w), [w]), *normal((2, 3), (3, 4)))
    assert prog.op_counts()["matmul"] == prog.op_counts()["linear"] == 1


def test_the_forward_part_is_shared_once_simplified():
    def function(x):
        y = pk.layer_norm(pk.softmax(x), [3])
        return y, *pk.grad(y, [x], x)

    prog, _ = program_of(function, *normal((2, 3)))
    pk.to_prim(prog)
    pk.simplify(prog)
    assert prog.op_counts()["exp"] == prog.op_counts()["rsqrt"] == 1


def test_each_gradient_has_the_dtype_of_its_x():
    found = run(gradient_of(lambda a, b: a * b), np.float16(2), np.float64(3))
    assert [(g.dtype, g) for g in found] == [(np.float16, 3), (np.float64, 2)]


@pytest.mark.parametrize("before", [lambda prog: None, pk.to_prim, pk.PassManager([pk.to_prim, pk.simplify])])
def test_a_custom_vjp_survives(scratch_rules, before):
    def rounded(x, scale):
        return pk.round(x) * scale

    op = pk.register_composite(vjp=lambda g, y, x, scale: (g * x * scale, None))(rounded)
    prog, feed = program_of(op, 1.25, 3.0)
    before(prog)
    prog = pk.parse(str(prog))
    with prog:
        first, of_scale = pk.grad(prog.outputs["y0"], prog.inputs.values())
        for name, value in {"first": first, "scale": of_scale, "second": pk.grad(first, prog.inputs["x0"])[0]}.items():
            prog.output(name, value)
    assert pk.interpret(prog, feed) == {"y0": 3, "first": 3.75, "scale": 0, "second": 3}


def test_an_unused_result_of_a_rule_leaks_nothing(scratch_rules):
    def pair(x):
        return 2 * x, pk.sqrt(x)

    op = pk.register_composite(pair)
    assert run(gradient_of(lambda x: op(x)[0]), 0.0) == [2]


def test_a_size_from_data_inside_a_rule(scratch_rules):
    def positive_squares(x):
        return x[x > 0] ** 2

    assert_matches_differences(pk.register_composite(positive_squares), *normal(5), order=2)


def test_a_rule_may_call_grad(scratch_rules):
    def slope(x):
        return pk.grad(pk.gelu(x), [x])[0]

    assert_matches_differences(pk.register_composite(slope), *normal(3))


def test_a_long_program_needs_no_recursion():
    def function(x):
        for _ in range(3000):
            x = -x
        return x

    assert run(gradient_of(function), 1.0) == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, n: pk.grad(x * n, [n]), "floating-point.*int64"),
        (lambda x, n: pk.grad(x > 0, [x]), "floating-point.*bool"),
        (lambda x, n: pk.grad(x, [np.ones(3)]), "Tensor or a Value"),
        (lambda x, n: pk.grad(x * x, [x], np.ones(4)), r"cotangent.*\[3\].*\[4\]"),
        (lambda x, n: pk.grad([x, x], [x], [x]), "as many cotangents"),
        (lambda x, n: pk.grad(x, [pk.Program().input("x", [3], "float32")]), "another program"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(pk.PirError, match=message):
        program_of(call, np.ones(3), np.arange(3))


def test_it_needs_an_open_program():
    prog, _ = program_of(pk.exp, 1.0)
    with pytest.raises(pk.PirError, match="with prog"):
        pk.grad(prog.outputs["y0"], [prog.inputs["x0"]])
