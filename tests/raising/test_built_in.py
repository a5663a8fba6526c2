"""Built-in rules come back from their own bodies and from other spellings, and near misses do not."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from pir.attributes import map_nested
from pir.dims import dim_max, dim_min
from pir.ops import iota
from tests.raising.raising import feed_for, lowered, names_of, program, raised
from tests.rules.sample_table import samples_by_family

ROWS, HEADS = ("n", "t", 8), ("n", 4, "t", 8)
MANUAL = Path(__file__).parents[2] / "docs" / "raising.md"


def comes_back(case):
    feed = {}

    def as_input(x):
        if not isinstance(x, np.ndarray):
            return x
        feed[name := f"x{len(feed)}"] = x
        return prog.input(name, x.shape, x.dtype)

    with pk.Program() as prog:
        y = case.op(*map_nested(as_input, case.arguments), **map_nested(as_input, case.attributes))
        if not isinstance(y, pk.Tensor) or prog.random.argument:
            return False
        prog.output("y", y)
    pk.to_prim(prog)
    pk.simplify(prog)
    return case.name in names_of(raised(prog, [case.name], [feed]))


def test_the_manual_lists_the_rules_that_come_back():
    cases = [case for family in samples_by_family().values() for case in family if case.name in pk.composites()]
    found = set()
    for case in cases:
        found |= {case.name} if case.name not in found and comes_back(case) else set()
    section = MANUAL.read_text().partition("## Which rules come back")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"`(\w+)`", section.partition("<!-- list -->")[2])) == sorted(found)
    assert len(found) >= 100 and f"{len(found)} of" in section


def mean(x, axis=-1):
    return x.sum(axis, keepdim=True) / x.shape[axis]


def centred(x):
    return x - mean(x)


def attend(scores, v):
    return pk.softmax(scores) @ v


def scores(q, k):
    return q @ pk.swapaxes(k, -1, -2)


def positions(x, axis):
    return iota([x.shape[2], x.shape[2]], axis)


def turned(x):
    return pk.concatenate([-x[..., 4:], x[..., :4]], -1)


def twice(x):
    return pk.concatenate([x, x], -1)


QKV = [HEADS] * 3
SPELLINGS = [
    ("layer_norm", {"epsilon": 1e-3}, lambda x: centred(x) / (mean(centred(x) ** 2) + 1e-3) ** 0.5, ROWS),
    ("layer_norm", {"epsilon": 0}, lambda x: centred(x) * pk.rsqrt(mean(centred(x) ** 2)), ROWS),
    ("layer_norm", {}, lambda x, w, b: b + centred(x) * (w * pk.rsqrt(1e-5 + mean(centred(x) ** 2))), ROWS, [8], [8]),
    ("layer_norm", {}, lambda x: centred(x) / pk.sqrt(mean(centred(x) ** 2) + 1e-5), ("n", "t")),
    ("layer_norm", {"epsilon": 0.1}, lambda x: centred(x) * pk.rsqrt(mean(x * x) - mean(x) ** 2 + 0.1), ROWS),
    ("layer_norm", {}, lambda x, w: centred(x) * (pk.rsqrt(pk.relu(mean(x * x) - mean(x) ** 2) + 1e-6) * w), ROWS, [8]),
    ("triu", {"diagonal": 2}, lambda x: pk.triu(x, 2), HEADS),
    ("rms_norm", {"epsilon": 0.5}, lambda x: x * 8**0.5 / pk.sqrt((x * x).sum(-1, keepdim=True) + 4), ROWS),
    ("gelu", {"approximate": False}, lambda x: x * (0.5 + pk.erf(x / 2**0.5) / 2), ROWS),
    ("gelu", {"approximate": True}, lambda x: x / 2 + x / 2 * pk.tanh(x * (0.7978845608 + 0.0356774081 * x * x)), ROWS),
    ("silu", {}, lambda x: x / (1 + pk.exp(-x)), ROWS),
    ("swish", {"beta": 1.702}, lambda x: x * pk.sigmoid(1.702 * x), ROWS),
    ("swiglu", {}, lambda x, y: y * x * pk.sigmoid(x), ROWS, ROWS),
    ("hardswish", {}, lambda x: x * pk.maximum(pk.minimum(x / 6 + 0.5, 1), 0), ROWS),
    ("mish", {}, lambda x: pk.tanh(pk.log(1 + pk.exp(x))) * x, ROWS),
    ("relu", {}, lambda x: pk.maximum(0, x), ROWS),
    ("leaky_relu", {"negative_slope": -0.3}, lambda x: pk.where(x > 0, x, -0.3 * x), ROWS),
    ("softmax", {"axis": -2}, lambda x: pk.exp(x) / pk.exp(x).sum(1, keepdim=True), (6, 6, 6)),
    ("log_softmax", {"axis": -3}, lambda x: x - pk.log(pk.exp(x).sum(0, keepdim=True)), (300, 300, 2)),
    ("attention", {"scale": 0.3}, lambda q, k, v: attend(scores(q * 0.1, k) * 3, v), *QKV),
    ("attention", {"softcap": 5}, lambda q, k, v: attend(5 * pk.tanh(scores(q, k) / 5), v), *QKV),
    ("attention", {}, lambda q, k, v, a, b: attend(scores(q, k) + a + b, v), *QKV, ("t", "t"), ("n", 1, 1, "t")),
    ("attention", {}, lambda q, k, v, m: attend(pk.where(m, scores(q, k), -1e9), v), *QKV, ("n", 1, "t", 1, "bool")),
    ("attention", {}, lambda q, k, v: attend(scores(q, k), v), ROWS, ("n", "s", 8), ("n", "s", 3)),
    (
        "attention",
        {"is_causal": True},
        lambda q, k, v: attend(scores(q, k) + pk.where(positions(q, 0) < positions(q, 1), -math.inf, 0.0), v),
        *QKV,
    ),
    (
        "attention",
        {"is_causal": False},  # a window, which looks causal at small sizes
        lambda q, k, v: attend(pk.where((positions(q, 0) - positions(q, 1)) // 64 == 0, scores(q, k), -math.inf), v),
        *QKV,
    ),
    ("rotary_embedding", {}, lambda x, a: x * pk.cos(twice(a)) + turned(x) * pk.sin(twice(a)), HEADS, ("t", 4)),
]


@pytest.mark.parametrize("case", SPELLINGS, ids=lambda case: case[0])
def test_a_spelling(case):
    name, attributes, function, *shapes = case
    prog = lowered(function, *shapes)
    (op,) = raised(prog, feeds=[feed_for(prog), feed_for(prog, n=1, t=70, s=2)], tolerance=1e-4)
    assert op.name == name and attributes.items() <= op.attributes.items()


NEAR_MISSES = {
    "epsilon outside the root": ("layer_norm", lambda x: centred(x) / (pk.sqrt(mean(centred(x) ** 2)) + 1e-12), ROWS),
    "unbiased": ("layer_norm", lambda x: centred(x) * pk.rsqrt(pk.var(x, -1, True, True) + 1e-5), (3, 4096)),
    "unbiased, dynamic": ("layer_norm", lambda x: centred(x) * pk.rsqrt(pk.var(x, -1, True, True) + 1e-5), (3, "n")),
    "not the last axis": ("rms_norm", lambda x: x * pk.rsqrt(mean(x * x, 0) + 1e-5), (512, 512)),
    "two axes": ("layer_norm", lambda x: (x - mean(x, 0)) * pk.rsqrt(mean((x - mean(x, 0)) ** 2) + 1e-5), (900, 900)),
    "a negative epsilon": ("rms_norm", lambda x: x * pk.rsqrt(mean(x * x) - 1e-9), ROWS),
    "a capped count": ("mean", lambda x: x.sum(-1) / dim_min(x.shape[-1], 512), (3, "n")),
    "a count of at least 1": ("mean", lambda x: x.sum(-1) / dim_max(x.shape[-1], 1), (3, "n")),
    "an axis that epsilon hides": ("rms_norm", lambda x: x * pk.rsqrt(mean(x * x, 0) + 1e5), (6, 6)),
    "a far diagonal": ("tril", lambda x: pk.where(iota(x.shape, 0) - iota(x.shape, 1) <= 100, x, 0), ("n", "n")),
    "a rounded operand": ("silu", lambda x: x * pk.sigmoid(x.astype("float16").astype("float32")), ROWS),
    "a short root of 2": ("gelu", lambda x: 0.5 * x * (1 + pk.erf(x / 1.4142)), ROWS),
    "a short cubic": ("gelu", lambda x: 0.5 * x * (1 + pk.tanh(0.7978845608 * (x + 0.0447 * x**3))), ROWS),
    "another operand": ("silu", lambda x, y: x * pk.sigmoid(y), ROWS, ROWS),
    "its transpose": ("silu", lambda x: x * pk.sigmoid(pk.swapaxes(x, 0, 1)), (64, 64)),
    "a short sixth": ("hardswish", lambda x: x * pk.relu6(x + 3) * 0.16667, ROWS),
    "another bound": ("relu6", lambda x: pk.clip(x, 0, 6.001), ROWS),
    "NaN becomes 0": ("relu", lambda x: pk.where(x > 0, x, 0), ROWS),
    "a guarded sum": ("softmax", lambda x: pk.exp(x) / (pk.exp(x).sum(-1, keepdim=True) + 1e-9), ROWS),
    "a sum that is not kept": ("softmax", lambda x: pk.exp(x) / pk.exp(x).sum(-1), (40, 40)),
    "a softmax of queries": ("attention", lambda q, k, v: pk.softmax(scores(q, k), -2) @ v, *QKV),
    "a mild fill": ("attention", lambda q, k, v, m: attend(pk.where(m, scores(q, k), -50.0), v), *QKV, ("t", "bool")),
    "any angles": ("rotary_embedding", lambda x, cos, sin: x * cos + turned(x) * sin, HEADS, ("t", 8), ("t", 8)),
    "a rounding": ("gelu", lambda x: 0.5 * x * (1 + pk.erf(x * 0.5**0.5).astype("float16").astype("float32")), ROWS),
    "a stopped gradient": ("silu", lambda x: x * pk.stop_gradient(pk.sigmoid(x)), ROWS),
    "a stopped operand": ("silu", lambda x: x * pk.sigmoid(pk.stop_gradient(x)), ROWS),
    "a residual": ("linear", lambda x, w: x + x @ w @ pk.tanh(w), ROWS, (8, 8)),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss(miss):
    name, function, *shapes = NEAR_MISSES[miss]
    ops = raised(lowered(function, *shapes), [name], tolerance=1e-4)
    assert [op for op in ops if name != "linear" or len(op.operands) == 3] == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_precisions(dtype):
    prog = lowered(lambda x, w: pk.gelu(pk.softmax(pk.layer_norm(x, 8, w))), ROWS, [8], dtype=dtype)
    ops = raised(prog, tolerance=0)
    assert names_of(ops) == ["layer_norm", "softmax", "gelu"] and len(prog.entry.ops) == 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_bound_is_kept_exactly_in_half_precision(dtype):
    prog = lowered(lambda x: pk.minimum(pk.maximum(x * 100, -50), 50), ROWS, dtype=dtype)
    assert len(raised(prog, tolerance=0)) == 1


def test_the_least_float16_hides_a_key():
    def masked(q, k, v, m):
        return attend(pk.where(m, scores(q, k), -65504.0), v)

    assert names_of(raised(lowered(masked, *QKV, ("t", "t", "bool"), dtype="float16"), tolerance=1e-2)) == ["attention"]


def test_half_precision_may_be_computed_in_float64():
    def wide(x):
        return pk.layer_norm(x.astype("float64"), 8).astype(x.dtype)

    (op,) = raised(lowered(wide, ROWS, dtype="float16"), tolerance=1e-3)
    assert (op.name, op.result.dtype) == ("layer_norm", np.float16)
    (op,) = raised(lowered(wide, ROWS))
    assert (op.name, op.result.dtype) == ("layer_norm", np.float64)


def test_grouped_heads_are_not_repeated():
    def grouped(q, k, v):
        return attend(scores(q, pk.repeat_interleave(k, 2, 1)), pk.repeat_interleave(v, 2, 1))

    (op,) = raised(lowered(grouped, HEADS, ("n", 2, "t", 8), ("n", 2, "t", 8)))
    assert [x.shape[1] for x in op.operands] == [4, 2, 2]


def test_inside_regions():
    def looped(x, flag):
        y, _ = pk.scan(lambda y, _: (pk.gelu(y), None), x, None, 3)
        return pk.cond(flag, lambda: pk.mish(y), lambda: pk.rms_norm(y, 8))

    assert names_of(raised(lowered(looped, ROWS, ("bool",)))) == ["gelu", "mish", "rms_norm"]


def test_a_value_with_other_users_stays_but_no_product_is_done_twice():
    prog = lowered(lambda x: (pk.layer_norm(x, 8), mean(x)), ROWS)
    assert names_of(raised(prog, ["layer_norm"])) == ["layer_norm"]
    prog = lowered(lambda q, k, v: (attend(scores(q, k), v), pk.softmax(scores(q, k))), *QKV)
    assert names_of(raised(prog)) == ["softmax"]


def test_what_is_a_composite_already_or_only_arithmetic_is_left():
    prog = program(lambda x, w: pk.hardtanh(pk.gelu(pk.layer_norm(x, 8)), 0, 6) @ w * 2.75 + 1, ROWS, (8, 8))
    text = str(prog)
    assert raised(prog) == [] and str(prog) == text


def test_a_parameter_is_no_constant():
    with pk.Program() as prog:
        x = prog.input("x", ROWS, "float32")
        prog.output("y", x * pk.rsqrt(mean(x * x) + prog.parameter("epsilon", np.float32(0.1))))
    assert raised(prog, ["rms_norm"]) == [] and list(prog.state) == ["epsilon"]


def test_the_sizes_that_were_refused_stay_refused():
    prog = lowered(lambda x, w: pk.layer_norm(x, 8, w), ("n", "m"), ["k"])
    assert names_of(raised(prog, feeds=[feed_for(prog, m=8, k=8)])) == ["layer_norm"]
    with pytest.raises(pk.PirError):
        pk.interpret(prog, feed_for(prog, m=8, k=7))


def test_the_gradient_is_the_same():
    def gradient(is_raised):
        prog = lowered(lambda x, w: pk.log_softmax(pk.mish(pk.layer_norm(x, 8, w))), ROWS, [8])
        assert not is_raised or len(raised(prog)) == 3
        with prog:
            prog.output("g", pk.grad(pk.sin(pk.Tensor(prog.outputs["y0"])).sum(), [pk.Tensor(prog.inputs["x0"])])[0])
        return pk.interpret(prog, feed_for(prog))["g"]

    np.testing.assert_allclose(gradient(True), gradient(False), atol=1e-5)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["gelo"], "no rule has that name.*gelu"), (["exp"], "it is a primitive"), ([3], "names must hold op names")],
)
def test_bad_names(names, message):
    with pytest.raises(pk.PirError, match=message):
        pk.to_composite(lowered(pk.gelu, ROWS), names)


def test_a_long_chain_of_arithmetic_is_left_alone():
    def chain(x):
        for _ in range(600):
            x = x + 0.25
        return pk.maximum(x, 0)

    assert names_of(raised(program(chain, ROWS), ["relu"], tolerance=1e-3)) == ["relu"]
