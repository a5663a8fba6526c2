"""Lowering never makes a graph worse: what the target takes stays as it is, and the rest costs no more than it must."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.onnx_out.command_line import described, feed_for, lower, model, outputs, pirkit, refusal, simplify
from tests.onnx_out.exporting import op_types

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


SCALE, ZERO, BYTES = np.float32(0.05), np.uint8(3), np.arange(12, dtype=np.uint8).reshape(4, 3)

STAYING = {
    "ReduceSum": model("(float[n,4] x) => (float[n,1] y) { y = ReduceSum<keepdims=1>(x, a) }", a=ints(1)),
    "ReduceMax of ints": model("(int32[n,4] x) => (int32[1,1] y) { y = ReduceMax(x) }"),
    "Resize": model(
        '(float[1,1,4,4] x) => (float[1,1,10,10] y) { y = Resize<mode="nearest">(x, "", s) }', s=floats(1, 1, 2.5, 2.5)
    ),
    "dynamic Resize": model(
        '(float[1,1,h,w] x) => (float[1,1,a,b] y) { y = Resize<mode="cubic", antialias=1>(x, "", s) }',
        s=floats(1, 1, 0.7, 1.3),
    ),
    "MatMulInteger": model(
        """(float[n,4] x) => (int32[n,3] y, float s) {
            q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z, o) }""",
        w=BYTES,
        o=np.uint8(7),
    ),
    "QLinearConv": model(
        "(uint8[1,3,4,4] x) => (uint8[1,4,4,4] y) { y = QLinearConv(x, s, z, w, s, z, s, z) }",
        s=SCALE,
        z=ZERO,
        w=BYTES.reshape(4, 3, 1, 1),
    ),
    "ConvInteger": model(
        "(uint8[1,3,4,4] x) => (int32[1,4,4,4] y) { y = ConvInteger(x, w, z) }", z=ZERO, w=BYTES.reshape(4, 3, 1, 1)
    ),
    "16-bit QDQ": model(
        "(float[n,4] x) => (float[n,4] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }",
        21,
        s=SCALE,
        z=np.int16(5),
    ),
    "NonMaxSuppression": model(
        "(float[1,n,4] b, float[1,1,n] s) => (int64[k,3] y) { y = NonMaxSuppression(b, s, m, t) }",
        m=ints(2),
        t=floats(0.5),
    ),
    "bidirectional LSTM": model(
        """(float[t,2,3] x) => (float[t,2,2,4] y, float[2,2,4] h) {
            y, h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }""",
        w=(2, 16, 3),
        r=(2, 16, 4),
    ),
    "last state of a GRU": model(
        '(float[5,2,3] x) => (float[1,2,4] h) { "", h = GRU<hidden_size=4>(x, w, r) }', w=(1, 12, 3), r=(1, 12, 4)
    ),
    "dequantised Gemm": model(
        "(float[n,3] x) => (float[n,4] y) { d = DequantizeLinear(w, s, z)  y = Gemm<transB=1>(x, d, b) }",
        w=BYTES,
        s=SCALE,
        z=ZERO,
        b=(4,),
    ),
    "dequantised bias": model(
        "(float[n,4] x) => (float[n,4] y) { d = DequantizeLinear(b, s)  y = Add(x, d) }",
        b=np.arange(4, dtype=np.int32),
        s=SCALE,
    ),
    "a norm's steps": model(
        """(float[n,4] x) => (float[n,4] y) {
            m = ReduceMean(x, a)  [ "/embeddings/LayerNorm/Sub" ] d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, a)
            e = Add(v, eps)  r = Sqrt(e)  y = Div(d, r) }""",
        a=ints(-1),
        two=np.float32(2),
        eps=np.float32(1e-5),
    ),
    "dynamic broadcast": model("(float[n] a, float[m] b) => (float[k] y) { s = Add(a, b)  y = Mul(s, a) }"),
    "Softmax and Log": model("(float[n,4] x) => (float[n,4] y) { s = Softmax(x)  y = Log(s) }"),
    "TopK": model("(float[n,4] x) => (float[n,2] v, int64[n,2] i) { v, i = TopK(x, k) }", k=ints(2)),
    "NonZero": model("(float[n] x) => (float[1,k] y) { i = NonZero(x)  y = Gather(x, i) }"),
    "Slice to the end": model(
        "(float[n,4] x) => (float[k,4] y) { y = Slice(x, a, b) }", a=ints(1), b=ints(np.iinfo(np.int64).max)
    ),
    "a size from data": model("(int64 n) => (int64[k] y) { y = Range(a, n, b) }", a=np.int64(0), b=np.int64(1)),
    "Expand to a shape": model("(float[n,1] x, float[n,m] z) => (float[n,m] y) { s = Shape(z)  y = Expand(x, s) }"),
}


@pytest.mark.parametrize("name", STAYING)
def test_nodes_that_the_target_takes_stay(name):
    source = STAYING[name]
    lowered = lower(source, "own")
    assert described(lowered.nodes) == described(source.graph.node)
    typed = {value.name for value in (*lowered.file.graph.value_info, *lowered.file.graph.output)}
    assert typed == {name for node in source.graph.node for name in node.output if name}


@pytest.mark.parametrize("name", STAYING)
def test_simplify_adds_nothing(name):
    assert simplify(STAYING[name]).ops == [node.op_type for node in STAYING[name].graph.node]


def test_a_node_stays_beside_one_that_is_rewritten():
    source = model(
        "(float[n,4] x) => (float[n,4] y) { a = Sub(x, w)  b = Softsign(a)  y = MatMul(b, m) }", w=(4,), m=(4, 4)
    )
    nodes = lower(source, "Sub,MatMul,Abs,Add,Div").nodes
    assert described([nodes[0], nodes[-1]]) == described(source.graph.node[::2])


X = "(float[2,3,4,4] x) => (float[a,b,c,d] y)"
OLD = {
    "Softmax": model(X + "{ y = Softmax(x) }", 11),
    "last Softmax": model(X + "{ y = Softmax<axis=3>(x) }", 9),
    "LogSoftmax": model(X + "{ y = LogSoftmax<axis=2>(x) }", 12),
    "Hardmax": model(X + "{ y = Hardmax(x) }", 11),
    "Clip": model(X + "{ y = Clip<min=-0.5>(x) }", 10),
    "Pad": model(X + "{ y = Pad<pads=[0,0,1,2,0,0,2,1], value=1.5>(x) }", 10),
    "Resize-10": model(X + "{ y = Resize(x, s) }", 10, s=floats(1, 1, 2.5, 0.6)),
    "Resize-11": model(X + "{ y = Resize(x, e, e, s) }", 11, e=floats(), s=ints(2, 3, 7, 5)),
    "Resize for tf": model(
        X + '{ y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, s) }',
        11,
        e=floats(),
        s=floats(1, 1, 2, 2),
    ),
    "Upsample": model(X + '{ y = Upsample<mode="linear">(x, s) }', 9, s=floats(1, 1, 2, 2)),
    "Slice": model(X + "{ y = Slice<starts=[1], ends=[-1], axes=[2]>(x) }", 9),
    "Squeeze": model(X + "{ u = Unsqueeze<axes=[0,3]>(x)  r = Relu(u)  y = Squeeze<axes=[0,3]>(r) }", 11),
    "reductions": model(X + "{ s = ReduceSum<axes=[1]>(x)  y = ReduceMax<axes=[-1]>(s) }", 11),
    "Split": model(X + "{ y, z = Split<axis=2, split=[1,3]>(x) }", 11),
    "even Split": model("(float[2,n,4,m] x) => (float[a,b,c,d] y) { z, y = Split<axis=2>(x) }", 13),
    "TopK": model(X + "{ y, i = TopK<k=2>(x) }", 9),
    "Dropout": model(X + "{ y = Dropout<ratio=0.3>(x) }", 10),
    "BatchNormalization": model(
        X + "{ y = BatchNormalization<spatial=1>(x, w, w, w, v) }", 7, w=(3,), v=floats(1, 2, 3)
    ),
    "Scatter": model(X + "{ y = Scatter<axis=3>(x, i, u) }", 9, i=np.ones((2, 3, 4, 1), np.int64), u=(2, 3, 4, 1)),
    "GridSample": model(X + '{ y = GridSample<mode="bicubic">(x, g) }', 16, g=(2, 3, 3, 2)),
    "RoiAlign": model(X + "{ y = RoiAlign(x, r, i) }", 10, r=floats([0, 0, 2, 3]), i=ints(1)),
    "DFT": model("(float[2,3,4,1] x) => (float[a,b,c,d] y) { y = DFT(x) }", 17),
    "OneHot": model("(int64[2,3,4] x) => (float[a,b,c,d] y) { y = OneHot(x, d, v) }", 9, d=ints(3), v=floats(0, 1)),
    "Max": model(X + "{ r = Relu(x)  y = Max(x, r) }", 7),
}


@pytest.mark.parametrize("name", OLD)
def test_an_old_model_lowers_to_its_own_ops(name):
    assert len(lower(OLD[name], "own", tolerance=1e-4).nodes) <= len(OLD[name].graph.node)


@pytest.mark.parametrize("name", OLD)
def test_an_old_node_keeps_its_meaning_in_a_new_opset(name):
    every_op = ",".join(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
    assert lower(OLD[name], every_op, "--opset 21", tolerance=1e-4).report["opset"] == 21


def test_a_negative_index_of_an_old_one_hot_stays_off():
    file = lower(OLD["OneHot"], "OneHot,Equal,Where,Reshape", "--opset 18").file
    assert not outputs(file, {"x": np.full((2, 3, 4), -1)})["y"].any()


def test_a_new_node_in_an_old_opset():
    source = model(X + "{ s = Softmax<axis=1>(x)  y = ReduceSum(s, a) }", a=ints(2))
    assert lower(source, "Softmax,Transpose,ReduceSum", "--opset 11").counts["Softmax"] == 1


def test_what_depends_on_no_input_is_folded():
    source = model(
        """(float[2,4] x) => (float[2,4] y) {
            s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  f = Cast<to=1>(r)  p = Sin(f)
            c = ConstantOfShape<value=float[1] {2}>(s)  q = Mul(p, c)  y = Add(x, q) }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    assert lower(source, "own").ops == lower(source, "Add").ops == ["Add"]


