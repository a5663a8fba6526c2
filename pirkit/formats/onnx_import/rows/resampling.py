"""Resizing and sampling of images."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from pir import Tensor, dtypes
from pir.dims import Dim
from pir.ops import arange, as_tensor, gather_axes, where
from pir.types import as_axes
from pirkit.formats.onnx_import.table import Node, row
from pirkit.formats.shape_conventions import scaled_size
from prim_rules.resampling import ROUNDINGS, clamped_index, resample
from prim_rules.sampling import affine_grid, grid_sample, roi_align, roi_pool
from prim_rules.shuffles import depth_to_space, pixel_shuffle, pixel_unshuffle, space_to_depth

_OFFSETS = {
    "asymmetric": (0, 0),
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0),
}
"""What is added to an output's index before it is divided by the scale, and what is subtracted afterwards."""


def _is_given(node: Node, position: int) -> bool:
    """Older opsets have an empty tensor in place of an omitted one."""
    tensor = node.optional(position)
    return tensor is not None and tensor.size != 0


def _scaled_sizes(node: Node, x: Tensor, axes: Sequence[int], scales: Sequence[float]) -> list[Dim]:
    return [
        scaled_size(node.static, x.shape[axis], scale, dtypes.FLOAT32) for axis, scale in zip(axes, scales, strict=True)
    ]


def _is_exact(scale: float) -> bool:
    return (scale * 256).is_integer()


def _nearest_in_float32(
    x: Tensor, axes: Sequence[int], sizes: Sequence[Dim], scales: Sequence[float], coordinates: str, rounding: str
) -> Tensor:
    """With a scale such as 1.3, it is float32's rounding that decides a tie between two pixels."""
    before, after = _OFFSETS[coordinates]
    for axis, size, scale in zip(axes, sizes, scales, strict=True):
        if scale != 1:
            source = (arange(size, dtype=dtypes.FLOAT32) + before) / scale - after
            source = where(as_tensor(size) == 1, 0, source) if coordinates == "pytorch_half_pixel" else source
            x = gather_axes(x, [clamped_index(ROUNDINGS[rounding](source), x.shape[axis])], [axis], wrap=False)
    return x


@row("Upsample", "Resize")
def _upsample(node: Node) -> Tensor:
    y, scales = node.input(0), node["scales"] or node.array(1).tolist()
    mode = node.choice("mode", {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    if len(scales) != y.ndim:
        raise node.invalid(f"there must be a scale for each axis of {y.type}, but they are {scales}")
    # The standard does not say how to round here. onnxruntime rounds down when it enlarges, and else up.
    for rounding in ("floor", "ceil"):
        if axes := [axis for axis, scale in enumerate(scales) if scale != 1 and (scale > 1) == (rounding == "floor")]:
            factors = [scales[axis] for axis in axes]
            sizes = _scaled_sizes(node, y, axes, factors)
            if mode == "nearest" and not all(map(_is_exact, factors)):
                y = _nearest_in_float32(y, axes, sizes, factors, "asymmetric", rounding)
            else:
                y = resample(y, axes, sizes, factors, mode, "asymmetric", rounding=rounding)
    return y


def _with_aspect_ratio(node: Node, have: list[Any], wanted: list[Any]) -> tuple[list[Any], list[float] | None]:
    pick = node.choice("keep_aspect_ratio_policy", {"stretch": None, "not_larger": min, "not_smaller": max}, "stretch")
    if pick is None:
        return wanted, None
    if not all(isinstance(size, int) and size > 0 for size in have + wanted):
        raise node.unsupported("keep_aspect_ratio_policy with a dynamic or empty size")
    scale = pick(map(Fraction, wanted, have))
    return [int(size * scale + Fraction(1, 2)) for size in have], [float(scale)] * len(have)


@row("Resize", since=11)
def _resize(node: Node) -> Tensor:
    x = node.input(0)
    axes = as_axes(node["axes"] or range(x.ndim), x.ndim)
    if _is_given(node, 2) == _is_given(node, 3):
        raise node.invalid("exactly one of scales and sizes must be given")
    given = node.array(2).tolist() if _is_given(node, 2) else node.dims(3)
    if len(given) != len(axes):
        raise node.invalid(f"scales or sizes must have {len(axes)} entries, but has {len(given)}")
    scales: list[float] | None
    if _is_given(node, 2):
        sizes, scales = _scaled_sizes(node, x, axes, given), given
    else:
        sizes, scales = _with_aspect_ratio(node, [x.shape[axis] for axis in axes], given)
    coordinates, crop = node["coordinate_transformation_mode"], None
    if node["mode"] == "nearest" and _is_given(node, 2) and coordinates in _OFFSETS and not all(map(_is_exact, given)):
        return _nearest_in_float32(x, axes, sizes, given, coordinates, node["nearest_mode"])
    if coordinates == "tf_crop_and_resize":
        if node.input(1).shape != (2 * len(axes),):
            raise node.invalid(f"roi must have a start and an end for each axis, but is {node.input(1).type}")
        roi = node.array(1).tolist() if node.is_known(1) else list(node.input(1))
        coordinates, crop = "crop", list(zip(roi[: len(axes)], roi[len(axes) :], strict=True))
    return resample(
        x,
        axes,
        sizes,
        scales,
        node["mode"],
        "half_pixel_unshifted" if coordinates == "tf_half_pixel_for_nn" else coordinates,
        rounding=node["nearest_mode"],
        cubic_coefficient=node["cubic_coeff_a"],
        exclude_outside=bool(node["exclude_outside"]),
        antialias=bool(node["antialias"]) and node["mode"] != "nearest",
        crop=crop,
        fill=node["extrapolation_value"],
    )


@row("GridSample")
def _grid_sample(node: Node) -> Tensor:
    modes = {"linear": "bilinear", "cubic": "bicubic"}  # the names from opset 20 on
    mode = modes.get(node["mode"], node["mode"])
    return grid_sample(node.input(0), node.input(1), mode, node["padding_mode"], bool(node["align_corners"]))


row("AffineGrid")(lambda node: affine_grid(node.input(0), node.dims(1), bool(node["align_corners"])))


@row("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    shifts = {"half_pixel": True, "output_half_pixel": False}
    return roi_align(
        node.input(0),
        node.input(1),
        None,
        (node["output_height"], node["output_width"]),
        node["spatial_scale"],
        node["sampling_ratio"],
        node.choice("coordinate_transformation_mode", shifts, "output_half_pixel"),
        batch_indices=node.input(2),
        mode=node["mode"],
    )


@row("MaxRoiPool")
def _max_roi_pool(node: Node) -> Tensor:
    rois = node.input(1)
    image = rois[:, 0].astype("int64")
    return roi_pool(node.input(0), rois[:, 1:], None, node["pooled_shape"], node["spatial_scale"], batch_indices=image)


@row("DepthToSpace")
def _depth_to_space(node: Node) -> Any:
    return node.choice("mode", {"DCR": depth_to_space, "CRD": pixel_shuffle}, "DCR")(node.input(0), node["blocksize"])


@row("SpaceToDepth")
def _space_to_depth(node: Node) -> Any:
    rule = node.choice("mode", {"DCR": space_to_depth, "CRD": pixel_unshuffle}, "DCR")
    return rule(node.input(0), node["blocksize"])
