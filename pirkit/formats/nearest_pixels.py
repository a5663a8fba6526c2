"""Choosing the rule for a nearest-neighbour resize. Where no rounding matters it is one that a target may have."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Program, Tensor
from pir.dims import Dim
from pir.ops import arange
from pir.running import interpret
from prim_rules.nearest import OFFSETS, nearest_by_scale, nearest_by_step
from prim_rules.resampling import interpolate, resample

_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
_MOST_COMPARED = 1 << 16


def resize_nearest(x: Tensor, sizes: Sequence[Dim], scales: Sequence[float] | None, **options: Any) -> Tensor:
    """`nearest_by_step`, with its options."""
    given: Sequence[float | None] = scales or [None for _ in sizes]
    axes = zip(x.shape[2:], sizes, given, strict=True)
    if all(any(new == f * old and scale in (None, f) for f in _EXACT_FACTORS) for old, new, scale in axes):
        return interpolate(x, sizes, mode="nearest")
    return nearest_by_step(x, sizes, scales, **options)


def is_exact_by_scale(old: Dim, new: Dim, scale: float | Tensor | None, coordinates: str, rounding: str) -> bool:
    """Whether `nearest_by_scale` picks the pixels that `resample` does."""
    if isinstance(scale, Tensor):
        return False
    if isinstance(old, int) and isinstance(new, int) and max(old, new) <= _MOST_COMPARED:
        return _picks_agree(old, new, scale, coordinates, rounding)
    if any(new == factor * old and scale in (None, factor) for factor in range(1, 33)):
        return coordinates != "align_corners"
    return scale is not None and (scale * 256).is_integer() and coordinates in OFFSETS


@functools.lru_cache(256)
def _picks_agree(old: int, new: int, scale: float | None, coordinates: str, rounding: str) -> bool:
    with Program() as both:
        scales = None if scale is None else [scale]
        exact = resample(arange(old), [0], [new], scales, "nearest", coordinates, rounding=rounding)
        both.output("agree", exact == nearest_by_scale(arange(old), 0, new, scale, coordinates, rounding))
    return bool(np.all(interpret(both, {})["agree"]))
