"""Every primitive is written as StableHLO that IREE takes, and gives there what it gives on the interpreter."""

import contextlib

import numpy as np
import pytest

import pirkit as pk
from pir import dtypes
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from pirkit.formats.mlir.export import write_mlir
from tests.mlir.stablehlo.running import assert_match, op_counts, traced
from tests.mlir.sweep import float32_cases, sweep
from tests.onnx_out.test_primitives import EDGES, ELEMENTWISE, SAMPLED, edge_operands, sample_program, samples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

OTHERS = [name for name in SAMPLED if name not in ELEMENTWISE]
TAME = {"sin", "cos"}  # IREE's are wrong far from 0


def cases_of(name, dtype=dtypes.FLOAT32, dynamic=False):
    cases = {}
    for number, sample in enumerate(samples(name)):
        with contextlib.suppress(pk.PirError):  # it does not take this dtype, or its attributes fix the sizes
            cases[f"{name} {number} {dtype}"] = sample_program(name, sample, dtype, dynamic)
    return cases


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_every_primitive_is_valid_stablehlo(dynamic, tmp_path):
    from iree.compiler import ir

    with ir.Context():
        for name in SAMPLED:
            for prog, _ in list(cases_of(name, dynamic=dynamic).values())[::7]:
                report = write_mlir(prog, tmp_path / "model.mlir", target="stablehlo")
                assert ir.Module.parse((tmp_path / "model.mlir").read_text()).operation.verify()
                assert all(op.startswith("stablehlo.") or op == "chlo.erf" for op in report.op_counts)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", OTHERS)
def test_samples(name, dynamic):
    assert_match(cases_of(name, dynamic=dynamic))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
def test_samples_in_other_dtypes(dtype):
    found = [list(cases_of(name, dtypes.as_dtype(dtype)).items()) for name in OTHERS]
    assert_match(dict(case for cases in found for case in cases[::7]), 0.1 if "16" in dtype else None)


def elementwise_case(dtype, arity):
    names = [
        name
        for name in ELEMENTWISE
        if 1 + ("{1}" in PRIMITIVE_TABLE[name].scalar) == arity
        and any(sample.operands[0].dtype == dtype for sample in samples(name))
    ]

    def applied(name, *operands):
        return emit(name, *(pk.where(abs(x) < 100, x, 1) if name in TAME else x for x in operands))

    operands = edge_operands("add" if arity == 2 else "neg", np.dtype(dtype))
    return traced(lambda *xs: [applied(name, *xs) for name in names], *operands)


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int32", "uint8", "uint64", "bool"))]
)
def test_edge_values(dtype):
    assert_match({arity: elementwise_case(dtype, arity) for arity in (1, 2)})


def test_what_stablehlo_leaves_open_is_as_in_the_source():
    far = np.array([*EDGES, 300, -300, 2.0**31, 2.0**63], np.float32)
    ties = np.float32([[2, np.nan, -0.0, 2, 0.0, np.nan, -np.inf]])
    low = np.iinfo(np.int32).min
    assert_match(
        {
            "casts saturate": traced(lambda x: [x.astype(each) for each in ("int32", "uint8", "bool")], far),
            "division by 0": traced(lambda x, y: x // y, np.int32([7, -7, low, low]), np.int32([0, 2, -1, 0])),
            "ties and NaN": traced(lambda x: pk.argsort(x, 1, descending=True), ties),
            "the last write wins": traced(
                lambda x, i, new: pk.set_value(x, i, new), far[:4], np.array([1, -3, 2, 1]), np.float32([5, 6, 7, 8])
            ),
        }
    )


def test_repeated_writes_do_not_depend_on_the_order_of_a_scatter():
    """IREE scatters in order, as a GPU need not. So the updates themselves must agree."""
    x, new = np.zeros(4, np.float32), np.float32([5, 6, 7])
    many, _ = traced(pk.set_value, x, np.array([1, 1, 2]), new)
    one, _ = traced(pk.set_value, x, np.array([1]), new[:1])
    assert (op_counts(many)["stablehlo.scatter"], op_counts(one)["stablehlo.scatter"]) == (2, 1)


def test_layers_stay_whole():
    weight = np.ones((4, 1, 3, 3), np.float32)
    prog, _ = traced(
        lambda x: pk.max_pool2d(pk.conv2d(x, pk.constant(weight), groups=4, padding=1), 2),
        np.ones((1, 4, 8, 8), np.float32),
    )
    assert op_counts(prog) == {"stablehlo.convolution": 1, "stablehlo.reduce_window": 1, "stablehlo.maximum": 1}


def test_a_sample_of_the_onnx_suite():
    cases = float32_cases()[60::140]
    assert {outcome.verdict for outcome in sweep(cases, "stablehlo")} <= {"passed", "rounded", "random"}


@pytest.mark.slow
def test_the_onnx_suite():
    verdicts = [outcome.verdict for outcome in sweep(float32_cases(), "stablehlo")]
    assert not {"failed", "wrong"} & set(verdicts) and verdicts.count("refused") <= len(verdicts) // 10
