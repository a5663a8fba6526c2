"""The narrow dtypes are storage: they are moved and cast, and nothing else. ml_dtypes is the oracle."""

import ml_dtypes
import numpy as np
import pytest

import pirkit as pk
from pir import dtypes
from tests.ir.programs import program_of
from tests.rules.sample_table import samples_by_family

NARROW = sorted(dtypes.NARROW, key=str)


def every_code(dtype):
    return np.arange(1 << dtypes.bits(dtype)).astype(np.uint8).view(dtype)


def hard_numbers(dtype):
    """Its own, the ties between them, the neighbours of both, and what is out of range."""
    own = np.unique(every_code(dtype).astype(np.float64))
    marks = np.concatenate([own, (own[1:] + own[:-1]) / 2, own * 1.07, [0, -0.0, 1e-45, 300, 3e38, np.inf, np.nan]])
    marks = np.concatenate([marks, -marks]).astype(np.float32)
    return np.concatenate([marks, np.nextafter(marks, np.float32(0)), np.nextafter(marks, np.float32(np.inf))])


def assert_same_numbers(found, expected):
    assert found.dtype == expected.dtype
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_casts_and_moves(run, dtype):
    with np.errstate(all="ignore"):
        codes, reals, whole = every_code(dtype), hard_numbers(dtype), np.arange(-20, 300)
        inside = reals
        if dtype in dtypes.NARROW_INTEGERS:
            inside = np.clip(np.nan_to_num(reals), ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
        expected = [codes.astype(np.float32), inside.astype(dtype), whole.astype(np.float32).astype(dtype)]
    expected.append(np.concatenate([codes[::-1], codes[1:2]]))

    def function(codes, reals, whole):
        joined = pk.concatenate([codes[::-1], pk.constant(expected[-1][-1:])])
        return codes.astype("float32"), reals.astype(dtype), whole.astype(dtype), joined

    prog, feed = program_of(function, codes, reals, whole)
    for found, wanted in zip(run(pk.parse(str(prog)), feed).values(), expected, strict=True):
        assert_same_numbers(found, wanted)


@pytest.mark.parametrize("dtype", ["int4", "float8_e5m2"])
@pytest.mark.parametrize(
    "function",
    [lambda x: x + x, lambda x: x * 2.5, lambda x: x * x.astype("float32"), lambda x: x < x, lambda x: x @ x, pk.exp]
    + [pk.sum, pk.floor, pk.ceil, pk.isinf, pk.nan_to_num, pk.argsort, pk.mean, pk.relu],
)
def test_arithmetic_is_an_error(function, dtype):
    with pytest.raises(pk.PirError, match=f"{dtype} is only for storage.*astype"):
        program_of(function, np.ones(3, dtype))


def test_no_rule_takes_a_narrow_float_for_an_integer():
    """One that accepts them gives what it gives for the same numbers in float32."""

    def outcome(case, dtype):
        def operand(x):
            if isinstance(x, np.ndarray) and x.dtype in dtypes.FLOATS:
                return pk.constant(x.astype("float8_e5m2").astype(dtype))
            return type(x)(map(operand, x)) if isinstance(x, list | tuple) else x

        with pk.Program() as prog:
            result = case.op(*map(operand, case.arguments), **case.attributes)
            prog.output("y", result[0] if isinstance(result, list | tuple) else result)
        if any(x.dtype in dtypes.NARROW for op in prog.entry for x in op.operands) == (dtype != "float32"):
            return pk.interpret(prog, {})["y"]
        return None

    compared = 0
    for case in (case for cases in samples_by_family().values() for case in cases):
        try:
            found = outcome(case, "float8_e5m2")
        except pk.PirError:
            continue
        if found is not None:
            wanted = outcome(case, "float32").astype(found.dtype).astype(np.float64)
            np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=1e-2, err_msg=case.name)
            compared += 1
    assert compared > 50


def test_a_feed_of_any_dtype_serves_if_it_has_the_numbers(run):
    prog, feed = program_of(lambda x: x.astype("int32"), np.zeros(2, "int4"))
    (name,) = feed
    assert [y.tolist() for y in run(prog, {name: np.int8([-8, 7])}).values()] == [[-8, 7]]
    for data in ([8, 0], np.float32([0.5, 1])):
        with pytest.raises(pk.PirError, match="int4, which cannot hold"):
            run(prog, {name: data})
    with pk.Program(), pytest.raises(pk.PirError, match="uint4, which cannot hold"):
        pk.constant(16, "uint4")
