import numpy as np

from prim_rules.integer_products import dequantize_sums, integer_matmul, quantized_add, remove_zero_point, requantize
from tests.rules.sample_arrays import between, integers
from tests.rules.sample_table import Case


def reference(x, y, x_zero=0, y_zero=0):
    return ((x.astype(int) - x_zero) @ (y.astype(int) - y_zero)).astype("int32")


def added(x, y, scales, zero_points):
    real = (x.astype(float) - zero_points[0]) * scales[0] + (y.astype(float) - zero_points[1]) * scales[1]
    return np.clip(np.rint(real / scales[2] + zero_points[2]), 0, 255).astype("uint8")


def real(sums, x_scale, y_scale, alpha=1):
    return (sums * x_scale.astype(float) * y_scale * alpha).astype("float32")


def requantized(sums, x_scale, y_scale, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)
    steps = np.rint(real(sums, x_scale, y_scale) / float(scale)) + zero_point
    return np.clip(steps, limits.min, limits.max).astype(zero_point.dtype)


scales, zero_points = (
    [np.array(s, "float32") for s in (0.0213, 0.0371, 0.0297)],
    [np.array(z, "uint8") for z in (99, 140, 121)],
)
x, y = integers(0, 256, 2, 3, 4, dtype="uint8"), integers(0, 256, 4, 5, dtype="uint8")
sums, columns = integers(-9000, 9000, 6, 5, dtype="int32"), between(0.01, 0.05, 5)

SAMPLES = [
    Case(remove_zero_point, x, y[:, 0], reference=lambda x, zero: x.astype("int32") - zero),
    Case(dequantize_sums, sums, scales[0], columns, 0.5, reference=real),
    Case(requantize, sums, scales[0], columns, scales[2], zero_points[0], reference=requantized),
    Case(requantize, sums, *scales, np.array(-9, "int8"), reference=requantized),
    Case(quantized_add, x, y[:, 0], scales, zero_points, reference=added),
    Case(integer_matmul, x, y, np.array(7, "uint8"), y[0], reference=reference),
    Case(integer_matmul, x, y, x[..., :1], y[:1], reference=reference),
    Case(integer_matmul, x.view("int8"), y.view("int8"), reference=reference),
]
