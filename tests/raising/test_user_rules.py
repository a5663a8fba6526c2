"""A user's composite is recognised with no pattern, and a target that lists it gets one node."""

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.composite import COMPOSITE_TABLE
from tests.onnx_out.command_line import lower, model, outputs, refusal, toml
from tests.raising.raising import feed_for, lowered, names_of, program, raised

ROWS = ("n", 6)


def bump(x, y, gain=2.0, shift=0.5):
    return pk.tanh(gain * x + shift) * (y - 1) / 4


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, y: pk.tanh(3 * x - 1.5) * (y - 1) / 4,
        lambda x, y: (0.25 * y - 0.25) * pk.tanh((x - 0.5) * 3),
        lambda x, y: -(1 - y) / 2 * (pk.tanh(-1.5 + x / 2 * 6) / 2),
    ],
)
def test_however_the_constants_are_folded(spelling):
    pk.register_composite("bump")(bump)
    prog = lowered(spelling, ROWS, [6])
    (op,) = raised(prog)
    assert (op.name, dict(op.attributes)) == ("bump", {"gain": 3, "shift": -1.5})
    assert op.operands == tuple(prog.inputs.values())


def test_a_fixed_constant_must_be_equal():
    pk.register_composite("bump")(bump)
    assert raised(lowered(lambda x, y: pk.tanh(3 * x + 1) * (y - 1) / 4.0001, ROWS, ROWS), ["bump"]) == []


def test_axes_optional_operands_flags_and_words():
    @pk.register_composite
    def pooled(x, bias=None, axis=-1, squared=False, mode="sum"):
        x = x if bias is None else x + bias
        x = pk.sin(x * x if squared else x)
        return x.max(axis) if mode == "max" else x.sum(axis)

    (op,) = raised(lowered(lambda x, b: pk.sin((b + x) ** 2).max(0), (6, 6), [6]))
    assert (op.name, len(op.operands)) == ("pooled", 2)
    assert dict(op.attributes) == {"axis": -2, "squared": True, "mode": "max"}


def test_operands_of_several_ranks_and_an_attribute_without_a_default():
    @pk.register_composite
    def gated_rows(table, ids, w, slope):
        return pk.leaky_relu(pk.embedding(ids, table) @ w, slope)

    prog = lowered(lambda table, ids, w: gated_rows(table, ids, w, 0.2), (9, 6), ("n", "int64"), (6, 3))
    (op,) = raised(prog)
    assert (op.name, op.attributes["slope"]) == ("gated_rows", 0.2)


def test_a_careless_rule_does_not_replace_a_careful_formula():
    pk.register_composite("log_after")(lambda x: pk.log(1 + pk.sin(x) ** 2))
    assert raised(lowered(lambda x: pk.log1p(pk.sin(x) ** 2), ROWS), ["log_after"]) == []
    assert len(raised(lowered(lambda x: pk.log(pk.sin(x) ** 2 + 1), ROWS), ["log_after"])) == 1


def test_a_rule_that_rounds_replaces_only_what_rounds():
    def rounded(x):
        return pk.sin(pk.cos(x).astype("float16").astype("float32"))

    pk.register_composite("rounded")(rounded)
    assert raised(lowered(lambda x: pk.sin(pk.cos(x)), ROWS), ["rounded"]) == []
    assert len(raised(lowered(rounded, ROWS), ["rounded"])) == 1


def test_a_branch_that_random_operands_never_take():
    def guarded(x, other):
        return pk.where(x > 20, other, pk.sin(x))

    pk.register_composite("guarded")(lambda x: guarded(x, x))
    assert raised(lowered(lambda x: guarded(x, pk.swapaxes(x, 0, 1)), (6, 6)), ["guarded"]) == []
    assert len(raised(lowered(lambda x: guarded(x, x), (6, 6)), ["guarded"])) == 1


def test_an_overridden_rule_is_not_taken_for_the_built_in_one(monkeypatch):
    prog = lowered(lambda x: (pk.exp(x) / pk.exp(x).sum(-1, keepdim=True), pk.sin(x) * x), ROWS)
    monkeypatch.setitem(COMPOSITE_TABLE, "softmax", COMPOSITE_TABLE["softmax"])
    pk.register_composite("softmax", override=True)(lambda x, axis=-1, dtype=None: x * pk.sin(x))
    (op,) = raised(prog, ["softmax"])
    assert op.result is prog.outputs["y1"]


def add_relu(x, y, alpha=1.0):
    return pk.relu(x + alpha * y)


SOURCE = model("(float[n, 6] x, float[6] b) => (float[n, 6] y) { s = Add(b, x) r = Relu(s) y = Tanh(r) }")


