"""Nearest-neighbour resizing with the arithmetic of Paddle's and PyTorch's kernels.

They find each source pixel in float32. That can round to the neighbour of the exact one, as from 14 pixels to 46.
"""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, dtypes, ops
from pir.dims import Dim
from prim_rules.resampling import interpolate

_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)


def resize_nearest(x: Tensor, sizes: Sequence[Dim], scales: Sequence[float] | None, centred: bool = False) -> Tensor:
    """Resize x[batch, channels, *space]. `centred` samples at each pixel's centre in place of its start."""
    axes = list(zip(range(2, x.ndim), x.shape[2:], sizes, scales or [None] * len(sizes), strict=True))
    if all(any(new == f * old and scale in (None, f) for f in _EXACT_FACTORS) for _, old, new, scale in axes):
        return interpolate(x, sizes, mode="nearest")  # nothing rounds, and an export keeps the op whole
    for axis, old, new, scale in axes:
        step = ops.constant(old, dtypes.FLOAT32) / new if scale is None else 1 / scale
        sources = (ops.arange(new, dtype=dtypes.FLOAT32) + (0.5 if centred else 0)) * step
        x = ops.gather_axes(x, [ops.minimum(sources.astype(dtypes.INT64), old - 1)], [axis], wrap=False)
    return x
