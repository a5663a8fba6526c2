"""ONNX's layout of the dtypes that are narrower than a byte: row-major, with the first element in the lowest bits."""

from __future__ import annotations

import numpy as np

from pir import dtypes
from pir.dtypes import Array, DType


def packed_size(count: int, dtype: DType) -> int:
    """The bytes that `count` elements of any dtype take."""
    return -(-count * dtypes.bits(dtype) // 8)


def packed(flat: Array) -> Array:
    width = dtypes.bits(flat.dtype)
    data, step = np.zeros(packed_size(flat.size, flat.dtype), np.uint8), 8 // width
    for place in range(step):
        codes = flat[place::step].view(np.uint8) & (1 << width) - 1
        data[: codes.size] |= codes << place * width
    return data


def unpacked(data: Array, count: int, dtype: DType) -> Array:
    width = dtypes.bits(dtype)
    codes = np.empty((data.size, 8 // width), np.uint8)
    for place in range(8 // width):
        codes[:, place] = data >> place * width & (1 << width) - 1
    codes.flags.writeable = False
    return codes.reshape(-1)[:count].view(dtype)