def test_folding_does_not_make_the_file_clearly_larger():
    source = model(
        """(float[1] x) => (float[512,512] y) {
            r = Range(zero, n, one)  c = Unsqueeze(r, a)  m = Mul(r, c)  y = Add(x, m) }""",
        zero=np.float32(0),
        one=np.float32(1),
        n=np.float32(512),
        a=ints(1),
    )
    assert lower(source, "own").file.ByteSize() < 10_000 > simplify(source).file.ByteSize()


RANK_4 = {
    "GlobalAveragePool": (model(X + "{ y = GlobalAveragePool(x) }"), "ReduceMean,Reshape"),
    "GlobalAveragePool by sums": (model(X + "{ y = GlobalAveragePool(x) }"), "ReduceSum,Div,Mul,Reshape"),
    "GlobalMaxPool": (model(X + "{ y = GlobalMaxPool(x) }"), "ReduceMax,Reshape"),
    "GroupNormalization": (
        model("(float[2,6,4,4] x) => (float[2,6,4,4] y) { y = GroupNormalization<num_groups=3>(x, w, w) }", 21, w=(6,)),
        "ReduceMean,Sub,Mul,Add,Div,Sqrt,Reshape",
    ),
    "DepthToSpace": (
        model("(float[2,8,3,3] x) => (float[2,2,6,6] y) { y = DepthToSpace<blocksize=2>(x) }"),
        "Reshape,Transpose",
    ),
    "SpaceToDepth": (model(X + "{ y = SpaceToDepth<blocksize=2>(x) }"), "Reshape,Transpose"),
    "grouped Conv": (
        model("(float[2,4,5,5] x) => (float[2,6,3,3] y) { y = Conv<group=2>(x, w) }", w=(6, 2, 3, 3)),
        "MatMul,Slice,Concat,Reshape,Transpose,Add",
    ),
}


