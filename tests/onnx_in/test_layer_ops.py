"""The layers beyond the node suite: older opsets, rarer attributes and dynamic sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import pirkit as pk
from tests.onnx_in.models import node_model, read_onnx, session_of
from tests.rules.sample_arrays import normal


def model_of(op, opset, x, *constants, outputs=1, dynamic=False, **attributes):
    """One node. Its first input is the model's, and the others are initializers."""
    inputs = {"x": x} | {f"c{i}": array for i, array in enumerate(constants)}
    shape = [f"n{axis}" if dynamic else size for axis, size in enumerate(x.shape)]
    return node_model(op, opset, inputs, {"x": shape}, outputs, attributes)


def case(op, opset, *arrays, **attributes):
    return pytest.param(op, opset, arrays, attributes, id=f"{op}-{opset}")


def floats(*values):
    return np.array(values, "float32")


def recurrent(op, gates, *more, **attributes):
    weights = normal(2, gates * 3, 4), normal(2, gates * 3, 3), normal(2, gates * 6)
    lengths, state = np.array([5, 2], "int32"), normal(2, 2, 3)
    options = {"hidden_size": 3, "direction": "bidirectional", "outputs": 3 if op == "LSTM" else 2}
    return case(op, 14, normal(5, 2, 4), *weights, lengths, state, *more, **options, **attributes)


image = normal(2, 4, 7, 10)
pixels = (image * 30 + 128).astype("uint8")
rois = floats([0, 0, 9, 6], [2.6, 1.2, 3.1, 5.5], [-4, -3, 14, 2], [20, 20, 25, 25])
rois_by_image = np.hstack([floats([0], [1], [1], [0]), rois])
filters = (normal(6, 2, 3, 3) * 30).astype("int8")
quantised_input = pixels, np.float32(0.03), np.uint8(120)
quantised_filters = filters, abs(normal(6)) / 100, np.zeros(6, "int8")
CROP = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}

