import numpy as np
import pytest

import pirkit as pk
from pirkit import onnx_backend
from tests.onnx_in.models import assert_like_onnxruntime, floats, model, read_onnx

ZERO, ONE = np.array([0]), np.array([1])


def test_if_with_outer_values_own_weights_and_differing_sizes(run):
    source = model("""(bool c, float[n] x) => (float[?] y) {
        y = If<
            then_branch = a () => (float[?] r) <float[1] w = {2.0}> { r = Mul(x, w) },
            else_branch = b () => (float[?] r) <float[1] w = {3.0}> { r = Concat<axis = 0>(x, w) }
        >(c)
    }""")
    prog = assert_like_onnxruntime(source, *({"c": c, "x": floats(3)} for c in (True, False)), run=run)
    assert prog.op_counts()["cond"] == 1
    assert list(prog.parameters) == ["w", "w.1"]


def test_weights_of_one_name_that_differ_only_in_the_sign_of_zero():
    source = model("""(bool c) => (float[1] y) {
        y = If<
            then_branch = a () => (float[1] r) <float[1] w = {0.0}> { r = Reciprocal(w) },
            else_branch = b () => (float[1] r) <float[1] w = {-0.0}> { r = Reciprocal(w) }
        >(c)
    }""")
    assert [pk.interpret(read_onnx(source), {"c": c})["y"] for c in (True, False)] == [np.inf, -np.inf]


def test_if_on_a_size_with_branches_of_different_ranks():
    source = model(
        """(float[n, 2] x) => (float[] y) {
            n = Shape<end = 1>(x)  single = Equal(n, one)
            [choice] y = If<
                then_branch = a () => (float[] r) { r = Squeeze(x, zero) },
                else_branch = b () => (float[] r) { r = Identity(x) }
            >(single)
        }""",
        zero=ZERO,
        one=ONE,
    )
    prog = assert_like_onnxruntime(source, {"x": floats(3, 2)})
    with pytest.raises(pk.PirError, match=r"(?s)only the else branch was loaded.*fix n .*choice"):
        pk.interpret(prog, {"x": floats(1, 2)})
    assert onnx_backend.run_model(source, [floats(1, 2)])[0].shape == (2,)
    assert [read_onnx(source, sizes={"n": n}).outputs["y"].shape for n in (1, 3)] == [(2,), (3, 2)]


def test_data_cannot_choose_a_rank():
    source = model("""(bool c, float[2] x) => (float[] y) {
        y = If<
            then_branch = a () => (float[] r) { r = Flatten(x) }, else_branch = b () => (float[] r) { r = Abs(x) }
        >(c)
    }""")
    with pytest.raises(pk.PirError, match="different ranks"):
        read_onnx(source)
    prepared = onnx_backend.prepare(source)
    assert [prepared.run([c, floats(2)])[0].shape for c in (True, False)] == [(2, 1), (2,)]


def test_a_counted_loop_is_a_scan(run):
    source = model("""(int64 count, float[n] x) => (float[n] y, float[?, n] history) {
        y, history = Loop<body = step (int64 i, bool go, float[n] v) => (bool on, float[n] next, float[n] seen) {
            on = Identity(go)  f = Cast<to = 1>(i)  scaled = Mul(v, x)  next = Add(scaled, f)  seen = Neg(v)
        }>(count, "", x)
    }""")
    prog = assert_like_onnxruntime(source, *({"count": count, "x": floats(2)} for count in (1, 4)), run=run)
    assert prog.op_counts()["scan"] == 1
    assert [y.shape for y in run(prog, {"count": -2, "x": floats(2)}).values()] == [(2,), (0, 2)]


