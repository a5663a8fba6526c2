"""What onnxruntime's optimiser saves at its default level: convs and pools on blocks of channels."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import pirkit as pk
from pirkit.cli import main
from pirkit.formats.onnxruntime_ops import NCHWC, SIGNATURES
from tests.onnx_in.models import session_of

SOURCE = """
<ir_version: 10, opset_import: ["": 19]>
g (float[n, 3, h, w] x, float[n, 5, 6, 20] last) => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f)
<float[4] twice = {1, 1, 2, 2}, float[4] more = {1, 1, 3, 2}, float low = {0}, float high = {0.5}> {
    stem = Conv<strides = [2, 1], pads = [1, 0, 2, 1]>(x, w_stem, b_stem)
    clipped = Clip(stem, low, high)
    depthwise = Conv<group = 32, auto_pad = "SAME_UPPER">(clipped, w_depthwise)
    grouped = Conv<group = 2, dilations = [2, 1], pads = [2, 1, 2, 1]>(depthwise, w_grouped)
    residual = Add(grouped, clipped)
    active = Relu(residual)
    largest = MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(active)
    mean = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(largest)
    joined = Concat<axis = 1>(mean, largest)
    a = Conv(joined, w_head)
    b = GlobalMaxPool(joined)
    squeezed = GlobalAveragePool(active)
    c = Mul(active, squeezed)
    d = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(joined, "", twice)
    e = Resize<mode = "linear", coordinate_transformation_mode = "PLACING">(joined, "", more)
    first = Transpose<perm = [0, 3, 1, 2]>(last)
    mixed = Conv(first, w_mixed)
    f = Transpose<perm = [0, 2, 3, 1]>(mixed)
}"""
WEIGHTS = {
    "w_stem": (32, 3, 3, 3),
    "b_stem": (32,),
    "w_depthwise": (32, 1, 3, 3),
    "w_grouped": (32, 16, 3, 3),
    "w_head": (5, 64, 1, 1),
    "w_mixed": (20, 20, 2, 2),
}


def optimised(folder, placing="half_pixel"):
    """The file, a feed, and what the source gives."""
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(SOURCE.replace("PLACING", placing))
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimised.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    if not any(node.op_type == "ReorderOutput" for node in onnx.load(folder / "optimised.onnx").graph.node):
        pytest.skip("onnxruntime blocks no channels on this CPU")
    feed = {"x": rng.standard_normal((2, 3, 12, 9), np.float32), "last": rng.standard_normal((2, 5, 6, 20), np.float32)}
    return folder / "optimised.onnx", feed, session_of(model).run(None, feed)


def assert_close(given, expected):
    for got, want in zip(given, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("placing", ["half_pixel", "align_corners", "asymmetric"])
def test_means_what_its_source_does(placing, tmp_path):
    path, feed, expected = optimised(tmp_path, placing)
    written = {f"{node.domain}.{node.op_type}" for node in onnx.load(path).graph.node}
    assert {name for name in SIGNATURES if name.startswith(NCHWC)} <= written
    assert_close(pk.interpret(pk.load(path), feed).values(), expected)


@pytest.mark.parametrize("kept", [[], ["--keep", "nchwc.Conv"]])
def test_lowers_but_for_what_is_kept(kept, tmp_path):
    path, feed, expected = optimised(tmp_path)
    assert main(["lower", str(path), "-o", str(tmp_path / "out.onnx"), *kept]) == 0
    result = onnx.load(tmp_path / "out.onnx")
    assert {node.op_type for node in result.graph.node if node.domain} == ({"Conv"} if kept else set())
    assert_close(session_of(result).run(None, feed), expected)


def test_a_block_that_the_padding_rules_out_is_refused(tmp_path, monkeypatch):
    path, _, _ = optimised(tmp_path)
    block = min(each.dims[0] for each in onnx.load(path).graph.initializer if len(each.dims) == 4)  # w_head's 5, padded
    monkeypatch.setenv("PIRKIT_NCHWC_BLOCK", {8: "16", 16: "8"}[block])
    with pytest.raises(pk.PirError, match="do not fit blocks .* another kind of CPU, set PIRKIT_NCHWC_BLOCK"):
        pk.load(path)
    monkeypatch.setenv("PIRKIT_NCHWC_BLOCK", "wide")
    with pytest.raises(pk.PirError, match="must be 8 or 16, but is 'wide'"):
        pk.load(path)
