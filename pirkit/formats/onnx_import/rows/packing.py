"""Small codes, packed into words with the least significant bit first."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.ops import cast, constant, moveaxis, pad_constant, require
from pirkit.formats.onnx_import.table import Node, row


def _layout(node: Node) -> tuple[int, int, int]:
    """The radix of the codes, how many make a group, and the bits that a group takes."""
    bits, radix, group = node["bits"], node["radix"], node["group_size"]
    if radix is None and group is None and bits in range(1, 9):
        return 2**bits, 1, bits
    if bits is not None or radix not in range(2, 257) or group not in range(1, 63) or radix**group >= 2**63:
        raise node.invalid("it needs bits from 1 to 8, or else a radix and a group_size whose power fits in int64")
    return radix, group, (radix**group - 1).bit_length()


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


@row("Pack")
def _pack(node: Node) -> Tensor:
    (radix, group, width), word = _layout(node), dtypes.as_dtype(node.dtype("output_type"))
    codes = cast(moveaxis(node.input(0), node["axis"], -1), dtypes.INT64)
    bits = _digits(_numbers(codes, radix, group), 2, width)
    return moveaxis(cast(_numbers(bits, 2, 8 * word.itemsize), word), -1, node["axis"])


@row("Unpack")
def _unpack(node: Node) -> Tensor:
    (radix, group, width), (count,) = _layout(node), node.dims(1)
    words = moveaxis(node.input(0), node["axis"], -1)
    word_bits, used_bits = 8 * words.dtype.itemsize, dims.ceil_divide(count, group) * width
    require(words.shape[-1], "==", dims.ceil_divide(used_bits, word_bits), "Unpack: the words must hold `count` codes")
    bits = _resized(_digits(cast(words, dtypes.INT64), 2, word_bits), used_bits)
    return moveaxis(cast(_resized(_digits(_numbers(bits, 2, width), radix, group), count), "uint8"), -1, node["axis"])
