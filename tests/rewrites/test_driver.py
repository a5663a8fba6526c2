"""apply_rewrites: the fixed point, its cost, and its failures."""

import sys

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pirkit as pk
from passes.rewriting import REGISTERED
from pir.ops import assume
from pir.rewrite import RewriteSet, Transaction
from tests.ir.programs import assert_same, floats, op_names, program_of
from tests.rewrites.running import assert_becomes, normal, rewritten

X = normal(3, 4)


@pk.rewrite("neg", bitwise=True)
def neg_by_mul(x):
    return x * -1


@pk.rewrite(lambda x: x * -1, bitwise=True)
def mul_by_neg(x):
    return -x


@pk.rewrite(lambda x: pk.negative(-x), bitwise=True)
def twice_negated(x):
    return x


@pk.rewrite(lambda x, y: x + -y, bitwise=True)
def subtraction(x, y):
    return x - y


@pk.rewrite(lambda x: pk.tanh(x).T, bitwise=True)
def transpose_first(x):
    return pk.tanh(x.T)


def test_rewrites_feed_each_other_inside_regions():
    assert_becomes(
        """program seed=0 sites=0 {
          input "x" %0: float32[4]
          input "go" %1: bool[]
          %2 = cond(%1) {defines=[]} : float32[4]
            region () {
              %3 = constant() {value=float32[](-1.0)} : float32[]
              %4 = broadcast(%3) {shape=[4]} : float32[4]
              %5 = exp(%0) : float32[4]
              %6 = mul(%4, %5) : float32[4]
              %7 = add(%6, %0) : float32[4]
              yield %7
            }
            region () {
              %8 = neg(%0) : float32[4]
              %9 = neg(%8) : float32[4]
              yield %9
            }
          output "y" %2
        }""",
        """program seed=0 sites=0 {
          input "x" %0: float32[4]
          input "go" %1: bool[]
          %2 = cond(%1) {defines=[]} : float32[4]
            region () {
              %3 = exp(%0) : float32[4]
              %4 = sub(%0, %3) : float32[4]
              yield %4
            }
            region () {
              yield %0
            }
          output "y" %2
        }""",
        subtraction,
        twice_negated,
        mul_by_neg,
    )


def test_a_registered_rewrite_is_a_rewrite_and_still_a_function():
    try:

        @pk.register_rewrite("softmax", error_bound=1e-6)
        @pk.register_rewrite("hardmax")
        def by_exp(x, axis, dtype=None):
            return pk.exp(pk.log_softmax(x, axis)) if axis == 0 else None

    finally:
        REGISTERED.clear()
    prog, feed = program_of(lambda x: (pk.softmax(x, 0), pk.softmax(x), by_exp(x, 0)), X)
    report = rewritten(prog, feed, by_exp)
    assert prog.op_counts() == {"log_softmax": 2, "exp": 2, "softmax": 1}
    assert (report.applied, report.approximations) == ({"by_exp": 1}, {"by_exp": 1e-6})
    assert "1 by_exp: absolute error at most 1e-06" in str(report)


def test_one_result_of_several_is_replaced():
    largest = pk.rewrite(lambda x: pk.topk(x, 1)[0])(lambda x: x.max(-1, keepdims=True))
    prog, feed = program_of(lambda x: (*pk.topk(x, 1), pk.topk(-x, 1)[0]), X)
    assert rewritten(prog, feed, largest).applied.total() == 2
    assert prog.op_counts()["topk"] == 1


def test_an_op_is_visited_again_when_its_operand_loses_a_user():
    @pk.rewrite(lambda x: pk.log(pk.exp(x)))
    def if_sole_user(x):
        return x if len(x.value.users) == 1 else None

    times_zero = pk.rewrite(lambda x: x * 0)(pk.zeros_like)
    prog, feed = program_of(lambda x: (-pk.log(pk.exp(y := -x)), y * 0), X)
    rewritten(prog, feed, if_sole_user, times_zero, twice_negated)
    assert op_names(prog.entry) == ["constant", "broadcast"]


