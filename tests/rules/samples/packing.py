import numpy as np

from prim_rules import packing as rules
from tests.rules.sample_arrays import between, integers, normal
from tests.rules.sample_table import Case


def fields(packed, bits):
    """The codes in each row of bytes."""
    digits = np.unpackbits(packed, -1, bitorder="little").reshape(*packed.shape[:-1], -1, bits)
    return digits @ 2 ** np.arange(bits)


def pack_codes(codes, radix, group):
    numbers = codes.reshape(len(codes), -1, group).astype(int) @ radix ** np.arange(group)
    digits = numbers[..., None] >> np.arange((radix**group - 1).bit_length()) & 1
    return np.packbits(digits.reshape(len(codes), -1), -1, bitorder="little")


def dequantize_bits(packed, scale, zero_point=None, blocks=None, *, count, bits, block_size):
    entry = np.arange(count) // block_size if blocks is None else blocks
    zero = np.full(scale.shape, 2 ** (bits - 1)) if zero_point is None else zero_point
    zero = fields(zero, bits) if zero.dtype == np.uint8 else zero
    return ((fields(packed, bits)[..., :count] - zero[..., entry]) * scale[..., entry]).astype(scale.dtype)


def gather_dequantized(data, indices, scale, zero_point=None, *, block_size, axis=0, block_axis=-1, bits=8):
    if data.dtype == np.uint8:
        table = dequantize_bits(
            data, scale, zero_point, count=data.shape[-1] * 8 // bits, bits=bits, block_size=block_size
        )
    else:
        entry = np.arange(data.shape[block_axis]) // block_size
        table = (data.astype(scale.dtype) - zero_point.take(entry, block_axis)) * scale.take(entry, block_axis)
    padded = np.concatenate([table, np.zeros_like(table.take([0], axis))], axis)
    length = table.shape[axis]
    return padded.take(np.where((indices >= -length) & (indices < length), indices % length, length), axis)


def dequantize_fp4(packed, scale, _, count, block_size):
    """A sign, and the magnitudes in bitsandbytes' order."""
    codes = fields(packed, 4).reshape(-1, 2)[:, ::-1].ravel()[:count]
    magnitudes = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])[codes & 7]
    return (np.where(codes & 8, -1, 1) * magnitudes * np.repeat(scale, block_size)[:count]).astype(scale.dtype)


packed, scales = integers(0, 256, 3, 6, dtype="uint8"), between(0.1, 1, 3, 3)
signed, indices = integers(-99, 99, 3, 6, dtype="int8"), np.array([[2, -1], [7, 0]])

SAMPLES = [
    Case(rules.dequantize_codebook, packed[0], scales[0], "fp4", 11, 4, reference=dequantize_fp4),
    Case(rules.pack_codes, integers(0, 3, 2, 10, dtype="uint8"), 3, 5, reference=pack_codes),
    Case(rules.unpack_codes, packed, 16, 8, reference=lambda x, *_: fields(x, 3).astype("uint8")),
    Case(rules.dequantize_bits, packed, scales, count=11, bits=4, block_size=4, reference=dequantize_bits),
    Case(
        rules.dequantize_bits, packed, scales, packed[:, :1], count=24, bits=2, block_size=8, reference=dequantize_bits
    ),
    Case(
        rules.dequantize_bits,
        *(packed, scales, normal(3, 3), integers(0, 3, 6)),
        **{"count": 6, "bits": 8, "block_size": 2},
        reference=dequantize_bits,
    ),
    Case(rules.gather_dequantized, packed, indices, scales, bits=4, block_size=4, reference=gather_dequantized),
    *(
        Case(
            rules.gather_dequantized,
            *(signed, indices, scales, signed[:, :3]),
            axis=axis,
            block_size=2,
            reference=gather_dequantized,
        )
        for axis in (0, 1)
    ),
]
