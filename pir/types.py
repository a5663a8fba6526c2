"""The type of a value: a dtype and a shape of static rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pir import dims, dtypes
from pir.dims import Dim, Shape, SymDim
from pir.dtypes import DType
from pir.errors import ArgumentError, OutOfRangeError, ShapeError


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def symbols(self) -> frozenset[SymDim]:
        return frozenset().union(*(dim.symbols for dim in self.shape if isinstance(dim, SymDim)))

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def __repr__(self) -> str:
        return dtypes.NAMES[self.dtype] + shape_text(self.shape)


def shape_text(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def one_or_several(given: Any) -> list[Any]:
    """The items of a sequence, or a list of the one thing that is given instead."""
    several = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) != 0
    return list(given) if several else [given]


def as_dims(sizes: Any) -> Shape:
    """A tuple of dims from one dim or a sequence of them."""
    return tuple(map(dims.as_dim, one_or_several(sizes)))


def as_shape(shape: Any) -> Shape:
    result = as_dims(shape)
    if any(isinstance(dim, int) and dim < 0 for dim in result):
        raise ShapeError(f"sizes must not be negative, but the shape is {shape_text(result)}; name a dynamic size")
    return result


def as_axis(axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise ArgumentError(f"an axis must be an int, but is {axis!r}")
    if not -ndim <= axis < ndim:
        raise OutOfRangeError(f"axis {axis} is out of range for a tensor of rank {ndim}")
    return int(axis) % ndim


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, from one axis or a sequence of them."""
    result = tuple(as_axis(axis, ndim) for axis in one_or_several(axes))
    if len(set(result)) != len(result):
        raise ArgumentError(f"axes must be distinct, but are {list(axes)}")
    return result


def reduction_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The sorted axes that a reduction's `axis` argument means. A 0-d tensor takes 0 or -1, and has none."""
    if axis is None:
        return tuple(range(ndim))
    if ndim == 0:
        for each in one_or_several(axis):
            if each not in (0, -1):
                as_axis(each, 0)
        return ()
    return tuple(sorted(as_axes(axis, ndim)))
