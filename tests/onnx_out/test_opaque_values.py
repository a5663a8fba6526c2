"""Strings, maps and containers, which the IR has no type for, from one ONNX file to another."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import pirkit as pk
from pirkit.formats.onnx_import.opaque import has_opaque
from tests.onnx_in.models import floats, session_of
from tests.onnx_in.suite import all_cases
from tests.onnx_out.command_line import described, lower, model, pirkit, refusal, toml

pytestmark = pytest.mark.usefixtures("in_tmp_path")

WORDS, X = np.array(["b", "x", "a"], object), floats(3, 4)
ENCODER = 'ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2], default_int64 = 0>'


def with_ml(text, **weights):
    source = model(text, **weights)
    for entry in source.opset_import[1:]:
        entry.version = 3
    return source


CLASSIFIER = with_ml(
    f"""(string[n] words, float[n, 4] x) => (string[n] label, float[n, 4] scores, seq(map(int64, float)) table) {{
    ids = {ENCODER}(words)  rows = Gather(embedding, ids)  h = Add(rows, x)  scores = Softmax(h)
    best = ArgMax<axis = 1, keepdims = 0>(scores)  label = Gather(names, best)
    table = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3]>(scores) }}""",
    embedding=(3, 4),
    names=np.array(["cat", "dog", "émeu", "fox"], object),
)
CASES = {
    "a classifier": (CLASSIFIER, {"words": WORDS, "x": X}, "LabelEncoder ZipMap"),
    "strings in the middle": (
        model(
            """(float[n, 4] x) => (float[n, 4] y) {
            h = Softmax(x)  s = Cast<to = 8>(h)  t = Transpose(s)  shape = Shape(t)  f = Cast<to = 1>(t)
            r = Reshape(f, shape)  y = Transpose(r) }"""
        ),
        {"x": X},
        "Shape",
    ),
    "an initializer that may be fed": (
        model(
            """(string[3] a, float[3, 4] x, string[1] b) => (string[4] y, float[3, 4] z, string[3] a) {
            y = Concat<axis = 0>(a, b)  z = Softmax(x) }""",
            b=np.array(["?"], object),
        ),
        {"a": WORDS, "x": X},
        "Concat",
    ),
    "a branch that reads from outside": (
        model(
            """(float[n, 4] x, bool c) => (string[n, 4] y) { h = Softmax(x)  g = Identity(h)
            y = If(c) <then_branch = t () => (string[n, 4] p) { exp_0 = Neg(g)  p = Cast<to = 8>(exp_0) },
                       else_branch = e () => (string[n, 4] q) { sub_1 = Add(x, w)  q = Cast<to = 8>(sub_1) }> }""",
            w=(4,),
        ),
        {"x": np.zeros((2, 4), np.float32), "c": np.array(True)},
        "If",
    ),
    "sequences and optionals": (
        model(
            """(seq(float[?, 4]) parts, optional(float[3, 4]) maybe) => (seq(float[?, 4]) more, bool has) {
            all = ConcatFromSequence<axis = 0>(parts)  h = Softmax(all)  rows = SplitToSequence(h)
            more = SequenceInsert(rows, h)  has = OptionalHasElement(maybe) }"""
        ),
        {"parts": [X, X[:1]], "maybe": None},
        "ConcatFromSequence SplitToSequence SequenceInsert OptionalHasElement",
    ),
    "an assumption": (
        model(
            "(float[n, 4] x) => (string[?, ?] s, float[?, ?] y) { h = Squeeze(x) y = Softmax(h) s = Cast<to = 8>(x) }"
        ),
        {"x": X},
        "",
    ),
}


def assert_equal(got, want):
    if isinstance(want, list | dict):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_equal(got[key], want[key])
    elif np.asarray(want).dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("command", "target", "flags"),
    [
        ("lower", "", ""),
        ("lower", "own", ""),
        ("simplify", "", ""),
        ("lower", toml("Add Sub Mul Div Exp ReduceMax ReduceSum", 'dtypes = ["float32", "uint8"]'), "--fallback"),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_such_nodes_stay_and_the_rest_is_lowered(name, command, target, flags):
    source, feed, staying = CASES[name]
    if target == "own":
        target = ",".join(
            {node.op_type for node in source.graph.node} | {"Neg", "Cast", "Add", "Shape", "Gather", "Mul"}
        )
        flags = "--fallback" * (name == "an assumption")
    written = lower(source, target, flags, feeds=[], command=command).file
    for side in ("input", "output"):
        assert [x.name for x in getattr(written.graph, side)] == [x.name for x in getattr(source.graph, side)]
    assert name == "an assumption" or list(written.graph.output) == list(source.graph.output)
    assert written.graph.input == source.graph.input
    assert_equal(session_of(written).run(None, feed), session_of(source).run(None, feed))
    ops = [node.op_type for node in written.graph.node]
    assert set(staying.split()) <= set(ops) and (not flags or name == "an assumption" or "Softmax" not in ops)


def test_a_node_stays_as_it_was_and_the_report_says_so():
    result = lower(CLASSIFIER, "own", feeds=[])
    assert described(result.nodes) == described(CLASSIFIER.graph.node)
    assert "Gather, LabelEncoder, ZipMap" in result.report["notes"][0]


def test_a_target_must_have_them():
    assert "LabelEncoder" in refusal(CLASSIFIER, "Gather,Add,Softmax,ArgMax,ZipMap")["error"]
    target = toml("Gather Add Softmax ArgMax ZipMap LabelEncoder", 'dtypes = ["float32", "int64", "uint8"]')
    assert "works on strings" in refusal(CLASSIFIER, target)["error"]


def test_weights_in_a_file_go_with_their_node(tmp_path):
    source = onnx.ModelProto.FromString(CASES["a branch that reads from outside"][0].SerializeToString())
    branch = source.graph.node[-1].attribute[1].g
    branch.initializer.append(source.graph.initializer.pop())
    source.graph.initializer.append(numpy_helper.from_array(waves := np.arange(9, dtype=np.complex64) * 1j, "waves"))
    source.graph.node.append(helper.make_node("Identity", ["waves"], ["z"]))
    source.graph.output.append(helper.make_tensor_value_info("z", onnx.TensorProto.COMPLEX64, [9]))
    weight = numpy_helper.to_array(branch.initializer[0])
    onnx.save(source, "in.onnx", save_as_external_data=True, size_threshold=0, location="data")
    assert pirkit("lower in.onnx -o out.onnx")[0] == 0
    graph = onnx.load("out.onnx", load_external_data=False).graph
    (kept,) = (node for node in graph.node if node.op_type == "If")
    np.testing.assert_array_equal(numpy_helper.to_array(kept.attribute[1].g.initializer[0]), weight)
    assert [numpy_helper.to_array(x).tolist() for x in graph.initializer if x.name == "waves"] == [waves.tolist()]


def test_a_check_compares_the_strings():
    onnx.save(CASES["an assumption"][0], "in.onnx")
    status, printed = pirkit("lower in.onnx -o out.onnx --check --shape n=3")
    assert status == 0 and "agree" in printed, printed


@pytest.mark.parametrize(
    ("name", "node"), [("strings in the middle", "s .Cast"), ("an initializer that may be fed", "y .Concat")]
)
def test_show_lists_them_and_a_run_names_the_node(name, node):
    onnx.save(CASES[name][0], "in.onnx")
    status, printed = pirkit("show in.onnx")
    assert status == 0 and "= Softmax(x)" in printed
    with pytest.raises(pk.PirError, match=f"/node/{node}. works on the element type STRING"):
        pk.load("in.onnx")


def test_the_standards_cases_of_strings_and_containers():
    ran = 0
    for case in all_cases():
        source = onnx.ModelProto.FromString(case.model) if not case.in_scope else None
        if source is None or not has_opaque(source):
            continue
        written = lower(source, feeds=[]).file
        assert (written.graph.input, written.graph.output) == (source.graph.input, source.graph.output), case.name
        feed = dict(zip((value.name for value in source.graph.input), case.data_sets[0][0], strict=True))
        try:
            expected = session_of(source).run(None, feed)
        except Exception:  # onnxruntime lacks the op, its opset or a locale
            continue
        assert_equal(session_of(written).run(None, feed), expected)
        ran += 1
    assert ran > 30


def test_the_commands_on_a_model_that_returns_a_sequence():
    onnx.save(model("(float[n] x) => (seq(float[n]) y) { h = Softmax(x)  y = SequenceConstruct(x, h) }"), "in.onnx")
    for line in ("show in.onnx --html page.html --target Softmax --fallback", "lower in.onnx -o out.onnx --check"):
        assert pirkit(line)[0] == 0
    assert pirkit("lower in.onnx -o out.pir")[0] == 0 and list(pk.load("out.pir").outputs) == ["y[0]", "y[1]"]
    assert "--check needs an .onnx output" in pirkit("lower in.onnx -o out.pir --check")[1]