@pytest.mark.parametrize("name", RANK_4)
def test_ranks_stay_low(name):
    assert max(len(each.shape.dim) for each in lower(*RANK_4[name]).types) == 4
    assert max(len(each.shape.dim) for each in lower(RANK_4[name][0]).types) == 4


@pytest.mark.parametrize(
    ("body", "target"),
    [
        ("Gelu(x)", "Erf,Mul,Add,Div"),
        ('Gelu<approximate="tanh">(x)', "Tanh,Mul,Add,Div"),
        ("HardSwish(x)", "Mul,Add,Less,Where"),
        ("Softsign(x)", "Abs,Add,Div"),
    ],
)
def test_float16_needs_no_cast(body, target):
    lowered = lower(model(f"(float16[n,4] x) => (float16[n,4] y) {{ y = {body} }}", 20), target)
    assert {each.elem_type for each in lowered.types} - {TensorProto.BOOL} == {TensorProto.FLOAT16}


@pytest.mark.parametrize(
    "source",
    [
        model(X + '{ y = Resize<mode="linear">(x, "", s) }', s=floats(1, 1, 2.5, 1.5)),
        model(X + '{ y = Resize<mode="cubic">(x, "", "", s) }', s=ints(2, 3, 7, 3)),
        model("(float[1,32,1] x) => (float[1,a,b,2] y) { y = STFT(x, n, w) }", n=np.int64(4), w=(8,)),
        model("(float[1,t,1] x) => (float[1,a,b,2] y) { y = STFT(x, n, w) }", n=np.int64(2), w=(2,)),
        model("(float[2,8,1] x) => (float[2,8,2] y) { y = DFT(x) }"),
    ],
    ids=["linear", "cubic", "STFT", "dynamic STFT", "DFT"],
)
def test_no_float64_appears(source):
    lowered = lower(source, tolerance=1e-4)
    kinds = {each.elem_type for each in lowered.types} | {each.data_type for each in lowered.file.graph.initializer}
    assert TensorProto.DOUBLE not in kinds


