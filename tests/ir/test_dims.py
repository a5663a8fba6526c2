import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pirkit as pk
from pir import dims
from pir.text.literals import LiteralReader
from pir.text.tokens import Tokens

n, m = dims.symbol("n"), dims.symbol("m")

_BINARY = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "max": (dims.dim_max, max),
    "min": (dims.dim_min, min),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
}
_divisors = st.sampled_from([2, 3, 4, -2, ("+", "m", 1), ("+", ("*", "n", 2), 2)])
formulas = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 6),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "max", "min"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, _divisors)
    ),
    max_leaves=7,
)


def value_of(formula, sizes=None):
    """As a dim, or with `sizes` by Python's own arithmetic."""
    if isinstance(formula, tuple):
        sign, left, right = formula
        return _BINARY[sign][sizes is not None](value_of(left, sizes), value_of(right, sizes))
    if isinstance(formula, str):
        return dims.symbol(formula) if sizes is None else sizes[formula]
    return formula


@settings(max_examples=400)
@given(formulas)
def test_a_dim_means_its_formula_and_proofs_are_sound(formula):
    dim = value_of(formula)
    for a, b in [(0, 0), (0, 3), (1, 0), (1, 1), (2, 5), (7, 2), (12, 11)]:
        expected = value_of(formula, {"n": a, "m": b})
        sizes = {n: a, m: b}
        assert dims.evaluate(dim, sizes) == dims.evaluator(sizes)(dim) == dims.substitute(dim, sizes) == expected
        assert expected >= 0 or not dims.is_nonnegative(dim)
        assert expected <= 0 or not dims.is_nonnegative(-dim)


@settings(max_examples=150)
@given(formulas)
def test_a_dim_reads_back_as_itself(formula):
    dim = value_of(formula)
    assert LiteralReader(Tokens(str(dim)), {}).dim() == dim
    assert pickle.loads(pickle.dumps(dim)) == dim


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((n + 1) * (n - 1), n**2 - 1),
        (6 * n * m // (2 * n), 3 * m),
        ((4 * n + 3) // 4, n),
        (n // 2 // 3, n // 6),
        ((((n + 1) // 2 + 1) // 2 + 1) // 2, (n + 7) // 8),
        (n // 3 * 3 + n % 3, n),
        (dims.dim_max(n, m), dims.dim_max(m, n)),
        (dims.dim_min(n, m) + dims.dim_max(n, m), n + m),
        (dims.dim_min(n, n + 2), n),
        (n - n, 0),
    ],
    ids=str,
)
def test_spellings_of_one_size_are_equal(left, right):
    assert left == right


def test_a_comparison_is_decided_or_refused():
    assert n + 1 > 0
    assert n % 4 < 4
    assert n != m
    for ask, size in [(lambda size: size > 3, n), (int, n), (bool, n), (range, n), (float, n**-0.5), (bool, n / 2)]:
        with pytest.raises(pk.PirError, match="known only when the program runs"):
            ask(size)


@pytest.mark.parametrize("other", ["m", 2.5, n / 2], ids=["name", "float", "formula"])
def test_the_extremes_of_sizes_take_only_sizes(other):
    with pytest.raises(pk.PirError, match="take ints and symbolic sizes"):
        pk.dim_max(n, other)


def test_an_unbound_symbol_is_named():
    with pytest.raises(pk.PirError, match="the size m is unknown"):
        dims.evaluate(n + m // 2, {n: 1})
