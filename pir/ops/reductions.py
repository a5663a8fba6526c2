"""Reductions, running sums and sorting."""

from __future__ import annotations

from typing import Any

from pir import dtypes
from pir.dtypes import DTypeLike
from pir.errors import DTypeError
from pir.ops.movement import reshaped
from pir.ops.operands import Operand, as_flag, as_tensor, cast, located
from pir.tensor import Tensor, backs_method, emit
from pir.types import as_axis, reduction_axes


def _reduce(primitive: str, x: Tensor, axis: Any, keepdim: bool) -> Tensor:
    axes, keepdim = reduction_axes(axis, x.ndim), as_flag(keepdim, "keepdim")
    if not axes:
        return x.copy()
    reduced = emit(primitive, x, axes=axes)
    return reshaped(reduced, [1 if i in axes else size for i, size in enumerate(x.shape)]) if keepdim else reduced


def _for_accumulation(x: Operand, dtype: DTypeLike | None) -> Tensor:
    """As in NumPy, bools and integers add up in 64 bits."""
    x = as_tensor(x)
    dtypes.check_computable(x.dtype)
    if dtype is None and x.dtype not in dtypes.FLOATS:
        dtype = dtypes.UINT64 if x.dtype in dtypes.UNSIGNED else dtypes.INT64
    return x if dtype is None else cast(x, dtype)


@backs_method
def sum(x: Operand, axis: Any = None, dtype: DTypeLike | None = None, keepdim: bool = False) -> Tensor:
    """The sum over `axis`: one axis, several, or None for all."""
    if isinstance(dtype, bool):
        raise located(DTypeError(f"sum: the argument after axis is dtype, but is {dtype}; write keepdim={dtype}"))
    return _reduce("reduce_sum", _for_accumulation(x, dtype), axis, keepdim)


@backs_method
def prod(x: Operand, axis: Any = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Tensor:
    """The product over `axis`."""
    return _reduce("reduce_prod", _for_accumulation(x, dtype), axis, keepdim)


@backs_method
def max(x: Operand, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The largest element over `axis`: NaN if any is, and the dtype's lowest value if there is none."""
    return _reduce("reduce_max", as_tensor(x), axis, keepdim)


@backs_method
def min(x: Operand, axis: Any = None, keepdim: bool = False) -> Tensor:
    """The smallest element over `axis`: NaN if any is, and the dtype's highest value if there is none."""
    return _reduce("reduce_min", as_tensor(x), axis, keepdim)


@backs_method
def cumsum(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums along `axis`, or along the flattened tensor."""
    x = _for_accumulation(x, dtype)
    if axis is None or x.ndim == 0:
        x, axis = reshaped(x, [x.size]), axis or 0
    return emit("cumsum", x, axis=as_axis(axis, x.ndim), reverse=False)


def argsort(x: Operand, axis: int = -1, descending: bool = False) -> Tensor:
    """The int64 positions that sort `x` along `axis`. Equal elements keep their order, and NaN counts as largest."""
    x = as_tensor(x)
    if not reduction_axes(axis, x.ndim):
        return cast(0, dtypes.INT64)
    return emit("argsort", x, axis=as_axis(axis, x.ndim), descending=as_flag(descending, "argsort: descending"))
