"""op_check passes right rules, and says what is wrong with wrong ones."""

import ml_dtypes
import numpy as np
import pytest

import pirkit as pk
from pir.ops import random_uniform
from pirkit.check.rule_check import stages

pytestmark = pytest.mark.usefixtures("scratch_rules")
rng = np.random.default_rng(0)
X = rng.standard_normal((3, 4)).astype("float32")


def check(rule, reference, *arrays, vjp=None, **options):
    pk.op_check(pk.register_composite("subject", reference=reference, vjp=vjp)(rule), *(arrays or [X]), **options)


@pytest.fixture
def interpreted(monkeypatch):
    """Spares the kernels where a test is about another stage."""
    monkeypatch.setattr(stages, "compile", lambda prog: lambda feed: pk.interpret(prog, feed))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_right_rule_passes():
    def rule(x, scale, *, bias):
        return pk.softmax(x) * scale + bias, x.argmax(-1)

    check(rule, lambda x, scale, bias: (softmax(x) * scale + bias, x.argmax(-1)), X, 2.0, attributes={"bias": X[0]})


@pytest.mark.usefixtures("interpreted")
class TestValues:
    @pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64"])
    def test_tolerances_follow_the_dtype(self, dtype):
        pk.op_check("softmax", X.astype(dtype), reference=softmax)
        with pytest.raises(AssertionError, match="values"):
            pk.op_check("softmax", X.astype(dtype), reference=lambda x: softmax(x * 1.2))

    @pytest.mark.parametrize("x", [np.float32(2), np.zeros((2, 0)), np.array([0, np.inf, np.nan, -1]), np.arange(3)])
    def test_edge_inputs_pass(self, x):
        check(lambda x: pk.relu(x), lambda x: np.maximum(x, 0), x)

    def test_a_rule_may_need_one_static_size(self):
        check(lambda x: sum(x[:, i] for i in range(x.shape[1])), lambda x: x.sum(1))

    def test_a_result_may_have_a_size_from_data(self):
        check(lambda x: x[x > 0] ** 3, lambda x: x[x > 0] ** 3)

    def test_a_given_tolerance_is_used(self):
        check(lambda x: x + 1e-3, lambda x: x, atol=2e-3)

    @pytest.mark.parametrize(
        ("rule", "reference", "diagnosis"),
        [
            (lambda x: pk.softmax(x, 0), softmax, r"(?s)subject\(float32\[3, 4\]\).*12 of 12 elements.*worst at \["),
            (lambda x: x * 1.001, lambda x: x, "values of result 0 differ"),
            (lambda x: x.sum(0, keepdim=True), lambda x: x.sum(0), r"shape \(1, 4\), but the reference's has \(4,\)"),
            (lambda x: x.astype("float64"), lambda x: x, "dtype float64, but the reference's has float32"),
            (lambda x: x.astype("float16"), lambda x: x, "dtype float16"),
            (lambda x: x, lambda x: (x, x), "1 results, but the reference has 2"),
            (lambda x: pk.sqrt(abs(x)), np.sqrt, "expected nan"),
            (lambda x: x.no_such_method(), np.abs, "rule 'subject' raised AttributeError"),
            (lambda x: x, lambda: 0, "the reference raised TypeError"),
            (lambda x: x, None, "no reference"),
            (lambda x: x.sum(1) / 4, lambda x: x.mean(1), "at other sizes than the sample's"),
            (lambda x: x if x.shape[0] == 3 else -x, lambda x: x, r"symbolic shapes \[n3, n4\], on the interpreter"),
            (lambda x: x / int(x.size), lambda x: x / x.size, "symbolic shapes, which it takes on no axis"),
        ],
    )
    def test_a_wrong_rule_is_diagnosed(self, rule, reference, diagnosis):
        with pytest.raises(AssertionError, match=diagnosis):
            check(rule, reference)

    def test_a_plain_function_is_no_rule(self):
        with pytest.raises(AssertionError, match="register it with @register_composite"):
            pk.op_check(lambda x: x, X, reference=lambda x: x)


def test_a_wrong_kernel_is_diagnosed(monkeypatch):
    monkeypatch.setattr(stages, "compile", lambda prog: lambda feed: {"y0": feed["x0"]})
    with pytest.raises(AssertionError, match="static shapes, compiled"):
        check(lambda x: -x, np.negative)


