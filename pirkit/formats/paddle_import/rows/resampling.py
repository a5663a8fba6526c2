"""Resizing and sampling images."""

from __future__ import annotations

from pir import Tensor, dims, ops
from pirkit import ops as rules
from pirkit.formats.paddle_import.rows.windows import layout
from pirkit.formats.paddle_import.table import Node, direct, row

direct("channel_shuffle", rules.channel_shuffle, "groups", "data_format")
direct("pixel_shuffle", rules.pixel_shuffle, "upscale_factor", "data_format")
direct("pixel_unshuffle", rules.pixel_unshuffle, "downscale_factor", "data_format")
direct("grid_sample", rules.grid_sample, "mode", "padding_mode", "align_corners")
row("affine_grid")(lambda node: rules.affine_grid(node.input(0), node.dims(1), node["align_corners"]))


@row("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def _interpolate(node: Node) -> Tensor:
    """The size comes from the first given of: a list of sizes, a tensor of sizes, the scales, the attributes."""
    x, mode, size, scale = node.input(0), node["interp_method"], None, None
    if node.items[2] is not None or node.items[1] is not None:
        size = node.dims(1 if node.items[2] is None else 2)
    elif (scales := node["scale"] if node.items[3] is None else node.floats(3)) and min(scales) > 0:
        scale = scales[0] if len(scales) == 1 else scales
    else:
        size = [node[name] for name in ("out_d", "out_h", "out_w")][2 - x.ndim :]
    corners, align_mode = node["align_corners"], node["align_mode"]
    y = rules.interpolate(x, size, scale, mode, corners, align_mode, layout(node))
    if y.shape == x.shape:  # Paddle copies, whatever the scale
        return x
    if scale is not None and not corners and max(scales) > 1 and all(1 <= each < 2 for each in scales):
        ops.require(sum(y.shape), ">=", sum(x.shape) + 1, f"{node.name}: the scale must change the size")
    if not corners and (mode == "bicubic" or (mode == "bilinear" and align_mode == 0)):
        for before, after in zip(x.shape, y.shape, strict=True):
            if before != after:  # Paddle's kernel then reads the axis's edge in place of its centre
                ops.require(after, ">=", dims.dim_min(before, 2), f"{node.name}: an axis must not shrink to one pixel")
    return y


@row("roi_align")
def _roi_align(node: Node) -> Tensor:
    size = node["pooled_height"], node["pooled_width"]
    x, boxes, counts = node.inputs
    return rules.roi_align(x, boxes, counts, size, node["spatial_scale"], node["sampling_ratio"], node["aligned"])
