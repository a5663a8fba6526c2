"""What a pattern matches, and what it must not."""

import math

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import program_of
from tests.rewrites.running import assert_becomes, matches, normal, rewritten

X, SQUARE, ROW = normal(3, 4), normal(4, 4), normal(4)


@pk.rewrite(lambda x, y: pk.exp(x) * pk.exp(y))
def one_exp(x, y):
    return pk.exp(x + y)


def test_a_match_looks_through_a_broadcast_and_leaves_what_has_other_users():
    assert_becomes(
        """program seed=0 sites=0 {
          input "x" %0: float32[n, 4]
          input "y" %1: float32[4]
          %2 = exp(%0) : float32[n, 4]
          %3 = exp(%1) : float32[4]
          %4 = broadcast(%3) {shape=[dim(n), 4]} : float32[n, 4]
          %5 = mul(%2, %4) : float32[n, 4] at "model.py:7"
          output "product" %5
          output "factor" %2
        }""",
        """program seed=0 sites=0 {
          input "x" %0: float32[n, 4]
          input "y" %1: float32[4]
          %2 = exp(%0) : float32[n, 4]
          %3 = broadcast(%1) {shape=[dim(n), 4]} : float32[n, 4] at "model.py:7"
          %4 = add(%0, %3) : float32[n, 4] at "model.py:7"
          %5 = exp(%4) : float32[n, 4] at "model.py:7"
          output "product" %5
          output "factor" %2
        }""",
        one_exp,
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4, 5), (5,)],
        [(2, 3, 4), (4, 5), (3, 1)],
        [(3, 4), (2, 4, 5), ()],
        [(4,), (4, 5), (5,)],
        [(3, 4), (4,), (3,)],
        [(3, 4), (4, 1), (2, 3, 5)],
    ],
)
def test_a_pattern_holds_for_every_rank_and_dtype(shapes, dtype):
    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    found = matches(lambda x, w, b: pk.gelu(x @ w + b), lambda x, w, b: pk.gelu(b + x @ w), *arrays)
    assert found == [tuple(dtype + str(list(shape)) for shape in shapes)]


IDS, IMAGE = np.array([[1, 0], [3, 3]]), normal(2, 4, 5, 5)


@pytest.mark.parametrize(
    ("pattern", "arrays"),
    [
        (lambda x: x * pk.sigmoid(x), [X]),
        (lambda x: x / pk.sqrt((x**2).mean(-1, keepdims=True) + 1e-6), [X]),
        (lambda x: x**2, [X.astype("float16")]),
        (lambda x: x / math.sqrt(x.shape[-1]), [X]),
        (lambda x: x.sum(0, keepdims=True), [X]),
        (lambda x: x.reshape(2, 6).T, [X]),
        (lambda x: x[:, 1:3] + x[:, :2], [X]),
        (lambda x: x.astype("float64").astype("float32"), [X]),
        (lambda x: x + np.arange(4, dtype="float32"), [X]),
        (lambda x: x * np.arange(4.0), [X.astype("float64")]),
        (lambda x: pk.topk(x, 2)[1], [X]),
        (lambda x: pk.split(x, 2, -1)[0] * 3, [X]),
        (lambda x, y: (x << 1) | y, [IDS, IDS[0]]),
        (lambda x, y: x + y, [X > 0, X < 1]),
        (lambda c, x, y: pk.where(c, x, y), [X > 0, X, ROW]),
        (lambda table, i: pk.take(table, i, 0) * 2, [SQUARE, IDS]),
        (lambda i, table, w: pk.layer_norm(pk.embedding(i, table), w.shape, w), [IDS, SQUARE, ROW]),
        (lambda x, w: x.transpose(0, 2, 1) @ w.transpose(1, 0), [normal(2, 4, 3), SQUARE]),
        (lambda q, k, v: pk.softmax(q @ k.swapaxes(-1, -2) * 0.5) @ v, [normal(2, 3, 4)] * 3),
        (
            lambda x, w, b, mean, var: pk.relu(pk.batch_norm(pk.conv2d(x, w, b, padding=1), mean, var)),
            [IMAGE, normal(4, 4, 3, 3), ROW, ROW, abs(ROW)],
        ),
    ],
)
def test_a_pattern_finds_its_own_call(pattern, arrays):
    assert matches(pattern, pattern, *arrays) == [tuple(f"{x.dtype}{list(x.shape)}" for x in arrays)]


