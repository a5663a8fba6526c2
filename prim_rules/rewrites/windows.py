"""unfold and fold. Windows are separable, so both work an axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir import Tensor
from pir.dims import Dim
from pir.ops import concatenate, expand_dims, iota, moveaxis, scatter_axes, take, zeros
from pir.ops.movement import reshaped, transposed
from pir.primitives.windows import window_count
from prim_rules.rewrites.axes import is_static, padded, replaced, sliced
from prim_rules.rewrites.registry import (
    rewrite,
)

_WIDEST_SPELT_OUT = 32


def _places(count: Dim, length: Dim, stride: int, dilation: int) -> Tensor:
    return iota([count, length], 0) * stride + iota([count, length], 1) * dilation


def _gathered_windows(x: Tensor, axis: int, count: Dim, length: Dim, stride: int, dilation: int) -> Tensor:
    if length == 1:
        return expand_dims(sliced(x, axis, 0, count, stride), axis + 1)
    return take(x, _places(count, length, stride, dilation), axis)


def _sliced_windows(x: Tensor, axis: int, count: Dim, length: Dim, stride: int, dilation: int) -> Tensor:
    shifted = [expand_dims(sliced(x, axis, offset * dilation, count, stride), axis + 1) for offset in range(length)]
    return concatenate(shifted, axis + 1)


def _unfolded(along: Callable[..., Tensor], x: Tensor, axes: Any, window: Any, strides: Any, dilations: Any) -> Tensor:
    for axis, *geometry in reversed(list(zip(axes, window, strides, dilations, strict=True))):
        x = along(x, axis, window_count(x.shape[axis], *geometry), *geometry)
    inner = [axis + 1 + done for done, axis in enumerate(axes)]
    return transposed(x, [*(axis for axis in range(x.ndim) if axis not in inner), *inner])


def _is_short(window: Sequence[Dim]) -> bool:
    return is_static(window) and all(length <= _WIDEST_SPELT_OUT for length in window)


@rewrite("unfold", label="gather")
def _unfold_by_gather(x: Tensor, **geometry: Any) -> Tensor:
    return _unfolded(_gathered_windows, x, **geometry)


@rewrite("unfold", label="slices and concat")
def _unfold_by_slices(x: Tensor, **geometry: Any) -> Tensor | None:
    return _unfolded(_sliced_windows, x, **geometry) if _is_short(geometry["window"]) else None


@rewrite("fold", label="a sum of padded slices")
def _fold_by_padding(x: Tensor, *, axes: Any, sizes: Any, strides: Any, dilations: Any) -> Tensor | None:
    """Each place within a window is spread out by its stride, shifted, and added."""
    if not _is_short(x.shape[x.ndim - len(axes) :]):
        return None
    for axis, extent, stride, dilation in reversed(list(zip(axes, sizes, strides, dilations, strict=True))):
        count, parts = x.shape[axis], []
        for offset in range(x.shape[-1]):
            part = reshaped(sliced(x, x.ndim - 1, offset, 1), x.shape[:-1])
            if stride > 1:
                spaced = padded(expand_dims(part, axis + 1), axis + 1, 0, stride - 1)
                spaced = reshaped(spaced, replaced(part.shape, axis, count * stride))
                part = sliced(spaced, axis, 0, (count - 1) * stride + 1)
            parts.append(padded(part, axis, offset * dilation, extent - offset * dilation - part.shape[axis]))
        x = sum(parts[1:], parts[0])
    return x


@rewrite("fold", label="scatter")
def _fold_by_scatter(x: Tensor, *, axes: Any, sizes: Any, strides: Any, dilations: Any) -> Tensor:
    for axis, extent, stride, dilation in reversed(list(zip(axes, sizes, strides, dilations, strict=True))):
        places = _places(x.shape[axis], x.shape[-1], stride, dilation)
        empty = zeros(replaced(x.shape[:-1], axis, extent), x.dtype)
        x = scatter_axes(empty, moveaxis(x, -1, axis + 1), [places], [axis], wrap=False, combine="add")
    return x