CASES = [
    case("Conv", 7, image, normal(6, 2, 2, 3), group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", 11, image, normal(4, 2, 3, 4), normal(4), group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", 11, image, normal(4, 2, 3, 3), strides=[2, 2], pads=[1, 0, 0, 2], output_padding=[1, 0]),
    case("MaxPool", 12, image, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 2, 1], ceil_mode=1, outputs=2),
    case("MaxPool", 8, normal(2, 2, 3, 4, 5), kernel_shape=[2, 2, 2], storage_order=1, outputs=2),
    case(
        "AveragePool",
        19,
        image,
        kernel_shape=[3, 3],
        strides=[3, 2],
        pads=[0, 1, 0, 1],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("AveragePool", 7, image, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("LpPool", 18, image, kernel_shape=[2, 3], p=3),
    case("GlobalLpPool", 7, image, p=3),
    case("GlobalMaxPool", 7, image),
    case("BatchNormalization", 7, image, *[abs(normal(4, 7, 10, seed=seed)) for seed in range(4)], spatial=0),
    case("BatchNormalization", 9, normal(5), *floats([2], [3], [0.5], [4])),
    case("LayerNormalization", 17, image, normal(10), normal(7, 1), axis=2, outputs=3),
    case("LpNormalization", 7, np.maximum(image, 0), p=1, axis=0),
    case("Upsample", 7, image, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Upsample", 9, pixels, floats(1, 1, 3, 1.7)),
    case("Resize", 10, image, floats(1, 1, 2.5, 0.7)),
    case("Resize", 11, image, floats(), floats(1, 1, 0.6, 1.3), coordinate_transformation_mode="tf_half_pixel_for_nn"),
    case("Resize", 13, image, floats(0, 0, -0.2, 0.3, 1, 1, 0.9, 1.2), None, np.array([2, 4, 5, 6]), **CROP),
    case(
        "Resize",
        19,
        image,
        None,
        floats(0.45, 1.6),
        axes=[-1, 2],
        mode="linear",
        coordinate_transformation_mode="half_pixel_symmetric",
    ),
    case("GridSample", 16, image, normal(2, 3, 5, 2), mode="bicubic", padding_mode="reflection"),
    case("RoiAlign", 16, image, rois, np.array([1, 0, 1, 0]), output_height=2, output_width=3),
    case("RoiAlign", 10, image, rois, np.array([1, 0, 1, 0]), output_height=2, spatial_scale=0.5, mode="max"),
    case("MaxRoiPool", 7, image, rois_by_image, pooled_shape=[2, 4]),
    case("DepthToSpace", 7, image, blocksize=2),
    case(
        "Attention", 23, normal(2, 5, 12), normal(2, 5, 6), normal(2, 5, 8), q_num_heads=4, kv_num_heads=2, is_causal=1
    ),
    recurrent(
        "RNN", 1, activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.3, 0.4], activation_beta=[0.1, 0.1]
    ),
    recurrent("GRU", 3, clip=0.8),
    recurrent("GRU", 3, linear_before_reset=1),
    recurrent("LSTM", 4, normal(2, 2, 3, seed=1), normal(2, 9), clip=1.5),
    recurrent("LSTM", 4, input_forget=1),
    case(
        "QLinearConv",
        10,
        *quantised_input,
        *quantised_filters,
        np.float32(0.05),
        np.uint8(99),
        np.arange(6, dtype="int32") * 99,
        group=2,
    ),
    case("MatMulInteger", 10, pixels, (normal(10, 3) * 9).astype("int8"), np.uint8(7), np.array([1, 0, -2], "int8")),
]


@pytest.mark.parametrize(("op", "opset", "arrays", "attributes"), CASES)
def test_matches_onnxruntime_with_static_and_dynamic_sizes(op, opset, arrays, attributes):
    feed = {"x": arrays[0]}
    static, dynamic = (model_of(op, opset, *arrays, dynamic=choice, **attributes) for choice in (False, True))
    expected = session_of(static).run(None, feed)
    for model in (static, dynamic):
        for y, wanted in zip(pk.interpret(read_onnx(model), feed).values(), expected, strict=True):
            assert_allclose(y, wanted, rtol=1e-4, atol=2e-5, strict=True)


def test_an_even_lrn_window_leans_to_later_channels():
    model = model_of("LRN", 13, floats([1, 2, 3]), size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_allclose(pk.interpret(read_onnx(model), {"x": floats([1, 2, 3])})["y0"], [[1 / 5, 2 / 13, 3 / 9]], rtol=1e-6)


def test_group_normalization_had_a_factor_for_each_group_before_opset_21():
    factors = normal(2), normal(2, seed=1)
    old = model_of("GroupNormalization", 18, image, *factors, num_groups=2)
    new = model_of("GroupNormalization", 21, image, *(np.repeat(factor, 2) for factor in factors), num_groups=2)
    assert_array_equal(*(pk.interpret(read_onnx(model), {"x": image})["y0"] for model in (old, new)))


BLOCKS = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
    64: {"nvfp4": 36, "q2_0": 18},
    128: {"q1_0": 18},
    256: {
        "q2_k": 84,
        "q3_k": 110,
        "q4_k": 144,
        "q5_k": 176,
        "q6_k": 210,
        "q8_k": 292,
        "iq4_xs": 136,
        "tq1_0": 54,
        "tq2_0": 66,
    },
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "size", "count"), [(*each, count) for count in BLOCKS for each in BLOCKS[count].items()]
)
def test_block_formats_decode_as_the_reference_does(name, size, count):
    x = np.random.default_rng(0).integers(0, 256, 40 * size, "uint8")
    model = model_of("DequantizePacked", 29, x, format=f"gguf:{name}", shape=[20, 2 * count])
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert_array_equal(pk.interpret(read_onnx(model), {"x": x})["y0"], expected, strict=True)


@pytest.mark.parametrize(
    ("message", "model"),
    [
        ("gguf:iq1_s", model_of("DequantizePacked", 29, np.zeros(50, "uint8"), format="gguf:iq1_s", shape=[256])),
        ("strides must have 2", model_of("MaxPool", 12, image, kernel_shape=[2, 2], strides=[1])),
        ("auto_pad", model_of("Conv", 11, image, normal(1, 4, 1, 1), auto_pad="SAME")),
        ("kernel_shape", model_of("Conv", 11, image, normal(1, 4, 1, 1), kernel_shape=[2, 2])),
        ("scales and sizes", model_of("Resize", 13, image)),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals_name_their_cause(message, model):
    with pytest.raises(pk.PirError, match=message):
        read_onnx(model)


@pytest.mark.parametrize(("attributes", "dtype"), [({}, "float32"), ({"softmax_precision": 11}, "float64")])
def test_attention_is_widened_only_on_request(attributes, dtype):
    prog = read_onnx(model_of("Attention", 23, *[normal(1, 2, 3, 4)] * 3, **attributes))
    assert [op.operands[0].dtype for op in prog.walk() if op.name == "attention"] == [dtype]
