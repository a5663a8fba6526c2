import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pirkit as pk
from tests.ir.programs import assert_same, floats, op_names, program_of

SPECIAL = floats([np.nan, np.inf, -np.inf], [0.0, -0.0, 1], [-3, 1e-42, 3e38])


def simplified(function, x=SPECIAL, shape=None):
    """The program after simplify, which must not change a result."""
    prog, feed = program_of(function, x, shapes=[shape or x.shape])
    before = pk.interpret(prog.clone(), feed)
    pk.PassManager([pk.to_prim, pk.simplify])(prog)
    for got, expected in zip(pk.interpret(prog, feed).values(), before.values(), strict=True):
        assert_same(got, expected)
    return prog


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (x * 1 / 1 - 0.0) + -0.0, []),
        (lambda x: pk.negative(-x), []),
        (lambda x: x.T.T.reshape(9).reshape(3, 3), []),
        (lambda x: x.astype("float64").astype("float32"), []),
        (lambda x: pk.where(pk.constant(2) > 1, x, pk.exp(x)), []),
        (lambda x: pk.exp(x) + pk.exp(x), ["exp", "add"]),
        (lambda x: pk.exp(pk.constant([0.0, 1.0])).sum(), ["constant"]),
        (lambda x: x * (pk.ones([3, 3]) + 1), ["constant", "broadcast", "mul"]),
        (lambda x: x * 0, ["constant", "broadcast", "mul"]),
        (lambda x: x + 0.0, ["constant", "broadcast", "add"]),
        (lambda x: x - x, ["sub"]),
        (lambda x: pk.sqrt(x * x), ["mul", "sqrt"]),
        (lambda x: x.astype("float16").astype("float32"), ["cast", "cast"]),
    ],
)
def test_what_is_left(function, left):
    assert op_names(simplified(function).entry) == left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + -0.0,
        lambda x: x - 0.0,
        lambda x: 1 * x / 1,
        lambda x: x**1,
        lambda x: x**2,
        lambda x: pk.negative(-x),
        lambda x: pk.where(x < 0, x, x),
        lambda x: x.astype("float32").astype("float16"),
    ],
)
def test_each_elementwise_rewrite_on_every_float16(function):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert op_names(simplified(function, every).entry) in ([], ["mul"])


_STEPS = [
    pk.add, pk.subtract, pk.multiply, pk.divide, pk.maximum,
    lambda x, y: -x,
    lambda x, y: x.T,
    lambda x, y: pk.where(x < y, x, y),
    lambda x, y: x.reshape(-1, 1).T.reshape(x.shape),
    lambda x, y: x.astype("float64").astype("float32"),
    lambda x, y: x.astype("int32").astype("float32"),
    lambda x, y: pk.broadcast_to(x.max(0), y.shape),
    lambda x, y: pk.concatenate([x[:0], y[::-1]]),
    lambda x, y: pk.cond(x[0, 0] > 0, lambda: x + y, lambda: -y),
]  # fmt: skip


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(_STEPS), st.integers(0, 30), st.integers(0, 30)), min_size=3, max_size=12),
    st.sampled_from([3, "n"]),
)
def test_random_programs_keep_every_bit(steps, size):
    def function(x):
        tensors = [x, *(pk.full(x.shape, number, "float32") for number in (0.0, -0.0, 1.0))]
        for step, first, second in steps:
            tensors.append(step(tensors[first % len(tensors)], tensors[second % len(tensors)]))
        return tensors[4:]

    simplified(function, shape=[size, size])


def test_a_region_shares_outer_ops_but_not_the_reverse():
    def function(x):
        outer = pk.exp(x)
        return pk.cond(True, lambda: pk.exp(x) + pk.sin(x), lambda: outer) + pk.sin(x)

    counts = simplified(function).op_counts()
    assert (counts["exp"], counts["sin"]) == (1, 2)


def test_folding_builds_no_large_constant_and_keeps_an_error_for_the_run():
    prog = simplified(lambda x: pk.cumsum(pk.ones([100, 100]), 0))
    assert op_names(prog.entry) == ["constant", "broadcast", "cumsum"]
    prog, feed = program_of(lambda: pk.take(floats(1), 5))
    pk.simplify(prog)
    with pytest.raises(IndexError):
        pk.interpret(prog, feed)


def test_state_is_not_folded():
    with pk.Program() as prog:
        prog.output("y", prog.parameter("w", floats(1), trainable=False) * 2)
    pk.simplify(prog)
    prog.state["w"] = floats(4)
    assert pk.interpret(prog, {})["y"] == 8
