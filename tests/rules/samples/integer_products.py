import numpy as np

from prim_rules.integer_products import integer_matmul, quantized_add
from tests.rules.sample_arrays import integers
from tests.rules.sample_table import Case


def reference(x, y, x_zero=0, y_zero=0):
    return ((x.astype(int) - x_zero) @ (y.astype(int) - y_zero)).astype("int32")


def added(x, y, scales, zero_points):
    real = (x.astype(float) - zero_points[0]) * scales[0] + (y.astype(float) - zero_points[1]) * scales[1]
    return np.clip(np.rint(real / scales[2] + zero_points[2]), 0, 255).astype("uint8")


scales, zero_points = (
    [np.array(s, "float32") for s in (0.0213, 0.0371, 0.0297)],
    [np.array(z, "uint8") for z in (99, 140, 121)],
)
x, y = integers(0, 256, 2, 3, 4, dtype="uint8"), integers(0, 256, 4, 5, dtype="uint8")

SAMPLES = [
    Case(quantized_add, x, y[:, 0], scales, zero_points, reference=added),
    Case(integer_matmul, x, y, np.array(7, "uint8"), y[0], reference=reference),
    Case(integer_matmul, x, y, x[..., :1], y[:1], reference=reference),
    Case(integer_matmul, x.view("int8"), y.view("int8"), reference=reference),
]
