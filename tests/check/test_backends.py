"""The user's own backend: finding the node that it runs wrongly, and writing out the smallest failing part."""

import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import pirkit as pk
from tests.check.models import normal, write
from tests.onnx_in.models import session_of

LAYERS = 8
LAYER = "[dense{0}] d{0} = MatMul(x{0}, w) [bias{0}] b{0} = Add(d{0}, b) [act{0}] x{1} = {2}(b{0})"


def network(path):
    """Only its sixth layer has an Elu, and only its third a Sigmoid."""
    activations = {2: "Sigmoid", 5: "Elu"}
    body = " ".join(LAYER.format(i, i + 1, activations.get(i, "Tanh")) for i in range(LAYERS))
    return write(
        path, f"(float[n, 16] x0) => (float[n, 16] x{LAYERS}) {{ {body} }}", w=normal(16, 16) / 4, b=normal(16)
    )


def backend(bend):
    """onnxruntime, on a model that `bend` has changed."""

    def run(path, feed):
        bend((model := onnx.load(path)).graph)
        session = session_of(model)
        run.calls += 1
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))

    run.calls = 0
    return run


def swap(op_type, other):
    def bend(graph):
        for node in graph.node:
            node.op_type = other if node.op_type == op_type else node.op_type

    return bend


def refuse_elu(graph):
    if any(node.op_type == "Elu" for node in graph.node):
        raise NotImplementedError("no kernel for Elu")


def fuse_wrongly(graph):
    """It drops the bias of a product that an Elu follows."""
    writers = {node.output[0]: node for node in graph.node}
    for elu in (node for node in graph.node if node.op_type == "Elu"):
        if (add := writers.get(elu.input[0])) and add.input[0] in writers:
            elu.input[0] = add.input[0]


def test_a_right_backend_agrees(tmp_path):
    path = network(tmp_path / "m.onnx")
    assert pk.compare(path, path, runner=backend(lambda graph: None)).verdict == "agree"


@pytest.mark.parametrize(
    ("bend", "node", "op_types"),
    [
        (swap("Elu", "Relu"), "act5 (Elu)", ["Elu"]),
        (swap("Tanh", "Softsign"), "act0 (Tanh)", ["Tanh"]),
        (swap("Sigmoid", "HardSigmoid"), "act2 (Sigmoid)", ["Sigmoid"]),
        (refuse_elu, "act5 (Elu)", ["Elu"]),
        (fuse_wrongly, "act5 (Elu), with the 2 before it from dense5 (MatMul)", ["MatMul", "Add", "Elu"]),
    ],
)
def test_bisection_finds_the_first_wrong_node(tmp_path, bend, node, op_types):
    path, runner = network(tmp_path / "m.onnx"), backend(bend)
    report = pk.compare(path, path, runner=runner)
    assert report.verdict == "differ" and report.divergence.source == node and report.divergence.in_backend
    assert runner.calls < 3 * LAYERS
    small, inputs = report.failing_part.save(tmp_path / "small.onnx")
    assert [each.op_type for each in onnx.load(small).graph.node] == op_types
    assert pk.compare(small, small, inputs=dict(np.load(inputs)), runner=runner).verdict == "differ"


def test_a_backend_is_not_blamed_for_a_wrong_model(tmp_path):
    source, other = network(tmp_path / "a.onnx"), tmp_path / "b.onnx"
    swap("Elu", "Relu")((model := onnx.load(source)).graph)
    onnx.save(model, other)
    report = pk.compare(source, other, runner=backend(lambda graph: None))
    assert report.divergence.source == "act5 (Elu)" and not report.divergence.in_backend
    assert "the models themselves differ" in str(report)


def test_a_cut_goes_round_a_sequence(tmp_path):
    body = "a = Exp(x) s = SequenceConstruct(a, x) c = ConcatFromSequence<axis = 0>(s) [wrong] e = Elu(c) y = Neg(e)"
    path = write(tmp_path / "m.onnx", f"(float[4] x) => (float[8] y) {{ {body} }}")
    assert pk.compare(path, path, runner=backend(swap("Elu", "Relu"))).divergence.source == "wrong (Elu)"


def test_a_program_is_written_for_the_backend():
    with pk.Program() as prog:
        prog.output("y", pk.exp(pk.elu(prog.input("x", [8], "float32"))))
    assert "(Elu)" in pk.compare(prog, prog, runner=backend(swap("Elu", "Relu"))).divergence.source


SCRIPT = """
import sys, numpy as np
model, inputs, outputs = sys.argv[1:]
(x,) = np.load(inputs).values()
text = open(model, "rb").read()
x = -x if b"Neg" in text else x
np.savez(outputs, **{"y" if b"Abs" in text else "negated": x})  # it takes Abs for the identity
"""


def test_the_command_runs_a_backend_with_no_shell(pirkit):
    Path("my backend.py").write_text(SCRIPT)
    write("a $HOME; b.onnx", "(float[4] x) => (float[4] y) { negated = Neg(x) [magnitude] y = Abs(negated) }")
    runner = shlex.quote(f"{shlex.quote(sys.executable)} 'my backend.py' {{model}} {{inputs}} {{outputs}}")
    text = pirkit(f"check 'a $HOME; b.onnx' 'a $HOME; b.onnx' --runner {runner} --reduce small.onnx", status=1)
    assert "the backend first goes wrong at magnitude (Abs)" in text and "its inputs to small.npz" in text
    (result,) = session_of(onnx.load("small.onnx")).run(None, feed := dict(np.load("small.npz")))
    np.testing.assert_array_equal(result, np.abs(feed["negated"]))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no kernel >&2; exit 7", "exited with status 7: no kernel"),
        ("true", "wrote no file"),
        ('echo > "$3"', "not a whole .npz file"),
        ("kill -TERM $$", "ended by a signal"),
    ],
)
def test_a_command_that_fails_is_a_difference(pirkit, script, message):
    Path("backend.sh").write_text(script)
    write("m.onnx", "(float[4] x) => (float[4] y) { y = Relu(x) }")
    assert message in pirkit("lower m.onnx -o out.onnx --check --runner 'sh backend.sh {model} {inputs} {outputs}'", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--check --runner 'sh {model} {inputs}'", "must have {outputs}"),
        ("--check --runner 'no-such-program {model} {inputs} {outputs}'", "no program that can be run"),
        ('--check --runner "sh \'{model} {inputs} {outputs}"', "no closing quotation"),
        ("--check --reduce m.onnx", "would overwrite m.onnx"),
        ("--check --reduce in.onnx --input in.npz", "would overwrite in.npz"),
        ("--check --reduce small.pir", "must end in .onnx"),
        ("--check --reduce absent/small.onnx", "no folder absent"),
        ("--reduce small.onnx", "only be used with --check"),
    ],
)
def test_bad_flags_are_refused_before_any_work(pirkit, flags, message):
    write("m.onnx", "(float[4] x) => (float[4] y) { y = Relu(x) }")
    assert message in pirkit(f"lower m.onnx -o out.onnx {flags}", status=1) and not Path("out.onnx").exists()


def test_a_backend_that_misnames_its_outputs_is_blamed_for_it(tmp_path):
    model = write(tmp_path / "a.onnx", "(float[2] x) => (float[2] y) { y = Identity(x) }")
    report = pk.compare(model, model, runner=lambda path, feed: {"arr_0": feed["x"]})
    assert report.outputs[0].problem == "the runner has no such output"
    assert "only the runner has the output arr_0" in report.notes
