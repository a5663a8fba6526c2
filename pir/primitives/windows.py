"""Sliding windows and their adjoint, from which pooling and the gradients of conv are made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pir import dtypes
from pir.dims import Dim, Shape
from pir.dtypes import Array
from pir.ops import fold_windows, windows
from pir.primitive import AxisMap, define, normal_samples
from pir.primitives.checks import expect_axes, expect_dims, expect_dtype, expect_steps
from pir.requirement import Requirement
from pir.types import TensorType


def window_count(size: Dim, window: Dim, stride: int, dilation: int) -> Dim:
    return (size - (window - 1) * dilation - 1) // stride + 1


def windows_fit(name: str, sizes: Sequence[Dim], window: Sequence[Dim], dilations: Any) -> Iterator[Requirement]:
    for size, length, dilation in zip(sizes, window, dilations, strict=True):
        yield Requirement(length, ">=", 1, f"{name}: a window must not be empty")
        yield Requirement(size, ">=", (length - 1) * dilation + 1, f"{name}: a padded axis must hold a whole window")


def _replaced(shape: Sequence[Any], axes: Sequence[int], sizes: Sequence[Any]) -> list[Any]:
    by_axis = dict(zip(axes, sizes, strict=True))
    return [by_axis.get(axis, size) for axis, size in enumerate(shape)]


def _unfold_type(x: TensorType, *, axes: Any, window: Shape, strides: Any, dilations: Any) -> TensorType:
    expect_axes("unfold", axes, x.ndim)
    expect_dims("unfold", len(axes), window=window)
    expect_steps("unfold", len(axes), strides=strides, dilations=dilations)
    counts = list(map(window_count, (x.shape[axis] for axis in axes), window, strides, dilations))
    return x.with_shape([*_replaced(x.shape, axes, counts), *window])


def unfold(x: Array, *, axes: Any, window: Any, strides: Any, dilations: Any) -> Array:
    spans = [(length - 1) * dilation + 1 for length, dilation in zip(window, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x.view(f"u{x.itemsize}"), spans, axes).view(x.dtype)
    steps = [*_replaced([1] * x.ndim, axes, strides), *dilations]
    return every[tuple(slice(None, None, step) for step in steps)]


def _fold_type(x: TensorType, *, axes: Any, sizes: Shape, strides: Any, dilations: Any) -> TensorType:
    expect_dtype("fold", dtypes.NUMBERS, x)
    ndim = x.ndim - len(axes)
    expect_axes("fold", axes, ndim)
    expect_dims("fold", len(axes), sizes=sizes)
    expect_steps("fold", len(axes), strides=strides, dilations=dilations)
    return x.with_shape(_replaced(x.shape[:ndim], axes, sizes))


def _fold_requires(x: TensorType, *, axes: Any, sizes: Shape, strides: Any, dilations: Any) -> Iterator[Requirement]:
    window = x.shape[x.ndim - len(axes) :]
    yield from windows_fit("fold", sizes, window, dilations)
    for axis, count in zip(axes, map(window_count, sizes, window, strides, dilations), strict=True):
        yield Requirement(x.shape[axis], "==", count, f"fold: axis {axis} of {x} must count the windows that fit")


def _fold(x: Array, *, axes: Any, sizes: Any, strides: Any, dilations: Any) -> Array:
    ndim = x.ndim - len(axes)
    result = np.zeros(_replaced(x.shape[:ndim], axes, sizes), x.dtype)
    for place in np.ndindex(*x.shape[ndim:]):
        spans = [
            slice(offset * dilation, offset * dilation + x.shape[axis] * stride, stride)
            for axis, offset, stride, dilation in zip(axes, place, strides, dilations, strict=True)
        ]
        result[tuple(_replaced([slice(None)] * ndim, axes, spans))] += x[(..., *place)]
    return result


def _labels(ndim: int, axes: Any) -> tuple[tuple[int | None, ...], tuple[int | None, ...]]:
    """The labels of the plain tensor and of its windows."""
    plain = tuple(None if axis in axes else axis for axis in range(ndim))
    return plain, plain + (None,) * len(axes)


def _unfold_axes(x: TensorType, *, axes: Any, **_: Any) -> AxisMap:
    plain, windowed = _labels(x.ndim, axes)
    return AxisMap((plain,), windowed)


def _fold_axes(x: TensorType, *, axes: Any, **_: Any) -> AxisMap:
    plain, windowed = _labels(x.ndim - len(axes), axes)
    return AxisMap((windowed,), plain)


_GEOMETRY = {"axes": (1, 2), "strides": (2, 1), "dilations": (1, 2)}

define(
    "unfold",
    _unfold_type,
    unfold,
    vjp=lambda g, y, x, *, axes, window, **steps: fold_windows(g, axes, [x.shape[axis] for axis in axes], **steps),
    axes=_unfold_axes,
    requires=lambda x, *, axes, window, strides, dilations: windows_fit(
        "unfold", [x.shape[axis] for axis in axes], window, dilations
    ),
    samples=normal_samples(([(2, 6, 5)], {"window": (3, 2), **_GEOMETRY})),
)
define(
    "fold",
    _fold_type,
    _fold,
    vjp=lambda g, y, x, *, axes, sizes, **steps: windows(g, axes, x.shape[g.ndim :], **steps),
    axes=_fold_axes,
    requires=_fold_requires,
    samples=normal_samples(([(2, 2, 3, 3, 2)], {"sizes": (6, 5), **_GEOMETRY})),
)
