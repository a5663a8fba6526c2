"""Resizing, and sampling at a grid."""

from __future__ import annotations

import functools
from typing import Any

from pir import Tensor
from pir.dims import Dim
from pir.errors import UnsupportedError
from pirkit import ops as pk
from pirkit.formats.nearest_pixels import resize_nearest
from pirkit.formats.torch_import.table import Call, converts, pull_back
from pirkit.formats.torch_import.tensors import is_known

_SAMPLING_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")


def _corner_scale(old: Dim, new: Dim) -> float:
    if not isinstance(old, int) or not isinstance(new, int) or (old != new and 1 in (old, new)):
        raise UnsupportedError("an antialiased resize with align_corners needs fixed sizes above 1")
    return 1.0 if old == new else (new - 1) / (old - 1)


def _smooth(call: Call, x: Tensor, _: Any, align_corners: bool, scales: Any, *, mode: str, antialias: bool) -> Tensor:
    sizes = call.shape[2:]
    if antialias and align_corners:  # PyTorch takes the corners' step, but still samples at the pixels' centres
        scales, align_corners = list(map(_corner_scale, x.shape[2:], sizes)), False
    if scales is not None and (mode == "linear" or antialias):  # PyTorch copies an axis that keeps its size
        scales = [1 if new == old else scale for new, old, scale in zip(sizes, x.shape[2:], scales, strict=True)]
    return pk.resample(
        x,
        tuple(range(2, x.ndim)),
        sizes,
        None if align_corners else scales,
        mode,
        "align_corners" if align_corners else "half_pixel",
        cubic_coefficient=-0.5 if antialias else -0.75,
        exclude_outside=antialias,
        antialias=antialias,
    )


def _nearest(call: Call, x: Tensor, _: Any, scales: Any, *, exact: bool) -> Tensor:
    is_channels_last = x.ndim > 3 and is_known(call.argument_example(0).stride(1) == 1)
    layout = "channels_last" if is_channels_last else "channels_first"
    return resize_nearest(x, call.shape[2:], scales, centred=exact, layout=layout)


for _rank in (1, 2, 3):
    converts(f"upsample_nearest{_rank}d.vec")(functools.partial(_nearest, exact=False))
    converts(f"_upsample_nearest_exact{_rank}d.vec")(functools.partial(_nearest, exact=True))
converts("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    functools.partial(_smooth, mode="linear", antialias=False)
)
converts("upsample_bicubic2d.vec")(functools.partial(_smooth, mode="cubic", antialias=False))
converts("_upsample_bilinear2d_aa.vec")(functools.partial(_smooth, mode="linear", antialias=True))
converts("_upsample_bicubic2d_aa.vec")(functools.partial(_smooth, mode="cubic", antialias=True))


@converts("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return pk.grid_sample(x, grid, _SAMPLING_MODES[mode], _PADDING_MODES[padding], align_corners)


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(call: Call, cotangent: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> list[Tensor | None]:
    """Exactly on a pixel, PyTorch takes the slope to the right of the reflected point, and none on the first pixel."""
    mode, padding, align_corners, _ = rest

    def forward(x: Tensor, grid: Tensor) -> Tensor:
        if _SAMPLING_MODES[mode] != "bilinear" or _PADDING_MODES[padding] == "zeros":
            return grid_sample(call, x, grid, mode, padding, align_corners)
        if _PADDING_MODES[padding] == "reflection":
            grid = pk.where((grid >= -1) & (grid < 1), grid, 1 - abs((grid + 1) % 4 - 2))
        sizes = pk.stack([pk.constant(size, grid.dtype) for size in reversed(x.shape[2:])])
        is_first = grid <= -1 if align_corners else (grid + 1) * sizes <= 1
        return pk.grid_sample(x, pk.where(is_first, pk.stop_gradient(grid), grid), "bilinear", "border", align_corners)

    return pull_back(forward, *call.operands(cotangent, x, grid))
