"""Real models as onnxruntime's own tools write them."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import pirkit as pk
from pirkit.cli import main
from pirkit.formats.onnx_limits import op_types
from pirkit.formats.onnx_schemas import standard_ops
from tests import pretrained

pytestmark = [pytest.mark.models, pytest.mark.slow]

SMALL_TARGET = op_types(Path(__file__).parents[2] / "examples" / "small_target.txt")
QUANTIZED_TARGET = SMALL_TARGET | {"Conv", "MatMulInteger", "QuantizeLinear", "DequantizeLinear", "Round", "Min"}

needs_builder = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_genai"), reason="needs onnxruntime-genai")


def assert_lowers(source, target, folder, capsys):
    """To standard ops or to the target, with weights that are no larger than they were."""
    lowered, flags = folder / "lowered.onnx", ["--target", ",".join(target)] if target else []
    capsys.readouterr()
    status = main(["lower", str(source), "-o", str(lowered), *flags, "--check", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report.get("verdict")) == (0, "agree"), report
    nodes = onnx.load(lowered, load_external_data=False).graph.node
    assert all(not node.domain and node.op_type in (target or standard_ops().values()) for node in nodes)
    sizes = [sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) for path in (source, lowered)]
    assert sizes[1] < 1.1 * sizes[0]
    lowered.unlink()


def greedy_tokens(run, steps=12):
    ids, length = np.array([[504, 3575, 282, 4649, 314]]), 0  # "The capital of France is"
    names = [f"{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    cache, tokens = [np.zeros((1, 3, 0, 64), np.float32)] * len(names), []
    for _ in range(steps):
        length += ids.shape[1]
        past = {f"past_key_values.{name}": x for name, x in zip(names, cache, strict=True)}
        outputs = run({"input_ids": ids, "attention_mask": np.ones((1, length), np.int64), **past})
        ids, cache = outputs["logits"][:, -1:].argmax(-1), [outputs[f"present.{name}"] for name in names]
        tokens.append(ids.item())
    return tokens


def tokens_in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # or it rounds the activations to int8
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return greedy_tokens(lambda feed: dict(zip(names, session.run(None, feed), strict=True)))


@needs_builder
@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_smollm2_generates_onnxruntimes_tokens(precision, tmp_path):
    path, lowered = pretrained.smollm2(precision), tmp_path / "lowered.onnx"
    expected = tokens_in_onnxruntime(path)
    assert greedy_tokens(pk.compile(pk.load(path))) == expected
    for flags in ([], ["--target", ",".join(SMALL_TARGET)]):
        assert main(["lower", str(path), "-o", str(lowered), *flags]) == 0
        assert tokens_in_onnxruntime(lowered) == expected


@needs_builder
@pytest.mark.parametrize("target", [None, SMALL_TARGET], ids=["standard", "small"])
@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_smollm2_lowers(precision, target, tmp_path, capsys):
    assert_lowers(pretrained.smollm2(precision), target, tmp_path, capsys)


def optimized(source, path, feeds):
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(source), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def fused(source, path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)


def dynamic(source, path, feeds):
    from onnxruntime import quantization

    known = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8, extra_options=known)


def qdq(source, path, feeds):
    pretrained.quantize_statically(source, path, feeds)


def qoperator(source, path, feeds):
    from onnxruntime.quantization import QuantType

    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    pretrained.quantize_statically(source, path, feeds, "QOperator", **types)


def four_bits(source, path, feeds, form="QOperator"):
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    options = {"quant_format": QuantFormat[form], "op_types_to_quantize": ("MatMul", "Gather")[: 1 + (form != "QDQ")]}
    model = onnx.version_converter.convert_version(onnx.load(source), 21)  # the quantiser would only relabel it
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(model, block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def four_bits_qdq(source, path, feeds):
    four_bits(source, path, feeds, "QDQ")


RECIPES = [
    *(("minilm", (tool,)) for tool in (optimized, dynamic, qoperator, four_bits, qdq, four_bits_qdq)),
    ("minilm", (optimized, dynamic, fused)),
    *(("resnet50", (tool,)) for tool in (qoperator, fused, dynamic, qdq)),
]


@pytest.mark.parametrize("target", [None, QUANTIZED_TARGET], ids=["standard", "small"])
@pytest.mark.parametrize(
    ("name", "tools"), RECIPES, ids=lambda x: x if isinstance(x, str) else "+".join(tool.__name__ for tool in x)
)
def test_after_onnxruntimes_tools(name, tools, target, tmp_path, capsys):
    path = getattr(pretrained, name)()
    feeds = [pretrained.token_feed(2, 16) if name == "minilm" else pretrained.image_feed(2, 64)]
    for tool in tools:
        tool(path, path := tmp_path / f"{tool.__name__}.onnx", feeds)
    assert_lowers(path, target, tmp_path, capsys)
