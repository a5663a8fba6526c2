"""Moving elements between space and channels, and among channels."""

from __future__ import annotations

from pir import Tensor, register_composite
from pir.ops.movement import reshaped, transposed
from prim_rules.arguments import divided, static_int
from prim_rules.layouts import channels_first, in_format

__all__ = ["channel_shuffle", "depth_to_space", "pixel_shuffle", "pixel_unshuffle", "space_to_depth"]


def _blocks_to_space(x: Tensor, block: int, data_format: str, name: str, channel_major: bool) -> Tensor:
    block = static_int(block, f"{name}: the factor", at_least=1)
    x = channels_first(x, data_format, name, 2)
    batch, channels, height, width = x.shape
    kept = divided(channels, block * block, f"{name}: the number of channels")
    split = [kept, block, block] if channel_major else [block, block, kept]
    order = [0, 1, 4, 2, 5, 3] if channel_major else [0, 3, 4, 1, 5, 2]
    y = transposed(reshaped(x, [batch, *split, height, width]), order)
    return in_format(reshaped(y, [batch, kept, height * block, width * block]), data_format)


def _space_to_blocks(x: Tensor, block: int, data_format: str, name: str, channel_major: bool) -> Tensor:
    block = static_int(block, f"{name}: the factor", at_least=1)
    x = channels_first(x, data_format, name, 2)
    batch, channels = x.shape[:2]
    height, width = (divided(size, block, f"{name}: a spatial size") for size in x.shape[2:])
    order = [0, 1, 3, 5, 2, 4] if channel_major else [0, 3, 5, 1, 2, 4]
    y = transposed(reshaped(x, [batch, channels, height, block, width, block]), order)
    return in_format(reshaped(y, [batch, channels * block * block, height, width]), data_format)


@register_composite("pixel_shuffle")
def pixel_shuffle(x: Tensor, upscale_factor: int, data_format: str = "NCHW") -> Tensor:
    """Spread each r² neighbouring channels over an r × r block of one channel."""
    return _blocks_to_space(x, upscale_factor, data_format, "pixel_shuffle", channel_major=True)


@register_composite("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, downscale_factor: int, data_format: str = "NCHW") -> Tensor:
    """The inverse of pixel_shuffle."""
    return _space_to_blocks(x, downscale_factor, data_format, "pixel_unshuffle", channel_major=True)


@register_composite("depth_to_space")
def depth_to_space(x: Tensor, block_size: int, data_format: str = "NCHW") -> Tensor:
    """pixel_shuffle for channels in the order (row, column, channel)."""
    return _blocks_to_space(x, block_size, data_format, "depth_to_space", channel_major=False)


@register_composite("space_to_depth")
def space_to_depth(x: Tensor, block_size: int, data_format: str = "NCHW") -> Tensor:
    """The inverse of depth_to_space."""
    return _space_to_blocks(x, block_size, data_format, "space_to_depth", channel_major=False)


@register_composite("channel_shuffle")
def channel_shuffle(x: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    """Interleave `groups` runs of channels."""
    groups = static_int(groups, "channel_shuffle: groups", at_least=1)
    x = channels_first(x, data_format, "channel_shuffle")
    members = divided(x.shape[1], groups, "channel_shuffle: the number of channels")
    y = transposed(reshaped(x, [x.shape[0], groups, members, *x.shape[2:]]), [0, 2, 1, *range(3, x.ndim + 1)])
    return in_format(reshaped(y, x.shape), data_format)
