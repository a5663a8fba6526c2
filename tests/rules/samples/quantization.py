import numpy as np

import pirkit as pk
from prim_rules import quantization as rules
from tests.rules.layer_references import in_torch, torch
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def quantize_linear(x, scale, zero_point, axis=1, block_size=0):
    if block_size:
        scale, zero_point = (np.repeat(each, block_size, 1)[:, : x.shape[1]] for each in (scale, zero_point))
    limits = np.iinfo(zero_point.dtype)
    return np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max).astype(zero_point.dtype)


def dynamic_quantize_linear(x):
    scale = (max(x.max(), 0) - min(x.min(), 0)) / x.dtype.type(255)
    zero_point = np.rint(-min(x.min(), 0) / scale).astype("uint8")
    return quantize_linear(x, scale, zero_point), scale, zero_point


@in_torch
def fake_quantize(x, scale, zero_point, low, high):
    return torch.fake_quantize_per_channel_affine(x.float(), scale.float(), zero_point.int(), 1, low, high)


x, scales, zero_points = normal(4, 5), np.geomspace(0.004, 0.5, 5, dtype="float32"), np.arange(-2, 3, dtype="int8")

SAMPLES = [
    Case(pk.quantize_linear, x, scales, zero_points, reference=quantize_linear),
    Case(
        pk.quantize_linear,
        x,
        abs(normal(4, 3)) / 50,
        np.full((4, 3), 9, "uint8"),
        block_size=2,
        reference=quantize_linear,
    ),
    Case(
        pk.dequantize_linear,
        (x * 50).astype("int8"),
        scales,
        zero_points,
        reference=lambda x, scale, zero: (x.astype(scale.dtype) - zero) * scale,
    ),
    Case(rules.dynamic_quantize_linear, x, reference=dynamic_quantize_linear),
    Case(pk.fake_quantize, x, scales, zero_points, -8, 7, reference=fake_quantize).checked_with(derivatives=0),
]
