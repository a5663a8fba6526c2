"""Data outside an op's domain is an error, at no cost to an export."""

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import computed, floats, program_of
from tests.onnx_in.models import assert_like_onnxruntime, model, read_onnx
from tests.onnx_out.exporting import assert_exports

HALF = floats(0.5, 0.5)


def rnn(lengths):
    weight = np.ones((1, 1), "float32")
    return pk.simple_rnn(np.ones((2, 3, 1), "float32"), None, weight, weight, sequence_length=lengths)[0]


def pooled(counts):
    return pk.roi_pool(np.ones((2, 1, 2, 2), "float32"), np.zeros((2, 4), "float32"), counts, 1)


CASES = {
    "bernoulli": (pk.bernoulli, floats(0, 1), [floats(0, 1.5), floats(-0.5, 1), floats(0, np.nan)]),
    "input": (lambda p: pk.binary_cross_entropy(p, HALF), floats(0, 1), [floats(np.nan, 1.5), floats(-0.5, 1)]),
    "label": (lambda q: pk.binary_cross_entropy(HALF, q), floats(0, 1), [floats(0, 1.5)]),
    "gradient alone": (lambda p: pk.grad(pk.bce_loss(p, HALF), [p]), floats(0, 1), [floats(0, 1.5)]),
    "dropout": (lambda p: pk.dropout(HALF, p), floats(1), [floats(1.5), floats(-1)]),
    "normal": (lambda std: pk.normal(0.0, std), floats(0, 9), [floats(1, -1)]),
    "sequence_length": (rnn, np.array([0, 3]), [np.array([-1, 3])]),
    "boxes_num": (pooled, np.array([0, 2]), [np.array([-1, 2]), np.array([3, 0])]),
}


@pytest.mark.parametrize(("function", "valid", "invalid"), CASES.values(), ids=CASES)
def test_data_outside_the_domain_is_an_error(function, valid, invalid, run):
    prog, feed = program_of(function, valid)
    prog = pk.parse(str(prog))
    pk.prune(prog)
    assert np.isfinite(run(prog, feed)["y0"]).all()
    for data in invalid:
        with pytest.raises(ValueError, match=r"must be (from 0 to \d|at least 0), but got (1.5|-0.5|-1|3|nan)"):
            run(prog, {"x0": data})


def test_nan_passes_through_a_loss_and_no_elements_pass(run):
    prog, feed = program_of(lambda p: pk.bce_loss(p, p), floats(np.nan, 0.5), shapes=[["n"]])
    np.testing.assert_allclose(run(prog, feed)["y0"], [np.nan, np.log(2)], rtol=1e-6)
    assert run(prog, {"x0": floats()})["y0"].shape == (0,)


def test_a_failed_check_leaves_the_state_and_a_branch_not_taken_checks_nothing(run):
    with pk.Program() as prog:
        p, total = prog.input("p", [], "float32"), prog.buffer("total", 0.0)
        total += 1 + pk.cond(p < 2, lambda: pk.bernoulli(p), lambda: p)
    run(prog, {"p": 3.0})
    with pytest.raises(ValueError, match="bernoulli"):
        run(prog, {"p": 1.5})
    assert prog.state["total"] == 4


def test_a_target_needs_no_op_for_a_check():
    prog, feed = program_of(pk.binary_cross_entropy, floats(0.25, 0.5), floats(0, 1))
    assert_exports(prog, feed, target=["Log", "Neg", "Add", "Sub", "Mul", "Div", "Max", "ReduceMean", "Where", "Equal"])


def test_op_check_takes_derivatives_at_labels_on_the_edge(recwarn):
    pk.op_check(pk.binary_cross_entropy, np.array([0.2, 0.7, 0.4]), np.array([0.0, 1.0, 1.0]))
    assert not recwarn


@pytest.mark.parametrize("length", [-1, 4])
def test_a_reverse_sequence_length_must_lie_in_the_axis(length, run):
    source = model("(float[t, 2] x, int64[2] n) => (float[t, 2] y) { y = ReverseSequence(x, n) }")
    x = np.arange(6, dtype="float32").reshape(3, 2)
    assert_like_onnxruntime(source, {"x": x, "n": [0, 3]}, run=run)
    with pytest.raises(ValueError, match=f"lengths must be from 0 to 3, but got {length}"):
        run(read_onnx(source), {"x": x, "n": [2, length]})


SIZES = {
    "int32": lambda x, n: x.astype("int32") + n * n,
    "negative": lambda x, n: x.astype("int32") + (5 - n * n),
    "uint32": lambda x, n: x.astype("uint32") * (n * n),
    "int64": lambda x, n: x + n**4,
    "on the way to a float": lambda x, n: x.astype("float64") / n**4,
    "float16": lambda x, n: x.astype("float16") / n,
    "full": lambda x, n: np.int32(1) * pk.full([1], n * n, "int32"),
    "set_value": lambda x, n: pk.set_value(x.astype("int32"), 0, n * n),
    "arange": lambda x, n: pk.arange(n * n, n * n + 1, dtype="int32"),
}


@pytest.mark.parametrize("function", SIZES.values(), ids=SIZES)
def test_a_size_must_fit_its_dtype(function, run):
    prog, feed = program_of(lambda x: function(x[:1], x.shape[0]), np.ones(8, "int64"), shapes=[["n"]])
    np.testing.assert_array_equal(run(prog, feed)["y0"], computed(lambda x: function(x, 8), np.ones(1, "int64")))
    with pytest.raises(pk.PirError, match="must fit in"):
        run(prog, {"x0": np.ones(70_000, "int64")})


@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_a_comparison_with_a_size_is_exact(dtype, run):
    x = np.full(70_000, 2**31 - 1 if dtype == "int32" else 65504, dtype)
    assert computed(lambda x: x < x.shape[0] ** 2, x, shapes=[["n"]], run=run).all()


def test_a_python_int_that_depends_on_data_must_fit_too():
    @pk.to_static
    def shifted(x):
        return x + (2**32 if x[0] > 0 else 1)

    assert shifted(np.int32([0])) == 1
    with pytest.raises(pk.PirError, match="does not fit in int32"):
        shifted(np.int32([1]))
