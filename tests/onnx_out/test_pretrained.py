"""Real models in the ops of a small target, against the originals in onnxruntime."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from pirkit.cli import main
from pirkit.formats.onnx_limits import op_types as listed_op_types
from tests import pretrained
from tests.onnx_out.exporting import op_types
from tests.onnx_out.validator import assert_within_limits
from tests.pretrained import GPT_INPUTS

pytestmark = pytest.mark.models

TARGET = Path(__file__).parents[2] / "examples" / "small_target.txt"
NPU = TARGET.with_name("npu.toml")
MODELS = {
    "minilm": lambda: [pretrained.token_feed(1, 7), pretrained.token_feed(3, 40)],
    "distilgpt2": lambda: [pretrained.token_feed(1, 7, GPT_INPUTS), pretrained.token_feed(2, 19, GPT_INPUTS)],
    "resnet50": lambda: [pretrained.image_feed(1, 224), pretrained.image_feed(2, 97)],
}


def outputs(path, feeds):
    session = onnxruntime.InferenceSession(path)
    return [session.run(None, feed)[0] for feed in feeds]


def test_the_target_is_small_and_has_no_large_op():
    target = listed_op_types(TARGET)
    assert len(target) <= 30
    assert target.isdisjoint(
        ["Softmax", "LayerNormalization", "Gelu", "Gemm", "BatchNormalization", "Relu", "ReduceMean"]
    )


@pytest.mark.parametrize("name", MODELS)
def test_lowers_to_the_target_and_matches(name, tmp_path):
    source, lowered, feeds = getattr(pretrained, name)(), tmp_path / "lowered.onnx", MODELS[name]()
    assert main(["lower", str(source), "-o", str(lowered), "--target", str(TARGET)]) == 0
    onnx.checker.check_model(lowered)
    assert op_types(onnx.load(lowered)) <= listed_op_types(TARGET)
    for given, expected in zip(outputs(lowered, feeds), outputs(source, feeds), strict=True):
        assert given.shape == expected.shape
        assert np.abs(given - expected).max() <= 1e-4 * np.abs(expected).max()
    lowered.unlink()


def test_minilm_for_a_static_32_bit_backend_without_erf(tmp_path, capsys):
    target = "Add Sub Mul Div Sqrt Exp Tanh Cast MatMul ReduceSum ReduceMax Reshape Transpose Gather"
    options = ["--shape", "batch_size=2,sequence_length=16", "--narrow", "--allow-approximate", "--check"]
    assert main(["lower", str(pretrained.minilm()), "-o", str(tmp_path / "m.onnx"), "--target", target, *options]) == 0
    assert "approximated erf" in capsys.readouterr().out
    assert onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT32


def pirkit(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("minilm", "batch_size=2,sequence_length=16"),
        ("distilgpt2", "batch=2,sequence=16"),
        ("resnet50", "batch=1,height=96,width=64"),
        slow("whisper", "batch=1,sequence=8"),
        ("unet", "batch=1,height=64,width=32"),
    ],
)
def test_lowers_within_an_npus_limits(name, shape, tmp_path, capsys):
    lowered = tmp_path / "lowered.onnx"
    source = getattr(pretrained, name)()
    status, report = pirkit(capsys, "lower", source, "-o", lowered, "--target", NPU, "--shape", shape, "--check")
    assert (status, report["verdict"]) == (0, "agree")
    assert_within_limits(lowered, NPU)
    lowered.unlink()


@pytest.mark.slow
def test_piper_lowers_with_a_fallback(tmp_path, capsys):
    lowered, flags = tmp_path / "lowered.onnx", ["--shape", "batch_size=1,phonemes=20", "--fallback", "--check"]
    status, report = pirkit(capsys, "lower", pretrained.piper(), "-o", lowered, "--target", NPU, *flags)
    assert (status, report["verdict"]) == (0, "agree")
    assert onnx.load(lowered).functions
    assert_within_limits(lowered, NPU, fallback=True)


@pytest.mark.slow
def test_piper_lowers_once_the_errors_advice_is_followed(tmp_path, capsys):
    arguments = ["lower", str(pretrained.piper()), "-o", str(tmp_path / "lowered.onnx"), "--target"]
    assert main([*arguments, str(TARGET)]) == 1
    advice = "".join(capsys.readouterr()).rpartition("add to the target:")[2]
    assert main([*arguments, ",".join(listed_op_types(TARGET)) + "," + advice.strip()]) == 0


def input_free(model, weights=frozenset()):
    """The nodes that depend on no input, and on none of `weights`."""
    known, found = {x.name for x in model.graph.initializer} - weights | {""}, []
    for node in model.graph.node:
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        if known.issuperset(node.input) and not has_body and not node.op_type.startswith("Random"):
            known.update(node.output)
            found.append(node)
    return found


@pytest.mark.parametrize("name", ["minilm", "int8_minilm"])
def test_nodes_stay_in_a_target_of_the_models_own_ops(name, tmp_path):
    path, lowered = getattr(pretrained, name)(), tmp_path / "lowered.onnx"
    source = onnx.load(path)
    assert main(["lower", str(path), "-o", str(lowered), "--target", ",".join(op_types(source))]) == 0
    before = {node.name: (node.op_type, list(node.output)) for node in source.graph.node}
    after = {node.name: (node.op_type, list(node.output)) for node in onnx.load(lowered).graph.node}
    assert after.items() <= before.items()
    heavy = {"MatMul", "MatMulInteger", "DynamicQuantizeLinear", "Softmax"}
    assert {name for name, (op_type, _) in before.items() if op_type in heavy} <= after.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "kokoro"])
def test_what_depends_on_no_input_is_folded(name, tmp_path):
    """What depends on weights goes only if those are frozen."""
    path, lowered = getattr(pretrained, name)(), tmp_path / "lowered.onnx"
    source = onnx.load(path)
    own_ops = ["--target", ",".join(op_types(source))]
    for command, *flags in (["lower"], ["lower", *own_ops], ["lower", "--freeze"], ["simplify"]):
        assert main([command, str(path), "-o", str(lowered), *flags]) == 0
        is_frozen = command == "simplify" or "--freeze" in flags
        weights = set() if is_frozen else {tensor.name for tensor in source.graph.initializer}
        assert [node.name for node in input_free(onnx.load(lowered), weights)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "int8_minilm", "distilgpt2", "resnet50", "whisper", "unet"])
def test_simplify_leaves_fewer_nodes_than_onnxslim(name, tmp_path, capsys):
    onnxslim = pytest.importorskip("onnxslim")
    path = getattr(pretrained, name)()
    status, report = pirkit(capsys, "simplify", path, "-o", tmp_path / "simple.onnx", "--check")
    assert (status, report["verdict"]) == (0, "agree")
    gc.collect()  # the programs and their weights, before onnxslim holds the model several times
    share = 1 if name in ("resnet50", "unet") else 0.8  # the others have arithmetic on dynamic shapes
    assert sum(report["op_counts"].values()) <= share * len(onnxslim.slim(str(path)).graph.node)


def test_the_example_backend_runs_minilm(tmp_path):
    saved, shape = tmp_path / "minilm.pir", "batch_size=1,sequence_length=16"
    assert main(["lower", str(pretrained.minilm()), "-o", str(saved), "--keep", "softmax", "--shape", shape]) == 0
    ran = subprocess.run([sys.executable, NPU.with_name("own_backend.py"), saved], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "last_hidden_state: relative error" in ran.stdout
