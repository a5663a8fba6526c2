"""Whole models against onnxruntime, a sample of ONNX's suite, and the command."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType

import pirkit as pk
from pirkit.cli import main
from tests import pretrained
from tests.mlir.sweep import float32_cases, sweep
from tests.mlir.tosa.reference import in_reference_model, normal


def in_onnxruntime(path, feed):
    """Unoptimised, which computes a QDQ model as its nodes say."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def in_tosa(path, feed):
    prog = pk.load(path)
    pairs = (pair for name, x in prog.inputs.items() for pair in zip(x.shape, feed[name].shape, strict=True))
    return in_reference_model(prog, feed, shape={dim.name: size for dim, size in pairs if not isinstance(dim, int)})


def compared(path, feed):
    """The run, and its largest error as a share of the largest result."""
    run, (expected,) = in_tosa(path, feed), in_onnxruntime(path, feed)
    (found,) = run.outputs.values()
    return run, np.abs(found - expected).max() / np.abs(expected).max()


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "feed", "counts"),
    [
        ("minilm", pretrained.token_feed(2, 6), {"matmul": 48}),
        ("unet", pretrained.image_feed(1, 16), {"conv2d": 12, "transpose_conv2d": 1, "resize": 1, "transpose": 5}),
        pytest.param("resnet50", pretrained.image_feed(1, 224), {"conv2d": 53, "transpose": 1}, marks=pytest.mark.slow),
        pytest.param(
            "mobilenet_v2",
            pretrained.image_feed(1, 224),
            {"depthwise_conv2d": 17, "transpose": 1, "pad": 0},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_float_model_matches(name, feed, counts):
    run, error = compared(getattr(pretrained, name)(), feed)
    assert error < 1e-4
    assert {kind: run.op_counts[kind] for kind in counts} == counts


def layer_by_layer(path, feed, cut):
    """Writes the model with each quantised activation as an output, and fed to its users; gives the source's values."""
    model = onnx.load(path)
    graph = model.graph
    names = [node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, in_onnxruntime(model.SerializeToString(), feed), strict=True))
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in values else name for name in node.input]
    given = {f"given {name}": x for name, x in values.items()}
    for name, x in given.items():
        graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        )
    onnx.save(model, cut)
    return feed | given, values


@pytest.mark.models
@pytest.mark.slow
def test_int8_resnet50_matches_in_each_layer(tmp_path):
    """One step in a layer grows in the next ones, so the logits alone would hide a fault."""
    path, feed = pretrained.int8_resnet50(), pretrained.image_feed(1, 64)
    run, error = compared(path, feed)
    assert [run.op_counts[kind] for kind in ("conv2d", "matmul", "transpose", "select")] == [53, 1, 1, 1]
    feed, expected = layer_by_layer(path, feed, tmp_path / "cut.onnx")
    found = in_tosa(tmp_path / "cut.onnx", feed).outputs
    steps = np.concatenate([np.abs(found[name].astype(int) - x).ravel() for name, x in expected.items()])
    assert error < 0.1 and steps.max() <= 1 and steps.mean() < 1e-4


def small_resnet(path):
    def layer(x, outputs, size=3, stride=1):
        name, fan_in = f"layer{len(prog.parameters)}", x.shape[1] * size * size
        weight = prog.parameter(
            f"{name}.weight", normal(outputs, x.shape[1], size, size, seed=len(prog.parameters)) / fan_in**0.5
        )
        return pk.conv2d(x, weight, prog.parameter(f"{name}.bias", normal(outputs) / 4), stride, size // 2)

    with pk.Program() as prog:
        x = pk.max_pool2d(pk.relu(layer(prog.input("pixel_values", ["batch", 3, 32, 32], "float32"), 8, 7, 2)), 3, 2, 1)
        x = pk.relu(x + layer(pk.relu(layer(x, 8)), 8))
        x = pk.relu(layer(x, 16, 1, 2) + layer(pk.relu(layer(x, 16, 3, 2)), 16))
        features = pk.flatten(pk.adaptive_avg_pool2d(x, 1), 1)
        prog.output("logits", pk.linear(features, prog.parameter("w", normal(16, 10)), prog.parameter("b", normal(10))))
    pk.save(prog, path)
    return path


@pytest.mark.parametrize(("activations", "per_channel"), [(QuantType.QInt8, True), (QuantType.QUInt8, False)])
def test_a_qdq_resnet_is_in_integers_from_its_input_to_its_logits(activations, per_channel, tmp_path):
    path, feeds = tmp_path / "int8.onnx", [pretrained.image_feed(8, 32, seed) for seed in range(2)]
    pretrained.quantize_statically(
        small_resnet(tmp_path / "float.onnx"), path, feeds, activation_type=activations, per_channel=per_channel
    )
    run, error = compared(path, feeds[0])
    assert error < 2.01 / 255  # one step, of the 255 between the lowest logit and the highest
    layers = [line for line in run.text.splitlines() if "conv2d" in line.split("(")[0] or '"tosa.matmul"' in line]
    assert len(layers) == 7 and not any("xf32>" in line for line in layers)
    assert [run.op_counts[kind] for kind in ("rescale", "transpose", "select")] == [14, 1, 1]


@pytest.mark.parametrize("has_tools", [True, False])
def test_the_command_checks_the_file_if_it_can(has_tools, tmp_path, monkeypatch, capsys):
    if not has_tools:
        monkeypatch.setenv("PATH", str(tmp_path))
    source, output = small_resnet(tmp_path / "float.onnx"), tmp_path / "a $(file), --named.mlir"
    assert main(["lower", str(source), "-o", str(output), "--target", "tosa", "--shape", "batch=1", "--check"]) == 0
    printed = capsys.readouterr().out
    assert ("TOSA's reference model ran" in printed, "itself was not run" in printed) == (has_tools, not has_tools)


def test_a_sample_of_the_onnx_suite():
    cases = float32_cases()[::50]
    verdicts = {case.name: outcome.verdict for case, outcome in zip(cases, sweep(cases, "tosa"), strict=True)}
    assert set(verdicts.values()) <= {"passed", "refused"}, verdicts
    assert list(verdicts.values()).count("passed") >= 0.7 * len(cases)
