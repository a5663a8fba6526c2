"""Nearest-neighbour resizing in onnxruntime's arithmetic, whose float32 roundings decide a tie between two pixels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pir import Program, Tensor, dtypes
from pir.dims import Dim
from pir.ops import arange, as_tensor, floor, maximum, where
from pir.running import interpret
from prim_rules.resampling import ROUNDINGS, clamped_index, resample

RULES_NAMES = {"tf_half_pixel_for_nn": "half_pixel_unshifted"}

_OFFSETS = {
    "asymmetric": (0, 0),
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0),
}
"""What is added to an output's index before it is divided by the scale, and what is subtracted afterwards."""
COORDINATES = frozenset({*_OFFSETS, "half_pixel_symmetric", "align_corners"})

_NEAR_A_TIE = 1e-6
_MOST_COMPARED = 1 << 16


class Axis(NamedTuple):
    old: Dim
    new: Dim
    scale: float | Tensor | None
    coordinates: str
    rounding: str
    """One of Resize's, or "by_scale": down when it enlarges, and else up."""

    def pixels(self) -> Tensor:
        """The source of each new pixel."""
        old, new = (as_tensor(size, dtypes.FLOAT32) for size in (self.old, self.new))
        scale = new / old if self.scale is None else as_tensor(self.scale, dtypes.FLOAT32)
        index = arange(self.new, dtype=dtypes.FLOAT32)
        if self.coordinates == "align_corners":
            source = index * (old - 1) / maximum(new - 1, 1)
        elif self.coordinates == "half_pixel_symmetric":  # onnxruntime's constants here are doubles
            offset = old / 2 * (1 - new / (scale * old))
            source = (offset + (index.astype(dtypes.FLOAT64) + 0.5) / scale - 0.5).astype(dtypes.FLOAT32)
        else:
            before, after = _OFFSETS[self.coordinates]
            source = (index + before) / scale - after
        if self.coordinates == "pytorch_half_pixel":
            source = where(new == 1, 0, source)
        if self.coordinates == "tf_half_pixel_for_nn":
            source = where(scale == 1, index, source)
        return clamped_index(self._rounded(source, scale), self.old)

    def is_exact(self) -> bool:
        """Whether it picks the pixels that `resample` does, which computes exactly and which a target may have."""
        old, new, scale, coordinates, rounding = self
        if isinstance(scale, Tensor):
            return False
        if isinstance(old, int) and isinstance(new, int) and max(old, new) <= _MOST_COMPARED:
            with Program() as both:
                placing = RULES_NAMES.get(coordinates, coordinates)
                scales = None if scale is None else [scale]
                exact = resample(arange(old), [0], [new], scales, "nearest", placing, rounding=rounding)
                both.output("agree", exact == self.pixels())
            return bool(np.all(interpret(both, {})["agree"]))
        if any(new == factor * old and scale in (None, factor) for factor in range(1, 33)):
            return coordinates != "align_corners"
        return scale is not None and (scale * 256).is_integer() and coordinates in _OFFSETS

    def _rounded(self, source: Tensor, scale: Tensor) -> Tensor:
        if self.rounding == "by_scale":
            return where(scale < 1, ROUNDINGS["ceil"](source), floor(source))
        if self.rounding in ("floor", "ceil"):
            return ROUNDINGS[self.rounding](source)
        below = floor(source)
        excess = source - below - 0.5
        goes_up = excess >= -_NEAR_A_TIE if self.rounding == "round_prefer_ceil" else excess > _NEAR_A_TIE
        return where(goes_up, below + 1, below)
