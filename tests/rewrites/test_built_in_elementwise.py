"""Each built-in rewrite of an elementwise op against NumPy in float64: on every float16 value, or a sample of pairs."""

import math

import ml_dtypes
import numpy as np
import pytest

import pirkit as pk
from pir import dtypes
from pir.primitive import PRIMITIVE_TABLE
from prim_rules.rewrites.catalogue import BUILT_IN
from tests.rewrites.built_in import rewritten
from tests.rewrites.elementwise import OPS, X, cases, each_rewritten, errors, interpreted, ways_of

DTYPES = ["float16", "bfloat16", "float32", "float64", "bool", "int8", "uint8", "int32", "uint32", "int64", "uint64"]
ROUNDINGS = 16
"""How many units in the last place a formula of a few steps may be off by. NumPy's functions take up to 4 each."""
ABSOLUTE = {"tanh", "logistic", "cos"}
"""Their formulas subtract from 1, so the last place is that of 1."""
UNDERFLOWING = {"softplus", "mish", "celu"}
"""A factor magnifies the rounding of a tiny result or of a large argument, as it does in their rules."""
NARROW_CAST = next(way for way in BUILT_IN["cast"] if "narrow" in way.name)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def allowed_ulps(way, dtype):
    """exp turns the rounding of a logarithm into a relative error, and a product of n factors has n roundings."""
    info = ml_dtypes.finfo(dtype)
    logarithm = -math.log(float(info.smallest_subnormal))
    if way.op_name == "pow" and way.name.startswith("products") and dtype not in dtypes.HALVES:
        return 2 * 64
    is_by_logarithm = way.name == "e ** x" or (way.op_name in ("pow", "sqrt", "rsqrt") and "log" in way.name)
    return 3 * logarithm if is_by_logarithm else ROUNDINGS


def is_right(way, found, truth):
    """For each element, whether it is what an exact rewrite must give."""
    error = errors(found, truth)
    if found.dtype not in dtypes.FLOATS:
        return error.ulps == 0
    is_absolute = way.op_name in ABSOLUTE | UNDERFLOWING
    ulps = error.scaled / float(ml_dtypes.finfo(found.dtype).eps) if is_absolute else error.ulps
    return ulps <= allowed_ulps(way, found.dtype)


def is_within_bound(way, found, truth, x, y=None, z=None):
    """The words of each approximation's bound, as a test of the elements at which it is not exact."""
    dtype = found.dtype if found.dtype in dtypes.FLOATS else dtypes.FLOAT32
    info, found = ml_dtypes.finfo(dtype), found.astype(float)
    distance, in_float32 = np.abs(found - truth), float(info.eps) / 2.0**-23

    def rounded(number):
        return number.astype(dtype).astype(float)

    def is_whole_quotient():
        return rounded(x / y) == np.floor(rounded(x / y))

    def is_near_mod():
        slack = float(info.eps) * (np.abs(x) + np.abs(y)) + float(info.smallest_subnormal)
        is_off_by_y = is_whole_quotient() & (distance <= np.abs(y) + slack)
        return (distance <= slack) | is_off_by_y | ~np.isfinite(rounded(np.floor(rounded(x / y)) * y))

    is_minus_zero = (x == 0) & np.signbit(x)
    return {
        "exact unless x is -inf": lambda: x == -np.inf,
        "exact unless x is -0.0": lambda: is_minus_zero,
        "exact unless x is -inf or -0.0": lambda: (x == -np.inf) | is_minus_zero,
        "exact unless a slope is inf or NaN": lambda: ~np.isfinite(y),
        "exact unless an operand is NaN": lambda: np.isnan(x) | np.isnan(y),
        "exact unless an operand is NaN, or both are one infinity": lambda: np.isnan(x - y),
        "exact unless the value that is not chosen is NaN": lambda: np.isnan(np.where(x, z, y)),
        "exact unless the value that is not chosen is inf or NaN": lambda: ~np.isfinite(np.where(x, z, y)),
        "two roundings in place of one, and inf or NaN where 1 / y overflows": lambda: np.isinf(rounded(1 / y)),
        "off by one where the quotient rounds to a whole number, and inf where x is": lambda: (
            ((distance <= 1) & is_whole_quotient()) | np.isinf(x)
        ),
        "off by y where the quotient rounds to a whole number, plus rounding; wrong if a step is inf": is_near_mod,
        "absolute error at most 4e-07 near 0 in float32": lambda: distance <= 4e-7 * in_float32,
        "absolute error at most 1.2e-07 near 0 in float32": lambda: distance <= 1.2e-7 * in_float32,
        "absolute error at most 6e-08 * (abs(x) + 4) in float32": lambda: distance <= 6e-8 * in_float32 * (abs(x) + 4),
        "absolute error at most 6e-08, plus rounding (4e-07 in float32)": lambda: (
            distance <= 6e-8 + 3.4e-7 * in_float32
        ),
    }[way.bound]()


