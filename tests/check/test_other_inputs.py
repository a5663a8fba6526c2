"""Inputs without a declared rank, and those that are strings, sequences or optionals."""

import shlex
import sys

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit.cli import main
from tests.check.models import normal, pair, write
from tests.onnx_in.models import session_of

IMPLIED = {
    "a conv behind a normalisation": ("s = Sub(x, mean) c = Cast<to = 1>(s) y = Conv(c, filters)", (2, 3, 5, 6)),
    "a transpose": ("r = Relu(x) y = Transpose<perm = [2, 0, 1]>(r)", (2, 3, 4)),
    "a pool": ("y = MaxPool<kernel_shape = [2]>(x)", (1, 2, 5)),
    "a Gemm": ("t = Tanh(x) y = Gemm<transB = 1>(t, t)", (3, 4)),
}


def unranked(folder, body):
    weights = {"mean": normal(1, 3, 1, 1), "filters": normal(4, 3, 2, 2)}
    return write(folder / "a.onnx", f"(float[] x) => (float[] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("name", IMPLIED)
def test_the_nodes_imply_a_rank(name, tmp_path):
    body, shape = IMPLIED[name]
    path, feed = unranked(tmp_path, body), {"x": normal(*shape)}
    expected = session_of(onnx.load(path)).run(None, feed)[0]
    np.testing.assert_allclose(pk.interpret(pk.load(path), feed)["y"], expected, atol=1e-5)
    assert main(["lower", str(path), "-o", str(tmp_path / "b.onnx"), "--check"]) == 0


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 3] z, float[] x) => (float[n, 3] y) { y = Mul(z, x) }",
        "(float[] x) => (float[n] y) { y = MatMul(x, v) }",
    ],
)
def test_a_rank_is_not_guessed_where_it_may_differ_from_the_outputs(text, tmp_path):
    with pytest.raises(pk.PirError, match="--rank x=N"):
        pk.load(write(tmp_path / "a.onnx", text, v=normal(3)))


@pytest.mark.parametrize("command", ["lower -o b.onnx --check", "lower -o b.pir --check", "simplify -o b.onnx", "show"])
def test_the_user_gives_a_rank(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path, x = unranked(tmp_path, "y = Softmax(x)"), normal(2, 3)
    assert main([*command.split(), "a.onnx"]) == 1 and "--rank x=N" in capsys.readouterr().err
    assert main([*command.split(), "a.onnx", "--rank", "x=2"]) == 0
    y = pk.interpret(pk.load(path, ranks={"x": 2}), {"x": x})["y"]
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    "ranks, cause",
    [
        ({"w": 1}, "no input"),
        ({"x": -1}, "from 0 to 32"),
        ({"x": 2.0}, "whole"),
        ({"z": 2}, "rank 1"),
        ([2], "must map"),
    ],
)
def test_bad_ranks(ranks, cause, tmp_path):
    path = write(tmp_path / "a.onnx", "(float[] x, float[n] z) => (float[] y) { y = Add(x, z) }")
    with pytest.raises(pk.PirError, match=cause):
        pk.load(path, ranks=ranks)


IS_CAT = 'c = Constant<value_string = "cat">() e = Equal(text, c) f = Cast<to = 1>(e) g = Gelu(x) y = Mul(f, g)'
OTHERS = {
    "strings": ("string[n] text, float[n] x", IS_CAT, ('"cat"', '"dog"')),
    "numerals": ("string[n] text", "f = Cast<to = 1>(text) y = Softplus(f)", ("Softplus", "Relu")),
    "a sequence": ("seq(float[n]) all", "c = ConcatFromSequence<axis = 0>(all) y = Elu(c)", ("Elu", "Selu")),
    "inner strings and sequences": (
        "string[n] text, seq(float[n]) all",
        "t = StringConcat(text, text) e = Equal(t, text) f = Cast<to = 1>(e) more = SequenceInsert(all, f) "
        "c = ConcatFromSequence<axis = 0>(more) y = Elu(c)",
        ("Elu", "Selu"),
    ),
    "an optional sequence": (
        "optional(seq(float[2])) o",
        "s = OptionalGetElement(o) c = ConcatFromSequence<axis = 0>(s) y = Elu(c)",
        ("Elu", "Selu"),
    ),
    "an optional": ("optional(float[n]) o", "c = OptionalGetElement(o) y = Elu(c)", ("Elu", "Selu")),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_check_feeds(name, tmp_path):
    inputs, body, fault = OTHERS[name]
    a, b = pair(tmp_path, f"({inputs}) => (float[?] y)", body, body.replace(*fault), opset=20)
    assert main(["lower", str(a), "-o", str(tmp_path / "c.onnx"), "--check"]) == 0
    report = pk.compare(a, b)
    assert report.verdict == "differ" and pk.compare(a, b, inputs=report.feed).verdict == "differ"
    np.savez(tmp_path / "feed.npz", **report.feed)
    flags = ["--input", str(tmp_path / "feed.npz"), "--json", "--reduce", str(tmp_path / "part.onnx")]
    assert main(["check", str(a), str(b), *flags]) == 1


def test_an_optional_is_left_empty_too(tmp_path):
    body = """has = OptionalHasElement(o) g = Gelu(x)
        y = If(has) <then_branch = t () => (float[2] sum) { e = OptionalGetElement(o) sum = Add(e, g) },
                     else_branch = e () => (float[2] alone) { alone = Elu(g) }>"""
    header = "(optional(float[2]) o, float[2] x) => (float[2] y)"
    a, b = pair(tmp_path, header, body, body.replace("Elu", "Selu"), opset=20)
    assert main(["lower", str(a), "-o", str(tmp_path / "c.onnx"), "--check"]) == 0
    report = pk.compare(a, b)
    assert (report.verdict, list(report.feed)) == ("differ", ["x"])
    assert pk.compare(a, b, inputs=report.feed).verdict == "differ"
    assert (
        pk.compare(a, a, runner=lambda _, feed: {"y": session_of(onnx.load(b)).run(None, feed)[0]}).verdict == "differ"
    )
    assert main(["check", str(a), str(b), "--reduce", str(tmp_path / "part.onnx")]) == 1


@pytest.mark.parametrize(
    "output, node, status", [("string[2]", "Cast<to = 8>", 0), ("seq(int64[2])", "SequenceConstruct", 3)]
)
def test_a_command_as_the_runner_raises_no_false_alarm(output, node, status, tmp_path):
    path = write(tmp_path / "a.onnx", f"(int64[2] x) => ({output} y) {{ y = {node}(x) }}")
    np.savez(tmp_path / "feed.npz", x=np.array([3, -4]))
    code = "import sys, numpy as np; np.savez(sys.argv[3], y=np.load(sys.argv[2])['x'].astype(str))"
    runner = shlex.join([sys.executable, "-c", code]) + " {model} {inputs} {outputs}"
    assert main(["check", str(path), str(path), "--input", str(tmp_path / "feed.npz"), "--runner", runner]) == status


def test_strings_have_no_range(tmp_path):
    models = pair(tmp_path, "(string[n] text, float[n] x) => (float[n] y)", IS_CAT, IS_CAT, opset=20)
    with pytest.raises(pk.PirError, match="'text', which takes strings"):
        pk.compare(*models, ranges={"text": (0, 1)})
