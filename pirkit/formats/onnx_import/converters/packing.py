"""Packed codes, and GGUF's block formats."""

from __future__ import annotations

from pir import Tensor
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.block_formats import GGUF_FORMATS, dequantize_gguf
from prim_rules.packing import pack_codes, unpack_codes


def _layout(node: Node) -> tuple[int, int, int]:
    """The radix of the codes, how many make a group, and the axis."""
    bits, radix, group = node["bits"], node["radix"], node["group_size"]
    if radix is None and group is None and bits in range(1, 9):
        return 2**bits, 1, node["axis"]
    if bits is not None or radix is None or group is None:
        raise node.invalid("it needs bits from 1 to 8, or else a radix and a group_size")
    return radix, group, node["axis"]


converts("Pack")(lambda node: pack_codes(node.input(0), *_layout(node), node.dtype("output_type")))


@converts("Unpack")
def _unpack(node: Node) -> Tensor:
    (count,) = node.dims(1)
    return unpack_codes(node.input(0), count, *_layout(node))


@converts("DequantizePacked")
def _dequantize_packed(node: Node) -> Tensor:
    family, _, name = (node["format"] or "").partition(":")
    if family != "gguf" or name not in GGUF_FORMATS:
        raise node.unsupported(f"the format {node['format']!r}")
    return dequantize_gguf(node.input(0), name, node["shape"]).astype(node.dtype("output_dtype"))
