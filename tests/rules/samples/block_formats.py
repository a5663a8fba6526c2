"""ONNX's node cases have every format."""

import numpy as np

from prim_rules.block_formats import dequantize_gguf
from tests.rules.sample_arrays import integers
from tests.rules.sample_table import Case

BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


def q4_0(x, _, shape):
    blocks = np.frombuffer(x.tobytes(), BLOCK)
    levels = np.concatenate([blocks["codes"] & 15, blocks["codes"] >> 4], 1).astype("float32") - 8
    return (blocks["scale"][:, None] * levels).reshape(shape)


stored = np.array([(scale, integers(0, 256, 16, seed=i)) for i, scale in enumerate([0.5, -0.03])], BLOCK)

SAMPLES = [Case(dequantize_gguf, np.frombuffer(stored.tobytes(), "uint8").copy(), "q4_0", [2, 32], reference=q4_0)]
