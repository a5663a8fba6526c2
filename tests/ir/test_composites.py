import inspect

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import assert_same, computed, floats, program_of

pytestmark = pytest.mark.usefixtures("scratch_rules")


def test_a_call_emits_one_op_with_the_rules_types():
    @pk.register_composite
    def halves(x, axis: int = 0):
        """Both halves."""
        return {"low": x[: x.shape[axis] // 2], "high": x[x.shape[axis] // 2 :]}

    prog, feed = program_of(lambda x: list(halves(x).values()), floats(1, 2, 3), shapes=[["n"]])
    (op,) = prog.entry.ops
    n = prog.inputs["x0"].shape[0]
    assert (op.name, dict(op.attributes)) == ("halves", {"axis": 0})
    assert [value.shape for value in prog.outputs.values()] == [(n // 2,), (n - n // 2,)]
    assert [y.tolist() for y in pk.interpret(prog, feed).values()] == [[1], [2, 3]]
    assert (halves.__doc__, str(inspect.signature(halves))) == ("Both halves.", "(x, axis: int = 0)")
    assert "halves" in pk.composites()


def test_calls_share_a_body_for_each_meaning_of_their_attributes():
    times = pk.register_composite("times")(lambda x, factor: x * factor)
    factors = [1, 1.0, True, 0.0, -0.0]
    prog, feed = program_of(lambda x: [times(x, f) for f in factors * 2], np.array([True]))
    for got, factor in zip(pk.interpret(prog, feed).values(), factors * 2, strict=True):
        assert_same(got, np.array([factor], np.float32 if isinstance(factor, float) else None))
    assert len({op.body for op in prog.walk()}) == len(factors)


def test_an_attribute_that_is_no_plain_data_is_read_at_each_call():
    class Settings:
        factor = 2

    times, settings = pk.register_composite("times")(lambda x, settings: x * settings.factor), Settings()
    first = computed(lambda x: times(x, settings), floats(1))
    settings.factor = 3
    assert (first, computed(lambda x: times(x, settings), floats(1))) == (2, 3)


def test_a_write_inside_a_rule_stays_inside():
    @pk.register_composite
    def first_zeroed(x):
        x[0] = 0
        return x

    assert np.array(computed(lambda x: [first_zeroed(x), x], floats(1, 2))).tolist() == [[0, 2], [1, 2]]


def test_each_call_has_its_own_draws_and_data_sizes():
    noisy = pk.register_composite("noisy")(lambda x: pk.dropout(x))
    positive = pk.register_composite("positive")(lambda x: x[x > 0])
    first, second = computed(lambda x: [noisy(x), noisy(x)], np.ones(64, "float32"))
    assert not np.array_equal(first, second)
    assert computed(lambda x: pk.concatenate([positive(x), positive(-x)]), floats(1, -2, 3)).tolist() == [1, 3, 2]


def test_a_name_is_registered_once_unless_overridden():
    step = pk.register_composite("step")(lambda x: x + 1)
    outer = pk.register_composite("outer_step")(lambda x: step(x))
    old = program_of(outer, floats(0))
    with pytest.raises(pk.PirError, match="'step' is already registered"):
        pk.register_composite("step")(lambda x: x)
    with pytest.raises(pk.PirError, match="'exp'.*primitive"):
        pk.register_composite("exp", override=True)(lambda x: x)
    pk.register_composite("step", override=True)(lambda x: x + 2)
    assert (pk.interpret(*old)["y0"], computed(outer, floats(0))) == (1, 2)


def test_a_rule_may_recurse_deeply_but_not_forever():
    @pk.register_composite
    def countdown(x, n):
        return countdown(x + 1, n - 1) if n else x

    prog, feed = program_of(lambda x: countdown(x, 80), floats(0))
    assert pk.to_prim(pk.parse(str(prog))).lowered["countdown"] == 81
    assert pk.interpret(prog, feed)["y0"] == 80
    with pytest.raises(pk.PirError, match="rule 'countdown' recurses forever"):
        computed(lambda x: countdown(x, -1), floats(0))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: 1 / 0, "rule 'faulty' raised ZeroDivisionError"),
        (lambda x: None, "rule 'faulty' must return a Tensor"),
        (lambda x, y: x, r"faulty\(x, y\): missing"),
        (lambda x: pk.layer_norm(x, [3]), r"x: float32\[2\]\n  at test_composites.py:\d+, in rule faulty > layer_norm"),
    ],
)
def test_a_failing_rule_is_named_and_leaves_nothing(rule, message):
    faulty = pk.register_composite("faulty")(rule)
    with pk.Program() as prog, pytest.raises(pk.PirError, match=message):
        faulty(floats(1, 2))
    assert not prog.op_counts()


def test_a_rule_cannot_close_over_a_tensor():
    with pytest.raises(pk.PirError, match="a rule closes over it"):
        computed(lambda x, y: pk.register_composite("closure")(lambda x: x + y)(x), floats(1), floats(1))


@pytest.mark.parametrize(
    "vjp",
    [
        lambda g, y, x, bias, factor, note: (g * factor * 10, None),
        lambda g, y, x, **attributes: g * attributes["factor"] * 10,
        lambda g, y, a, b, c, d: (g * c * 10, None, None, None),
        lambda g, y, x, factor: [g * factor * 10],
    ],
)
def test_a_vjp_may_spell_the_arguments_in_several_ways(vjp):
    op = pk.register_composite("times", vjp=vjp)(lambda x, bias=None, factor=1, note="": x * factor)
    assert computed(lambda x: pk.grad(op(x, factor=3), [x]), floats(1)) == 30


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda g: g, r"must take \(cotangent, output, x\)"),
        (lambda g, y, x: (g, g), "must give 1 gradients"),
        (lambda g, y, x: g.sum(), r"must have shape \[2\]"),
    ],
)
def test_a_malformed_vjp_is_named(vjp, message):
    with pytest.raises(pk.PirError, match=f"vjp of 'same' {message}"):
        computed(pk.register_composite("same", vjp=vjp)(lambda x: x), floats(1, 2))


def test_a_vjps_entry_for_a_number_does_not_pass_for_that_of_a_tensor():
    times = pk.register_composite("times", vjp=lambda g, y, a, b: (g * b, None))(lambda a, b: a * b)
    with pytest.raises(pk.PirError, match="must give 1 gradients"):
        computed(lambda b: times(2.0, b), floats(5))
