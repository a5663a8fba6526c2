"""`pk.extract`, `pirkit extract` and `pirkit run --dump`, against onnxruntime's values of the source's tensors."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.errors import ArgumentError
from tests.check.models import normal, write
from tests.onnx_in.models import session_of

ENCODER = """(float[batch, length, 4] x, float[batch, length] mask) => (float[batch, length, 4] y) {
    projected = MatMul(x, w)
    active = Softplus(projected)
    size = Shape(active)
    rows = Reshape(active, flat)
    scores = Softmax(rows)
    mixed = MatMul(scores, v)
    back = Reshape(mixed, size)
    keep = Unsqueeze(mask, last)
    y = Mul(back, keep)
}"""
WEIGHTS = {"w": normal(4, 4), "v": normal(4, 4, seed=1), "flat": np.array([-1, 4]), "last": np.array([-1])}
FEED = {"x": normal(2, 3, 4), "mask": normal(2, 3)}
CNN = """(float[n, 2, h, w] x) => (float[n, 2, ?, ?] y) {
    half = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k)
    active = Relu(half)
    quarter = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(active, k)
    y = Tanh(quarter)
}"""


def tensors(path, feed):
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output]
    returned = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in returned)
    return feed | dict(zip(names, session_of(model).run(names, feed), strict=True))


def assert_computes(run, values, inputs, outputs):
    results = run({name: values[name] for name in inputs})
    assert list(results) == outputs
    for name in outputs:
        np.testing.assert_allclose(results[name], values[name], rtol=1e-5, atol=1e-6, strict=True)


CUTS = [
    (["projected"], ["active"], []),
    (["active"], ["mixed", "scores"], ["v"]),
    (["rows"], ["mixed"], ["v"]),
    (["mixed", "mask"], ["y"], []),
    (["x", "w"], ["projected"], []),
]


@pytest.mark.parametrize("passes", [(), (pk.to_prim, pk.simplify, pk.prune)], ids=["as read", "lowered"])
@pytest.mark.parametrize(("inputs", "outputs", "weights"), CUTS)
def test_a_part_computes_the_sources_tensors(tmp_path, inputs, outputs, weights, passes):
    path = write(tmp_path / "m.onnx", ENCODER, **WEIGHTS)
    prog = pk.load(path)
    for each in passes:
        each(prog)
    text, part = str(prog), pk.extract(prog, inputs, outputs)
    pk.verify(part)
    assert str(prog) == text and list(part.inputs) == inputs and list(part.state) == weights
    assert_computes(lambda feed: pk.interpret(part, feed), tensors(path, FEED) | WEIGHTS, inputs, outputs)


@pytest.mark.parametrize("size", [(8, 8), (9, 14), (11, 5)])
def test_a_size_that_is_a_formula_becomes_a_dim(tmp_path, run, size):
    path = write(tmp_path / "m.onnx", CNN, k=normal(2, 2, 3, 3))
    part = pk.extract(pk.load(path), ["active"], ["y"])
    assert str(part.inputs["active"].type) == "float32[n, 2, active_2, active_3]"
    assert_computes(lambda feed: run(part, feed), tensors(path, {"x": normal(1, 2, *size)}), ["active"], ["y"])


def test_either_end_defaults_to_the_programs_own(tmp_path):
    prog = pk.load(write(tmp_path / "m.onnx", ENCODER, **WEIGHTS))
    assert list(pk.extract(prog, outputs=["scores"]).inputs) == ["x"]
    assert list(pk.extract(prog, ["back", "keep"]).outputs) == ["y"]
    assert list(pk.extract(pk.extract(prog, ["projected"], ["mixed"]), ["rows"], ["scores"]).op_counts()) == ["softmax"]


def test_a_built_program_is_cut_by_the_numbers_of_its_text():
    with pk.Program() as prog:
        x = prog.input("x", ["n"], "float32")
        prog.output("y", pk.tanh(pk.nonzero(pk.exp(x) > 1)[0].astype("float32")))
    assert "%1 = exp(%0)" in str(prog)
    for name in ("%1", "exp_1"):
        result = pk.interpret(pk.extract(prog, [name], ["y"]), {name: np.float32([2, 0, 3])})
        np.testing.assert_allclose(result["y"].ravel(), np.tanh([0, 2]), rtol=1e-6)


def test_a_part_draws_what_the_whole_would():
    with pk.Program(seed=3) as prog:
        x = prog.input("x", [8], "float32")
        prog.output("first", x + pk.rand([8])), prog.output("second", x * pk.rand([8]))
    part, feed = pk.extract(prog, outputs=["second"]), {"x": normal(8)}
    np.testing.assert_array_equal(pk.interpret(part, feed)["second"], pk.interpret(prog, feed)["second"])


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["activ"], ["y"], "no tensor 'activ'; did you mean 'active'"),
        (["mixed"], ["y"], "also depend on 'mask'"),
        (["mixed"], ["back"], "needs the size .* add 'x' to the inputs"),
        (["x"], ["size"], "no longer has the tensor 'size'"),
        (["x"], [], "at least one output"),
        (["x"], [3], "by its name"),
    ],
)
def test_a_cut_that_cannot_be_made_says_why(tmp_path, inputs, outputs, message):
    with pytest.raises(ArgumentError, match=message):
        pk.extract(pk.load(write(tmp_path / "m.onnx", ENCODER, **WEIGHTS)), inputs, outputs)


@pytest.mark.parametrize(
    ("inputs", "outputs"), [*(cut[:2] for cut in CUTS if "y" not in cut[1]), (["mixed", "size", "mask"], ["y"])]
)
def test_the_command_keeps_an_onnx_models_nodes(pirkit, inputs, outputs):
    source = onnx.load(write("m.onnx", ENCODER, **WEIGHTS))
    pirkit(f"extract m.onnx --inputs {','.join(inputs)} --outputs {' --outputs '.join(outputs)} -o part.onnx")
    onnx.checker.check_model(part := onnx.load("part.onnx"), full_check=True)
    assert all(node in source.graph.node for node in part.graph.node)
    session, values = session_of(part), tensors("m.onnx", FEED) | WEIGHTS
    assert_computes(lambda feed: dict(zip(outputs, session.run(None, feed), strict=True)), values, inputs, outputs)


def test_the_command_takes_and_gives_pir_files(pirkit):
    values = tensors(write("m.onnx", ENCODER, **WEIGHTS), FEED)
    pirkit("extract m.onnx --inputs active --outputs mixed -o part.pir")
    assert_computes(lambda feed: pk.interpret(pk.load("part.pir"), feed), values, ["active"], ["mixed"])
    assert "wrote less.onnx" in pirkit("extract part.pir --outputs mixed -o less.onnx")
    assert_computes(lambda feed: pk.interpret(pk.load("less.onnx"), feed), values, ["active"], ["mixed"])


def test_the_command_cuts_around_subgraphs_and_unknown_ops(pirkit):
    body = """a = Neg(x) g = com.microsoft.Gelu(a) b = Exp(g)
        y = If(c) <then_branch = t () => (float[n] p) { p = Add(b, a) },
               else_branch = e () => (float[n] q) { q = Abs(b) }>"""
    feed = {"x": normal(3), "c": np.array(True)}
    values = tensors(write("m.onnx", f"(float[n] x, bool c) => (float[n] y) {{ {body} }}"), feed)
    pirkit("extract m.onnx --inputs a,c -o part.onnx")
    session = session_of(onnx.load("part.onnx"))
    assert_computes(lambda feed: {"y": session.run(None, feed)[0]}, values, ["a", "c"], ["y"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inputs mixed -o p.onnx", "also depend on 'x', 'mask'"),
        ("--outputs score -o p.onnx", "did you mean 'scores'"),
        ("--outputs a,,b -o p.onnx", "one is empty"),
        ("-o p.txt", "must end in .pir or .onnx"),
        ("-o m.onnx", "would overwrite the model"),
    ],
)
def test_the_command_refuses(pirkit, flags, message):
    write("m.onnx", ENCODER, **WEIGHTS)
    assert message in pirkit(f"extract m.onnx {flags}", status=1)
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_run_dumps_inner_tensors(pirkit):
    values = tensors(write("m.onnx", ENCODER, **WEIGHTS), FEED) | WEIGHTS
    np.savez("in.npz", **FEED)
    pirkit("run m.onnx --input in.npz --dump active,size --dump scores,w,y -o out.npz")
    assert_computes(lambda _: dict(np.load("out.npz")), values, [], ["y", "active", "size", "scores", "w"])
    assert "did you mean 'scores'" in pirkit("run m.onnx --input in.npz --dump score", status=1)
