"""Every sample of every built-in rule exports, whole where ONNX has an op that fits it."""

from collections import defaultdict

import numpy as np
import pytest

import pirkit as pk
from pir.attributes import map_nested
from pir.composite import COMPOSITE_TABLE
from pirkit.formats.onnx_export.nodes import WHOLE_AS as WHOLE
from tests.onnx_out.exporting import EVERY_OP, assert_exports, exported, op_types, program
from tests.rules.sample_table import Case, samples_by_family

CASES = defaultdict(list)
for family in samples_by_family().values():
    for case in family:
        CASES[case.name].append(case)


def fitting(op, *arguments, **attributes):
    """A call that fits the ONNX op, for the rules whose own samples are all edge cases. A tuple is an array's shape."""
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(each) if isinstance(each, tuple) else each for each in arguments]
    case = Case(op, *arguments, reference=None, **attributes)
    CASES[case.name].append(case)


for rank in (1, 2, 3):
    fitting(getattr(pk, f"adaptive_avg_pool{rank}d"), (2, 3, *[4] * rank), 1)
    fitting(getattr(pk, f"adaptive_max_pool{rank}d"), (2, 3, *[4] * rank), 1)
    fitting(getattr(pk, f"lp_pool{rank}d"), (2, 3, *[5] * rank), 2, 2, padding=1, ceil_mode=True)
for op in (pk.argmax, pk.argmin):
    fitting(op, (3, 4), axis=0, dtype="int32")
for op in (pk.isinf, pk.isnan):
    fitting(op, (3,))
for mode in ("nearest", "bilinear", "bicubic"):
    fitting(pk.resample, (1, 2, 4, 3), [2, 3], [8, 9], mode=mode.removeprefix("bi"))
    fitting(pk.resample, (1, 2, 4, 6), [2, 3], None, [0.5, 2], mode.removeprefix("bi"), "asymmetric", rounding="floor")
for reset_after in (True, False):
    fitting(pk.gru, (2, 5, 3), (2, 4), (12, 3), (12, 4), (12,), (12,), is_reverse=reset_after, reset_after=reset_after)
    fitting(pk.rotary_embedding, (2, 3, 5, 8), (5, 3), (5, 3), reset_after)
fitting(pk.linear, (2, 3), (3, 4), (4,))
fitting(pk.local_response_norm, (2, 5, 3, 3), 3, 0.5)
fitting(pk.tile, (2, 3), [2, 3])
fitting(pk.attention, (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (3, 5), is_causal=True)


def case_program(case):
    """In float32, which onnxruntime has every kernel for."""
    arrays = []
    map_nested(lambda item: isinstance(item, np.ndarray) and arrays.append(item), (case.arguments, case.attributes))

    def call(*tensors):
        remaining = iter(tensors)
        given = case.arguments, case.attributes
        args, kwargs = map_nested(lambda item: next(remaining) if isinstance(item, np.ndarray) else item, given)
        results = []
        map_nested(results.append, case.op(*args, **kwargs))
        return results

    with np.errstate(all="ignore"):
        return program(call, *(x.astype(np.float32) if x.dtype == np.float64 else x for x in arrays))


def is_tame(feed):
    """ONNX leaves NaN to the runtime, and its ops need not be as careful with extremes as the rules are."""
    return all(x.dtype.kind != "f" or np.all(np.abs(x) < 1e4) for x in feed.values())


@pytest.mark.parametrize("name", sorted(WHOLE))
def test_stays_whole_and_means_the_same(name):
    used = set()
    for case in CASES[name]:
        prog, feed = case_program(case)
        if is_tame(feed):
            used |= op_types(assert_exports(prog, feed, target=EVERY_OP, tolerance=half_or(feed, 1e-4)))
    assert used & set(WHOLE[name])


def half_or(feed, tolerance):
    return 5e-2 if any(x.dtype.name in ("float16", "bfloat16") for x in feed.values()) else tolerance


@pytest.mark.parametrize("name", sorted(CASES))
def test_lowered_to_primitives(name):
    programs = list(map(case_program, CASES[name][:3]))
    tame = [each for each in programs if is_tame(each[1])]
    for prog, feed in tame or programs:
        assert_exports(prog, feed, keep=(), tolerance=half_or(feed, 1e-4))


@pytest.mark.parametrize("name", ["relu", "relu6", "clip", "leaky_relu", "elu", "celu", "selu", "softplus",
                                  "log_sigmoid", "mish", "log_softmax", "hardswish", "hardsigmoid"])  # fmt: skip
def test_activations_need_no_comparison(name):
    target = ["Add", "Sub", "Mul", "Div", "Max", "Min", "Exp", "Log", "Tanh", "ReduceMax", "ReduceSum", "Reshape"]
    prog, feed = case_program(CASES[name][0])
    assert_exports(prog, feed, target=target, tolerance=1e-5)


def test_prelu_of_finite_weights_needs_no_comparison():
    with pk.Program() as prog:
        prog.output("y", pk.prelu(prog.input("x", [2, 2], "float32"), prog.parameter("w", np.float32([0.5, -3]))))
    assert_exports(prog, {"x": np.float32([[-1, -2], [3, -4]])}, target=["Add", "Mul", "Max", "Min"])


@pytest.mark.parametrize("op", [pk.addmm, pk.linear, lambda x, y, z: pk.prelu(x, y[0])])
def test_operands_that_the_onnx_op_cannot_mix(op):
    x = np.array([[1.5, -2], [-3, 4]])
    assert_exports(*program(op, x, x.astype(np.int32), x), target=EVERY_OP)


def test_an_overridden_rule_is_not_taken_for_the_built_in_one():
    built_in = COMPOSITE_TABLE["relu"]
    try:
        pk.register_composite("relu", override=True)(lambda x: pk.abs(x))
        prog, feed = program(pk.relu, np.float32([-1, 2]))
    finally:
        COMPOSITE_TABLE["relu"] = built_in
    assert op_types(assert_exports(prog, feed)) == {"Abs"}


def test_a_loaded_composite_stays_whole(tmp_path):
    prog, _ = program(lambda x: pk.softmax(pk.layer_norm(x, [3])), np.ones((2, 3), np.float32))
    pk.save(prog, tmp_path / "model.pir")
    assert op_types(exported(pk.load(tmp_path / "model.pir"))) == {"Softmax", "LayerNormalization"}


@pytest.mark.parametrize("norm", [pk.layer_norm, pk.rms_norm])
def test_a_normalised_axis_that_is_dynamic_may_be_empty(norm):
    prog, feed = program(lambda x: norm(x, x.shape[1:]), np.float32([[1, 2, 4]]), dynamic=True)
    assert_exports(prog, feed, {"x0": np.zeros((1, 0), "float32")}, opset=23)
