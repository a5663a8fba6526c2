"""Rules that draw random numbers."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes, register_composite
from pir.errors import ArgumentError
from pir.ops import broadcast_to, full, random_uniform, where
from pir.types import as_axes
from prim_rules.precision import real_valued

__all__ = ["dropout"]


@register_composite("dropout")
@real_valued
def dropout(
    x: Tensor,
    p: float = 0.5,
    axis: Any = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    *,
    seed: int | None = None,
    return_mask: bool = False,
) -> Any:
    """Zero each element with probability `p`, whatever it held.

    "upscale_in_train" divides what is kept by 1 - p; "downscale_in_infer" multiplies by 1 - p when not training.
    With `axis`, the mask varies along those axes only. With `seed`, it is the same at every run.
    With `return_mask`, the result is (y, mask), where the bool mask marks what was kept.
    """
    if isinstance(p, Tensor) or not 0 <= p <= 1:
        raise ArgumentError(f"dropout: p must be a number from 0 to 1, but is {p!r}")
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ArgumentError(f"dropout: mode must be 'upscale_in_train' or 'downscale_in_infer', but is {mode!r}")
    varying = range(x.ndim) if axis is None else as_axes(axis, x.ndim)
    p, upscale = float(p), mode == "upscale_in_train"
    if not training or p == 0:
        y, kept = x if upscale or p == 0 else x * (1 - p), True
    elif p == 1:
        y, kept = full(x.shape, 0, x.dtype), False
    else:
        draws = random_uniform([size if i in varying else 1 for i, size in enumerate(x.shape)], seed=seed)
        mask = broadcast_to(draws >= p, x.shape)
        y = where(mask, x * (1 / (1 - p)) if upscale else x, 0)
        return (y, mask) if return_mask else y
    return (y, full(x.shape, kept, dtypes.BOOL)) if return_mask else y
