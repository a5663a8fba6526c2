"""Primitives that combine or order the elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pir import dtypes
from pir.dtypes import Array, DType
from pir.ops import broadcast_to, expand_dims, where
from pir.primitive import AxisMap, define, normal_samples
from pir.primitives.checks import expect_axes, expect_dtype, expect_flags, position_dtype
from pir.tensor import Tensor, emit
from pir.types import TensorType

REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "maximum", "reduce_min": "minimum"}
"""The binary primitive with which each reduction combines elements."""

UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def identity_of(combine: str, dtype: DType) -> Any:
    return {"add": 0, "mul": 1, "maximum": dtypes.lowest(dtype), "minimum": dtypes.highest(dtype)}[combine]


def accumulator_dtype(combine: str, dtype: DType) -> DType:
    """Sums and products of floats are kept in float64 and rounded once."""
    return dtypes.FLOAT64 if dtype in dtypes.FLOATS and combine in ("add", "mul") else dtype


def _reduction(name: str, takes: frozenset[DType], vjp: Callable[..., Tensor]) -> None:
    combine = REDUCTIONS[name]

    def infer(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        expect_dtype(name, takes, x)
        expect_axes(name, axes, x.ndim)
        return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)

    def evaluate(x: Array, *, axes: tuple[int, ...]) -> Array:
        dtype = x.dtype
        x = x.astype(np.float32) if dtype in dtypes.HALVES else x
        wide = accumulator_dtype(combine, x.dtype)
        total = UFUNCS[combine].reduce(x, axes, dtype=wide, initial=identity_of(combine, wide))
        return dtypes.convert(np.asarray(total), dtype)

    def axis_map(x: TensorType, *, axes: tuple[int, ...]) -> AxisMap:
        return AxisMap((tuple(range(x.ndim)),), tuple(axis for axis in range(x.ndim) if axis not in axes), combine)

    samples = normal_samples(
        ([(3, 19)], {"axes": (1,)}),
        ([(3, 4, 2)], {"axes": (0, 2)}),
        ([(3, 18)], {"axes": (0,)}),
        ([(2, 0)], {"axes": (1,)}),
    )
    define(name, infer, evaluate, vjp=vjp, axes=axis_map, samples=samples)


def _extreme_vjp(g: Tensor, y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Elements that tie share the gradient."""
    chosen = (x == expand_dims(y, axes)) | (x != x)
    count = chosen.sum(axes, dtype=dtypes.promote(g.dtype, dtypes.FLOAT32), keepdim=True)
    return where(chosen, (expand_dims(g, axes) / count).astype(g.dtype), 0)


def _product_vjp(g: Tensor, y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """The product of the others, with the zeros kept out of the division."""
    is_zero = x == 0
    nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
    other_zeros = is_zero.sum(axes, keepdim=True) - is_zero
    # A lone other zero stays a factor, so that the second derivative sees it.
    factor = where(other_zeros == 0, 1, where(other_zeros == 1, zero.sum(axes, keepdim=True) - zero, 0))
    return expand_dims(g, axes) * (nonzero.prod(axes, keepdim=True) / nonzero) * factor


_reduction("reduce_sum", dtypes.NUMBERS, lambda g, y, x, *, axes: broadcast_to(expand_dims(g, axes), x.shape))
_reduction("reduce_prod", dtypes.NUMBERS, _product_vjp)
_reduction("reduce_max", dtypes.ALL, _extreme_vjp)
_reduction("reduce_min", dtypes.ALL, _extreme_vjp)


def _all_but_one_axis(x: TensorType, *, axis: int, **_: Any) -> AxisMap:
    labels = tuple(None if other == axis else other for other in range(x.ndim))
    return AxisMap((labels,), labels)


def _cumsum_type(x: TensorType, *, axis: int, reverse: bool) -> TensorType:
    expect_dtype("cumsum", dtypes.NUMBERS, x)
    expect_axes("cumsum", (axis,), x.ndim)
    expect_flags("cumsum", reverse=reverse)
    return x


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    turned = (axis,) if reverse else ()
    wide = np.flip(x, turned).astype(accumulator_dtype("add", x.dtype))
    return dtypes.convert(np.flip(np.cumsum(wide, axis, wide.dtype), turned), x.dtype)


define(
    "cumsum",
    _cumsum_type,
    _cumsum,
    vjp=lambda g, y, x, *, axis, reverse: emit("cumsum", g, axis=axis, reverse=not reverse),
    axes=_all_but_one_axis,
    samples=normal_samples(([(3, 5)], {"axis": 1, "reverse": False}), ([(3, 18)], {"axis": 0, "reverse": True})),
)


_LONG_SORT = 64
_LEAST_NAN = 0x7F800001


def _argsort_type(x: TensorType, *, axis: int, descending: bool, dtype: DType = dtypes.INT64) -> TensorType:
    dtypes.check_computable(x.dtype)
    expect_axes("argsort", (axis,), x.ndim)
    expect_flags("argsort", descending=descending)
    return TensorType(position_dtype("argsort", dtype), x.shape)


def _argsort(x: Array, *, axis: int, descending: bool) -> Array:
    x = x.astype(np.float32) if x.dtype in dtypes.HALVES else x
    if descending:  # sorting the mirror image and mirroring back keeps ties in order
        return x.shape[axis] - 1 - np.flip(_argsort(np.flip(x, axis), axis=axis, descending=False), axis)
    if x.dtype != np.float32 or not _LONG_SORT <= x.shape[axis] < 2**32:
        return np.argsort(x, axis, kind="stable").astype(np.int64, copy=False)
    # Keys that end in their position are distinct, so NumPy's unstable sort will do, which is far faster.
    bits = np.moveaxis(x, axis, -1).view(np.int32)
    magnitudes = np.minimum(bits & 0x7FFFFFFF, _LEAST_NAN).astype(np.int64)
    keys = np.where((bits < 0) & (magnitudes < _LEAST_NAN), -magnitudes, magnitudes) << 32 | np.arange(x.shape[axis])
    return np.moveaxis(np.sort(keys) & 0xFFFFFFFF, -1, axis)


define(
    "argsort",
    _argsort_type,
    lambda x, dtype=dtypes.INT64, **order: _argsort(x, **order).astype(dtype, copy=False),
    axes=_all_but_one_axis,
    samples=normal_samples(([(3, 5)], {"axis": 1, "descending": False}), ([(3, 5)], {"axis": 0, "descending": True})),
)
