"""onnxruntime's NCHWc ops. Their tensors have the shape [N, C, H, W], but hold the data of [N, C / block, H, W, block].

A file does not state the block. onnxruntime takes that of the CPU that it runs on, and so does import.
"""

from __future__ import annotations

import functools
import os
import platform

from pir import Tensor
from pir.errors import ArgumentError
from pir.ops import moveaxis, transpose
from pirkit.formats.onnx_import.converters.onnxruntime_layers import fused_conv
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from pirkit.formats.onnxruntime_ops import NCHWC
from prim_rules.padding import pad
from prim_rules.resampling import resample

_SETTING = "PIRKIT_NCHWC_BLOCK"


def _block() -> int:
    if given := os.environ.get(_SETTING):
        if given not in ("8", "16"):
            raise ArgumentError(f"{_SETTING} must be 8 or 16, but is {given!r}")
        return int(given)
    return _block_of_this_cpu()


@functools.cache
def _block_of_this_cpu() -> int:
    from llvmlite.binding import get_host_cpu_features

    return 8 if platform.machine().lower() in ("x86_64", "amd64") and not get_host_cpu_features()["avx512f"] else 16


def _image(node: Node, position: int = 0, channel_axis: int = 1) -> Tensor:
    x = node.input(position)
    if x.ndim != 4 or not isinstance(x.shape[channel_axis], int):
        raise node.invalid(f"input {position} must have rank 4 and a fixed number of channels, but is {x.type}")
    return x


def _blocks(node: Node, channels: int, unpadded: int | None = None) -> tuple[int, int]:
    """How many there are, and their size."""
    block = _block()
    if channels % block or (unpadded is not None and not 0 <= channels - unpadded < block):
        raise node.invalid(
            f"{channels} channels do not fit blocks of {block}; if onnxruntime saved the model on another kind of CPU, "
            f"set {_SETTING} to 16 for AVX-512 or Arm, and to 8 otherwise"
        )
    return channels // block, block


def _blocked(node: Node, x: Tensor) -> Tensor:
    batch, channels, *space = x.shape
    return moveaxis(x.reshape([batch, *_blocks(node, int(channels)), *space]), 2, -1).reshape(x.shape)


def _unblocked(node: Node, x: Tensor, unpadded: int | None = None) -> Tensor:
    batch, channels, *space = x.shape
    count, block = _blocks(node, int(channels), unpadded)
    return moveaxis(x.reshape([batch, count, *space, block]), -1, 2).reshape(x.shape)


@converts(NCHWC + "ReorderInput")
def _reorder_input(node: Node) -> Tensor:
    x = moveaxis(_image(node, channel_axis=-1), -1, 1) if node["channels_last"] else _image(node)
    return _blocked(node, pad(x, [0, 0, 0, -x.shape[1] % _block(), 0, 0, 0, 0]))


@converts(NCHWC + "ReorderOutput")
def _reorder_output(node: Node) -> Tensor:
    y = _unblocked(node, _image(node), node["channels"])[:, : node["channels"]]
    return moveaxis(y, 1, -1) if node["channels_last"] else y


@converts(NCHWC + "Conv")
def _conv(node: Node) -> Tensor:
    x, weight = _image(node), _image(node, 1)
    filters, channels, *kernel = map(int, weight.shape)
    count, block = _blocks(node, filters)
    if channels < block:  # the filters alone are blocked
        weight = moveaxis(weight.reshape([count, channels, *kernel, block]), -1, 1).reshape(weight.shape)
    else:
        tiles = weight.reshape([count, _blocks(node, channels)[0], *kernel, block, block])
        weight = transpose(tiles, (0, 5, 1, 4, 2, 3)).reshape(weight.shape)
    x = x if int(x.shape[1]) < block else _unblocked(node, x)
    addend = None if node.optional(3) is None else _unblocked(node, _image(node, 3))
    return _blocked(node, fused_conv(node, x, weight, addend))


@converts(*(f"{NCHWC}{scope}{kind}Pool" for scope in ("", "Global") for kind in ("Max", "Average")))
def _pool(node: Node) -> Tensor:
    return _blocked(node, as_standard(node.proto.op_type, node, _unblocked(node, _image(node))))


@converts(NCHWC + "Upsample")
def _upsample(node: Node) -> Tensor:
    x, scales = _unblocked(node, _image(node)), node.get("scales", [])
    if len(scales) != 4 or scales[:2] != [1, 1] or min(scales) < 1:
        raise node.invalid(f"scales must be 1, 1 and two positive numbers, but is {scales}")
    sizes = [size * scale for size, scale in zip(x.shape[2:], scales[2:], strict=True)]
    y = resample(x, (2, 3), sizes, scales[2:], node["mode"], node["coordinate_transformation_mode"], rounding="floor")
    return _blocked(node, y)