@pytest.mark.parametrize("name", ["npu.AddRelu", "npu::AddRelu", "AddRelu", "add_relu"])
def test_a_listed_composite_is_one_node(name):
    pk.register_composite(name)(add_relu)
    result = lower(SOURCE, "npu.AddRelu,Tanh", "--check")
    assert [(node.domain, node.op_type) for node in result.nodes] == [("npu", "AddRelu"), ("", "Tanh")]
    assert [(each.name, each.f) for each in result.nodes[0].attribute] == [("alpha", 1)]
    assert [(each.domain, each.name) for each in result.file.functions] == [("npu", "AddRelu")]
    assert (result.report["raised"], result.report["op_counts"]) == ({name: 1}, {"AddRelu": 1, "Tanh": 1})


def test_a_partition_runs_the_overload_that_it_names():
    pk.register_composite("npu.AddRelu")(add_relu)
    source = model(
        "(float[n, 6] x) => (float[n, 6] y) { s = Add(x, b) r = Relu(s) e = Erf(r) t = Sub(e, x) y = Relu(t) }", b=(6,)
    )
    result = lower(source, "npu.AddRelu", "--fallback --check")
    assert result.report["op_counts"] == {"AddRelu": 2, "Erf": 1}
    assert [node.op_type for node in result.file.graph.node] == ["partition_0", "Erf", "AddRelu"]


def test_each_call_keeps_its_own_meaning():
    op = pk.register_composite("npu.AddRelu")(add_relu)
    prog = program(lambda x, y: op(op(op(x, y, 2.0), y, -3.0), y, 2.0)[::2] * op(x, y)[0], ROWS, ROWS)
    pk.save(prog, "out.onnx", target=["npu.AddRelu", "Slice", "Mul", "Reshape", "Gather", "Shape", "Add", "Div"])
    file = onnx.load("out.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert [node.attribute[0].f for node in file.graph.node if node.domain == "npu"] == [2, -3, 2, 1]
    assert len(file.functions) == 3
    del COMPOSITE_TABLE["npu.AddRelu"]
    feed = feed_for(prog)
    for given in (outputs(file, feed), pk.interpret(pk.load("out.onnx"), feed)):
        np.testing.assert_allclose(given["y0"], pk.interpret(prog, feed)["y0"], rtol=1e-6)


def test_sizes_that_are_formulas_gaps_in_the_operands_and_several_results():
    @pk.register_composite("npu.Moments")
    def moments(x: pk.Tensor, scale: pk.Tensor | None = None, shift: pk.Tensor | None = None, axes=(0,), tag="a"):
        x = x if shift is None else x + shift
        return pk.mean(x, axes), x.reshape([x.size]).max()

    prog = program(lambda x, b: moments(pk.concatenate([x, x, x[:1]]), shift=b), ROWS, [6])
    pk.save(prog, "out.onnx", target=["npu.Moments", "Concat", "Slice", "Shape", "Add", "Mul", "Max"])
    file, feed = onnx.load("out.onnx"), feed_for(prog)
    node = file.graph.node[-1]
    assert [bool(name) for name in node.input] == [True, False, True]
    assert {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} == {"axes": [0], "tag": b"a"}
    for name, y in pk.interpret(prog, feed).items():
        np.testing.assert_allclose(outputs(file, feed)[name], y, rtol=1e-5)


def test_an_attribute_that_onnx_cannot_hold():
    op = pk.register_composite("npu.Scale")(lambda x, table: x * table["a"])
    with pytest.raises(pk.PirError, match="npu.Scale as one node.*table="):
        pk.save(program(lambda x: op(x, {"a": 2.0}), ROWS), "out.onnx", target=["npu.Scale", "Mul"])


def test_its_limits_and_the_targets_dtypes_hold():
    pk.register_composite("npu.AddRelu")(add_relu)
    limited = toml("npu.AddRelu Tanh", '[limits."npu.AddRelu"]', "ranks = [4]")
    assert "Add" in refusal(SOURCE, limited)["add"]
    prog = program(COMPOSITE_TABLE["npu.AddRelu"], ROWS, ROWS, dtype="float64")
    pk.save(prog, "out.onnx", target=["npu.AddRelu"], narrow=True)
    feed = feed_for(prog)
    given = outputs(onnx.load("out.onnx"), feed)["y0"]
    assert given.dtype == np.float32
    np.testing.assert_allclose(given, pk.interpret(prog, feed)["y0"], atol=1e-6)


def test_legalize_raises_a_users_op():
    pk.register_composite("npu.AddRelu")(add_relu)
    prog = lowered(lambda x, y: pk.maximum(y * 0.5 + x, 0), ROWS, ROWS)
    assert pk.legalize(prog, pk.Target(["npu.AddRelu"])).raised == {"npu.AddRelu": 1}
    assert names_of(prog.entry.ops) == ["npu.AddRelu"]
