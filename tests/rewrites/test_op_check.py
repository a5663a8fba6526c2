"""op_check holds a rewrite to its class."""

import numpy as np
import pytest

import pirkit as pk
from tests.rewrites.running import normal

X, ROW = normal(3, 4), normal(4)


def made(pattern, function, **declared):
    return pk.rewrite(pattern, **declared)(function)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("rewrite", "arrays", "attributes"),
    [
        (made("neg", lambda x: x * -1, bitwise=True), [X], None),
        (made("sub", lambda x, y: x + -y, bitwise=True), [X, ROW], None),
        (made(lambda x, y: x + y, lambda x, y: y + x, bitwise=True), [X, X[0, 0]], None),
        (made("reduce_min", lambda x, axes: -(-x).max(axes)), [X], {"axes": [1]}),
        (made("softmax", lambda x, axis, dtype: pk.softmax(x.T, 1 - axis).T), [X], {"axis": 0}),
        (made(lambda x, y: x / y, lambda x, y: x * (1 / y)), [X, ROW], None),
        (made(lambda x: pk.log(1 + pk.exp(x)), pk.softplus), [X], None),
        (made("sin", lambda x: x, error_bound=2e-4), [X.clip(-0.1, 0.1)], None),
    ],
)
def test_a_true_rewrite_passes(rewrite, arrays, attributes, dtype):
    pk.op_check(rewrite, *(np.asarray(array, dtype) for array in arrays), attributes=attributes)


@pytest.mark.parametrize(
    ("rewrite", "array", "message"),
    [
        (made(lambda x: x / 3, lambda x: x * (1 / 3), bitwise=True), X, "differs in its bits"),
        (made("neg", lambda x: 0 - x, bitwise=True), X, r"x0 = 0:\n.*it is 0.0, but was -0.0"),
        (made("erf", pk.tanh), X, "values of result 0 differ"),
        (made("abs", lambda x: x), np.arange(-2, 2), "values of result 0 differ"),
        (made(lambda x: x - x, pk.zeros_like), X, "x0 = nan"),
        (made("relu", lambda x: (x + abs(x)) / 2), X, "x0 = -inf"),
        (made("abs", lambda x: pk.sqrt(x * x)), X, "it is inf"),
        (made("sin", lambda x: x, error_bound=1e-6), X.clip(-0.03, 0.03), "atol=1.0"),
        (made("exp", lambda x: None), X, "does not apply"),
        (made("exp", lambda x: x.sum()), X, "must give"),
    ],
)
def test_a_broken_promise_fails(rewrite, array, message):
    with pytest.raises(AssertionError, match=message):
        pk.op_check(rewrite, array)


def test_a_rewrite_takes_no_reference():
    with pytest.raises(ValueError, match="no reference"):
        pk.op_check(made("neg", lambda x: x * -1), X, reference=np.negative)