def test_what_the_old_ops_required_of_sizes_stays(scratch_rules):
    @pk.register_composite("guarded")
    def guarded(x):
        assume(x.shape[0], ">=", 2, "it is no broadcast")
        return x * 1

    rewrites = [pk.rewrite("guarded")(lambda x: x), pk.rewrite(lambda x: x.reshape(4).sum())(lambda x: x.sum())]
    prog, feed = program_of(lambda x: guarded(x).reshape(4).sum(), normal(4), shapes=[["n"]])
    rewritten(prog, feed, *rewrites)
    pk.simplify(prog)
    assert [op.attributes.get("assumed") for op in prog.walk() if op.name == "require"] == [True, None]
    for size, message in [(1, "no broadcast"), (5, "as many elements")]:
        with pytest.raises(pk.PirError, match=message):
            pk.interpret(prog, {"x0": normal(size)})


def test_an_op_that_finds_a_size_is_left():
    prog, feed = program_of(pk.nonzero, X)
    assert not rewritten(prog, feed, pk.rewrite("nonzero")(lambda x, **_: x)).applied


def calls_to_rewrite(function, rewrites):
    prog, _ = program_of(function, X)
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        pk.apply_rewrites(prog, rewrites)
    finally:
        sys.setprofile(None)
    return count


def repeated(step, count, last=lambda x: x):
    def function(x):
        y = x
        for _ in range(count):
            y = step(y, x)
        return last(y)

    return function


