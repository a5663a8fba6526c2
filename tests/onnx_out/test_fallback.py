"""`--fallback`: the legal regions are local functions, and the rest stays as it is in the source."""

import numpy as np
import onnx
import pytest

from tests.onnx_out.command_line import described, feed_for, lower, model, outputs, pirkit, refusal, toml
from tests.onnx_out.test_limits import NPU

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SMALL = toml("Add Mul Relu MatMul")


def assert_left_out(source, lowered, *outputs):
    """The nodes that give these are as they were, and the report names them and no others."""
    nodes = [node for node in source.graph.node if node.output[0] in outputs]
    on_host = {node.name: node for node in lowered.nodes if node.domain != "pirkit"}
    assert described(on_host[node.name] for node in nodes) == described(nodes)
    assert sorted(each["source"] for each in lowered.report["left_out"]) == sorted(
        f"{node.name} ({node.op_type})" for node in nodes
    )


def test_a_node_between_two_partitions():
    source = model(
        "(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w)  b = Relu(a)  c = Erf(b)  d = Mul(c, a)  y = Add(d, x) }",
        w=(4, 4),
    )
    lowered = lower(source, SMALL, "--fallback --check")
    assert lowered.ops == ["partition_0", "Erf", "partition_1"]
    assert_left_out(source, lowered, "c")
    inside = [node for function in lowered.file.functions for node in function.node]
    assert described(inside) == described(node for node in source.graph.node if node.op_type != "Erf")
    assert [each["op_counts"] for each in lowered.report["partitions"]] == [
        {"MatMul": 1, "Relu": 1},
        {"Mul": 1, "Add": 1},
    ]
    assert lowered.report["left_out"] == [{"source": "/node/c (Erf)", "op": "Erf", "reason": "the target lacks Erf"}]
    assert lowered.counts.total() == 5
    text = pirkit("lower in.onnx -o out.onnx --target target.toml --fallback")[1]
    assert "left out /node/c (Erf): the target lacks Erf" in text and "partition_1: 2 ops" in text


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("a = Relu(x)  y = Add(a, x)", 1),
        ("y = Erf(x)", 0),
        ("a = Relu(x)  e = Erf(x)  b = Mul(a, a)  s = Sin(e)  y = Add(b, s)", 1),
        ("a = Relu(x)  e = Erf(a)  b = Mul(x, x)  s = Sin(b)  y = Add(e, s)", 2),
        ("a = Relu(x)  e = Erf(a)  b = Add(e, a)  s = Sin(b)  y = Add(s, a)", 3),
    ],
)
def test_the_partitions_are_as_few_as_leave_no_cycle(body, count):
    lowered = lower(model(f"(float[n,4] x) => (float[n,4] y) {{ {body} }}"), SMALL, "--fallback")
    assert len(lowered.file.functions) == len(lowered.report["partitions"]) == count


def ints(*numbers):
    return np.array(numbers, np.int64)


