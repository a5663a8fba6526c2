"""Lowering raises what its target has."""

import numpy as np
import pytest

import pirkit as pk
from tests.onnx_out.command_line import described, lower, model, pirkit, toml
from tests.raising.raising import feed_for, lowered, names_of, raised

SMALL = "Add,Mul,Div,Erf"
NUMBERS = {"half": np.float32(0.5), "one": np.float32(1), "root": np.float32(2**0.5)}
GELU = model(
    "(float[n, 6] x) => (float[n, 6] y) "
    "{ a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) e = Mul(d, half) y = Add(e, one) }",
    **NUMBERS,
)


def test_lower_raises_and_says_so():
    result = lower(GELU, f"{SMALL},Gelu", "--check")
    assert (result.ops, result.report["raised"], result.report["opset"]) == (["Gelu", "Add"], {"gelu": 1}, 20)
    assert described(result.nodes[1:]) == described(GELU.graph.node[-1:])
    assert "raised 1 gelu" in pirkit(f"lower in.onnx -o out.onnx --target {SMALL},Gelu")[1]
    assert lower(GELU, flags="--keep Gelu").ops == ["Gelu", "Add"]


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        (f"{SMALL},Gelu", "--no-raise"),
        (f"{SMALL},Gelu", "--opset 18"),
        (SMALL, ""),
        (toml("Add Mul Div Erf Gelu", "[limits.Gelu]", 'attributes = { approximate = ["tanh"] }'), ""),
    ],
)
def test_otherwise_the_nodes_stay(target, flags):
    result = lower(GELU, target, flags)
    assert described(result.nodes) == described(GELU.graph.node) and result.report["raised"] == {}


def test_an_initializer_that_is_built_in_leaves_the_state():
    lower(GELU, SMALL)
    prog = pk.load("in.onnx")
    assert names_of(raised(prog)) == ["gelu"] and not prog.state


def test_one_that_has_a_gradient_is_not_built_in():
    lower(GELU, SMALL)
    with pk.load("in.onnx") as prog:
        prog.output("g", pk.grad(pk.Tensor(prog.outputs["y"]).sum(), [pk.Tensor(prog.parameters["half"])])[0])
    pk.to_composite(prog)
    assert "half" in prog.state


def test_a_pir_file_remembers_its_initializers():
    lower(GELU, SMALL)
    assert pirkit("lower in.onnx -o lowered.pir")[0] == 0
    assert names_of(raised(pk.load("lowered.pir"))) == ["gelu"]


def test_one_that_can_be_fed_is_not_built_in():
    source = model(
        "(float[n] x, float beta) => (float[n] y) { a = Mul(x, beta) b = Sigmoid(a) y = Mul(x, b) }", beta=np.float32(1)
    )
    assert lower(source, "Mul,Sigmoid,Swish").ops == ["Mul", "Sigmoid", "Mul"]


def test_a_node_does_not_swallow_its_neighbours():
    source = model(
        "(float[1, 2, 5, 5] x) => (float[1, 3, 3, 3] y) { c = Conv(x, w) y = Add(c, b) }", w=(3, 2, 3, 3), b=(3, 1, 1)
    )
    assert lower(source, "Conv,Add,Reshape").ops == ["Conv", "Add"]


ATTENTION = model(
    "(float[n, t, 8] q, float[n, 8, s] k, float[n, s, 8] v) => (float[n, t, 8] y) "
    "{ a = MatMul(q, k) b = Softmax(a) y = MatMul(b, v) }"
)


def test_attention_of_one_head():
    assert lower(ATTENTION, "Attention,Transpose,Reshape,Unsqueeze,Squeeze", "--check").counts["Attention"] == 1


def test_raising_never_makes_a_lowering_fail():
    assert lower(ATTENTION, "Attention,MatMul,Softmax").ops == ["MatMul", "Softmax", "MatMul"]
    prog = pk.load("in.onnx")
    assert pk.legalize(prog, pk.Target(["attention", "matmul", "softmax"])).raised == {}


def test_legalize():
    def build():
        return lowered(lambda x, w, b: pk.gelu(pk.layer_norm(x, 6, w, b)), ("n", 6), [6], [6])

    prog, target = build(), pk.Target(["layer_norm", "gelu"])
    report = pk.legalize(prog, target)
    assert names_of(prog.entry.ops) == ["layer_norm", "gelu"] and "raised 1 " in str(report)
    np.testing.assert_array_equal(*(pk.interpret(each, feed_for(prog))["y0"] for each in (prog, build())))
    with pytest.raises(pk.PirError, match="erf"):
        pk.legalize(build(), target, raising=False)


def test_a_failure_leaves_the_program_as_it_was():
    prog = lowered(lambda x: pk.sin(pk.gelu(x)), ("n", 6))
    text = str(prog)
    with pytest.raises(pk.PirError, match="sin") as raised_error:
        pk.legalize(prog, pk.Target(["gelu"]))
    assert str(prog) == text and "erf" not in str(raised_error.value)


def test_a_users_pattern_sees_what_was_raised():
    @pk.rewrite(lambda x: pk.gelu(pk.gelu(x)))
    def marked(x):
        return pk.sin(x)

    prog = lowered(lambda x: pk.gelu(pk.gelu(x)), ("n", 6))
    pk.legalize(prog, pk.Target(["gelu", "sin"]), [marked])
    assert names_of(prog.entry.ops) == ["sin"]


OWN = {
    "LayerNormalization": lambda x, w: pk.layer_norm(x, 8, w, w * w),
    "RMSNormalization": lambda x, w: pk.rms_norm(x, 8, w),
    "GroupNormalization": lambda x, w: pk.group_norm(x, 2, 1e-3, w, w * w),
    "Gelu": lambda x, w: pk.gelu(pk.gelu(x), True),
    "Swish": lambda x, w: pk.silu(x),
    "HardSwish": lambda x, w: pk.hardswish(x),
    "Mish": lambda x, w: pk.mish(x),
    "Softmax": lambda x, w: pk.softmax(x, 1),
    "LogSoftmax": lambda x, w: pk.log_softmax(x),
    "RotaryEmbedding": lambda x, w: pk.rotary_embedding(x, pk.cos(w[:4]), pk.sin(w[:4])),
    "Attention": lambda x, w: pk.attention(x, pk.sin(x)[:, :2], pk.cos(x)[:, :2], is_causal=True),
}
AROUND = "Mul,Sin,Cos,Slice,Reshape,Expand,Shape,Concat,Gather,Unsqueeze"


@pytest.mark.parametrize("target", [None, "small"])
@pytest.mark.parametrize("op_type", OWN)
def test_our_own_lowered_files_come_back(op_type, target):
    small = "Add Sub Mul Div Max Sqrt Exp Erf Tanh Log Sin Cos Equal Less Not And Where Cast MatMul ReduceSum ReduceMax"
    small += " Reshape Transpose Concat Slice Gather Expand Shape Range"
    prog = lowered(OWN[op_type], ("n", 8, 3, 8), [8])
    pk.save(prog, "in.onnx", target=target and small)
    assert pirkit(f"lower in.onnx -o out.onnx --target {op_type},{AROUND}")[0] == 0
    assert pk.compare(prog, "out.onnx", inputs=feed_for(prog)).verdict == "agree"
