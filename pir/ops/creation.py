"""Tensors made from sizes alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import Dim, SizeFormula, SymDim
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError
from pir.ir import Value
from pir.ops.indexing import read_dim
from pir.ops.operands import Operand, as_tensor, cast, constant, full, located, require_fit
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


def _number(given: Any, what: str) -> Any:
    """An integer becomes Python's own, whose arithmetic neither wraps nor promotes."""
    if isinstance(given, int | np.integer):
        return int(given)
    if not isinstance(given, float | np.floating | SizeFormula) or not math.isfinite(given):  # a formula raises
        raise located(ArgumentError(f"arange: {what} must be a finite number, but is {given!r}"))
    return given


def _bound(bound: Any) -> Any:
    """A tensor as int64, in which the distance between two bounds does not wrap."""
    if not isinstance(bound, Tensor | Value):
        return dims.as_dim(bound) if isinstance(bound, SymDim | str) else _number(bound, "a bound")
    if bound.ndim or bound.dtype not in dtypes.INTEGERS:
        raise located(ArgumentError(f"arange: a tensor as a bound must be a 0-d integer, but is {bound.type}"))
    return cast(bound, dtypes.INT64)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Tensor:
    """Evenly spaced values in [start, stop). The bounds are numbers, dims or 0-d integer tensors."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = _bound(start), _bound(stop), _number(step, "the step")
    if step == 0:
        raise located(ArgumentError("arange: the step must not be 0"))
    count: Dim
    real = any(isinstance(each, float | np.floating) for each in (start, stop, step))
    if real:
        count = max(math.ceil((stop - start) / step), 0)
    else:
        length = -((start - stop) // step)
        count = read_dim(length * (length > 0)) if isinstance(length, Tensor) else dims.dim_max(length, 0)
    dtype = dtypes.as_dtype((dtypes.FLOAT32 if real else dtypes.INT64) if dtype is None else dtype)
    if not real and not isinstance(start, Tensor):
        for end in (start, start + dims.dim_max(count - 1, 0) * step):
            if isinstance(end, SymDim):
                require_fit(end, dtype)
    values = cast(iota([count], 0), dtypes.FLOAT64 if real else dtypes.INT64)
    if step != 1:
        values = values * step
    if isinstance(start, Tensor) or start != 0:
        values = values + constant(start, values.dtype)
    return cast(values, dtype)