@pytest.mark.parametrize("dtype", ["float16", "float"])
def test_division_by_a_reciprocal_is_an_approximation(dtype):
    source = model(f"({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] y) {{ q = Div(a, b)  y = Floor(q) }}")
    assert "--allow-approximate" in refusal(source, "Reciprocal,Mul,Floor")["error"]
    (approximation,) = lower(source, "Reciprocal,Mul,Floor", "--allow-approximate", []).report["approximations"]
    assert approximation["sources"] == ["/node/q (Div)"]


@pytest.mark.parametrize("divisor", [8, 41, 1e-5])
def test_division_by_a_constant_is_exact_or_refused(divisor):
    source = model("(float[n] a) => (float[n] y) { q = Div(a, b)  y = Floor(q) }", b=np.float32(divisor))
    feed = {"a": np.arange(200, dtype=np.float32) * np.float32(divisor)}
    if divisor == 8:
        lower(source, "Mul,Floor", feeds=[feed])
    else:
        assert "--allow-approximate" in refusal(source, "Mul,Floor")["error"]


@pytest.mark.parametrize("flags", ["", "--freeze"])
def test_division_by_weights_is_a_product(flags):
    text = "(float[n,3,2] x) => (float[n,3,2] y) { y = Div(x, std) }"
    assert lower(model(text, std=floats([0.229], [0.224], [-3])), "Mul", f"--check {flags}").ops == ["Mul"]
    feed = {"x": np.full((1, 3, 2), 1e-30, np.float32)}  # the reciprocal of 1e-39 overflows, and the quotient does not
    lower(model(text, std=floats([1], [1e-39], [3])), "Mul", flags, [feed])


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"])
@pytest.mark.parametrize("opset", [11, 18])
def test_a_rewritten_reduction_keeps_its_axes_itself(op_type, opset):
    source = model(f"(float[n,3,m] x) => (float[1,3,1] y) {{ y = {op_type}(x, a) }}", a=ints(2, 0))
    assert lower(source, "", f"--opset {opset}").ops == [op_type]