def test_a_loop_that_stops_early_grows_and_scans(run):
    source = model("""(int64 limit, bool start, float[n] x) => (float[?] y, float[?, n] history, int64[?] lengths) {
        y, history, lengths = Loop<body = step (int64 i, bool go, float[?] v) => (bool on, float[?] next, float[n] seen, int64 length) {
            next = Concat<axis = 0>(v, x)  length = Size(next)  most = Constant<value_int = 7>()
            on = Less(length, most)  f = Cast<to = 1>(i)  seen = Mul(x, f)
        }>(limit, start, x)
    }""")  # noqa: E501
    feeds = ({"limit": limit, "start": True, "x": floats(2)} for limit in (2, 2**63 - 1))
    prog = assert_like_onnxruntime(source, *feeds, run=run)
    np.testing.assert_array_equal(run(prog, {"limit": 5, "start": False, "x": floats(2)})["y"], floats(2))


def test_nested_loops():
    source = model("""(int64 count, float x) => (float y) {
        y = Loop<body = outer (int64 i, bool go, float v) => (bool go, float next) {
            next = Loop<body = inner (int64 j, bool more, float u) => (bool more, float sum) { sum = Add(u, x) }>(i, go, v)
        }>(count, "", x)
    }""")  # noqa: E501
    assert_like_onnxruntime(source, {"count": 4, "x": np.float32(0.5)})


def test_scan_along_other_axes_and_backwards():
    source = model("""(float[b] h, float[b, t] x, float[t, b] z) => (float[b] last, float[b, t] ys) {
        last, ys = Scan<
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (float[b] s, float[b] p, float[b] q) => (float[b] next, float[b] y) {
                m = Mul(s, p)  next = Add(m, q)  y = Tanh(next)
            }
        >(h, x, z)
    }""")
    assert_like_onnxruntime(source, {"h": floats(2), "x": floats(2, 3), "z": floats(3, 2)})


def test_sequences_of_a_fixed_length():
    source = model(
        """(float[5, n] x, int64 at) => (float[?, n] y, int64 length, float[n] row) {
            parts = SplitToSequence(x, two)  fewer = SequenceErase(parts, zero)  more = SequenceInsert(fewer, x, back)
            mapped = SequenceMap<body = each (float[?, n] p) => (float[?, n] q) { q = Abs(p) }>(more)
            y = ConcatFromSequence<axis = 0>(mapped)  length = SequenceLength(more)
            rows = SplitToSequence<keepdims = 0>(x)  row = SequenceAt(rows, at)
        }""",
        two=np.array(2), zero=np.array(0), back=np.array(-1),
    )  # fmt: skip
    assert_like_onnxruntime(source, {"x": floats(5, 3), "at": -2})


def test_a_loop_that_fills_a_sequence():
    text = """(float[n] x {}) => (float[?, n] y) {{
        empty = SequenceEmpty()
        full = Loop<body = step (int64 i, bool go, seq(float[n]) s) => (bool go, seq(float[n]) longer) {{
            f = Cast<to = 1>(i)  item = Add(x, f)  longer = SequenceInsert(s, item)
        }}>(count, "", empty)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(full)
    }}"""
    assert_like_onnxruntime(model(text.format(""), count=np.array(3)), {"x": floats(2)})
    assert_like_onnxruntime(model(text.format(", int64 count")), *({"x": floats(2), "count": n} for n in (1, 4)))


def test_local_functions_with_attributes_defaults_and_locations():
    source = model("""(float[n] x) => (float[n] y) { a = custom.Twice<slope = 0.5>(x)  [second] y = custom.Leak(a) }
        <domain: "custom", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (x) => (y) { [leak] y = LeakyRelu<alpha: float = @slope>(x) }
        <domain: "custom", opset_import: ["": 18, "custom": 3]>
        Twice <slope> (x) => (y) { a = custom.Leak<slope: float = @slope>(x)  y = custom.Leak<slope: float = @slope>(a) }
    """)  # noqa: E501
    prog = read_onnx(source)
    np.testing.assert_array_equal(pk.interpret(prog, {"x": [-16.0, 3.0]})["y"], [-1, 3])
    assert prog.outputs["y"].op.location.source == "second (Leak) > leak (LeakyRelu)"
