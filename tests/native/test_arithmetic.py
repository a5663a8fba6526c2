"""Operators, casts and reductions give NumPy's answers, bit for bit."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(dtype) for dtype in (np.float16, bfloat16, np.float32, np.float64)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def name(dtype):
    return "bool_" if dtype == np.bool_ else dtype.name


def edges(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max - 1, info.max, info.min, info.min + 1]
        return np.array(small + ([-1, -2, -7] if info.min else [info.max // 2 + 1]), dtype)
    info = finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 127.5, 128, 255.5, 256, info.max]
    sizes += [2.0**15, 2.0**16, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf, np.nan]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)


def pairs(dtype):
    return (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))


def by_numpy(expressions, a, b):
    return {text: eval(text, {**vars(np), "a": a, "b": b}) for text in expressions}


COMPARISONS = ["a == b", "a != b", "a < b", "a <= b", "a > b", "a >= b"]
BITWISE = ["a & b", "a | b", "a ^ b", "~a", "maximum(a, b)", "minimum(a, b)", "absolute(a)", "a + b", "a * b"]


def test_bool_operators(check):
    a, b = pairs(np.dtype(bool))
    check(by_numpy(COMPARISONS + BITWISE, a, b) | {"select(a, b, ~b)": np.where(a, b, ~b)}, a, b)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operators(check, dtype):
    a, b = pairs(dtype)
    expected = by_numpy([*COMPARISONS, *BITWISE, "a - b", "-a", "a // b", "a % b", "a << b", "a >> b"], a, b)
    powers = [
        pow(x, abs(y), 1 << 64) if y >= 0 or abs(x) == 1 else 0 for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    expected |= {"power(a, b)": np.array(powers, np.uint64).astype(dtype), "fma(a, b, a)": a * b + a, "floor(a)": a}
    check(expected, a, b, lanes=1 if dtype.itemsize == 2 else 4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operators(check, dtype):
    a, b = pairs(dtype)
    wide = np.float64 if dtype == np.float64 else np.float32
    arithmetic = ["a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "-a", "fmod(a, b)"]
    arithmetic += [f"{function}(a)" for function in ("absolute", "sqrt", "floor", "ceil", "rint")]
    x, y = a.astype(wide), b.astype(wide)
    expected = {text: result.astype(dtype) for text, result in by_numpy(arithmetic, x, y).items()}
    expected |= by_numpy(COMPARISONS, x, y)
    expected["rsqrt(a)"] = (1 / np.sqrt(x)).astype(dtype)
    # NumPy's choice between 0 and -0 depends on the CPU.
    expected["maximum(a, b)"] = np.where(x == y, y, np.maximum(x, y)).astype(dtype)
    expected["minimum(a, b)"] = np.where(x == y, y, np.minimum(x, y)).astype(dtype)
    check(expected, a, b, lanes=4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_power_and_atan2(evaluate, dtype):
    a, b = pairs(np.dtype(dtype))
    results = evaluate({"power(a, b)": dtype, "atan2(a, b)": dtype}, a, b, lanes=2)
    info = np.finfo(dtype)
    for got, function in zip(results.values(), (np.power, np.arctan2), strict=True):
        want = function(a.astype(np.float64), b.astype(np.float64)).astype(dtype)
        np.testing.assert_allclose(got, want, rtol=2 * info.eps, atol=info.smallest_subnormal)


def test_a_product_and_a_sum_are_not_contracted(check):
    a = np.full(16, 1 + 2.0**-12, np.float32)
    check({"a * a - b": np.zeros_like(a)}, a, a * a)


def saturated(values, dtype):
    info = np.iinfo(dtype)
    return np.array([0 if math.isnan(x) else int(min(max(x, info.min), info.max)) for x in values.tolist()], dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(check, source):
    a = edges(source)
    exact = a.astype(np.float64) if source in FLOATS else a
    expected = {
        f"cast(a, {name(target)})": saturated(exact, target)
        if source in FLOATS and target in INTEGERS
        else exact.astype(target)
        for target in DTYPES
    }
    expected[f"bitcast(a, uint{8 * source.itemsize})"] = a.view(f"u{source.itemsize}")
    check(expected, a, lanes=4)


@pytest.mark.parametrize("half", FLOATS[:2], ids=str)
def test_every_half_and_every_tie_between_two(check, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    check({"cast(a, float32)": every.astype(np.float32)}, every)
    wide = every.astype(np.float64)
    ties = np.append((wide[1:] + wide[:-1]) / 2, 65520)
    for source in (np.float32, np.float64) if half == np.float16 else (np.float32,):
        near = np.concatenate([wide, ties]).astype(source)
        near = np.concatenate([near, np.nextafter(near, source(np.inf)), np.nextafter(near, source(-np.inf))])
        check({f"cast(a, {half})": near.astype(half)}, near)


def test_a_nan_with_only_low_bits_stays_nan(check):
    a = np.array([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF], np.uint32).view(np.float32)
    check({f"cast(a, {half})": np.full(3, np.nan, half) for half in FLOATS[:2]}, a)


def test_constants(check):
    literals = [("uint64", 2**64 - 1), ("uint64", 2**63), ("int64", -(2**63)), ("int8", -128), ("uint8", 255)]
    literals += [("bool_", 1), ("bool_", False), ("float32", 3)]
    literals += [(dtype.name, x) for dtype in FLOATS for x in (0.1, -0.0, math.inf, -math.inf, math.nan, 1e-7)]
    check({f"const({dtype}, {x})": np.full(1, x, dtype.rstrip("_")) for dtype, x in literals}, np.zeros(1), lanes=1)


def test_narrow_operands_splat(check):
    a = np.arange(64)
    expected = {"a + 3": a + 3, "3 - a": 3 - a, "select(i >= 0, a, 0)": a, "select(a > 9, 1, 2)": np.where(a > 9, 1, 2)}
    check(expected | {"lane_ids(64)": a, "(a > 9) & True": a > 9}, a, lanes=64)


@pytest.mark.parametrize("dtype", [np.dtype(d) for d in (bool, "int8", "uint64", "float16", "float32")], ids=str)
def test_reductions(check, dtype):
    rows = np.random.default_rng(0).choice([1, 2, 1, 1, 0] if dtype.kind != "f" else [1, 2, -1, 0.5], (64, 8))
    rows = rows.astype(dtype)
    if dtype.kind == "f":
        np.fill_diagonal(rows, np.nan)
    functions = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    expected = {f"reduce_{op}(a)": f.reduce(rows, 1, dtype).repeat(8) for op, f in functions.items()}
    check(expected, rows.ravel(), lanes=8)


@pytest.mark.parametrize("lanes", [1, 16])
def test_threefry_known_answers(check, lanes):
    # Random123's test vectors, each as (word 1, word 0).
    key = np.array([0, 2**64 - 1, 0x03707344_13198A2E], np.uint64)
    counter = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], np.uint64)
    answer = np.array([0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C], np.uint64)
    check({"threefry(a, b)": answer}, key, counter, lanes=lanes)