X = "(float[n,4] x) => (float[p,q] y)"
BRANCHES = "then_branch = t () => (float[n,4] u) { u = %s }, else_branch = e () => (float[n,4] v) { v = Mul(a, a) }"
LOOP = "body = l (int64 i, bool go, float[n,4] s) => (bool on, float[n,4] t) { on = Identity(go)  t = %s }"
LEFT_OUT = {
    "a composite": (X + "{ a = Relu(x)  b = Softmax<axis=0>(a)  y = Add(b, a) }", "b"),
    "a layer": (X + "{ a = Relu(x)  b = LayerNormalization(a, g, g)  y = Add(b, a) }", "b"),
    "two results": (X + "{ a = Relu(x)  b, i = TopK(a, two)  y = Add(b, b) }", "b"),
    "sizes": (X + "{ a = Relu(x)  s = Shape(a)  b = Expand(g, s)  c = Concat<axis=0>(b, a)  y = Relu(c) }", "s b c"),
    "a size from data": (X + "{ a = Relu(x)  i = NonZero(a)  f = Cast<to=1>(i)  y = Mul(f, f) }", "i f"),
    "a transpose": (X + "{ a = Relu(x)  t = Transpose(a)  y = MatMul(t, a) }", "t"),
    "an unknown op": (X + "<float[n,4] b> { a = Relu(x)  b = com.microsoft.SampleOp(a)  y = Relu(b) }", "b"),
    "an output": (X + "{ a = Relu(x)  y = Flatten<axis=0>(a) }", "y"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_what_is_left_out_is_as_in_the_source(name):
    text, left_out = LEFT_OUT[name]
    source = model(text, g=(4,), two=ints(2))
    lowered = lower(source, SMALL, "--fallback --check", [feed_for(source, size) for size in (1, 5)])
    assert_left_out(source, lowered, *left_out.split())


@pytest.mark.parametrize("inner", ["Erf(a)", "Relu(a)"])
@pytest.mark.parametrize("has_it", [False, True])
@pytest.mark.parametrize("op_type", ["If", "Loop"])
def test_control_flow(op_type, has_it, inner):
    node = f"If(c) <{BRANCHES % inner}>" if op_type == "If" else f"Loop(k, c, a) <{LOOP % inner.replace('(a', '(s')}>"
    source = model(f"(float[n,4] x, bool c, int64 k) => (float[n,4] y) {{ a = Add(x, x)  b = {node}  y = Mul(b, x) }}")
    feeds = [feed_for(source) | {"c": np.array(c), "k": np.array(2)} for c in (False, True)]
    lowered = lower(source, toml("Add Mul Relu Identity " + op_type * has_it), "--fallback --check", feeds)
    is_legal = has_it and "Relu" in inner
    assert len(lowered.file.functions) == (1 if is_legal else 2)
    assert is_legal or [node.name for node in lowered.nodes if node.op_type == op_type] == ["/node/b"]
    assert bool(lowered.report["left_out"]) != is_legal


def test_a_random_op_is_left_to_the_host():
    source = model(X + "{ a = Relu(x)  r = RandomNormalLike<scale=0.5>(a)  y = Add(r, a) }")
    lowered = lower(source, SMALL, "--fallback --check", [])
    assert_left_out(source, lowered, "r")
    assert [value.name for value in lowered.file.graph.input] == ["x"]
    assert outputs(lowered.file, {"x": np.zeros((1000, 4))})["y"].std() == pytest.approx(0.5, abs=0.1)


def test_dynamic_sizes_are_left_to_the_host_of_a_static_target():
    source = model(
        "(float[n,4] x) => (float[1,4] y) { a = Relu(x)  m = ReduceMax(a, z)  b = MatMul(m, w)  y = Tanh(b) }",
        z=ints(0),
        w=(4, 4),
    )
    lowered = lower(source, NPU, "--fallback")
    assert_left_out(source, lowered, "a", "m")
    assert all("static_shapes" in each["reason"] for each in lowered.report["left_out"])


MIXED = model(
    """(int64[2,3] i) => (float[2,3,4] y, int64[2,3] k) {
        j = Add(i, one)  c = Mod(j, five)  k = Sub(c, i)  e = Gather(table, k)  y = Sin(e) }""",
    one=np.int64(1),
    five=np.int64(5),
    table=(12, 4),
)
NARROW = toml("Add Sub Gather", 'dtypes = ["float32", "int32"]')


def test_the_check_takes_a_partitions_nodes_one_by_one():
    lower(MIXED, NARROW, "--fallback --check")


def test_the_host_keeps_the_sources_dtypes():
    lowered = lower(MIXED, NARROW, "--fallback")
    assert [each["source"] for each in lowered.report["left_out"]] == ["/node/c (Mod)", "/node/y (Sin)"]
    dtypes = {value.name: value.type.tensor_type.elem_type for value in lowered.file.graph.value_info}
    assert (dtypes["j"], dtypes["c"]) == (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    assert lowered.types[0].elem_type == lowered.types[-1].elem_type == onnx.TensorProto.INT64


def test_a_float16_target_beside_a_float32_host():
    source = model(X + "{ a = MatMul(x, w)  e = Erf(a)  y = MatMul(e, w) }", w=(4, 4))
    target = toml("MatMul", 'dtypes = ["float16"]', "limits.MatMul.constant = [1]")
    lowered = lower(source, target, "--fallback --allow-approximate --check", tolerance=1e-2)
    assert lowered.ops == ["Cast", "partition_0", "Cast", "Erf", "Cast", "partition_1", "Cast"]
    assert (lowered.nodes[3].name, lowered.nodes[3].output) == ("/node/e", ["e"])
    assert [each["source"] for each in lowered.report["left_out"]] == ["/node/e (Erf)"]


def test_a_number_too_large_for_the_target_stays_on_the_host():
    source = model("(int64[2] i) => (int64[2] y) { y = Add(i, large) }", large=np.int64(2**40))
    assert_left_out(source, lower(source, NPU, "--fallback"), "y")


def test_an_old_opsets_nodes_stay_as_they_are():
    source = model(
        "(float[2,3,4] x) => (float[2,3,4] y) { a = Relu(x)  s = Softmax(a)  c = Clip<min=0.05>(s)  y = Add(c, a) }", 10
    )
    assert_left_out(source, lower(source, SMALL, "--fallback"), "s", "c")


def test_outputs_that_are_inputs_weights_or_the_same():
    source = model(
        """(float[4] x) => (float[4] y, float[4] z, float[4] u, float[4] v) {
            y = Relu(x)  z = Identity(y)  u = Identity(x)  v = Identity(w) }""",
        w=(4,),
    )
    lower(source, SMALL, "--fallback --check")


def test_the_result_can_be_lowered_again():
    source = model(LEFT_OUT["a composite"][0])
    once = lower(source, SMALL, "--fallback").file
    assert lower(once, SMALL, "--fallback", [feed_for(source)]).ops == ["partition_0", "Softmax", "partition_1"]


def test_a_fallback_needs_a_target():
    assert "needs a target" in refusal(model(X + "{ y = Erf(x) }"), "", "--fallback")["error"]
