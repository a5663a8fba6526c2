"""Resizing and sampling of images."""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Any

from pir import Tensor, dtypes
from pir.dims import Dim
from pir.ops import as_tensor, floor, maximum, minimum
from pir.types import as_axes
from pirkit.formats.nearest_pixels import is_exact_by_scale
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.shape_conventions import scaled_size
from prim_rules.nearest import COORDINATES, nearest_by_scale
from prim_rules.resampling import ROUNDINGS, resample
from prim_rules.sampling import affine_grid, grid_sample, roi_align, roi_pool
from prim_rules.shuffles import depth_to_space, pixel_shuffle, pixel_unshuffle, space_to_depth

_COORDINATES = {"tf_half_pixel_for_nn": "half_pixel_unshifted", "tf_crop_and_resize": "crop"}
"""Those that the rules name otherwise."""

_Resized = dict[int, tuple[Dim, Any]]
"""The new size and the scale of each axis that changes."""


def _is_given(node: Node, position: int) -> bool:
    """Older opsets have an empty tensor in place of an omitted one."""
    tensor = node.optional(position)
    return tensor is not None and tensor.size != 0


def _scales(node: Node, position: int) -> list[Any]:
    """Numbers, but 0-d tensors for those that only a run can tell, as when they are computed from Shape."""
    if (scales := node.input(position)).ndim != 1 or scales.dtype != dtypes.FLOAT32:
        raise node.invalid(f"scales must be a vector of float32, but is {scales.type}")
    return node.static.reals(scales)


def _scaled_size(node: Node, size: Dim, scale: float | Tensor) -> Dim:
    if isinstance(scale, Tensor):
        return node.static.dims((scale * size).astype(dtypes.INT64))[0]
    return scaled_size(node.static, size, scale, dtypes.FLOAT32)


def _changes(scale: float | Tensor) -> bool:
    return isinstance(scale, Tensor) or scale != 1


def _with_rounding_errors(x: Tensor, resized: _Resized, *placing: str) -> Tensor | None:
    """A nearest resize by onnxruntime's arithmetic, unless that picks the exact pixels."""
    if all(is_exact_by_scale(x.shape[axis], *each, *placing) for axis, each in resized.items()):
        return None
    for axis, each in resized.items():
        x = nearest_by_scale(x, axis, *each, *placing)
    return x


@converts("Upsample", "Resize")
def _upsample(node: Node) -> Tensor:
    y, scales = node.input(0), node["scales"] or _scales(node, 1)
    mode = node.choice("mode", {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    if len(scales) != y.ndim:
        raise node.invalid(f"there must be a scale for each axis of {y.type}, but they are {scales}")
    # The standard does not say how to round here. onnxruntime rounds down when it enlarges, and else up.
    groups: dict[str, _Resized] = {"floor": {}, "ceil": {}, "by_scale": {}}
    for axis, (size, scale) in enumerate(zip(y.shape, scales, strict=True)):
        if _changes(scale):
            rounding = "by_scale" if isinstance(scale, Tensor) else "floor" if scale > 1 else "ceil"
            groups[rounding][axis] = _scaled_size(node, size, scale), scale
    for rounding, resized in groups.items():
        if mode == "nearest" and (z := _with_rounding_errors(y, resized, "asymmetric", rounding)) is not None:
            y = z
        elif resized:
            sizes, factors = map(list, zip(*resized.values(), strict=True))
            options: Any = {"rounding": rounding} if rounding in ROUNDINGS else {}
            y = resample(y, list(resized), sizes, factors, mode, "asymmetric", **options)
    return y


def _with_aspect_ratio(node: Node, have: list[Any], wanted: list[Any]) -> tuple[list[Any], list[Any] | None]:
    pick = node.choice("keep_aspect_ratio_policy", {"stretch": None, "not_larger": min, "not_smaller": max}, "stretch")
    if pick is None:
        return wanted, None
    if all(isinstance(size, int) and size > 0 for size in have + wanted):
        exact = pick(map(Fraction, wanted, have))
        return [int(size * exact + Fraction(1, 2)) for size in have], [float(exact)] * len(have)
    ratios = (as_tensor(new, dtypes.FLOAT32) / old for new, old in zip(wanted, have, strict=True))
    scale = functools.reduce(minimum if pick is min else maximum, ratios)
    return [node.static.dims(floor(scale * size + 0.5).astype(dtypes.INT64))[0] for size in have], [scale] * len(have)


@converts("Resize", since=11)
def _resize(node: Node) -> Tensor:
    x = node.input(0)
    axes = as_axes(node["axes"] or range(x.ndim), x.ndim)
    if _is_given(node, 2) == _is_given(node, 3):
        raise node.invalid("exactly one of scales and sizes must be given")
    given = _scales(node, 2) if _is_given(node, 2) else node.dims(3)
    if len(given) != len(axes):
        raise node.invalid(f"scales or sizes must have {len(axes)} entries, but has {len(given)}")
    scales: list[Any] | None
    if _is_given(node, 2):
        sizes, scales = [_scaled_size(node, x.shape[a], scale) for a, scale in zip(axes, given, strict=True)], given
    else:
        sizes, scales = _with_aspect_ratio(node, [x.shape[axis] for axis in axes], given)
    coordinates, rounding, crop = node["coordinate_transformation_mode"], node["nearest_mode"], None
    coordinates = _COORDINATES.get(coordinates, coordinates)
    if node["mode"] == "nearest" and coordinates in COORDINATES and rounding in ROUNDINGS:
        resized = {
            axis: (size, scale)
            for axis, size, scale in zip(axes, sizes, scales or [None] * len(axes), strict=True)
            if (size != x.shape[axis] if scale is None else _changes(scale))
        }
        if (y := _with_rounding_errors(x, resized, coordinates, rounding)) is not None:
            return y
    if coordinates == "crop":
        if node.input(1).shape != (2 * len(axes),):
            raise node.invalid(f"roi must have a start and an end for each axis, but is {node.input(1).type}")
        roi = node.array(1).tolist() if node.is_known(1) else list(node.input(1))
        crop = list(zip(roi[: len(axes)], roi[len(axes) :], strict=True))
    return resample(
        x,
        axes,
        sizes,
        scales,
        node["mode"],
        coordinates,
        rounding=rounding,
        cubic_coefficient=node["cubic_coeff_a"],
        exclude_outside=bool(node["exclude_outside"]),
        antialias=bool(node["antialias"]) and node["mode"] != "nearest",
        crop=crop,
        fill=node["extrapolation_value"],
    )


@converts("GridSample")
def _grid_sample(node: Node) -> Tensor:
    modes = {"linear": "bilinear", "cubic": "bicubic"}  # the names from opset 20 on
    mode = modes.get(node["mode"], node["mode"])
    return grid_sample(node.input(0), node.input(1), mode, node["padding_mode"], bool(node["align_corners"]))


converts("AffineGrid")(lambda node: affine_grid(node.input(0), node.dims(1), bool(node["align_corners"])))


@converts("RoiAlign")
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


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Tensor:
    rois = node.input(1)
    image = rois[:, 0].astype("int64")
    return roi_pool(node.input(0), rois[:, 1:], None, node["pooled_shape"], node["spatial_scale"], batch_indices=image)


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Any:
    return node.choice("mode", {"DCR": depth_to_space, "CRD": pixel_shuffle}, "DCR")(node.input(0), node["blocksize"])


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Any:
    rule = node.choice("mode", {"DCR": space_to_depth, "CRD": pixel_unshuffle}, "DCR")
    return rule(node.input(0), node["blocksize"])
