"""A rule sees the present value of whatever it reads, and loses no write to state."""

import fractions
import functools
import types

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import computed, floats, program_of

pytestmark = pytest.mark.usefixtures("scratch_rules")

X, FACTOR = floats(1, 2), 2.0


def attribute(monkeypatch):
    cfg = types.SimpleNamespace(tau=2.0)
    return lambda x: x * cfg.tau, lambda: setattr(cfg, "tau", 3.0)


def scaled(x):
    return x * FACTOR


def global_of_a_helper(monkeypatch):
    return lambda x: scaled(x), lambda: monkeypatch.setitem(globals(), "FACTOR", 3.0)


def helper(monkeypatch):
    return lambda x: scaled(x), lambda: monkeypatch.setitem(globals(), "scaled", lambda x: x * 3)


def cell(monkeypatch):
    factor = 2

    def change():
        nonlocal factor
        factor = 3

    return lambda x: x * factor, change


def array(monkeypatch):
    table = floats(2, 2)
    return lambda x: x * table, lambda: table.fill(3)


def partial(monkeypatch):
    table = {"factor": 2}
    rule = functools.partial(lambda table, x: x * table["factor"], table)
    return rule, lambda: table.update(factor=3)


def method(monkeypatch):
    class Scale:
        factor = 2

        def apply(self, x):
            return x * self.factor

    return Scale().apply, lambda: setattr(Scale, "factor", 3)


def library_and_a_size_from_data(monkeypatch):
    texts = ["4/2"]
    return lambda x: x * float(fractions.Fraction(texts[0])) + 0 * x[x > 0].sum(), lambda: texts.insert(0, "6/2")


def no_source(monkeypatch):
    names = {"factor": 2}
    return eval("lambda x: x * factor", names), lambda: names.update(factor=3)


def inner_rule(monkeypatch):
    rule, change = attribute(monkeypatch)
    inner = pk.register_composite("inner_rule")(rule)
    return lambda x: inner(x), change


READERS = [
    attribute, global_of_a_helper, helper, cell, array, partial, method, library_and_a_size_from_data, no_source,
    inner_rule,
]  # fmt: skip


@pytest.mark.parametrize("reader", READERS)
def test_a_rule_sees_a_change(reader, monkeypatch):
    rule, change = reader(monkeypatch)
    op = pk.register_composite("reading")(rule)
    static = pk.to_static(lambda x: op(x), full_graph=True)
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        prog.output("before", op(x))
    results = [static(X), static(X)]
    change()
    with prog:
        prog.output("after", op(x))
    pk.simplify(prog)
    results += [*pk.interpret(pk.parse(str(prog)), {"x": X}).values(), computed(op, X), static(X)]
    np.testing.assert_array_equal(results, [X * 2] * 3 + [X * 3] * 3)


@pytest.mark.parametrize("reader", READERS)
def test_a_captured_graph_is_kept_while_nothing_changes(reader, monkeypatch):
    op = pk.register_composite("reading")(reader(monkeypatch)[0])
    static = pk.to_static(lambda x: op(x))
    static(X)
    monkeypatch.setattr("pirkit.capture.graph.compile", None)
    monkeypatch.setattr("pirkit.capture.segments.compile", None)
    if reader not in (library_and_a_size_from_data, no_source):
        monkeypatch.setattr("pir.composite.RuleCall.trace", None)
    np.testing.assert_array_equal(static(X), X * 2)


@pytest.mark.parametrize("reader", [attribute, no_source])
def test_a_vjp_sees_a_change(reader, monkeypatch):
    scale, change = reader(monkeypatch)
    op = pk.register_composite("passing", vjp=lambda g, y, x: scale(g))(lambda x: x + 0)

    def slope(x):
        return pk.grad(op(x), [x])[0]

    static = pk.to_static(slope)
    before = [computed(slope, X), static(X)]
    change()
    np.testing.assert_array_equal([*before, computed(slope, X), static(X)], [[2, 2]] * 2 + [[3, 3]] * 2)


def test_a_replacement_for_lowering_sees_a_change(monkeypatch):
    rule, change = inner_rule(monkeypatch)

    def lowered():
        prog, feed = program_of(pk.relu, X)
        pk.to_prim(prog, rules={"relu": rule})
        return pk.interpret(prog, feed)["y0"]

    before = lowered()
    change()
    np.testing.assert_array_equal([before, lowered()], [X * 2, X * 3])


def test_a_built_in_rule_sees_a_change_in_one_that_is_overridden():
    cfg = types.SimpleNamespace(tau=2.0)
    pk.register_composite("square_error_cost", override=True)(lambda input, label: input * cfg.tau)
    static = pk.to_static(lambda x: pk.mse_loss(x, x))
    before = [computed(pk.mse_loss, X, X), static(X)]
    cfg.tau = 4.0
    assert [*before, computed(pk.mse_loss, X, X), static(X)] == [3, 3, 6, 6]


def test_a_captured_rule_sees_a_change_in_an_object_that_it_is_given():
    cfg = types.SimpleNamespace(tau=2.0)
    op = pk.register_composite("given")(lambda x, cfg: x * cfg.tau)
    static = pk.to_static(lambda x: op(x, cfg))
    before = static(X)
    cfg.tau = 3.0
    np.testing.assert_array_equal([before, static(X)], [X * 2, X * 3])


def add(x, state):
    state += x
    return x


def store(x, state):
    state.reshape(-1, 1)[0] = 5
    return x * state


def store_in_a_branch(x, state):
    pk.cond(x[0] > 0, lambda: state.__setitem__(0, 5), lambda: None)
    return x


def hand_on(x, state):
    return pk.register_composite("adding", override=True)(add)(x, state[::-1])


GIVEN = {
    "buffer": lambda prog: prog.buffer("b", X),
    "parameter": lambda prog: prog.parameter("b", X),
    "view": lambda prog: prog.buffer("b", [X, X])[1],
    "value": lambda prog: prog.buffer("b", X).value,
}


@pytest.mark.parametrize("given", GIVEN.values(), ids=GIVEN)
@pytest.mark.parametrize("rule", [add, store, store_in_a_branch, hand_on])
def test_a_write_to_state_is_an_error(rule, given):
    op = pk.register_composite("writing")(rule)
    with pk.Program() as prog:
        state = given(prog)
        prog.output("y", op(X, pk.constant(state)))  # a copy may be written
        with pytest.raises(pk.PirError, match="writes to its argument 'state', which is a parameter or buffer"):
            op(X, state)
    assert not prog.updates


def test_a_write_to_a_layers_buffer_is_an_error_also_in_a_vjp():
    layer = pk.Layer()
    layer.register_buffer("seen", X)
    forward = pk.register_composite("writing")(add)
    backward = pk.register_composite("noting", vjp=lambda g, y, x, state: (add(g, state), None))(lambda x, state: x + 0)
    for op in (forward, backward):
        with pytest.raises(pk.PirError, match="writes to its argument 'state'"):
            pk.to_static(lambda x, op: op(x, layer.seen))(X, op)


def test_a_size_that_a_rules_helper_compares_counts_as_inspected():
    def is_pair(x):
        return x.shape[0] == 2

    op = pk.register_composite("halved_pair")(lambda x: x / 2 if is_pair(x) else x + 0)
    static = pk.to_static(lambda x: op(x))
    assert [static(floats(2, 2, 2))[0], static(floats(2, 2))[0]] == [2, 1]
    assert pk.interpret(static.program(X), {"x": X})["output"].tolist() == [0.5, 1]
