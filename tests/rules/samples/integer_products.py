import numpy as np

from prim_rules.integer_products import integer_matmul
from tests.rules.sample_arrays import integers
from tests.rules.sample_table import Case


def reference(x, y, x_zero=0, y_zero=0):
    return ((x.astype(int) - x_zero) @ (y.astype(int) - y_zero)).astype("int32")


x, y = integers(0, 256, 2, 3, 4, dtype="uint8"), integers(0, 256, 4, 5, dtype="uint8")

SAMPLES = [
    Case(integer_matmul, x, y, np.array(7, "uint8"), y[0], reference=reference),
    Case(integer_matmul, x, y, x[..., :1], y[:1], reference=reference),
    Case(integer_matmul, x.view("int8"), y.view("int8"), reference=reference),
]
