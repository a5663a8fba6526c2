"""Sizes that a model computes with tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pirkit as pk
from tests.onnx_in.models import assert_like_onnxruntime, floats, model, read_onnx


def ints(*values):
    return np.array(values, np.int64)


def output_shape(prog):
    return [str(size) for size in next(iter(prog.outputs.values())).shape]


def test_a_shape_chain_becomes_dims_and_leaves_no_op(run):
    source = model(
        """(float[batch, seq, 6] x) => (float[?, ?, ?] y) {
            s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)  h = Gather(s, two)
            rows = Mul(b, n)  half = Div(h, two)
            r = Unsqueeze(rows, axes)  k = Unsqueeze(half, axes)
            target = Concat<axis = 0>(r, k, rest)
            y = Reshape(x, target)
        }""",
        zero=np.array(0), one=np.array(1), two=np.array(2), axes=ints(0), rest=ints(-1),
    )  # fmt: skip
    prog = assert_like_onnxruntime(source, {"x": floats(2, 3, 6)}, {"x": floats(1, 5, 6)}, run=run)
    assert output_shape(prog) == ["batch*seq", "3", "2"]
    assert prog.op_counts() == {"reshape": 1}
    assert not prog.state


def test_pytorchs_expand_idiom_keeps_its_dims():
    source = model(
        """(float[1, n] x, float[b] like) => (float[?, ?] y) {
            s = Shape(like)  wanted = Concat<axis = 0>(s, keep)  rank = Shape(wanted)
            ones = ConstantOfShape<value = int64[1] {1}>(rank)  kept = Equal(wanted, keep)
            target = Where(kept, ones, wanted)  y = Expand(x, target)
        }""",
        keep=ints(-1),
    )
    assert output_shape(assert_like_onnxruntime(source, {"x": floats(1, 3), "like": floats(4)})) == ["b", "n"]


def test_sizes_scaled_in_floating_point_stay_dims():
    source = model(
        """(float[n] x) => (float[?] y) {
            s = Shape(x)  f = Cast<to = 1>(s)  scaled = Mul(f, scale)  low = Floor(scaled)
            size = Cast<to = 7>(low)  y = ConstantOfShape(size)
        }""",
        scale=np.array(1.5, np.float32),
    )
    prog = assert_like_onnxruntime(source, *({"x": floats(n)} for n in (0, 1, 7)))
    assert output_shape(prog) == ["((3*n) // 2)"]
    with pytest.raises(pk.PirError, match="no parameter or buffer 'scale'"):
        prog.state["scale"] = 2.0


def test_a_weight_is_either_built_in_or_can_be_assigned():
    source = model(
        """(float[n] x) => (float[n] y, float top) {
            clipped = Clip(x, , top)  squared = Pow(clipped, two)  raised = Pow(squared, learnt)  y = Mul(raised, top)
        }""",
        top=np.array(0.5, np.float32),
        two=np.array(2, np.float32),
        learnt=np.array(1.5, np.float32),
    )
    prog = assert_like_onnxruntime(source, {"x": floats(5)})
    assert list(prog.state) == ["learnt"] and not prog.frozen
    prog.state["learnt"] = 0.5
    assert pk.interpret(prog, {"x": [-4, 4]})["y"].tolist() == [2, 0.25]


@given(
    st.lists(
        st.tuples(st.sampled_from(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"]), st.integers(-5, 5)), max_size=4
    )
)
def test_arithmetic_on_dims_is_that_of_onnx(steps):
    lines = " ".join(f"s{i + 1} = {op}(s{i}, c{i})" for i, (op, _) in enumerate(steps))
    operands = {f"c{i}": ints(value or 1, 3) for i, (_, value) in enumerate(steps)}
    text = f"(float[a, b] x) => (int64[2] y) {{ s0 = Shape(x) {lines} y = Identity(s{len(steps)}) }}"
    prog = assert_like_onnxruntime(model(text, **operands), *({"x": floats(n, 7 - n)} for n in (0, 1, 6)))
    assert set(prog.op_counts()) <= {"dim_value", "constant", "reshape", "concat"}


BOUNDS = st.sampled_from([-(2**63), -9, -3, -1, 0, 1, 2, 9, 2**62])


@given(BOUNDS, BOUNDS, st.sampled_from([-2, -1, 1, 3]), st.booleans(), st.sampled_from(["n", "4"]))
def test_slice_clamps_as_onnx_does(start, end, step, at_run_time, size):
    bounds = {"start": ints(start), "end": ints(end)}
    inputs = ", int64[1] start, int64[1] end" * at_run_time
    text = f"(float[{size}] x {inputs}) => (float[?] y) {{ y = Slice(x, start, end, axes, steps) }}"
    source = model(text, axes=ints(0), steps=ints(step), **({} if at_run_time else bounds))
    lengths = (0, 1, 4) if size == "n" else (4,)
    assert_like_onnxruntime(source, *({"x": floats(n)} | (bounds if at_run_time else {}) for n in lengths))


@pytest.mark.parametrize(
    ("op", "shape", "values"),
    [
        ("Reshape", (2, 6), [(3, 4), (-1, 2), (0, -1)]),
        ("Expand", (3, 1), [(1, 1), (3, 4)]),
        ("Tile", (2, 3), [(1, 2), (0, 1)]),
        ("Pad", (3,), [(1, 2), (-1, 3)]),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_that_come_with_the_feed(op, shape, values, dynamic):
    declared = ", ".join("?" if dynamic else str(size) for size in shape)
    source = model(f"(float[{declared}] x, int64[2] s) => (float[] y) {{ y = {op}(x, s) }}")
    assert_like_onnxruntime(source, *({"x": floats(*shape), "s": ints(*sizes)} for sizes in values))


def test_expand_of_a_dynamic_size_that_is_1_or_wrong(run):
    source = model("(float[a] x, float[b] like) => (float[?] y) { s = Shape(like) y = Expand(x, s) }")
    prog = assert_like_onnxruntime(source, *({"x": floats(n), "like": floats(3)} for n in (1, 3)), run=run)
    with pytest.raises(pk.PirError, match="does not broadcast"):
        run(prog, {"x": floats(2), "like": floats(3)})


def test_expand_refuses_a_fed_size_that_does_not_fit():
    prog = read_onnx(model("(float[3] x, int64[1] s) => (float[?] y) { y = Expand(x, s) }"))
    for size in (0, 2):
        with pytest.raises(pk.PirError, match="does not broadcast"):
            pk.interpret(prog, {"x": floats(3), "s": [size]})


def test_a_backward_slice_from_a_dim_before_the_start_takes_the_first_element():
    source = model(
        """(float[n] x, float[m] z) => (float[?] y) {
            s = Shape(z)  start = Neg(s)  y = Slice(x, start, end, axes, steps)
        }""",
        end=ints(-(2**63)),
        axes=ints(0),
        steps=ints(-1),
    )
    assert_like_onnxruntime(source, *({"x": floats(n), "z": floats(m)} for n in (0, 3) for m in (0, 2, 5)))


def test_a_range_refuses_a_fed_step_of_0():
    source = model("(int64 a, int64 b, int64 step) => (int64[?] y) { y = Range(a, b, step) }")
    prog = assert_like_onnxruntime(source, {"a": 10, "b": 3, "step": -3})
    with pytest.raises(pk.PirError, match="must not be 0"):
        pk.interpret(prog, {"a": 10, "b": 3, "step": 0})


def test_sizes_found_in_data_flow_on(run):
    source = model(
        """(float[n] x) => (float[?, ?] y, float[?] top) {
            kept = Greater(x, zero)  at = NonZero(kept)  k = Shape<start = 1>(at)
            top, where = TopK(x, k)  square = Concat<axis = 0>(k, k)  y = Expand(top, square)
        }""",
        zero=np.array(0, np.float32),
    )
    assert_like_onnxruntime(source, {"x": floats(9)}, {"x": -np.ones(3, np.float32)}, run=run)


def test_an_input_that_decides_a_rank_must_be_bound():
    source = model("(float[2, 1] x, int64[1] axes) => (float[] y) { [squeezer] y = Squeeze(x, axes) }")
    with pytest.raises(pk.PirError, match=r"(?s)constants=\{'axes'.*squeezer"):
        read_onnx(source)
    prog = read_onnx(source, constants={"axes": [1]})
    assert list(prog.inputs) == ["x"]
    assert output_shape(prog) == ["2"]
    with pytest.raises(pk.PirError, match="did you mean 'axes'"):
        read_onnx(source, constants={"axis": [1]})
    with pytest.raises(pk.PirError, match="must have shape"):
        read_onnx(source, constants={"axes": [1, 0]})


def test_constants_and_sizes_fix_dims():
    source = model("(float[n, m] x, float[n, 1] w) => (float[n, m] y) { y = Mul(x, w) }")
    assert output_shape(read_onnx(source, constants={"w": floats(3, 1)}, sizes={"m": 2})) == ["3", "2"]
    with pytest.raises(pk.PirError, match="no dynamic size 'batch'"):
        read_onnx(source, sizes={"batch": 1})


def test_squeeze_without_axes_refuses_a_dynamic_size_of_1():
    prog = assert_like_onnxruntime(model("(float[n, 1] x) => (float[] y) { y = Squeeze(x) }"), {"x": floats(3, 1)})
    with pytest.raises(pk.PirError, match="cannot be 1"):
        pk.interpret(prog, {"x": floats(1, 1)})


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [0, 2]>(x)"),
        (7, 'y = Pad<pads = [0, 0, 2, 1, 0, 1], mode = "reflect">(x)'),
        (10, "y = Pad<pads = [0, 1, 2, 1, 0, -1], value = 2.5>(x)"),
        (9, "y, i = TopK<k = 2>(x)"),
        (11, "a, y = Split<axis = -1, split = [1, 3]>(x)"),
        (11, "a = Unsqueeze<axes = [-1, 0]>(x) y = Squeeze<axes = [2]>(a)"),
        (9, "y = Flatten<axis = 3>(x)"),
        (11, "y = Softmax(x)"),
    ],
)
def test_older_opsets_keep_their_meaning(opset, nodes):
    assert_like_onnxruntime(model(f"(float[b, 1, n] x) => (float[] y) {{ {nodes} }}", opset), {"x": floats(2, 1, 4)})


def test_a_spelt_out_log_softmax_is_one_op_and_a_near_miss_is_not():
    text = """(float[3, 3] x) => (float[3, 3] y) {{
        top = ReduceMax(x, last)  s = Sub(x, top)  e = Exp(s)
        total = ReduceSum<keepdims = {}>(e, last)  l = Log(total)  y = Sub(s, l)
    }}"""
    for keepdims in (1, 0):
        prog = assert_like_onnxruntime(model(text.format(keepdims), last=ints(1)), {"x": floats(3, 3)})
        assert (prog.op_counts() == {"log_softmax": 1}) == bool(keepdims)


def test_a_chain_of_crops_keeps_a_short_size():
    crops = " ".join(f"x{i + 1} = Slice(x{i}, start, end)" for i in range(20))
    source = model(f"(float[n] x0) => (float[?] x20) {{ {crops} }}", start=ints(1), end=ints(-1))
    (size,) = output_shape(assert_like_onnxruntime(source, {"x0": floats(45)}, {"x0": floats(3)}))
    assert len(size) < 400
