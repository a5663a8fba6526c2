"""The calling layer against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pirkit as pk
from tests.ir.programs import assert_same, computed, floats, program_of

rng = np.random.default_rng(0)
DTYPES = ["int8", "uint8", "int32", "int64", "float16", "float32", "float64"]
OPERATORS = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", OPERATORS)
@given(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3), *[st.sampled_from(DTYPES)] * 2)
def test_operators_broadcast_and_promote(name, shapes, left, right):
    values = np.random.default_rng(0)
    x, y = (np.asarray(values.integers(1, 9, s), d) for s, d in zip(shapes.input_shapes, (left, right), strict=True))
    function = getattr(operator, name)
    with np.errstate(over="ignore"):
        assert_same(computed(function, x, y), function(x, y))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "int8", "uint16"])
def test_a_python_scalar_never_widens(dtype):
    scalar = 2 if np.dtype(dtype).kind in "iu" else 2.0
    results = computed(lambda x: [x * scalar, scalar + x, x**scalar, pk.where(x > 1, x, scalar)], np.ones(2, dtype))
    assert [result.dtype for result in results] == [np.dtype(dtype)] * 4


def test_an_int_that_the_dtype_cannot_hold_compares_but_does_not_add():
    x = np.array([0, 255], np.uint8)
    assert_same(computed(lambda x: [x > -1, x == 511, operator.gt(256, x)], x), [x > -1, x == 511, x < 256])
    with pytest.raises(pk.PirError, match="256 does not fit in uint8"):
        computed(lambda x: x + 256, x)


@pytest.mark.parametrize("name", ["eq", "lt", "ge"])
def test_signed_and_unsigned_64_bit_integers_compare_exactly(name):
    x, y = np.array([[2**62 + 1], [2**64 - 1], [0]], np.uint64), np.array([2**62, 2**62 + 1, -1, 0])
    compare = getattr(operator, name)
    assert_same(computed(compare, x, y), compare(x, y))
    assert_same(computed(compare, y, x), compare(y, x))
    assert_same(computed(lambda y: compare(y, x), y), compare(y, x))
    assert_same(computed(lambda y: compare(y, x[0, 0]), y), compare(y, x[0, 0]))


@pytest.mark.parametrize(("dtype", "beyond"), [("int64", 2**63), ("int64", -(2**63) - 1), ("uint64", 2**64)])
def test_an_int_beyond_64_bits_compares_exactly(dtype, beyond):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    assert_same(computed(lambda x: [x < beyond, x == beyond], x), [x < beyond, x == beyond])


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_a_size_that_the_dtype_cannot_hold_compares_but_does_not_add(dtype):
    x = np.array([0, 1], dtype)
    assert computed(lambda x: x > x.shape[0] - 5, x, shapes=[["n"]]).tolist() == [True, True]
    assert computed(lambda x: x + (x.shape[0] - 1), x, shapes=[["n"]]).tolist() == [1, 2]
    with pytest.raises(pk.PirError, match=f"the size n - 5 must fit in {dtype}"):
        computed(lambda x: x + (x.shape[0] - 5), x, shapes=[["n"]])


def test_a_size_does_not_wrap_in_a_narrow_dtype(run):
    with pytest.raises(pk.PirError, match="the size n must fit in int8"):
        computed(lambda x: pk.minimum(x, x.shape[0]), np.ones(128, "int8"), shapes=[["n"]], run=run)


def test_a_list_of_ints_is_exact_or_refused():
    assert computed(lambda: pk.constant([2**63 + 1, 1], "uint64")).tolist() == [2**63 + 1, 1]
    for data, message in [([1, 300], "does not fit in uint8"), ([[1], [1, 2]], "must be an array of numbers")]:
        with pytest.raises(pk.PirError, match=message):
            program_of(lambda data=data: pk.constant(data, "uint8"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.prod(0, "float64"),
        lambda x: x.mean(0, np.float64),
        lambda x: pk.argsort(x, 0, "stable"),
        lambda x: pk.scan(lambda carry, y: (carry, y), 0, x, reverse="no"),
    ],
)
def test_an_argument_in_the_place_of_a_flag_is_refused(function):
    with pytest.raises(pk.PirError, match="must be True or False"):
        program_of(function, floats(1, 2))


def test_axes_may_be_an_array():
    assert computed(lambda x: pk.expand_dims(x, np.array([0, 1])), floats(1)).shape == (1, 1, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T,
        lambda x: x.reshape(-1, 4),
        lambda x: x.reshape((4, 6)),
        lambda x: x.transpose(1, 0, 2),
        lambda x: x.swapaxes(0, 2).ravel(),
        lambda x: x[:, :1].squeeze(1).flatten(),
        lambda x: x.astype("int16"),
        lambda x: x.sum(axis=(0, 2)),
        lambda x: x.sum(-1, keepdims=True),
        lambda x: x.mean(axis=0, keepdims=True),
        lambda x: x.max(1) - x.min(),
        lambda x: x.argmax(1) + x.argmin(),
        lambda x: (x > 0).any(0) ^ (x > -3).all(0),
        lambda x: x.clip(-1, 2).cumsum(1),
        lambda x: -abs(x) / 4,
        lambda x: np.arange(4.0) - x,
        lambda x: ~(x.astype("int32") << 2) >> 1 & 12 | 1,
    ],
)
def test_methods_are_numpys(function):
    x = rng.integers(-4, 5, (2, 3, 4)).astype(float)
    assert_same(computed(function, x), function(x))


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (4, 3, 2)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))], ids=str
)
def test_matmul(shapes):
    x, y = map(rng.standard_normal, shapes)
    np.testing.assert_allclose(computed(operator.matmul, x, y), x @ y, rtol=1e-12, strict=True)


def test_a_float_cast_to_an_integer_saturates():
    x = floats(np.nan, np.inf, -np.inf, 300, -1.9)
    assert computed(lambda x: x.astype("int8"), x).tolist() == [0, 127, -128, 127, -1]


def test_sizes_take_part_in_arithmetic(run):
    def function(x):
        return -x * -(x.shape[0] ** -0.5) + pk.arange(x.shape[0]).astype("float32") + x.shape[0] // 2

    got = computed(function, floats(2, 2, 2, 2), shapes=[["n"]], run=run)
    np.testing.assert_allclose(got, [3, 4, 5, 6], rtol=1e-6)


def test_symbols_that_must_agree_are_checked_at_each_run(run):
    prog, feed = program_of(operator.add, floats(1, 2), floats(3, 4), shapes=[["n"], ["m"]])
    assert run(prog, feed)["y0"].tolist() == [4, 6]
    with pytest.raises(ValueError, match="m = 3, n = 2"):
        run(prog, {**feed, "x1": floats(1, 2, 3)})


@pytest.mark.parametrize("relation", ["<", "indexes"])
def test_require_has_two_relations(relation):
    with pytest.raises(pk.PirError, match="must be '==' or '>='"):
        pk.require(1, relation, 2, "sizes")


def test_an_error_names_the_shapes_and_the_users_line():
    with pytest.raises(pk.PirError, match=r"(?s)\[2\] and \[3\] do not broadcast.*test_operators.py:\d+"):
        computed(lambda x, y: x + y, floats(1, 2), floats(1, 2, 3))


@pytest.mark.parametrize("ask", [bool, int, float, np.asarray])
def test_python_cannot_see_the_data(ask):
    with pytest.raises(pk.PirError, match="only when the program runs"):
        computed(ask, np.float32(1))


def test_a_list_keeps_its_precision_beside_float64():
    def function(x):
        return x * [0.1, 0.2], pk.linear(x, [[0.1, 0], [0, 0.2]]), x.astype("int64") * [0.1, 0.2]

    assert [result.tolist() for result in computed(function, np.ones(2))] == [[0.1, 0.2]] * 3


def test_a_rule_takes_lists_for_tensors():
    rows, halves = computed(lambda w: (pk.embedding([1], w), pk.softmax([0.0, 0.0])), np.eye(2, dtype="float32"))
    assert (rows.tolist(), halves.tolist()) == ([[0, 1]], [0.5, 0.5])


def test_the_bounds_of_arange_may_be_unsigned_tensors_but_not_real_ones():
    assert computed(lambda stop: pk.arange(1, stop, 3), np.uint8(9)).tolist() == [1, 4, 7]
    assert computed(lambda start: pk.arange(start, 2), np.uint8(9)).tolist() == []
    with pytest.raises(pk.PirError, match="must be a 0-d integer"):
        computed(lambda start: pk.arange(start, 3), np.float32(0.5))


def test_arange_is_exact_with_numpys_integers_and_needs_finite_bounds():
    assert computed(lambda: pk.arange(2**60 + 1, 2**60 + 4, np.uint64(2)) - 2**60).tolist() == [1, 3]
    with pytest.raises(pk.PirError, match="must be a finite number"):
        program_of(lambda: pk.arange(np.inf))