BODY = """<body = b (int64 i, bool go, float[n,4] s) => (bool on, float[n,4] t) {
    f = Cast<to=1>(i)  t = Add(s, f)  m = ReduceMax<keepdims=0>(t)  on = %s }>"""


@pytest.mark.parametrize(
    ("controls", "goes_on"),
    [
        ("k, c", "Greater(bound, m)"),
        ('"", c', "Greater(bound, m)"),
        ("k, c", "Identity(go)"),
        ('four, ""', "Identity(go)"),
    ],
)
def test_a_loop_needs_no_op_that_the_source_lacks(controls, goes_on):
    text = f"(float[n,4] x, int64 k, bool c) => (float[n,4] y) {{ y = Loop({controls}, x) {BODY % goes_on} }}"
    source = model(text, bound=np.float32(9), four=np.int64(4))
    feeds = [
        feed_for(source) | {"k": np.array(k), "c": np.array(c)}
        for k, c in [(3, True), (9, True), (0, True), (2, False)]
    ]
    for lowered in lower(source, ",".join(op_types(source)), feeds=feeds), simplify(source, feeds=feeds):
        assert lowered.ops == ["Loop"] and lowered.counts.total() <= 5


NEEDY = model(
    """(float[1,2,n] x) => (float[1,2,k] y) {
        a = Softplus(x)  b = LeakyRelu(a)  c = ConvTranspose<strides=[2]>(b, w)  s = Softmax(c)
        r = Resize<mode="linear">(s, "", f)  t = Tanh(r)  l = LayerNormalization<axis=1>(t, one)  y = Ceil(l) }""",
    w=(2, 2, 3),
    f=floats(1, 1, 2),
    one=floats(1),
)


@pytest.mark.parametrize("target", ["Add", "Conv,MatMul,Mul,Reshape", "Exp,Reciprocal,Where,Less,Shape,Gather"])
@pytest.mark.slow
def test_following_the_error_closes_every_gap(target):
    report = refusal(NEEDY, target)
    assert report["error"].endswith("add to the target: " + ", ".join(report["add"]))
    lower(NEEDY, ",".join([target, *report["add"]]), feeds=[])


def test_following_the_error_where_one_op_brings_the_need_for_another():
    source = model("(float[n,m] x) => (float[k] y) { s = Sigmoid(x)  r = Reshape(s, a)  y = Softsign(r) }", a=ints(-1))
    lower(source, ",".join(["Abs", *refusal(source, "Abs")["add"]]))


@pytest.mark.parametrize(("spelling", "size"), [("past + 1", 128), ("past+1", 128), ("2*past", 254), ("past + n", 130)])
def test_a_fixed_size_settles_the_dims_that_are_written_in_it(spelling, size):
    source = model(
        f'(float[past,n] k, float["{spelling}"] m) => (float[a] y, float[b,c] z) {{ y = Relu(m) z = Abs(k) }}'
    )
    lowered = lower(source, "own", "--shape past=127,n=3", [])
    assert [[dim.dim_value for dim in each.shape.dim] for each in lowered.types[:3]] == [[127, 3], [size], [size]]


def test_the_summary_counts_the_sources_nodes():
    onnx.save(STAYING["a norm's steps"], "in.onnx")
    assert "7 ops became 7" in pirkit("lower in.onnx -o out.onnx --target ReduceMean,Sub,Pow,Add,Sqrt,Div")[1]
    assert "7 ops became" in pirkit("lower in.onnx -o out.onnx")[1]


@pytest.mark.parametrize("flags", ["", "--opset 13", "--opset 21"])
def test_keeping_an_op_that_the_model_lacks(flags):
    assert lower(STAYING["TopK"], "", f"--keep Gelu {flags}").report["notes"] == ["kept no Gelu: the model has none"]


@pytest.mark.parametrize("name", ["SampleOp", "com.microsoft.SampleOp", "com.microsoft::SampleOp"])
def test_keeping_an_unknown_op(name):
    source = model("(float[n,4] x) => (float[n,4] y) { r = Relu(x)  y = com.microsoft.SampleOp(r) }")
    lowered = lower(source, "Relu", f"--keep {name}")
    assert described(lowered.nodes) == described(source.graph.node) and not lowered.report["notes"]