@pytest.mark.parametrize(
    "program",
    [
        lambda n: repeated(lambda y, x: y + x * -1, n),
        lambda n: repeated(lambda y, x: -y, n),
        lambda n: repeated(lambda y, x: pk.tanh(y), n, pk.transpose),
        lambda n: repeated(lambda y, x: y.astype("float64").astype("float32"), n // 4),
    ],
)
def test_the_work_is_in_proportion_to_the_program(program):
    rewrites = [subtraction, twice_negated, mul_by_neg, transpose_first]
    calls_to_rewrite(program(4), rewrites)
    assert calls_to_rewrite(program(1200), rewrites) < 11 * calls_to_rewrite(program(120), rewrites)


def branching(x):
    return pk.cond(x.sum() > 0, lambda: pk.exp(x), lambda: x)


def wrong_shape(x):
    return x.sum()


@pytest.mark.parametrize(
    ("rewrites", "message"),
    [
        ([twice_negated, neg_by_mul, mul_by_neg], "the rewrites 'mul_by_neg' and 'neg_by_mul' do not converge"),
        ([pk.rewrite(lambda x, y: x + y)(lambda x, y: y + x)], "does not converge"),
        ([pk.rewrite("exp")(lambda x: pk.exp(x / 2) * pk.exp(x / 2))], "does not converge"),
        ([pk.rewrite("exp")(branching)], "'branching' does not converge"),
        ([pk.rewrite("exp")(wrong_shape)], r"'wrong_shape': it must give float32\[3, 4\].* gives float32\[\]"),
        ([pk.rewrite("exp")(lambda x: x.astype("float64"))], "gives float64"),
        ([pk.rewrite("exp")(lambda x: (x, x))], "must give"),
        ([pk.rewrite("exp")(lambda x: 1.0)], "gives float"),
        ([pk.rewrite("exp")(lambda x: (x + 1).misspelt)], "raised AttributeError"),
        ([pk.rewrite("exp")(lambda x: (x + 1) @ x)], "rewrite '<lambda>': matmul"),
        ([pk.rewrite("exp")(lambda x: pk.dropout(x))], "random numbers"),
        ([pk.rewrite("exp")(lambda x: -pk.Tensor(x.value.users[0].result))], "only after what it replaces"),
    ],
)
def test_a_failure_leaves_the_program_as_it_was(rewrites, message):
    def function(x):
        unneeded = pk.cond(x.sum() > 0, lambda: -x, lambda: pk.sin(x))
        return -pk.exp(x + unneeded * 0)

    prog, feed = program_of(function, X)
    text, ops, before = str(prog), list(prog.walk()), pk.interpret(prog, feed)
    with pytest.raises(pk.PirError, match=message):
        pk.apply_rewrites(prog, [pk.rewrite(lambda x: x * 0)(pk.zeros_like), *rewrites])
    pk.verify(prog)
    assert (str(prog), list(prog.walk())) == (text, ops)
    assert all(user.block for op in ops for value in op.operands for user in value.users)
    assert_same(pk.interpret(prog, feed)["y0"], before["y0"])


def test_a_search_can_try_each_way_and_take_it_back():
    prog, _ = program_of(pk.negative, X)
    text, (op,) = str(prog), prog.entry.ops
    transaction, tried = Transaction(), []
    for replacement in RewriteSet([neg_by_mul, pk.rewrite("neg")(lambda x: 0 - x)]).each(op):
        savepoint = transaction.savepoint()
        transaction.apply(replacement)
        tried.append(op_names(prog.entry)[-1])
        transaction.roll_back(savepoint)
    assert (tried, str(prog)) == (["mul", "sub"], text)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.rewrite("Neg"), "did you mean 'neg'"),
        (lambda: pk.rewrite("cond"), "an op's name"),
        (lambda: pk.rewrite("neg", error_bound=0), "positive number"),
        (lambda: pk.rewrite("neg", error_bound=1, bitwise=True), "both"),
        (lambda: pk.rewrite("neg")(3), "must be a function"),
        (lambda: pk.rewrite(lambda x, y: x + y)(lambda x: x), r"must take what its pattern takes, \(x, y\)"),
        (lambda: pk.apply_rewrites(pk.Program(), [lambda x: x]), "what pk.rewrite"),
        (lambda: pk.apply_rewrites([neg_by_mul], pk.Program()), "takes a Program"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(pk.PirError, match=message):
        call()


BITWISE = [
    twice_negated, subtraction, mul_by_neg, transpose_first,
    pk.rewrite(lambda x: x + x, bitwise=True)(lambda x: x * 2),
    pk.rewrite(lambda x: x / 2, bitwise=True)(lambda x: x * 0.5),
    pk.rewrite(lambda x, y: pk.where(x < y, x, x), bitwise=True)(lambda x, y: x + pk.full(y.shape, -0.0, x.dtype)),
    pk.rewrite(lambda x: x.astype("float64").astype("float32"))(lambda x: x if x.dtype == "float32" else None),
]  # fmt: skip

STEPS = [
    pk.add, pk.subtract, pk.multiply,
    lambda x, y: -x,
    lambda x, y: -x + y,
    lambda x, y: -1 * x,
    lambda x, y: x * -1.001,
    lambda x, y: x / 2,
    lambda x, y: 2 / x,
    lambda x, y: x.T,
    lambda x, y: pk.tanh(x),
    lambda x, y: x.max(0) if x.ndim else x,
    lambda x, y: x.max(-1, keepdims=True),
    lambda x, y: pk.broadcast_to(x, (x + y).shape),
    lambda x, y: pk.where(x < y, x, x),
    lambda x, y: pk.where(x < y, x, y),
    lambda x, y: x.astype("float64").astype("float32"),
    lambda x, y: x.astype("float16").astype("float32"),
    lambda x, y: pk.cond(x.max() > 0, lambda: y + -x, lambda: -(x + y)),
    lambda x, y: pk.scan(lambda carry, _: (-carry + -x, None), x, np.zeros(2))[0],
]  # fmt: skip


@settings(max_examples=120, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 4)), min_size=4, max_size=14),
    st.permutations(BITWISE),
    st.sampled_from([3, "n"]),
)
def test_random_programs_keep_every_bit_and_reach_a_fixed_point(steps, rewrites, size):
    def function(x):
        tensors = [x] * 4
        for step, first, second in steps:
            tensors.append(step(tensors[-first], tensors[-second]))
        return tensors[::-3]

    special = floats([np.nan, np.inf, 0.3], [0.0, -0.0, 1], [-3, 1e-42, 3e38])
    prog, feed = program_of(function, special, shapes=[[size, size]])
    before = pk.interpret(prog, feed)
    pk.apply_rewrites(prog, rewrites)
    pk.verify(prog)
    for name, found in pk.interpret(prog, feed).items():
        assert_same(found, before[name])
    assert not pk.apply_rewrites(prog, rewrites).applied
