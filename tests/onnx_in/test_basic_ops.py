"""What the node suite leaves out for elementwise ops, activations and reductions: older opsets, integers, draws."""

import numpy as np
import pytest

import pirkit as pk
from tests.onnx_in.models import node_model, read_onnx, session_of
from tests.rules.sample_arrays import integers, normal

X, INTS = normal(2, 3, 4, scale=2), integers(-9, 9, 2, 3, 4, dtype="int32")


class Known:
    """An input that the model holds as an initializer."""

    def __init__(self, value, dtype):
        self.array = np.array(value, dtype)


def one_node(op_type, opset, *inputs, outputs=1, **attributes):
    """A model of one node, with every size but 1 dynamic, and its feed."""
    named = {f"x{i}": x for i, x in enumerate(inputs)}
    feed = {name: x for name, x in named.items() if not isinstance(x, Known)}
    shapes = {name: [size if size == 1 else f"n{size}" for size in x.shape] for name, x in feed.items()}
    arrays = {name: x.array if isinstance(x, Known) else x for name, x in named.items()}
    return node_model(op_type, opset, arrays, shapes, outputs, attributes), feed


def interpreted(model, feed):
    return list(pk.interpret(read_onnx(model), feed).values())


CASES = [
    *((name, opset, [X], {}) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 11, 13)),
    ("Softmax", 11, [X], {"axis": 0}),
    ("Clip", 7, [X], {"min": -1.0}),
    ("Clip", 13, [INTS, Known(-2, "int32"), Known(3, "int32")], {}),
    ("Div", 14, [INTS, np.array([2, -3, 5, -1], "int32")], {}),
    ("Mod", 13, [INTS, np.array([2, -3, 5, -1], "int32")], {"fmod": 1}),
    ("Pow", 15, [X, Known([[2]], "int64")], {}),
    ("Pow", 15, [INTS, Known(3, "float32")], {}),
    ("Mean", 8, [X, X[0], X[0, 0]], {}),
    ("PRelu", 9, [normal(2, 3, 3), normal(3)], {}),
    ("Shrink", 9, [X], {"bias": 0.25, "lambd": 1.0}),
    ("Softplus", 7, [X * 100], {}),
    ("ReduceSum", 11, [INTS], {"axes": [-1, 0], "keepdims": 0}),
    ("ReduceMean", 13, [INTS], {"axes": [1]}),
    ("ReduceL1", 13, [INTS], {}),
    ("ReduceL2", 11, [INTS], {"axes": [2]}),
    ("ReduceLogSumExp", 18, [X * 100, Known([1], "int64")], {}),
    ("ReduceSumSquare", 18, [X], {"noop_with_empty_axes": 1}),
    ("ArgMax", 12, [INTS // 6], {"axis": -1, "select_last_index": 1}),
    ("CumSum", 14, [INTS, Known(1, "int64")], {"exclusive": 1, "reverse": 1}),
    ("Gemm", 7, [normal(3, 2), normal(4, 3), normal(4)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Gemm", 11, [normal(2, 3), normal(3, 4)], {"alpha": 0.5}),
    ("Det", 11, [normal(2, 3, 3)], {}),
    ("Dropout", 10, [X], {"ratio": 0.9}),
]


@pytest.mark.parametrize(("op_type", "opset", "inputs", "attributes"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES])
def test_matches_onnxruntime(op_type, opset, inputs, attributes):
    model, feed = one_node(op_type, opset, *inputs, **attributes)
    (expected,) = session_of(model).run(None, feed)
    np.testing.assert_allclose(*interpreted(model, feed), expected, rtol=1e-5, atol=1e-6, strict=True)


def test_softmax_before_opset_13_spans_the_trailing_axes(run):
    model, feed = one_node("Softmax", 11, np.zeros((1, 2, 2), "float32"))
    np.testing.assert_array_equal(run(read_onnx(model), feed)["y0"], np.full((1, 2, 2), 0.25))


@pytest.mark.parametrize(
    ("op_type", "composite"),
    [("Softplus", "softplus"), ("Gelu", "gelu"), ("ReduceL2", "p_norm"), ("Clip", "clip"), ("Asinh", "asinh")],
)
def test_an_op_becomes_its_composite(op_type, composite):
    assert read_onnx(one_node(op_type, 20, X)[0]).op_counts()[composite] == 1


@pytest.mark.parametrize("given", [Known, np.array])
def test_dropout_in_training_scales_what_its_mask_keeps(given):
    x = normal(4000)
    y, mask = interpreted(*one_node("Dropout", 13, x, given(0.25, "float32"), given(True, "bool"), outputs=2))
    np.testing.assert_allclose(y, np.where(mask, x / 0.75, 0), rtol=1e-6)
    assert mask.mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "dtype", "mean", "deviation"),
    [
        ("RandomUniform", [], {"shape": [4000], "low": 2.0, "high": 8.0}, "float32", 5, 3**0.5),
        ("RandomUniformLike", [normal(4000)], {"dtype": 11, "seed": 0.0}, "float64", 0.5, 12**-0.5),
        ("RandomNormal", [], {"shape": [4000], "mean": 3.0, "scale": 2.0, "seed": 1.5}, "float32", 3, 2),
        ("RandomNormalLike", [normal(4000, dtype="float16")], {}, "float16", 0, 1),
        ("Bernoulli", [np.full(4000, 0.2, "float32")], {"dtype": 6}, "int32", 0.2, 0.4),
        ("Multinomial", [np.log(np.float32([[4, 1]]))], {"sample_size": 4000}, "int32", 0.2, 0.4),
    ],
)
def test_draws_have_their_distribution(op_type, inputs, attributes, dtype, mean, deviation):
    model, feed = one_node(op_type, 15, *inputs, **attributes)
    prog = read_onnx(model)
    first, second = (pk.interpret(prog, feed)["y0"] for _ in range(2))
    assert (first.dtype, first.size) == (dtype, 4000)
    assert first.mean(dtype="float64") == pytest.approx(mean, abs=0.07 * deviation)
    assert first.std(dtype="float64") == pytest.approx(deviation, rel=0.07)
    assert np.array_equal(first, second) == ("seed" in attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [X, INTS], {}, "must have one dtype"),
        ("BitShift", [INTS, INTS], {"direction": "UP"}, "one of 'LEFT', 'RIGHT', but is 'UP'"),
        ("Gelu", [X], {"approximate": "sigmoid"}, "one of 'none', 'tanh'"),
        ("Gemm", [X, X], {}, "must be matrices"),
        ("Where", [X, X, X], {}, "must be bool"),
        ("Split", [X, Known([-1], "int64")], {}, "negative size"),
        ("ReduceSum", [X, np.array([0])], {}, "constants="),
        ("ReduceSum", [np.float32(2), Known([5], "int64")], {}, "axis 5 is out of range"),
        ("OneHot", [INTS, Known(3, "int64"), Known([0, 1, 2], "float32")], {}, "values must have shape"),
        ("ReverseSequence", [Known(X, "float32"), np.array([1])], {}, "lengths must have shape"),
    ],
)
def test_a_bad_node_is_refused(op_type, inputs, attributes, message):
    with pytest.raises(pk.PirError, match=message):
        read_onnx(one_node(op_type, 20, *inputs, **attributes)[0])
