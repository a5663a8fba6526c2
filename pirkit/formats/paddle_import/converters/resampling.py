"""Resizing and sampling images."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, dims, dtypes, ops
from pir.dims import Dim
from pirkit import ops as rules
from pirkit.formats.nearest_pixels import resize_nearest
from pirkit.formats.paddle_import.converters.windows import layout
from pirkit.formats.paddle_import.table import Node, converts, direct
from pirkit.formats.shape_conventions import scaled_size
from prim_rules.arguments import per_axis
from prim_rules.layouts import channels_first, in_format

direct("channel_shuffle", rules.channel_shuffle, "groups", "data_format")
direct("pixel_shuffle", rules.pixel_shuffle, "upscale_factor", "data_format")
direct("pixel_unshuffle", rules.pixel_unshuffle, "downscale_factor", "data_format")
direct("grid_sample", rules.grid_sample, "mode", "padding_mode", "align_corners")
converts("affine_grid")(lambda node: rules.affine_grid(node.input(0), node.dims(1), node["align_corners"]))


@converts("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def _interpolate(node: Node) -> Tensor:
    x = channels_first(node.input(0), layout(node), node.op_type)
    sizes, scales = _sizes_and_scales(node, x.shape[2:])
    if tuple(sizes) == x.shape[2:]:  # Paddle copies, whatever the scale
        return node.input(0)
    if scales and not node["align_corners"] and min(scales) >= 1 and max(scales) < 2:
        ops.assume(sum(sizes), ">=", sum(x.shape[2:]) + 1, f"{node.op_type}: the scale must change the size")
    if node.op_type != "nearest_interp":
        return in_format(_blended(node, x, sizes, scales), layout(node))
    if node["align_corners"]:
        raise node.unsupported("`align_corners`")
    return in_format(resize_nearest(x, sizes, scales), layout(node))


def _sizes_and_scales(node: Node, space: Sequence[Dim]) -> tuple[list[Dim], list[float] | None]:
    """The sizes come from the first given of: a list of sizes, a tensor of sizes, the scales, the attributes."""
    scales = None
    if node.items[2] is not None or node.items[1] is not None:
        sizes = node.dims(1 if node.items[2] is None else 2)
    elif (given := node["scale"] if node.items[3] is None else node.floats(3)) and min(given) > 0:
        scales = given * len(space) if len(given) == 1 else given
        sizes = [
            scaled_size(node.static, size, scale, dtypes.FLOAT64) for size, scale in zip(space, scales, strict=True)
        ]
    else:
        sizes = [node[name] for name in ("out_d", "out_h", "out_w")][-len(space) :]
    return list(per_axis(sizes, len(space), f"{node.op_type}: the output's size", symbolic=True)), scales


def _blended(node: Node, x: Tensor, sizes: list[Dim], scales: list[float] | None) -> Tensor:
    mode = "cubic" if node.op_type == "bicubic_interp" else "linear"
    if node["align_corners"]:
        coordinates = "align_corners"
    else:
        coordinates = "asymmetric" if mode == "linear" and node["align_mode"] == 1 else "half_pixel"
    if coordinates == "half_pixel" and x.ndim == 4:
        for before, after in zip(x.shape[2:], sizes, strict=True):
            if before != after:  # Paddle's kernel then reads the axis's edge in place of its centre
                ops.assume(
                    after, ">=", dims.dim_min(before, 2), f"{node.op_type}: an axis must not shrink to one pixel"
                )
    return rules.resample(x, tuple(range(2, x.ndim)), sizes, scales, mode, coordinates)


@converts("roi_align")
def _roi_align(node: Node) -> Tensor:
    size = node["pooled_height"], node["pooled_width"]
    x, boxes, counts = node.inputs
    return rules.roi_align(x, boxes, counts, size, node["spatial_scale"], node["sampling_ratio"], node["aligned"])
