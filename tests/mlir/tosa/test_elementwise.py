"""Elementwise ops at the values where TOSA's own are undefined, or differ from pirkit's."""

import itertools

import numpy as np
import pytest

import pirkit as pk
from pir.tensor import emit
from tests.mlir.tosa.reference import assert_as_interpreted, normal

_SIZES = [0, 1e-44, 1e-39, 1e-30, 1e-8, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 41, 255.5, 300, 7e4, 3e9, 1e30, 3e38, np.inf]
FLOATS = np.float32([*_SIZES, *np.negative(_SIZES), np.nan])
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32"]


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def integers(dtype):
    info = np.iinfo(dtype)
    ends = [info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max]
    return np.array([*ends, -100, -7, -2, -1, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 100]).astype(dtype)


def primitives(names, *operands):
    return {name: (lambda *xs, name=name: emit(name, *xs), *operands) for name in names.split()}


def test_functions_of_floats():
    cases = primitives("neg abs floor round exp expm1 log log1p sqrt rsqrt erf sin cos", FLOATS)
    cases |= primitives("add sub mul div atan2 maximum minimum eq ne lt le", *pairs(FLOATS))
    cases |= {op.op_name: (op, FLOATS) for op in (pk.ceil, pk.trunc, pk.sign, pk.relu, pk.relu6, pk.reciprocal)}
    cases |= {f"over {c}": (lambda x, c=c: x / c, FLOATS) for c in (3, 0.0, 1e-40, 3e38)}
    cases |= {f"clip {b}": (lambda x, b=b: pk.clip(x, *b), FLOATS) for b in ((3, 1), (None, 0.1), (np.nan, 1))}
    cases["over a root"] = (lambda x, y: x / pk.sqrt(y), *pairs(FLOATS))
    assert_as_interpreted(cases, atol=3e-45)


def test_powers():
    cases = primitives("pow", *pairs(FLOATS))
    cases |= {f"to {c}": (lambda x, c=c: x**c, FLOATS) for c in (0, 3, -2, 0.5, 0.75, -0.3, 100, np.inf)}
    cases |= {f"of {c}": (lambda x, c=c: c**x, FLOATS) for c in (0.0, 1.0, 2.0, 0.5, -2.0, np.inf)}
    assert_as_interpreted(cases, rtol=1e-5, atol=3e-45)  # exp magnifies the rounding of a logarithm of up to 88


def test_a_whole_quotient_root_or_power_is_whole_where_it_is_rounded():
    x, y = pairs(np.arange(1, 200, dtype="f4"))
    cases = {
        "floor": (lambda x, y: pk.floor(x / y), x * y, y),
        "shifted": (lambda x, y: pk.ceil(x / y - 1), x * y, y),
        "cast": (lambda x, y: (x / y).astype("int32"), x * y, -y),
        "constant": (lambda x: pk.floor(x / 41), x * 41),
        "ties": (lambda x, y: pk.round(x / y), (x + 0.5) * y, y),
        "root": (lambda x: pk.floor(pk.sqrt(x)), np.arange(4000, dtype="f4") ** 2),
        "power": (lambda x, y: (x**y).astype("int32"), *pairs(np.arange(-6, 9, dtype="f4"))),
        "cube root": (lambda x: pk.floor(x ** (1 / 3)), np.arange(40, dtype="f4") ** 3),
        "log2": (lambda x: pk.floor(pk.log2(x)), 2 ** np.arange(100, dtype="f4")),
        "edges": (lambda x, y: pk.floor(x / y), *pairs(FLOATS)),
        "root at edges": (lambda x: pk.ceil(pk.sqrt(x)), FLOATS),
    }
    assert_as_interpreted(cases, rtol=2e-7)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int32", *(pytest.param(f"{u}int16", marks=pytest.mark.slow) for u in ("", "u"))]
)
def test_integers_wrap_and_never_trap(dtype):
    values = integers(dtype)
    names = "add sub mul floordiv mod maximum minimum and or xor shift_left shift_right eq lt le"
    cases = primitives(names, *pairs(values)) | primitives("neg abs not", values)
    cases["trunc_divide"] = (pk.trunc_divide, *pairs(values))
    cases["clip"] = (lambda x: pk.clip(x, 2, 1000), values)
    for name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"):
        cases[name] = (lambda x, name=name: emit(name, x, axes=(0,)), np.stack([*pairs(values), pairs(values)[0]]))
    cases["matmul"] = (pk.matmul, values.reshape(4, 5), values.reshape(5, 4))
    assert_as_interpreted(cases)


def test_every_cast():
    with np.errstate(over="ignore"):
        sources = [*map(integers, INTEGERS), FLOATS, FLOATS.astype("f2"), np.array([True, False])]
    cases = {
        f"{x.dtype} to {y.dtype}": (lambda x, dtype=y.dtype: x.astype(dtype), x)
        for x, y in itertools.permutations(sources, 2)
    }
    assert_as_interpreted(cases, rtol=0)


def test_bools_and_broadcasts():
    cases = primitives("and or xor eq ne lt le maximum minimum", *pairs(np.array([True, False])))
    cases["where"] = (pk.where, normal(2, 1, 1) > 0, normal(3, 1), normal(4))
    cases["both repeat"] = (lambda x, y: pk.broadcast_to(x, [2, 3]) + pk.broadcast_to(y, [2, 3]), normal(3), normal())
    cases["scalars"] = (pk.multiply, normal(), normal())
    cases["rank 7"] = (lambda x, y: (x.reshape([2, 1, 3, 1, 1, 2, 1]) * y).reshape([-1]), normal(12), normal(2))
    assert assert_as_interpreted(cases).op_counts["tile"] == 1


def test_float16():
    x, y = normal(4, 64, dtype="f2"), normal(64, 3, dtype="f2")
    cases = primitives("exp tanh logistic erf sqrt expm1 round", x) | primitives("add mul div pow", x, x[::-1])
    cases |= {"matmul": (pk.matmul, x, y), "softmax": (pk.softmax, x), "relu": (pk.relu, x)}
    cases["long sum"] = (lambda x: emit("reduce_sum", x, axes=(0,)), np.ones(5000, "f2"))
    cases["conv"] = (pk.conv2d, x.reshape(1, 4, 8, 8), y.reshape(3, 4, 4, 4))
    cases["pool"] = (lambda x: pk.avg_pool2d(x, 2), x.reshape(1, 4, 8, 8))
    assert_as_interpreted(cases, rtol=2e-3, atol=1e-3)
