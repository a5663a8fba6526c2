"""Nearest-neighbour resizing with the arithmetic of Paddle's and PyTorch's kernels.

They find each source pixel in floats. That can round to the neighbour of the exact one, as from 14 pixels to 46.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir import Tensor, dtypes, ops
from pir.dims import Dim
from prim_rules.resampling import interpolate

_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)

Locator = Callable[[Dim, Dim, float | None], Tensor]
"""From an axis's old size, new size and scale to where on the old axis each new pixel lies."""


def positions(
    old: Dim, new: Dim, scale: float | None, offset: float = 0.0, dtype: dtypes.DType = dtypes.FLOAT32
) -> Tensor:
    """(index + offset) * step, with the step and the product rounded to `dtype`."""
    return (ops.arange(new, dtype=dtype) + offset) * step(old, new, scale, dtype)


def step(old: Dim, new: Dim, scale: float | None, dtype: dtypes.DType) -> Tensor:
    return ops.constant(old, dtype) / new if scale is None else ops.constant(1 / scale, dtype)


def resize_nearest(
    x: Tensor, sizes: Sequence[Dim], scales: Sequence[float] | None, locate: Locator = positions
) -> Tensor:
    """Resize x[batch, channels, *space]."""
    given: Sequence[float | None] = scales if scales else [None for _ in sizes]
    axes = list(zip(range(2, x.ndim), x.shape[2:], sizes, given, strict=True))
    if all(any(new == f * old and scale in (None, f) for f in _EXACT_FACTORS) for _, old, new, scale in axes):
        return interpolate(x, sizes, mode="nearest")  # nothing rounds, and an export keeps the op whole
    for axis, old, new, scale in axes:
        sources = ops.minimum(locate(old, new, scale).astype(dtypes.INT64), old - 1)
        x = ops.gather_axes(x, [sources], [axis], wrap=False)
    return x