@pytest.mark.usefixtures("interpreted")
class TestDerivatives:
    def test_a_right_vjp_passes(self):
        check(lambda x: pk.exp(x), np.exp, vjp=lambda g, y, x: g * y)

    @pytest.mark.parametrize(
        ("vjp", "order"),
        [
            (lambda g, y, x: g * y * 1.001, "first"),
            (lambda g, y, x: y, "first"),
            (lambda g, y, x: g[::-1] * y, "first"),
            (lambda g, y, x: None, "first"),
            (lambda g, y, x: g * y * np.nan, "first"),
            (lambda g, y, x: g * pk.stop_gradient(y), "second"),
        ],
    )
    def test_a_wrong_vjp_is_caught(self, vjp, order):
        with pytest.raises(AssertionError, match=f"{order} derivative with respect to x0 is wrong"):
            check(lambda x: pk.exp(x), np.exp, vjp=vjp)

    def test_the_input_is_named(self):
        with pytest.raises(AssertionError, match="with respect to x1"):
            check(lambda x, y: x * y, np.multiply, X, X + 1, vjp=lambda g, out, x, y: (g * y, g * y))

    @pytest.mark.parametrize(
        ("rule", "reference", "x"),
        [(lambda x: abs(x), np.abs, [0.0, 1, -1]), (lambda x: pk.sqrt(x), np.sqrt, [0.0, 0, 0, 0, 0, 0, 1, 4])],
    )
    def test_a_kink_or_an_edge_in_the_sample_hides_nothing(self, rule, reference, x):
        check(rule, reference, np.array(x))
        wrong = pk.register_composite("wrong", reference=reference, vjp=lambda g, y, x: g)(rule)
        with pytest.raises(AssertionError, match="first derivative"):
            pk.op_check(wrong, np.array(x))

    def test_derivatives_that_cannot_be_checked_are_reported(self):
        with pytest.warns(UserWarning, match="went unchecked"):
            check(lambda x: x.astype("float16"), lambda x: x.astype("float16"))

    def test_a_stop_gradient_that_bends_the_gradient_is_caught(self):
        with pytest.raises(AssertionError, match="first derivative"):
            check(lambda x: x * pk.stop_gradient(x), np.square)


def dropped(x):
    return np.where(rng.random(x.shape) >= 0.3, x / 0.7, 0)


@pytest.mark.usefixtures("interpreted")
class TestRandomOps:
    @pytest.mark.parametrize("reference", [dropped, lambda x: x], ids=["draws", "mean"])
    def test_a_right_dropout_passes(self, reference):
        check(lambda x: pk.dropout(x, 0.3), reference)

    def test_a_seeded_op_is_checked_by_its_one_draw(self):
        x = rng.standard_normal((30, 40))
        pk.op_check(pk.dropout, x, attributes={"p": 0.3, "seed": 1}, reference=lambda x, **_: dropped(x))
        with pytest.raises(AssertionError, match="that its mask keeps"):
            check(lambda x: pk.where(random_uniform(x.shape, seed=1) > 0.5, x / 0.7, 0), dropped, x)

    @pytest.mark.parametrize(
        ("rule", "reference", "diagnosis"),
        [
            (lambda x: pk.dropout(x, 0.3, mode="downscale_in_infer"), dropped, "what result 0 keeps differ"),
            (lambda x: pk.dropout(x, 0.3, mode="downscale_in_infer"), lambda x: x, "its mean over 400 runs is off"),
            (lambda x: pk.where(random_uniform(x.shape) < 0.3, x / 0.7, 0), dropped, "that its mask keeps"),
            (lambda x: pk.dropout(x, 0.3, axis=0), dropped, "vary together"),
            (lambda x: x / 0.7, dropped, "values of result 0 differ"),
            (lambda x: x + random_uniform(x.shape) ** 2, lambda x: x + rng.random(x.shape), "mean rank"),
            (lambda x: x + random_uniform(x.shape) - 0.5, lambda x: rng.normal(x), "spread of the ranks"),
        ],
    )
    def test_a_wrong_random_rule_is_diagnosed(self, rule, reference, diagnosis):
        with pytest.raises(AssertionError, match=diagnosis):
            check(rule, reference)


def test_a_built_in_size_is_caught_on_a_square_sample(interpreted):
    with pytest.raises(AssertionError, match="at other sizes"):
        check(lambda x: x.sum(-1) / 3, lambda x: x.mean(-1), X[:, :3])


def test_an_error_in_small_results_is_caught(interpreted):
    with pytest.raises(AssertionError, match="in float64"):
        check(lambda x: x * 2e-6, lambda x: x * 1e-6)


def test_results_that_are_small_by_cancellation_pass(interpreted):
    check(lambda x: (x - x.mean()).sum(), lambda x: (x - x.mean()).sum())


@pytest.mark.parametrize("options", [{"attributes": [1]}, {"rtol": "tight"}, {"atol": -1}, {"reference": X}])
def test_bad_options_are_named(options):
    with pytest.raises(pk.PirError, match=f"op_check: {next(iter(options))} must"):
        pk.op_check(pk.relu, X, **options)


def test_op_check_takes_a_rule_that_belongs_to_no_module(interpreted):
    namespace = {}
    exec("def cubed_by_exec(x): return x * x * x", namespace)
    cubed = pk.register_composite(reference=lambda x: x**3, vjp=lambda g, y, x: g * x)(namespace["cubed_by_exec"])
    with pytest.raises(AssertionError, match="gradient"):
        pk.op_check(cubed, np.array([0.5, 2.0]))
