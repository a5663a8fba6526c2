"""Padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError
from pir.ops import abs, arange, as_tensor, gather_axes, maximum, minimum, pad_constant, require
from prim_rules.arguments import one_of, whole
from prim_rules.layouts import is_channels_last
from prim_rules.shapes import narrow

__all__ = ["pad"]


@register_composite("pad_nd")  # "pad" is the primitive
def pad(
    x: Tensor, pad: Sequence[Dim], mode: str = "constant", value: Any = 0.0, data_format: str | None = None
) -> Tensor:
    """Extend the axes with `value`, or by the mode "reflect", "replicate" or "circular".

    `pad` holds pairs (before, after). With a pair for every axis they run from the first axis. With fewer they run
    backwards from the last spatial axis, as in [left, right, top, bottom]; `data_format` says where the channels are.
    A negative amount crops, and the other end then copies only from what is left.
    """
    one_of(mode, ("constant", "reflect", "replicate", "circular"), "pad: mode")
    low, high = pad_amounts(pad, x.ndim, data_format is not None and is_channels_last(data_format, "pad"))
    for axis, size in enumerate(x.shape):
        require(low[axis] + size + high[axis], ">=", 0, f"pad: no more than all of axis {axis} can be cropped")
    if mode == "constant":
        return pad_constant(x, low, high, as_tensor(value, x.dtype).reshape(()))
    for axis in range(x.ndim):
        if (low[axis], high[axis]) != (0, 0):
            x = _extended(x, axis, low[axis], high[axis], mode)
    return x


def pad_amounts(pad: Any, ndim: int, channels_last: bool) -> tuple[list[Dim], list[Dim]]:
    if not isinstance(pad, Sequence) or len(pad) % 2 or len(pad) > 2 * ndim:
        raise ArgumentError(f"pad: pad must list at most {ndim} pairs of amounts in a row, but is {pad!r}")
    amounts = [whole(amount, "pad: each amount") for amount in pad]
    low, high = amounts[::2], amounts[1::2]
    if len(low) == ndim:
        return low, high
    after: list[Dim] = [0] * channels_last
    before: list[Dim] = [0] * (ndim - len(low) - len(after))
    return before + low[::-1] + after, before + high[::-1] + after


def _extended(x: Tensor, axis: int, low: Dim, high: Dim, mode: str) -> Tensor:
    total = low + x.shape[axis] + high
    size = dims.dim_min(low, 0) + x.shape[axis] + dims.dim_min(high, 0)
    require(size, ">=", dims.dim_min(total, 1), f"pad: mode {mode!r} needs an element to copy on axis {axis}")
    place = arange(total) - dims.dim_max(low, 0)
    if mode == "replicate":
        sources = minimum(maximum(place, 0), size - 1)
    elif mode == "circular":
        sources = place % size
    else:
        sources = size - 1 - abs(place % dims.dim_max(2 * size - 2, 1) - (size - 1))
    return gather_axes(narrow(x, axis, dims.dim_max(-low, 0), size), [sources], [axis], wrap=False)
