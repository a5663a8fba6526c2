"""Real models in the ops of a small target, against the originals in onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from pirkit.cli import main
from pirkit.formats.onnx_limits import op_types as listed_op_types
from tests import pretrained
from tests.onnx_out.exporting import op_types

pytestmark = pytest.mark.models

TARGET = Path(__file__).parents[2] / "examples" / "small_target.txt"
GPT_INPUTS = ("input_ids", "attention_mask")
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
