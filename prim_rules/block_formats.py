"""GGUF's block formats, but for those that need large codebooks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError
from pir.ops import bitcast, concatenate, constant, expand_dims, take, with_shape
from prim_rules.arguments import one_of

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_TWICE_E2M1 = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]
_HALF_E8M0 = [math.ldexp(0.5, code - 127) for code in range(256)]
_HALF_E4M3 = [
    0 if code == 127 else math.ldexp(code % 8 + (8 if code & 120 else 0), max(code // 8 % 16, 1) - 11)
    for code in range(256)
]


def _looked_up(table: list[float] | list[int], codes: Tensor) -> Tensor:
    return take(constant(np.array(table, "float32")), codes, 0)


def _real(block: Tensor, at: int, size: int = 2) -> Tensor:
    """A little-endian float16 or float32 in each block[count, bytes], as a column."""
    word = block[:, at : at + 1].astype(f"uint{8 * size}")
    for place in range(1, size):
        word = word | block[:, at + place : at + place + 1].astype(word.dtype) << 8 * place
    return bitcast(word, f"float{8 * size}").astype(dtypes.FLOAT32)


def _fields(block: Tensor, start: int, stop: int, bits: int, run: int) -> Tensor:
    """The `bits`-wide numbers in some bytes: of each `run` bytes, first all the lowest, then all the next."""
    runs = block[:, start:stop].reshape(block.shape[0], (stop - start) // run, 1, run)
    shifts = constant(np.arange(0, 8, bits, dtype="int32")[:, None])
    return (runs >> shifts & 2**bits - 1).reshape(block.shape[0], (stop - start) * 8 // bits)


def _signed(block: Tensor, start: int, stop: int) -> Tensor:
    return (block[:, start:stop] ^ 128) - 128


def _scaled(scale: Tensor, levels: Tensor, minimum: Tensor | None = None) -> Tensor:
    """scale * level - minimum, where each of a block's scales serves an equal run of its levels."""
    count, runs = scale.shape
    values = expand_dims(scale, 2) * levels.astype(dtypes.FLOAT32).reshape(count, runs, levels.shape[1] // runs)
    return (values if minimum is None else values - expand_dims(minimum, 2)).reshape(levels.shape)


def _five_bits(block: Tensor, at: int) -> Tensor:
    return _fields(block, at + 4, at + 20, 4, 16) | _fields(block, at, at + 4, 1, 1) << 4


def _q2_k(block: Tensor) -> Tensor:
    scale, minimum = _scaled(_real(block, 80), block[:, :16] & 15), _scaled(_real(block, 82), block[:, :16] >> 4)
    return _scaled(scale, _fields(block, 16, 80, 2, 32), minimum)


def _q3_k(block: Tensor) -> Tensor:
    steps = (_fields(block, 96, 104, 4, 8) | _fields(block, 104, 108, 2, 4) << 4) - 32
    levels = (_fields(block, 32, 96, 2, 32) | _fields(block, 0, 32, 1, 32) << 2) - 4
    return _scaled(_scaled(_real(block, 108), steps), levels)


def _with_six_bit_scales(block: Tensor, levels: Tensor) -> Tensor:
    def factor(which: int) -> Tensor:
        first = block[:, 4 + 4 * which : 8 + 4 * which]
        last = block[:, 12:16] >> 4 * which & 15 | first >> 6 << 4
        return _scaled(_real(block, 2 * which), concatenate([first & 63, last], 1))

    return _scaled(factor(0), levels, factor(1))


def _q6_k(block: Tensor) -> Tensor:
    levels = (_fields(block, 0, 128, 4, 64) | _fields(block, 128, 192, 2, 32) << 4) - 32
    return _scaled(_scaled(_real(block, 208), _signed(block, 192, 208)), levels)


def _iq4_xs(block: Tensor) -> Tensor:
    steps = (_fields(block, 4, 8, 4, 1) | _fields(block, 2, 4, 2, 1) << 4) - 32
    return _scaled(_scaled(_real(block, 0), steps), _looked_up(_NONLINEAR, _fields(block, 8, 136, 4, 16)))


def _tq1_0(block: Tensor) -> Tensor:
    """A byte is a fraction of 256, whose first digits in base 3 are the levels."""
    spans = (0, 32, 5), (32, 48, 5), (48, 52, 4)
    shifted = [block[:, start:stop] * 3**digit for start, stop, digits in spans for digit in range(digits)]
    return _scaled(_real(block, 52), ((concatenate(shifted, 1) & 255) * 3 >> 8) - 1)


GGUF_FORMATS: dict[str, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    "f32": (1, 4, lambda b: _real(b, 0, 4)),
    "f16": (1, 2, lambda b: _real(b, 0)),
    "bf16": (1, 2, lambda b: _real(concatenate([0 * b, b], 1), 0, 4)),
    "q1_0": (128, 18, lambda b: _scaled(_real(b, 0), 2 * _fields(b, 2, 18, 1, 1) - 1)),
    "q2_0": (64, 18, lambda b: _scaled(_real(b, 0), _fields(b, 2, 18, 2, 1) - 1)),
    "q4_0": (32, 18, lambda b: _scaled(_real(b, 0), _fields(b, 2, 18, 4, 16) - 8)),
    "q4_1": (32, 20, lambda b: _scaled(_real(b, 0), _fields(b, 4, 20, 4, 16), -_real(b, 2))),
    "q5_0": (32, 22, lambda b: _scaled(_real(b, 0), _five_bits(b, 2) - 16)),
    "q5_1": (32, 24, lambda b: _scaled(_real(b, 0), _five_bits(b, 4), -_real(b, 2))),
    "q8_0": (32, 34, lambda b: _scaled(_real(b, 0), _signed(b, 2, 34))),
    "q8_1": (32, 36, lambda b: _scaled(_real(b, 0), _signed(b, 4, 36))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b, 16, 144, 4, 32))),
    "q5_k": (256, 176, lambda b: _with_six_bit_scales(b, _fields(b, 48, 176, 4, 32) | _fields(b, 16, 48, 1, 32) << 4)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(_real(b, 0, 4), _signed(b, 4, 260))),
    "iq4_nl": (32, 18, lambda b: _scaled(_real(b, 0), _looked_up(_NONLINEAR, _fields(b, 2, 18, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(_real(b, 64), _fields(b, 0, 64, 2, 32) - 1)),
    "mxfp4": (
        32,
        17,
        lambda b: _scaled(_looked_up(_HALF_E8M0, b[:, :1]), _looked_up(_TWICE_E2M1, _fields(b, 1, 17, 4, 16))),
    ),
    "nvfp4": (
        64,
        36,
        lambda b: _scaled(_looked_up(_HALF_E4M3, b[:, :4]), _looked_up(_TWICE_E2M1, _fields(b, 4, 36, 4, 8))),
    ),
}
"""For each format, a block's elements and bytes, and its decoder."""


@register_composite("dequantize_gguf")
def dequantize_gguf(x: Tensor, format: str, shape: Sequence[Dim]) -> Tensor:
    """The float32 tensor of `shape` that a vector of bytes holds in one of GGUF's block formats, such as "q4_k"."""
    one_of(format, GGUF_FORMATS, "dequantize_gguf: format")
    elements, size, decode = GGUF_FORMATS[format]
    if x.dtype != "uint8" or not shape or any(isinstance(n, int) and n < 0 for n in shape) or shape[-1] % elements != 0:
        raise ArgumentError(
            f"dequantize_gguf: x must be uint8 and rows whole blocks of {elements}, but x is {x.type} and shape {shape}"
        )
    count = dims.product(shape[:-1]) * (shape[-1] // elements)
    blocks = with_shape(x, [count * size], "dequantize_gguf: x").reshape(count, size).astype("int32")
    return decode(blocks).reshape(shape)
