"""`--freeze` and `pirkit simplify`."""

import numpy as np
import onnx
import pytest

from tests.onnx_out.command_line import described, feed_for, lower, model, outputs, pirkit, refusal, simplify

pytestmark = pytest.mark.usefixtures("in_tmp_path")

STATISTICS = {"g": (4,), "b": (4,), "m": (4,), "v": np.float32([1, 2, 0.5, 3])}
NORM = "y = BatchNormalization(c, g, b, m, v)"
IMAGE = "(float[n,4,5,5] x) => (float[n,4,h,w] y)"


def ints(*numbers):
    return np.array(numbers, np.int64)


@pytest.mark.parametrize(
    ("text", "weight", "op_type"),
    [
        (IMAGE + f"{{ c = Conv(x, k)  {NORM} }}", (4, 4, 3, 3), "Conv"),
        (IMAGE + f'{{ c = Conv<group=4, auto_pad="SAME_UPPER">(x, k, b)  {NORM} }}', (4, 1, 3, 3), "Conv"),
        (f"(float[n,4,t] x) => (float[n,4,t] y) {{ c = Conv(x, k)  {NORM} }}", (4, 4, 1), "Conv"),
        (IMAGE + f"{{ c = ConvTranspose<group=2, strides=[2,2]>(x, k)  {NORM} }}", (4, 2, 2, 2), "ConvTranspose"),
        (f"(float[n,3] x) => (float[n,4] y) {{ c = Gemm<transB=1>(x, k, b)  {NORM} }}", (4, 3), "Gemm"),
        (f"(float[n,3] x) => (float[n,4] y) {{ c = Gemm(x, k)  {NORM} }}", (3, 4), "Gemm"),
        (IMAGE + "{ c = Conv(x, k)  s = Mul(c, channel)  y = Add(channel, s) }", (4, 4, 1, 1), "Conv"),
        (IMAGE + "{ p = Pad(x, pads)  y = Conv(p, k) }", (4, 4, 3, 3), "Conv"),
        ("(float[n,3] x) => (float[n,4] y) { t = Transpose(k)  y = MatMul(x, t) }", (4, 3), "MatMul"),
    ],
)
def test_frozen_weights_leave_one_node(text, weight, op_type):
    source = model(text, k=weight, channel=(4, 1, 1), pads=ints(0, 0, 1, 2, 0, 0, 1, 0), **STATISTICS)
    for lowered in (lower(source, op_type, "--freeze --check"), simplify(source)):
        (node,) = lowered.nodes
        assert (node.op_type, node.name) == next((x.op_type, x.name) for x in source.graph.node if x.op_type == op_type)
        assert {each.name for each in lowered.file.graph.initializer} == set(node.input[1:])


def test_without_freeze_the_weights_stay_used_or_not():
    source = model(IMAGE + f"{{ c = Conv(x, k)  {NORM} }}", k=(4, 4, 1, 1), unused=(2,), **STATISTICS)
    lowered = lower(source, "own")
    assert described(lowered.nodes) == described(source.graph.node)
    assert {each.name for each in lowered.file.graph.initializer} == {"k", "unused", *STATISTICS}
    assert "--freeze" in refusal(source, "Conv")["error"]


@pytest.mark.parametrize(
    "text",
    [
        f"(float[n,4,5,5] x) => (float[n,4,5,5] y, float[n,4,5,5] c) {{ c = Conv(x, k)  {NORM} }}",
        f"(float[n,4,5,5] x, float[4,4,1,1] fed) => (float[n,4,5,5] y) {{ c = Conv(x, fed)  {NORM} }}",
        IMAGE + f"{{ d = DequantizeLinear(q, s)  c = Conv(x, d)  {NORM} }}",
        IMAGE + "{ c = Conv(x, k)  y = Add(c, row) }",
        IMAGE + '{ p = Pad<mode="reflect">(x, pads)  y = Conv(p, k) }',
        "(float[n,4] x) => (float[n,4] y) { c = Gemm<transA=0, alpha=2.0>(x, square)  y = Mul(c, s) }",
    ],
    ids=["used twice", "fed", "quantised", "not by channel", "reflected", "scaled"],
)
def test_what_cannot_be_folded_stays_as_it_is(text):
    weights = {"k": (4, 4, 1, 1), "q": np.ones((4, 4, 1, 1), np.int8), "s": np.float32(0.1), "row": (5,)}
    source = model(text, square=(4, 4), pads=ints(0, 0, 1, 1, 0, 0, 1, 1), **weights, **STATISTICS)
    nodes = simplify(source).nodes
    assert len(nodes) < len(source.graph.node) or described(nodes) == described(source.graph.node)


def test_a_weight_that_can_be_fed_is_not_frozen():
    source = model("(float[n,3] x, float[4,3] k) => (float[n,4] y) { t = Transpose(k)  y = MatMul(x, t) }", k=(4, 3))
    assert simplify(source).ops == ["Transpose", "MatMul"]