def check(case, way, prog, operands, truth):
    found = interpreted(prog, operands)
    right = is_right(way, found, truth)
    if way.bound:
        right |= is_within_bound(way, found, truth, *case.wide_arguments(operands))
    first = right.argmin()
    assert right.all(), f"{case} by {way.name}, at {[x[first] for x in operands]}: {found[first]} for {truth[first]}"


def test_every_elementwise_primitive_with_a_formula_has_cases():
    elementwise = {name for name in BUILT_IN if name in PRIMITIVE_TABLE and PRIMITIVE_TABLE[name].scalar}
    assert {name for name in elementwise if ways_of(name)} - OPS.keys() == {"bitcast", "random_bits"}


@pytest.mark.parametrize("name", OPS)
def test_each_rewrite_takes_a_case_and_keeps_to_its_class(name):
    used = {NARROW_CAST}  # it has a test of its own
    for case in cases(name, DTYPES):
        operands = case.operands()
        truth = case.truth(operands)
        for way, prog in each_rewritten(case, operands):
            used.add(way)
            check(case, way, prog, operands, truth)
    assert [way.name for way in ways_of(name) if way not in used] == []


@pytest.mark.parametrize("narrow", sorted(dtypes.NARROW, key=str), ids=str)
def test_a_narrow_cast_in_two_steps(narrow):
    """From every value of the dtype; to an integer one, from every finite float16 value."""
    values = np.arange(2 ** (ml_dtypes.iinfo if narrow in dtypes.NARROW_INTEGERS else ml_dtypes.finfo)(narrow).bits)
    casts = [(values.astype(np.uint8).view(narrow), dtype) for dtype in ("float16", "float64")]
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    casts += [(halves[np.isfinite(halves)], narrow)] * (narrow in dtypes.NARROW_INTEGERS)
    for x, dtype in casts:
        with pk.Program() as prog:
            prog.output("y", prog.input("x", x.shape, x.dtype).astype(dtype))
        found, wanted = (pk.interpret(each, {"x": x})["y"] for each in (rewritten(prog, NARROW_CAST), prog))
        np.testing.assert_array_equal(found.astype(float), wanted.astype(float))


def check_float32(name, stride, chunk=2**20):
    """On every `stride`th bit pattern."""
    for case in (case for case in cases(name, ["float32"]) if case.arguments.count(X) == 1 == len(case.operands())):
        programs = list(each_rewritten(case, [np.zeros(chunk, np.float32)]))
        for start in range(0, 2**32, chunk * stride) if programs else ():
            operands = [(start + stride * np.arange(chunk)).astype(np.uint32).view(np.float32)]
            truth = case.truth(operands)
            for way, prog in programs:
                check(case, way, prog, operands, truth)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, arguments) in OPS.items() if (X, X) not in arguments])
def test_on_every_float32_value(name):
    check_float32(name, stride=1)


@pytest.mark.parametrize(("slope", "is_taken"), [(0.25, True), (np.inf, False)])
def test_prelu_needs_no_selection_if_its_weights_are_finite(slope, is_taken):
    with pk.Program() as prog:
        slopes = prog.parameter("slopes", np.float32([1, slope]))
        prog.output("y", pk.prelu(prog.input("x", [2, 3], "float32"), slopes.reshape([2, 1])))
    assert any(rewritten(prog, way) for way in ways_of("prelu") if not way.bound) == is_taken
