"""Small codes, packed into words with the least significant bit first, and weights that are stored so."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError, ShapeError
from pir.ops import cast, constant, expand_dims, gather_axes, moveaxis, pad_constant, require, where, with_shape
from pir.ops.movement import reshaped
from pir.types import as_axis
from prim_rules.arguments import has_dtype, one_of, static_int, whole
from prim_rules.precision import computed_in
from prim_rules.quantization import dequantize_linear

_UINT8 = dtypes.as_dtype("uint8")
_CODEBOOKS = {
    "fp4": [sign * level / 12 for sign in (1, -1) for level in (0, 1 / 16, 8, 12, 4, 6, 2, 3)],
    "nf4": [
        -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ],
}  # fmt: skip


def _group_bits(radix: int, group: int, name: str) -> int:
    radix, group = static_int(radix, f"{name}: radix"), static_int(group, f"{name}: group")
    if radix not in range(2, 257) or group not in range(1, 63) or radix**group >= 2**63:
        raise ArgumentError(f"{name}: radix must be from 2 to 256, and its power fit in int64, unlike {radix}**{group}")
    return int(radix**group - 1).bit_length()


def _powers(radix: int, count: int) -> Tensor:
    return constant(np.array([radix**place for place in range(count)], np.int64))


def _digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    """The `count` digits of each number, in a row along the last axis."""
    digits = numbers[..., None] // _powers(radix, count) % radix
    return digits.reshape([*numbers.shape[:-1], numbers.shape[-1] * count])


def _resized(x: Tensor, length: Dim) -> Tensor:
    return pad_constant(x, [0] * x.ndim, [0] * (x.ndim - 1) + [length - x.shape[-1]])


def _numbers(digits: Tensor, radix: int, count: int) -> Tensor:
    """The inverse of `_digits`. The last number may lack its high digits."""
    length = dims.ceil_divide(digits.shape[-1], count)
    grouped = _resized(digits, length * count).reshape([*digits.shape[:-1], length, count])
    return (grouped * _powers(radix, count)).sum(-1)


@register_composite("pack_codes")
def pack_codes(codes: Tensor, radix: int, group: int = 1, axis: int = -1, dtype: DTypeLike = "uint8") -> Tensor:
    """Each `group` codes below `radix` make a number of as few bits as hold it. Those bits fill words of `dtype`."""
    width, word = _group_bits(radix, group, "pack_codes"), dtypes.as_dtype(dtype)
    bits = _digits(_numbers(cast(moveaxis(codes, axis, -1), dtypes.INT64), radix, group), 2, width)
    return moveaxis(cast(_numbers(bits, 2, 8 * word.itemsize), word), -1, axis)


@register_composite("unpack_codes")
def unpack_codes(words: Tensor, count: Dim, radix: int, group: int = 1, axis: int = -1) -> Tensor:
    """The inverse of pack_codes: `count` codes along `axis`, in uint8."""
    width, words = _group_bits(radix, group, "unpack_codes"), moveaxis(words, axis, -1)
    word_bits, used_bits = 8 * words.dtype.itemsize, dims.ceil_divide(count, group) * width
    require(words.shape[-1], "==", dims.ceil_divide(used_bits, word_bits), "the words must hold `count` codes")
    bits = _resized(_digits(cast(words, dtypes.INT64), 2, word_bits), used_bits)
    return moveaxis(cast(_resized(_digits(_numbers(bits, 2, width), radix, group), count), "uint8"), -1, axis)


def _levels(packed: Tensor, bits: int, count: Dim, dtype: dtypes.DType, what: str) -> Tensor:
    """The first `count` codes of each row of bytes, as reals. By a table, since few targets have ops on bits."""
    has_dtype(packed, frozenset([_UINT8]), what)
    held = packed.shape[-1] * (8 // bits)
    require(held, ">=", count, f"{what} must have a code for each element")
    if bits == 8:
        return _resized(packed.astype(dtype), count)
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    levels = gather_axes(constant(table.astype(dtype)), [packed.astype("int32")], [0], wrap=False)
    return _resized(reshaped(levels, [*packed.shape[:-1], held]), count)


@register_composite("dequantize_bits")
def dequantize_bits(
    packed: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    blocks: Tensor | None = None,
    *,
    count: Dim,
    bits: int,
    block_size: int,
) -> Tensor:
    """(code - zero_point) * scale for the first `count` codes, of 2, 4 or 8 `bits`, in each row of bytes.

    `scale` has an entry for each `block_size` codes of a row, unless `blocks` names the entry of each code.
    So has `zero_point`, which is real, or packed like the codes; by default it is the middle of their range.
    """
    one_of(bits, (2, 4, 8), "dequantize_bits: bits")
    has_dtype(scale, dtypes.FLOATS, "dequantize_bits: scale")
    if not packed.ndim:
        raise ShapeError(f"dequantize_bits: the codes must have an axis, but are {packed.type}")
    count, size = whole(count, "dequantize_bits: count"), static_int(block_size, "block_size", at_least=1)
    rows, entries, real = packed.shape[:-1], dims.ceil_divide(count, size), computed_in(scale.dtype)
    factor = with_shape(scale, [*rows, entries], "dequantize_bits: scale, one for each block,").astype(real)
    zero = zero_point
    if zero is not None:
        zero = _levels(zero, bits, entries, real, "dequantize_bits: zero_point") if zero.dtype == _UINT8 else zero
        zero = with_shape(zero, factor.shape, "dequantize_bits: zero_point, like scale,").astype(real)
    levels = _levels(packed, bits, count, real, "dequantize_bits: the codes")
    if blocks is None:
        levels = reshaped(_resized(levels, entries * size), [*rows, entries, size])

    def per_code(x: Tensor) -> Tensor:
        if blocks is None:
            return expand_dims(x, -1)
        return gather_axes(x, [with_shape(blocks, [count], "dequantize_bits: blocks")], [x.ndim - 1], wrap=False)

    y = (levels - (2 ** (bits - 1) if zero is None else per_code(zero))) * per_code(factor)
    return _resized(y if blocks is not None else reshaped(y, [*rows, entries * size]), count).astype(scale.dtype)


@register_composite("dequantize_codebook")
def dequantize_codebook(packed: Tensor, scale: Tensor, codebook: str, count: Dim, block_size: int) -> Tensor:
    """`count` numbers of bitsandbytes' 4-bit "fp4" or "nf4", a byte's high half first, with a scale for each block."""
    one_of(codebook, _CODEBOOKS, "dequantize_codebook: codebook")
    has_dtype(packed, frozenset([_UINT8]), "dequantize_codebook: the codes")
    has_dtype(scale, dtypes.FLOATS, "dequantize_codebook: scale")
    size = static_int(block_size, "dequantize_codebook: block_size", at_least=1)
    blocks, entries = dims.ceil_divide(count, size), np.array(_CODEBOOKS[codebook], computed_in(scale.dtype))
    packed = with_shape(packed, [dims.ceil_divide(count, 2)], "dequantize_codebook: the codes")
    factor = expand_dims(with_shape(scale, [blocks], "dequantize_codebook: scale"), 1)
    table = constant(entries[np.stack(np.divmod(np.arange(256), 16), 1)])
    levels = reshaped(gather_axes(table, [packed.astype("int32")], [0], wrap=False), [2 * packed.shape[0]])
    y = reshaped(_resized(levels, blocks * size), [blocks, size]) * factor
    return _resized(reshaped(y, [blocks * size]), count).astype(scale.dtype)


@register_composite("gather_dequantized")
def gather_dequantized(
    data: Tensor,
    indices: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 0,
    block_axis: int = -1,
    block_size: int,
    bits: int = 8,
) -> Tensor:
    """Slices along `axis` of a table that is quantised in blocks along `block_axis`. Only they are dequantised.

    uint8 data is that of dequantize_bits, and any other that of dequantize_linear. An index out of range gives zeros.
    """
    has_dtype(indices, dtypes.INTEGERS, "gather_dequantized: indices")
    axis, block_axis = as_axis(axis, data.ndim), as_axis(block_axis, data.ndim)
    size, length = static_int(block_size, "gather_dequantized: block_size", at_least=1), data.shape[axis]
    if scale.ndim != data.ndim:
        raise ShapeError(f"gather_dequantized: scale must have the rank of {data.type}, but is {scale.type}")
    indices = indices.astype(dtypes.INT64)
    indices = where(indices < 0, indices + length, indices)
    is_inside = (indices >= 0) & (indices < length)
    indices = where(is_inside, indices, 0)
    entries = indices // size if axis == block_axis else indices
    codes = gather_axes(data, [indices], [axis], wrap=False)
    scale = gather_axes(scale, [entries], [axis], wrap=False)
    zero = None if zero_point is None else gather_axes(zero_point, [entries], [axis], wrap=False)
    if data.dtype == _UINT8:
        if block_axis != data.ndim - 1 or axis == block_axis:
            raise ArgumentError("gather_dequantized: the blocks of uint8 data must lie along its last axis alone")
        one_of(bits, (2, 4, 8), "gather_dequantized: bits")
        y = dequantize_bits(codes, scale, zero, count=data.shape[-1] * (8 // bits), bits=bits, block_size=size)
    elif axis == block_axis:  # each code has its own scale by now
        real = computed_in(scale.dtype)
        levels = codes.astype(real) if zero is None else codes.astype(real) - zero.astype(real)
        y = (levels * scale).astype(scale.dtype)
    else:
        y = dequantize_linear(codes, scale, zero, block_axis + (indices.ndim - 1) * (block_axis > axis), size)
    return where(reshaped(is_inside, [*indices.shape, *[1] * (data.ndim - 1 - axis)]), y, 0)