@pytest.mark.parametrize(
    ("pattern", "near_miss"),
    [
        (lambda x: x * 2, lambda x: x * 2.000001),
        (lambda x: x + 0.0, lambda x: x + -0.0),
        (lambda x: x * 2, lambda x: x * np.float32([2, 2, 2, 3])),
        (lambda x: x * np.float32([1, 2, 3, 4]), lambda x: x * np.float32([[1], [2], [3], [4]])),
        (lambda x: x * 0.1, lambda x: x.astype("float64") * pk.constant(0.1, "float32")),
        (lambda x: x * 2, lambda x: x * x.max()),
        (lambda x: x * x, lambda x: x * x.T),
        (lambda x: 1 - x, lambda x: x - 1),
        (lambda x: pk.exp(x) @ x, lambda x: x @ pk.exp(x)),
        (lambda x: x.sum(-1), lambda x: x.sum(0)),
        (lambda x: x - x.max(1, keepdims=True), lambda x: x - x.max(1)),
        (lambda x: pk.softmax(x), lambda x: pk.softmax(x, 0)),
        (lambda x: pk.relu(pk.gelu(x)), lambda x: pk.relu(pk.gelu(x, approximate=True))),
        (lambda x: pk.layer_norm(x, 4), lambda x: pk.layer_norm(x, 4, epsilon=1e-6)),
        (lambda x: pk.exp(-x), lambda x: pk.exp((-x).astype("float16").astype("float32"))),
        (lambda x: pk.exp(-x), lambda x: pk.exp((-x).reshape(2, 8))),
        (lambda x: pk.exp(-x), lambda x: pk.exp(pk.stop_gradient(-x))),
        (lambda x: x.astype("int32") + 1, lambda x: x.astype("int8") + 1),
        (lambda x: pk.topk(x, 2)[0], lambda x: pk.topk(x, 2)[1]),
        (lambda x: x / x.shape[0], lambda x: x / 3),
        (lambda x: pk.exp(x).T, lambda x: pk.exp(x[0])),
        (lambda x: pk.exp(x.reshape(-1)), lambda x: pk.exp(x.sum(0))),
        (lambda x: pk.exp(-x), lambda x: pk.scan(lambda c, _, y=-x: (c + pk.exp(y), None), x, x)[0]),
    ],
)
def test_a_near_miss_is_no_match(pattern, near_miss):
    assert not matches(pattern, near_miss, SQUARE)


@pytest.mark.parametrize(
    ("pattern", "spelling"),
    [
        (lambda x: x * 2, lambda x: np.full((4, 4), 2, "float32") * x),
        (lambda x: x / pk.sqrt(4.0), lambda x: x / 2),
        (lambda x: x / 2, lambda x: x / pk.sqrt(4.0)),
        (lambda x: pk.relu(pk.softmax(x)), lambda x: pk.relu(pk.softmax(x, 1))),
        (lambda x: x - x.max(0, keepdims=True), lambda x: x - x.max(0)),
        (lambda x: pk.maximum(x * pk.exp(x), x + 1), lambda x: pk.maximum(1 + x, pk.exp(x) * x)),
        (lambda x: pk.exp(-x), lambda x: pk.cond(x[0, 0] < 9, lambda y=-x: pk.exp(y), lambda: x)),
    ],
)
def test_another_spelling_of_the_same_is_a_match(pattern, spelling):
    assert matches(pattern, spelling, SQUARE) == [("float32[4, 4]",)]


def test_a_symbolic_size_matches_only_itself():
    pattern = lambda x: x.sum(-1) / x.shape[-1]  # noqa: E731
    assert matches(pattern, pattern, SQUARE, shapes=[["m", "n"]])
    assert not matches(pattern, lambda x: x.sum(-1) / x.shape[0], SQUARE, shapes=[["m", "n"]])


def test_a_composite_of_the_same_name_with_another_body_is_no_match(scratch_rules):
    scaled = pk.register_composite("scaled")(lambda x: x * 2)
    unscale = pk.rewrite(lambda x: scaled(x) / 2)(lambda x: x)
    prog, feed = program_of(lambda x: scaled(x) / 2, X)
    assert rewritten(pk.parse(str(prog)), feed, unscale).applied
    pk.register_composite("scaled", override=True)(lambda x: x * 3)
    assert not rewritten(prog, feed, unscale).applied


def test_the_other_order_is_offered_when_one_is_declined():
    @pk.rewrite(lambda x, y: x * y)
    def by_division(x, y):
        return x / (1 / y) if y.ndim == 0 else None

    prog, feed = program_of(lambda x: (x.max() * x, x * x), X)
    assert rewritten(prog, feed, by_division).applied == {"by_division": 1}


def test_attributes_are_solved_for():
    def norm(x, axis=-1, epsilon=1e-5, keepdims=True):
        return x * pk.rsqrt((x * x).mean(axis, keepdims=keepdims) + epsilon)

    assert matches(norm, lambda x: norm(x, 1, 0.25), normal(2, 3, 4)) == [("float32[2, 3, 4]", 1, 0.25, True)]
    assert not matches(lambda x, k=1.0: (x + k) * k, lambda x: (x + 2) * 3, X)
    assert matches(lambda x, shape=(-1,): pk.exp(x).reshape(shape), lambda x: pk.exp(x).reshape(6, 2), X)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda x: x, "must hold an op"),
        (lambda x, y: -x, "does not on y"),
        (lambda x: (x + 1, x - 1), "one Tensor"),
        (lambda x: x.misspelt(), "AttributeError"),
        (lambda x: pk.cond(x.sum() > 0, lambda: x, lambda: -x), "control flow"),
        (lambda x: pk.dropout(x), "random"),
        (lambda *xs: xs[0] + xs[1], "tensors by position"),
        (lambda: pk.ones([2]), "at least one tensor"),
    ],
)
def test_a_pattern_that_could_never_match_is_an_error(pattern, message):
    with pytest.raises(pk.PirError, match=message):
        matches(pattern, pk.exp, X)
