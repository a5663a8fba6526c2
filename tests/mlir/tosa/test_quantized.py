"""QDQ models become int8 ops. `rescale` rounds a fixed-point product, so a result near a tie may move by one step."""

import numpy as np
import pytest

import pirkit as pk
from tests.mlir.tosa.reference import assert_as_interpreted, in_reference_model, normal, program_of


def integers(*shape, dtype="int8"):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max, shape, dtype, endpoint=True)


def real(x, scale, zero_point=0, axis=1):
    x = x if isinstance(x, pk.Tensor) else pk.constant(x)
    zero_points = np.full(np.shape(scale), zero_point + 128 * (x.dtype == np.uint8), x.dtype)
    return pk.dequantize_linear(x, pk.constant(scale, "float32"), pk.constant(zero_points), axis)


def quantised(x, scale, zero_point=0, dtype="int8"):
    zero_point = pk.constant(zero_point + 128 * (dtype == "uint8"), dtype)
    return pk.quantize_linear(x, pk.constant(scale, "float32"), zero_point)


def conv(x, outputs, scale=0.031, groups=1, bias="whole", **geometry):
    """Of a dequantised x with that scale."""
    scales = np.linspace(0.0021, 0.0033, outputs, dtype="f4")
    weight = real(integers(outputs, x.shape[1] // groups, *[3] * (x.ndim - 2)), scales, axis=0)
    whole = real(integers(outputs, dtype="int16").astype("int32"), np.float32(scale) * scales, axis=0)
    bias = whole if bias == "whole" else pk.constant(normal(outputs))
    return (pk.conv2d if x.ndim == 4 else pk.conv1d)(x, weight, bias, groups=groups, **geometry)


def layers(dtype):
    def of_bytes(function, scale=0.047, zero_point=-9):
        return lambda *xs: quantised(function(*(real(x, 0.031, 5) for x in xs)), scale, zero_point, dtype)

    def block(x):
        inner = real(quantised(pk.relu(conv(x, 4, padding=1)), 0.023, -128, dtype), 0.023, -128)
        return pk.relu(pk.max_pool2d(inner, 3, 1, 1) + x)

    image, rows, matrix = integers(2, 4, 9, 8, dtype=dtype), integers(2, 5, 24, dtype=dtype), integers(6, 24)
    scales = np.linspace(0.001, 0.002, 6)
    return {
        "conv": (of_bytes(lambda x: conv(x, 6, stride=2, padding=1)), image),
        "depthwise": (of_bytes(lambda x: pk.relu6(conv(x, 8, groups=4, padding=1))), image),
        "groups": (of_bytes(lambda x: conv(x, 6, groups=2)), image),
        "float bias": (of_bytes(lambda x: pk.max_pool2d(pk.relu(conv(x, 6)), 2)), image),
        "signal": (of_bytes(lambda x: conv(x, 3, bias="float")), rows),
        "block": (of_bytes(block), image),
        "dense": (of_bytes(lambda x: pk.linear(x, real(matrix, scales, axis=0).T, pk.constant(normal(6)))), rows),
        "attention": (of_bytes(lambda x, y: x @ y.transpose([0, 2, 1]), 0.4), rows, rows[::-1]),
        "mean": (of_bytes(lambda x: pk.adaptive_avg_pool2d(x, 1), 0.0061), image),
        "gate": (of_bytes(lambda x, y: x * y), image, image[:, :, :1, :1]),
        "difference": (of_bytes(lambda x, y: x - y), image, image[0]),
        "concat": (of_bytes(lambda x: pk.concatenate([x, pk.relu(x)], 1)), image),
        "padded": (of_bytes(lambda x: conv(pk.pad(x, [0, 1, 2, 0]), 3)), image),
        "transposed": (of_bytes(lambda x: pk.conv2d_transpose(x, real(integers(4, 6, 2, 2), scales), stride=2)), image),
        "hardswish": (of_bytes(pk.hardswish), image),
        "tanh": (of_bytes(pk.tanh, 0.008), image),
        "resize": (of_bytes(lambda x: pk.interpolate(x, scale_factor=2)), image),
    }


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_layers_are_computed_in_integers(dtype):
    prog, feed = program_of(layers(dtype))
    run = in_reference_model(prog, feed)
    assert "xf32>" not in run.text
    kinds = "conv2d", "depthwise_conv2d", "transpose_conv2d", "matmul", "table"
    assert [run.op_counts[kind] for kind in kinds] == [7, 1, 1, 2, 2]
    for name, expected in pk.interpret(prog, feed).items():
        steps = np.abs(run.outputs[name].astype(int) - expected)
        assert run.outputs[name].dtype == dtype and len(np.unique(expected)) > 5, name
        assert steps.max() <= 1 and steps.mean() < 0.01, name


def test_a_tie_goes_to_the_even_step():
    every = np.arange(-128, 128).astype("int8")
    cases = {
        f"by {new}": (lambda x, new=new: quantised(real(x, 0.25, 3), new, -2), every) for new in (0.125, 0.25, 0.5, 2)
    }
    cases["conv"] = (
        lambda x: quantised(pk.conv2d(real(x, 0.5), real(integers(3, 4, 1, 1) // 32, [0.25, 0.125, 2], axis=0)), 0.5),
        every.reshape(1, 4, 8, 8),
    )
    assert assert_as_interpreted(cases).op_counts["rescale"] == len(cases)


def test_floats_are_quantised_as_by_a_division():
    halves = np.float32([*np.arange(-600, 600) / 2, np.nan, np.inf, -np.inf, 3e38])
    cases = {
        f"{dtype} by {scale}": (
            lambda x, scale=scale, dtype=dtype: quantised(x, scale, 3, dtype),
            halves * np.float32(scale),
        )
        for scale in (0.1, 2 / 255, 0.25, 0.7)
        for dtype in ("int8", "uint8")
    }
    cases["fed scale"] = (pk.quantize_linear, halves * np.float32(0.3), np.float32(0.3), np.int8(-4))
    assert_as_interpreted(cases)


def test_what_cannot_be_in_integers_stays_right():
    image, weight = integers(1, 4, 5, 5), integers(3, 4, 2, 2)

    def with_zero_points(x):
        scales, zeros = pk.constant([0.01, 0.02, 0.03]), pk.constant(np.int8([1, -2, 3]))
        return pk.conv2d(real(x, 0.1), pk.dequantize_linear(pk.constant(weight), scales, zeros, 0))

    cases = {
        "float result": (lambda x: conv(real(x, 0.031), 3, bias="float"), image),
        "weights only": (lambda x: pk.conv2d(x, real(weight, 0.01)), normal(1, 4, 5, 5)),
        "scales along the input": (lambda x: pk.conv2d(real(x, [0.1, 0.2, 0.3, 0.4]), real(weight, 0.01)), image),
        "zero points for each filter": (with_zero_points, image),
        "a bias at the brink": (
            lambda x: pk.conv2d(real(x, 1), real(weight, 1), real(np.full(3, 2**31 - 9, "i4"), 1)),
            image,
        ),
        "a long sum": (lambda x: real(x, 1, 127) @ real(x, 1, 127).T, np.full([1, 40_000], -128, "int8")),
        "a huge scale": (lambda x: quantised(real(x, 1e4), 1e-3), integers(50, dtype="int32")),
        "a tiny scale": (lambda x: quantised(real(x, 1e-12), 1e3, 7), integers(50, dtype="int32")),
    }
    assert_as_interpreted(cases, rtol=1e-3, atol=1e-4)


def test_zero_points_that_only_a_run_knows_leave_the_product_in_int8():
    def product(x, y, x_zero, y_zero):
        return (x.astype("int32") - x_zero.astype("int32")) @ (y.astype("int32") - y_zero.astype("int32"))

    x, y = integers(2, 25, 64, dtype="uint8"), integers(64, 48)
    cases = {"one each": (product, x, y, np.uint8(200), np.int8(-3)), "rows": (product, x, y, x[..., :1], y[0])}
    assert assert_as_interpreted(cases).op_counts["matmul"] == 2