X = "(float[n,m,8] x) => (float[a,b,c] y)"


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("i = Identity(x)  d = Dropout(i)  c = Cast<to=1>(d)  y = Relu(c)", "Relu"),
        ("y = Identity(x)", "Identity"),
        ("t = Constant<value=bool {1}>()  b = Cast<to=9>(x)  k = And(t, b)  y = Cast<to=1>(k)", "Cast Cast"),
        ("o = Constant<value_float=1.0>()  m = Mul(o, x)  d = Div(m, o)  y = Relu(d)", "Relu"),
        ("r = Relu(x)  y = Identity(r)", "Relu"),
        ("a = Relu(x)  b = Relu(x)  y = Add(a, b)", "Relu Add"),
        ("dead = Exp(x)  y = Relu(x)", "Relu"),
        ("a = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(a)", "Transpose"),
        ("a = Transpose<perm=[1,0,2]>(x)  b = Transpose<perm=[1,0,2]>(a)  y = Relu(b)", "Relu"),
        ("a = Unsqueeze(x, zero)  b = Squeeze(a, zero)  y = Relu(b)", "Relu"),
        ("s = Shape(x)  r = Reshape(x, s)  y = Relu(r)", "Relu"),
        ("s = Shape(x)  e = Expand(x, s)  y = Relu(e)", "Relu"),
        ("s = Slice(x, zero, end, zero)  y = Relu(s)", "Relu"),
        ("c = Concat<axis=0>(x)  y = Relu(c)", "Relu"),
        (
            """s = Shape(x)  lead = Slice(s, zero, two)  t = Concat<axis=0>(lead, two, four)  h = Reshape(x, t)
            p = Softmax(h)  y = Reshape(p, s)""",
            "Reshape Softmax Reshape",
        ),
        (
            """s = Shape(x)  w = Gather(s, two)  e = Equal(w, four)
            y = If(e) <then_branch = t () => (float[n,m,8] u) { u = Exp(x) },
                       else_branch = f () => (float[n,m,8] v) { v = Relu(x) }>""",
            "Relu",
        ),
    ],
)
def test_simplify(body, ops):
    source = model(X + f"{{ {body} }}", zero=ints(0), two=ints(2), four=ints(4), end=ints(np.iinfo(np.int64).max))
    assert simplify(source, "--check", [feed_for(source, size) for size in (1, 3)]).ops == ops.split()


def test_simplify_with_a_fixed_shape_keeps_the_opset_and_the_metadata():
    source = model(X + "{ s = Shape(x)  c = ConstantOfShape<value=float[1] {2}>(s)  y = Add(x, c) }", 11)
    onnx.helper.set_model_props(source, {"author": "someone"})
    lowered = simplify(source, "--shape n=3,m=3 --check")
    assert (lowered.ops, lowered.report["opset"]) == (["Add"], 11)
    assert lowered.file.metadata_props == source.metadata_props


def test_simplify_does_not_merge_or_fold_draws():
    source = model("""(float[99] x) => (float[99] y) {
            a = RandomNormal<shape=[99]>()  b = RandomNormal<shape=[99]>()  d = Sub(a, b)  y = Add(d, x) }""")
    lowered = simplify(source, feeds=[])
    assert described(lowered.nodes) == described(source.graph.node)
    assert outputs(lowered.file, {"x": np.zeros(99)})["y"].any()


@pytest.mark.parametrize(
    "body",
    [
        "<float[n,m,8] g> { g = com.microsoft.SampleOp(x)  y = Relu(g) }",
        "{ s = SplitToSequence<axis=2>(x)  y = SequenceAt(s, one) }",
        """{ y = Loop(three, "", x) <body = l (int64 i, bool go, float[n,m,8] s) => (bool on, float[n,m,8] t) {
            on = Identity(go)  t = Softmax(s) }> }""",
    ],
    ids=["unknown", "sequence", "loop"],
)
def test_simplify_takes_any_model(body):
    source = model(X + body, one=np.int64(1), three=np.int64(3))
    lowered = simplify(source, "--check")
    assert len(lowered.nodes) <= len(source.graph.node) and not lowered.file.functions


def test_simplify_leaves_a_model_that_it_would_make_larger():
    source = model("""(float[4] x, int64 k, bool c) => (float[4] y, float[n,4] z) {
        y, z = Loop(k, c, x) <body = l (int64 i, bool go, float[4] s) => (bool on, float[4] t, float[4] u) {
            t = Relu(s)  u = Exp(s)  m = ReduceMax<keepdims=0>(t)  on = Cast<to=9>(m) }> }""")
    lowered = simplify(source, feeds=[])
    assert lowered.file == source and "unchanged" in lowered.report["notes"][0]


@pytest.mark.parametrize(("line", "message"), [("in.onnx -o out.pir", ".onnx"), ("in.pir -o out.onnx", "pirkit lower")])
def test_simplify_is_for_onnx_files(line, message):
    onnx.save(model(X + "{ y = Relu(x) }"), "in.onnx")
    assert pirkit("lower in.onnx -o in.pir")[0] == 0
    status, printed = pirkit(f"simplify {line}")
    assert status != 0 and message in printed
