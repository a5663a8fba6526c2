"""A TOML target: each limit is met by a rewrite or named in the error, and each mistake in the file has its place."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

import pirkit as pk
from tests.onnx_out.command_line import described, lower, model, outputs, pirkit, refusal, toml

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NPU = (Path(__file__).parents[2] / "examples/npu.toml").read_text()
MOVES = "Reshape Transpose Slice Concat Pad Add Mul "


def conv(x, w, attributes="", op_type="Conv"):
    result = ",".join("abcde"[: len(x)])
    channels = w[0] if op_type == "Conv" else w[1]
    return model(
        f"(float{list(x)} x) => (float[{result}] y) {{ y = {op_type}{attributes}(x, w, b) }}", w=w, b=(channels,)
    )


CONVS = {
    "conv1d": (conv((2, 3, 9), (4, 3, 3), "<strides=[2], pads=[1,2], dilations=[2]>"), "ranks = [4]"),
    "dynamic conv1d": (model("(float[n,3,t] x) => (float[n,4,t] y) { y = Conv(x, w) }", w=(4, 3, 1)), "ranks = [4]"),
    "conv3d": (conv((2, 2, 5, 4, 4), (3, 2, 2, 3, 3), "<strides=[2,1,1], pads=[1,1,1,0,1,1]>"), "ranks = [4]"),
    "grouped": (conv((1, 4, 5, 5), (6, 2, 3, 3), "<group=2>"), "attributes.group = [1]"),
    "dilated": (conv((1, 2, 9, 8), (3, 2, 3, 3), "<dilations=[2,3], pads=[2,1,2,1]>"), "attributes.dilations = [1]"),
    "strided": (conv((1, 2, 9, 8), (3, 2, 3, 3), "<strides=[3,2]>"), "attributes.strides = [1, 2]"),
    "padded": (conv((1, 2, 5, 5), (3, 2, 3, 3), "<pads=[1,1,1,1]>"), "attributes.pads = [0]"),
    "padded by name": (conv((1, 2, 5, 5), (3, 2, 3, 3), '<auto_pad="SAME_UPPER">'), "attributes.pads = [0]"),
    "not by name": (conv((1, 2, 5, 5), (3, 2, 3, 3), '<auto_pad="SAME_LOWER">'), 'attributes.auto_pad = ["NOTSET"]'),
    "large": (conv((1, 2, 9, 9), (3, 2, 7, 7)), "attributes.kernel_shape = [1, 3]"),
    "all at once": (
        conv((1, 4, 12), (4, 2, 3), "<group=2, dilations=[2]>"),
        "ranks = [4]\nattributes = { group = [1], dilations = [1] }",
    ),
}


@pytest.mark.parametrize("name", CONVS)
def test_a_conv_past_a_limit_becomes_convs_within_it(name):
    source, limit = CONVS[name]
    lowered = lower(source, toml(MOVES + "Conv Unsqueeze Squeeze", "[limits.Conv]", "constant = [1]", limit))
    assert lowered.counts["Conv"]


def test_a_depthwise_conv():
    lower(conv((1, 8, 5, 5), (8, 1, 3, 3), "<group=8>"), toml(MOVES + "Conv", "limits.Conv.attributes.group = [1]"))


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_a_pool_of_one_axis(op_type):
    source = model(f"(float[2,3,8] x) => (float[2,3,4] y) {{ y = {op_type}<kernel_shape=[2], strides=[2]>(x) }}")
    assert lower(source, toml(f"{op_type} Reshape", f"limits.{op_type}.ranks = [4]")).counts[op_type] == 1


def test_a_transposed_conv_of_one_axis():
    source = conv((1, 2, 5), (2, 3, 4), "<strides=[2]>", "ConvTranspose")
    assert lower(source, toml("ConvTranspose Reshape", "limits.ConvTranspose.ranks = [4]")).counts["ConvTranspose"] == 1
    lower(source, NPU)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("axis", "allowed", "count"), [(1, -1, 3), (0, -1, 3), (2, -1, 1), (-1, 2, 1)])
def test_softmax_on_another_axis(op_type, axis, allowed, count):
    source = model(f"(float[n,3,4] x) => (float[n,3,4] y) {{ y = {op_type}<axis={axis}>(x) }}")
    lowered = lower(source, toml(f"{op_type} Transpose", f"limits.{op_type}.attributes.axis = [{allowed}]"))
    assert len(lowered.nodes) == count


@pytest.mark.parametrize(
    "body",
    [
        "z = Relu(h)",
        "z = Mul(h, w)",
        "z = Transpose<perm=[0,2,1,4,3]>(h)",
        "z = Transpose<perm=[4,3,2,1,0]>(h)",
        "z = Softmax<axis=2>(h)",
        "m = ReduceMean(h, a)  z = Sub(h, m)",
        "z = MatMul(h, square)",
        "p, q = Split<axis=3, num_outputs=2>(h)  z = Concat<axis=3>(q, p)",
        "z = Gather<axis=1>(h, order)",
    ],
)
def test_axes_are_merged_to_lower_a_rank(body):
    source = model(
        f"(float[6,24] x) => (float[12,12] y) {{ h = Reshape(x, five)  {body}  y = Reshape(z, two) }}",
        five=np.array([2, 3, 2, 4, 3]),
        two=np.array([12, 12]),
        w=(3, 1, 4, 1),
        square=(3, 3),
        a=np.array([1, 3]),
        order=np.array([2, 0, 1]),
    )
    lower(source, NPU)


def test_an_op_that_takes_one_rank():
    source = model("(float[3,4] x) => (float[3,2] y) { a = Add(x, b)  y = MatMul(a, w) }", b=(4,), w=(4, 2))
    lower(source, toml("Add MatMul Reshape", "limits.Add.ranks = [4]", "limits.MatMul.ranks = [3]"))


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("Relu(x)", "ranks = [4]"),
        ("Gelu(x)", "ranks = [1]"),
        ("Clip(x, low)", "ranks = [4]"),
        ("LayerNormalization<axis=0>(x, square)", "attributes.axis = [-1]"),
        ("LayerNormalization(x, b, b)", "ranks = [4]"),
        ("Gemm(x, square, b)", "attributes.transB = [1]"),
        ("Gemm<transB=1, alpha=2.0>(x, square, b)", "attributes.transB = [0]"),
        ("ReduceMean<keepdims=0>(x, first)", "attributes.keepdims = [1]"),
        ("ReduceMean(x, first)", "attributes.keepdims = [0]"),
        ("ReduceMax<keepdims=0>(x, first)", "attributes.keepdims = [1]"),
        ("ReduceSum(x, first)", "attributes.axes = [-1]"),
    ],
)
def test_a_node_is_brought_within_its_limit_by_views_alone(body, limit):
    result, op_type = "k" if "keepdims" in body else "k,m", body.replace("<", "(").partition("(")[0]
    weights = {"square": (4, 4), "b": (4,), "low": np.float32(0.5), "first": np.array([0])}
    source = model(f"(float[4,4] x) => (float[{result}] y) {{ y = {body} }}", 20, **weights)
    assert lower(source, toml(f"{op_type} Reshape Transpose", f"limits.{op_type}.{limit}")).counts[op_type] == 1


INTEGERS = [
    "(int64[2,3] i) => (float[2,3,4] y) { y = Gather(table, i) }",
    "(int64[2,3] i) => (int64[2,3] y) { a = Mul(i, three)  y = Add(a, i) }",
    "(int64[2,3] i) => (float[2,3] y) { e = Equal(i, three)  n = Not(e)  y = Cast<to=1>(n) }",
    "(float[2,3] x) => (int64[2,3] y) { y = Cast<to=7>(x) }",
    "(int32[2,3] i) => (float[2,3,4] y) { j = Cast<to=7>(i)  y = Gather(table, j) }",
    "(double[2,3] x) => (double[2,3] y) { y = Tanh(x) }",
    "(float[2,8] x) => (float[2,7] y) { y = Slice(x, one, end, one) }",
]


@pytest.mark.parametrize("text", INTEGERS)
def test_no_64_bit_types(text):
    source = model(text, table=(3, 4), three=np.int64(3), one=np.array([1]), end=np.array([np.iinfo(np.int64).max]))
    assert len(lower(source, NPU, tolerance=1e-6).nodes) <= len(source.graph.node)


@pytest.mark.slow
def test_an_op_that_only_gives_int64():
    source = model("(float[2,5] x) => (int64[2,1] y) { y = ArgMax<axis=1>(x) }")
    lower(source, NPU.replace('"Gather",', '"Gather", "ArgMax", "ReduceMin",'))
    assert "int64" in refusal(source, toml("ArgMax", 'dtypes = ["float32", "int32"]'))["error"]


def test_a_constant_that_int32_cannot_hold():
    source = model("(int64[2] i) => (int64[2] y) { y = Add(i, large) }", large=np.int64(2**40))
    assert "does not fit in int32" in refusal(source, NPU)["error"]


@pytest.mark.parametrize("number", ["int32", "float32"])
@pytest.mark.parametrize(
    "text",
    [
        "(bool[4] a, bool[4] b) => (bool[4] y) { n = Not(a)  o = Or(n, b)  x = Xor(o, a)  y = And(x, b) }",
        "(bool[4] a, float[4] x) => (float[4] y) { f = Cast<to=1>(a)  y = Mul(f, x) }",
        "(bool[2,2] a, bool[2,2] b) => (bool[4,2] y) { t = Transpose(a)  y = Concat<axis=0>(t, b) }",
    ],
)
def test_bool_as_a_number(text, number):
    ops = "Add Sub Mul Max Min Abs Cast Not And Or Xor Transpose Concat"
    lower(model(text), toml(ops, f'dtypes = ["float32", "{number}"]'), "--check")


def test_a_mask_without_bool():
    source = model(
        "(int64[4] m, float[4] x) => (float[4] y) { e = Equal(m, z)  y = Where(e, low, x) }",
        z=np.int64(0),
        low=np.float32(-9),
    )
    target = toml("Add Sub Mul Max Min Abs Cast Equal Where", 'dtypes = ["float32", "int32"]')
    lower(source, target, "--allow-approximate")


HALF = toml("MatMul Add Mul Exp Softmax Relu", 'dtypes = ["float16"]')


def test_float16_is_an_approximation():
    source = model("(float[n,4] x) => (float[n,4] y) { m = MatMul(x, w)  y = Softmax(m) }", w=(4, 4))
    assert "--allow-approximate" in refusal(source, HALF)["error"]
    lowered = lower(source, HALF, "--allow-approximate --check", tolerance=5e-3)
    assert described(lowered.nodes) == described(source.graph.node)
    assert {each.elem_type for each in lowered.types} == {TensorProto.FLOAT16}
    assert lowered.report["approximations"][0]["by"] == "float16" and lowered.report["overflows"] == []


def test_the_report_names_what_overflows_float16():
    source = model(
        """(float[n,4] x) => (float[n,4] y, float[n,4] z) {
            a = Add(x, mask)  y = Softmax(a)  b = Mul(x, large)  c = Mul(b, b)  z = Mul(c, tiny) }""",
        mask=np.float32([0, 0, -1e9, 0]),
        large=np.float32(1000),
        tiny=np.float32(1e-4),
    )
    lowered = lower(source, HALF, "--allow-approximate", [])
    assert set(lowered.report["overflows"]) == {"mask", "/node/a (Add)", "/node/y (Softmax)", "/node/c (Mul)"}
    assert outputs(lowered.file, {"x": np.zeros((1, 4))})["y"][0, 2] == 0


def test_an_op_that_lacks_a_dtype_gets_a_wider_one():
    source = model("(float16[4] x) => (float16[4] y) { e = Exp(x)  y = Add(e, x) }")
    assert lower(source, toml("Exp Add Cast", 'limits.Exp.dtypes = ["float32"]')).ops == ["Cast", "Exp", "Cast", "Add"]


def test_an_operand_that_must_be_constant_is_folded():
    source = model(
        "(float[1,2,4,4] x) => (float[1,3,2,2] y) { t = Transpose<perm=[1,0,2,3]>(w)  s = Mul(t, g)  y = Conv(x, s) }",
        w=(2, 3, 3, 3),
        g=(3, 1, 1, 1),
    )
    assert lower(source, NPU).ops == ["Conv"]
    assert lower(source, "own").ops == ["Transpose", "Mul", "Conv"]


def test_a_conv_by_an_input_becomes_products():
    source = model("(float[1,2,4,4] x, float[3,2,3,3] w) => (float[1,3,2,2] y) { y = Conv(x, w) }")
    assert "Conv" not in lower(source, NPU).ops


SOFTMAX = model("(float[n,3,4] x) => (float[n,3,4] y) { y = Softmax<axis=1>(x) }")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (SOFTMAX, toml("Softmax", "limits.Softmax.attributes.axis = [-1]"), "limits.Softmax.attributes.axis is [-1]"),
        (SOFTMAX, toml("Softmax", "limits.Softmax.ranks = [2]"), "limits.Softmax.ranks is [2]"),
        (SOFTMAX, toml("Softmax", 'limits.Softmax.dtypes = ["float16"]'), "limits.Softmax.dtypes is ['float16']"),
        (SOFTMAX, toml("Softmax", "limits.Softmax.constant = [0]"), "limits.Softmax.constant has 0"),
        (SOFTMAX, toml("Softmax", "max_rank = 2"), "max_rank is 2"),
        (SOFTMAX, toml("Softmax", "static_shapes = true"), "--shape n=SIZE"),
        (SOFTMAX, toml("Softmax", 'dtypes = ["int32"]'), "dtypes lack float32"),
        (CONVS["grouped"][0], toml("Conv", "limits.Conv.attributes.group = [1]"), "group is [1], but the node has 2"),
        (CONVS["conv1d"][0], toml("Conv", "limits.Conv.ranks = [4]"), "limits.Conv.ranks is [4]"),
        (
            model("(float[4] x) => (int64[1,k] y) { y = NonZero(x) }"),
            toml("NonZero", "static_shapes = true"),
            "static_shapes is set",
        ),
        (
            model("(float[4] x) => (int8[4] y) { y = Cast<to=3>(x) }"),
            toml("Cast", 'limits.Cast.dtypes = ["float32", "int32"]'),
            "but the node has int8",
        ),
    ],
)
def test_the_error_names_the_limit(source, target, message):
    assert message in refusal(source, target)["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('ops = ["Softmax"]\nmax_rank = = 4', "line 2"),
        ('ops = ["Softmax"]\nops = ["Add"]', "line 2"),
        ("max_rank = 4", "ops must be a list of names, but is missing"),
        ("ops = []", "names no op"),
        ('ops = "Softmax"', "ops must be a list"),
        ('ops = ["Softmx"]', "ops: 'Softmx' is no ONNX op; did you mean 'Softmax'"),
        (toml("Softmax", "maxrank = 4"), "no key maxrank; did you mean 'max_rank'"),
        (toml("Softmax", 'max_rank = "4"'), "max_rank must be"),
        (toml("Softmax", 'static_shapes = "yes"'), "static_shapes must be"),
        (toml("Softmax", 'dtypes = ["flaot32"]'), "dtypes: 'flaot32' is no dtype"),
        (toml("Softmax", "dtypes = []"), "dtypes must"),
        (toml("Softmax", "limits = 3"), "limits must be a table"),
        (toml("Softmax", "limits.Conv.ranks = [4]"), "limits.Conv: Conv is not among the ops"),
        (toml("Softmax", "limits.Softmax.rank = [4]"), "no key limits.Softmax.rank"),
        (toml("Softmax", "limits.Softmax.ranks = 4"), "limits.Softmax.ranks must be a list"),
        (toml("Softmax", "limits.Softmax.ranks = [-1]"), "limits.Softmax.ranks must"),
        (toml("Softmax", "limits.Softmax.constant = [1]"), "limits.Softmax.constant must"),
        (toml("Softmax", "limits.Softmax.attributes.axes = [1]"), "no key limits.Softmax.attributes.axes"),
        (toml("Softmax", "limits.Softmax.attributes.axis = -1"), "limits.Softmax.attributes.axis must be a list"),
        (toml("Softmax", 'limits.Softmax.attributes.axis = ["-1"]'), "limits.Softmax.attributes.axis must"),
        (toml("Resize", "limits.Resize.attributes.mode = [1]"), "limits.Resize.attributes.mode must"),
        (toml("Softmax", "[limits.Softmax]", "max_rank = 4"), "no key limits.Softmax.max_rank"),
        (toml("Softmax", "limits.Softmax.ranks = [3]", "limits.softmax.ranks = [2]"), "limits.softmax"),
        (toml("Softmax", 'limits."Softmax,Relu".ranks = [3]'), "each key must be one op type"),
        (toml("Softmax", "limits.Softmax.attributes.axis = []"), "axis must allow a value"),
        (toml("Softmax", "limits.Softmax.attributes.axis = [1.5]"), "axis must be a list of whole numbers"),
        (toml("Softmax", 'dtypes = ["fp16"]'), "float16, "),
        ('[limits.Softmax]\nops = ["Softmax"]', "above the first table"),
    ],
)
def test_a_mistake_in_the_file(text, message):
    error = refusal(SOFTMAX, text)["error"]
    assert message in error and "target.toml" in error


def test_toml_under_another_suffix():
    Path("npu.txt").write_text(NPU)
    assert "ends in .toml" in refusal(SOFTMAX, "npu.txt")["error"]


def test_limits_for_an_op_of_a_domain_that_the_model_lacks():
    assert lower(SOFTMAX, toml("Softmax my.Op", 'limits."my.Op".ranks = [4]')).ops == ["Softmax"]


@pytest.mark.parametrize(
    ("source", "target", "add"),
    [
        (SOFTMAX, toml("Softmax", "limits.Softmax.attributes.axis = [-1]"), "Transpose"),
        (CONVS["conv1d"][0], toml("Conv", "limits.Conv.ranks = [4]"), "Reshape"),
    ],
)
def test_the_error_asks_only_for_what_brings_a_node_within_its_limit(source, target, add):
    report = refusal(source, target)
    assert report["add"] == [add] and len(report["missing"]) == 1


def test_the_error_offers_an_approximation_of_a_whole_node():
    source = model("(float[2,3] x, float[3] s) => (float[2,3] y) { y = PRelu(x, s) }")
    assert "--allow-approximate, for prelu" in refusal(source, "Max,Min,Add,Mul")["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    lower(SOFTMAX, "own")
    Path("npu.TOML").write_bytes(NPU.replace("\n", "\r\n").encode(encoding))
    assert "Transpose 2" in pirkit("lower in.onnx -o out.onnx --target npu.TOML --shape n=2")[1]


def test_limits_in_a_rules_file():
    rules = Path("rules.py")
    rules.write_text("LIMITS = {'Softmax': lambda op: op.attributes['axis'] in (-1, op.result.ndim - 1)}")
    assert lower(SOFTMAX, "Softmax,Transpose", "--rules rules.py").ops == ["Transpose", "Softmax", "Transpose"]
    assert "the predicate for Softmax refuses it" in refusal(SOFTMAX, "Softmax", "--rules rules.py")["error"]
    for text, message in [
        ("{'Softmx': lambda op: True}", "'Softmx' is no ONNX op"),
        ("{'Softmax': 3}", "predicates"),
        ("{'Softmax': lambda op: 1 / 0}", "ZeroDivisionError"),
    ]:
        rules.write_text(f"LIMITS = {text}")
        assert message in refusal(SOFTMAX, "Softmax", "--rules rules.py")["error"]


def test_a_predicate_sees_an_attribute_that_is_left_at_its_default():
    Path("rules.py").write_text("LIMITS = {'Conv': lambda op: op.attributes['group'] == 1}")
    assert lower(CONVS["large"][0], "Conv", "--rules rules.py").ops == ["Conv"]


def test_limits_from_python():
    with pk.Program() as prog:
        prog.output("y", pk.softmax(prog.input("x", [2, 3], "float32"), 0))
    Path("npu.toml").write_text(NPU)
    pk.save(prog, "out.onnx", target="npu.toml")
    with pytest.raises(pk.PirError, match="the predicate for Softmax"):
        pk.save(prog, "out.onnx", target=["Softmax"], limits={"Softmax": lambda op: op.result.ndim == 3})
