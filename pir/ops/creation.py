"""Tensors made from sizes alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import Dim, SymDim
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError
from pir.ir import Value
from pir.ops.operands import Operand, as_tensor, cast, constant, full, located
from pir.tensor import Tensor, emit
from pir.types import as_axis, as_shape


def zeros(shape: Any, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros of the shape and dtype of `x`."""
    x = as_tensor(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype)


def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Ones of the shape and dtype of `x`."""
    x = as_tensor(x)
    return ones(x.shape, x.dtype if dtype is None else dtype)


def iota(shape: Any, axis: int) -> Tensor:
    """Each position's int64 coordinate along `axis`, with size 1 on the other axes of `shape`."""
    shape = as_shape(shape)
    axis = as_axis(axis, len(shape))
    counted = emit("iota", size=shape[axis])
    kept = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    return counted if len(shape) == 1 else emit("reshape", counted, shape=kept)


def _bound(bound: Any) -> Any:
    """A tensor as int64, in which the distance between two bounds does not wrap."""
    if not isinstance(bound, Tensor | Value):
        return bound
    if bound.ndim or bound.dtype not in dtypes.INTEGERS:
        raise located(ArgumentError(f"arange: a tensor as a bound must be a 0-d integer, but is {bound.type}"))
    return cast(bound, dtypes.INT64)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Tensor:
    """Evenly spaced values in [start, stop). The bounds are numbers, dims or 0-d integer tensors."""
    if stop is None:
        start, stop = 0, start
    if isinstance(step, Tensor | SymDim) or step == 0:
        raise located(ArgumentError(f"arange: the step must be a number other than 0, but is {step!r}"))
    count: Dim
    real = any(isinstance(bound, float | np.floating) for bound in (start, stop, step))
    start, stop = _bound(start), _bound(stop)
    if real:
        count = max(math.ceil((stop - start) / step), 0)
    elif isinstance(start, Tensor) or isinstance(stop, Tensor):
        count = dims.fresh_symbol()
        length = -((start - stop) // step)
        emit("read_dim", length * (length > 0), defines=(count,))
    else:
        count = dims.dim_max(-((dims.as_dim(start) - dims.as_dim(stop)) // int(step)), 0)
    dtype = dtypes.as_dtype((dtypes.FLOAT32 if real else dtypes.INT64) if dtype is None else dtype)
    values = cast(iota([count], 0), dtypes.FLOAT64 if real else dtypes.INT64)
    if step != 1:
        values = values * step
    if isinstance(start, Tensor) or start != 0:
        values = values + constant(start, values.dtype)
    return cast(values, dtype)
