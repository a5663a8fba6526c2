"""What helps the author of a rule: ops on arrays, the search for a NaN, and errors that give our spelling."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.special

import pirkit as pk
from pirkit.cli import main

pytestmark = pytest.mark.usefixtures("scratch_rules")

X = np.array([[1, 2, 4], [0, 0, 0]], "float32")


def program(function, x=X, gradient=False):
    with pk.Program() as prog:
        given = prog.input("x", x.shape, x.dtype)
        y = function(given)
        prog.output("y", pk.grad(y, [given])[0] if gradient else y)
    return prog


def checked(function, x=X, **options):
    return pk.interpret(program(function, x, **options), {"x": x}, check_finite=True)["y"]


def test_ops_and_rules_run_on_arrays():
    moments = pk.register_composite("both_moments")(lambda x, axis: {"mean": x.mean(axis), "var": pk.var(x, axis)})
    results = moments(X, axis=1)
    np.testing.assert_allclose([results["mean"], results["var"]], [X.mean(1), X.var(1, ddof=1)], rtol=1e-6)
    np.testing.assert_allclose(pk.softmax(X), scipy.special.softmax(X, -1), rtol=1e-6)
    assert type(pk.exp(X)) is np.ndarray and pk.exp(X).dtype == X.dtype
    assert pk.scan(lambda total, row: (total + row, None), np.zeros(3, "float32"), X)[0].tolist() == [1, 2, 4]
    assert not np.shares_memory(pk.reshape(X, [6]), X)
    with pytest.raises(IndexError):
        pk.take(X, np.array([7]))
    assert pickle.loads(pickle.dumps(pk.tanh)) is pk.tanh


def test_each_call_on_arrays_draws_anew():
    np.random.seed(0)
    first, second = (pk.dropout(np.ones(64, "float32")) for _ in range(2))
    np.random.seed(0)
    assert np.array_equal(pk.dropout(np.ones(64, "float32")), first) and not np.array_equal(first, second)


def test_print_in_a_rule_shows_the_type(capsys):
    @pk.register_composite
    def talkative(x):
        print(x, f"{x:.2f}")
        return x + 1

    for call in (talkative, pk.to_static(lambda x: talkative(x), full_graph=True)):
        assert np.array_equal(call(X), X + 1)
        assert capsys.readouterr().out.startswith("<Tensor float32[")


def test_the_first_nan_is_named_with_its_rule_and_line():
    share = pk.register_composite("share")(lambda x: x / x.sum(-1, keepdims=True))
    outer = pk.register_composite("outer_share")(lambda x: pk.log(share(x)))
    line = inspect.currentframe().f_lineno + 1
    prog = program(lambda x: outer(x))
    for transform in (pk.verify, pk.to_prim):
        transform(prog)
        with pytest.raises(FloatingPointError) as caught:
            pk.interpret(prog, {"x": X}, check_finite=True)
        assert str(caught.value) == (
            "div makes NaN from 0.0 and 0.0, in 3 of 6 elements, first at [1, 0]\n"
            f"  at test_debugging.py:{line}, in rule outer_share > share"
        )


def test_a_nan_in_a_gradient():
    length = pk.register_composite("length")(lambda x: pk.sqrt((x * x).sum(-1)))
    assert checked(length)[1] == 0
    with pytest.raises(FloatingPointError, match=r"(?s)makes inf.*in rule length > grad\(sqrt\)"):
        checked(length, gradient=True)
    wrong = pk.register_composite("wrong", vjp=lambda g, y, x: g / x)(lambda x: x)
    with pytest.raises(FloatingPointError, match=r"(?s)div makes inf from 1.0 and 0.0.*in rule wrong > vjp"):
        checked(wrong, gradient=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: pk.scan(lambda c, row: (c * 1e30, row), x[0], x)[0], "mul makes inf"),
        (lambda x: (x * 1e5).astype("float16"), "cast makes inf from 100000"),
        (lambda x: (x * 1e30) @ (x * 1e30).T, "matmul makes inf from finite values"),
        (lambda x: pk.softmax(pk.where(x > 0, x, -np.inf)) > 0, "sub makes NaN from -inf and -inf.*in rule softmax"),
        (lambda x: pk.solve(x[:, :2], x), "in rule solve"),
    ],
)
def test_other_ways_to_a_nan(function, message):
    with pytest.raises(FloatingPointError, match=f"(?s){message}"):
        checked(function)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: pk.softmax(pk.where(pk.arange(3) < 2, x, -np.inf)),
        lambda x: pk.xlogy(x, x + 1) + pk.sinc(x) + pk.softplus(x * 100) + x**2,
        lambda x: pk.norm(x, axis=-1),
    ],
)
def test_masks_and_what_a_built_in_discards_are_no_faults(function, gradient):
    assert np.isfinite(checked(function, gradient=gradient)).all()


def test_a_run_that_finds_a_nan_leaves_the_state():
    with pk.Program() as prog:
        w = prog.parameter("w", X)
        w[...] = pk.reciprocal(w)
    with pytest.raises(FloatingPointError, match="reciprocal"):
        pk.interpret(prog, {}, check_finite=True)
    assert np.array_equal(prog.state["w"], X)


def test_find_nan(tmp_path, capsys):
    pk.save(program(pk.log), tmp_path / "log.pir")

    def run(x):
        np.savez(tmp_path / "in.npz", x=x)
        status = main(["run", str(tmp_path / "log.pir"), "--input", str(tmp_path / "in.npz"), "--find-nan"])
        return status, capsys.readouterr().err

    status, text = run(X)
    assert status == 1 and "log makes -inf from 0.0" in text
    assert run(X + 1) == (0, "no op makes a NaN or an inf\n")
    assert "x holds one from the start" in run(X * np.nan)[1]


@pytest.mark.parametrize(
    ("habit", "kind", "ours"),
    [
        (lambda x: pk.softmax(x, dim=-1), TypeError, "write axis= for dim="),
        (lambda x: pk.concatenate([x, x], dim=0), TypeError, "write axis= for dim="),
        (lambda x: x.sum(dim=-1), TypeError, "write axis= for dim="),
        (lambda x: x.mean(dim=-1), TypeError, "write axis= for dim="),
        (lambda x: pk.zeros([2], device="cpu"), TypeError, "leave out device="),
        (lambda x: np.mean(x), TypeError, "write pk.NAME for np.NAME"),
        (lambda x: x.sum(-1, True), TypeError, "write keepdim=True"),
        (lambda x: x.exp(), AttributeError, r"write pk.exp\(x\)"),
        (lambda x: x.clamp_(0), AttributeError, r"write x = pk.clip\(x, ...\)"),
        (lambda x: x.float(), AttributeError, r'write x.astype\("float32"\)'),
        (lambda x: x[None].transpose(-1, -2), ValueError, "swapaxes"),
    ],
)
def test_a_habit_from_pytorch_gets_our_spelling(habit, kind, ours):
    with pytest.raises(kind, match=ours):
        program(habit)
    with pytest.raises(pk.PirError, match=ours):
        program(pk.register_composite("habit")(habit))


def test_more_habits():
    with pytest.raises(pk.PirError, match=r"x.shape\[axis\]"):
        program(pk.register_composite("habit")(lambda x: x / x.size(-1)))
    with pytest.raises(pk.PirError, match="write pk.NAME for np.NAME"):
        program(pk.register_composite("numpy_habit")(lambda x: np.tanh(x)))
    with pytest.raises(AttributeError, match="write pk.concatenate"):
        pk.cat  # noqa: B018
    from pir.habits import _FUNCTIONS

    assert set(_FUNCTIONS.values()) <= set(pk.__all__)


def test_signatures_are_kept():
    assert str(inspect.signature(pk.to_static(lambda x, k=2: x))) == "(x, k=2)"
    assert list(inspect.signature(pk.to_static(pk.Linear(2, 2))).parameters) == ["x"]
    from prim_rules import signatures

    for op, protocol in [(pk.conv2d, signatures.Conv), (pk.max_pool2d, signatures.MaxPool)]:
        assert list(inspect.signature(op).parameters) == list(inspect.signature(protocol.__call__).parameters)[1:]
