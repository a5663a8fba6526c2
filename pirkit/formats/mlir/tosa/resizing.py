"""`resize`, which reads output pixel i at (i * step + offset) / unit of the input, all in whole numbers."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

from pir import Tensor, dtypes
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.types import as_axes
from pirkit.formats.mlir.attributes import Verbatim
from pirkit.formats.mlir.tosa.limits import MAX_SCALE
from pirkit.formats.mlir.tosa.ops import const_shape, converts, sizes, tosa
from prim_rules.resampling import as_ratio
from prim_rules.rewrites.registry import result_type

_HALF = Fraction(1, 2)
_LARGEST_UNIT = 2048
_LONGEST_AXIS = 16383
_MOST_SHRINKING = 16


class _Grid(NamedTuple):
    unit: int
    step: int
    offset: int
    border: int
    """How far the last sample lies beyond the last pixel."""


def _first_and_step(size: int, count: int, ratio: Fraction, coordinates: str) -> tuple[Fraction, Fraction]:
    if coordinates == "align_corners":
        return Fraction(0), Fraction(size - 1, max(count - 1, 1))
    step = 1 / ratio
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and count == 1):
        return Fraction(0), step
    centring = (size - count * step) / 2 if coordinates == "half_pixel_symmetric" else 0
    return step / 2 + centring - (0 if coordinates == "half_pixel_unshifted" else _HALF), step


def _grid(size: int, count: int, ratio: Fraction, coordinates: str, rounding: str | None) -> _Grid | None:
    """None if TOSA cannot say it. Its nearest pixel rounds a half up, so the other roundings move the samples."""
    first, step = _first_and_step(size, count, ratio, coordinates)
    first += {"floor": -_HALF, "ceil": _HALF}.get(rounding or "", 0)
    unit = math.lcm(first.denominator, step.denominator, 2 if rounding else 1)
    offset = int(first * unit) - (rounding in ("ceil", "round_prefer_floor"))
    stride = int(step * unit)
    border = (count - 1) * stride + offset - (size - 1) * unit
    fits = (
        max(size, count) <= _LONGEST_AXIS
        and unit <= min(_LARGEST_UNIT, MAX_SCALE * stride)
        and stride < _MOST_SHRINKING * unit
        and -unit <= offset < _MOST_SHRINKING * unit
        and -_MOST_SHRINKING * unit <= border < unit
    )
    return _Grid(unit, stride, offset, border) if fits else None


@converts("resample")
def _resize(x: Tensor, axes: Any, _: Any, scales: Any, mode: str, coordinates: str, **options: Any) -> Tensor | None:
    is_nearest, old, new, axes = mode == "nearest", sizes(x), sizes(result_type()), as_axes(axes, x.ndim)
    if mode == "cubic" or coordinates == "crop" or not (is_nearest or x.dtype in dtypes.FLOATS) or 0 in old:
        return None
    if any(isinstance(scale, Tensor) for scale in scales or ()):
        return None
    given = [None] * len(axes) if scales is None else [as_ratio(scale, "a scale") for scale in scales]
    ratios = {axis: ratio or Fraction(new[axis], old[axis]) for axis, ratio in zip(axes, given, strict=True)}
    space = sorted(axis for axis, ratio in ratios.items() if ratio != 1 or old[axis] != new[axis])
    if is_nearest and len(space) == 1:  # a bilinear resize of an axis that stays would spread inf and NaN along it
        x, old, new, space = reshaped(x, [*old, 1]), [*old, 1], [*new, 1], [*space, len(old)]
    if len(space) != 2 or (options["antialias"] and min(ratios.values()) < 1):
        return None
    rounding = options["rounding"] if is_nearest else None
    grids = [
        _grid(old[a], new[a], ratios[a], coordinates, rounding) if a in ratios else _Grid(1, 1, 0, 0) for a in space
    ]
    if not (grids[0] and grids[1]):
        return None
    others = [axis for axis in range(x.ndim) if axis not in space]
    order = [*others[:1], *space, *others[1:]]
    batch, channels = (math.prod(old[axis] for axis in part) for part in (others[:1], others[1:]))
    units, steps, offsets, borders = zip(grids[0], grids[1], strict=True)
    y = tosa(
        "resize",
        reshaped(transposed(x, order), [batch, *(old[axis] for axis in space), channels]),
        *map(const_shape, ([units[0], steps[0], units[1], steps[1]], offsets, borders)),
        gives=x.type.with_shape([batch, *(new[axis] for axis in space), channels]),
        mode=Verbatim(f"#tosa.resize_mode<{'NEAREST_NEIGHBOR' if is_nearest else 'BILINEAR'}>"),
    )
    restored = transposed(reshaped(y, [new[axis] for axis in order]), inverse_permutation(order))
    return reshaped(restored, result_type().shape)
