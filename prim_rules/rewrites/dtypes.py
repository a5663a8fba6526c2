"""The same op in another dtype, for the dtypes that a target's op does not take."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops import broadcast_to, maximum, minimum
from pir.tensor import emit
from prim_rules.quantization import dequantize_linear
from prim_rules.rewrites.reductions import count_along
from prim_rules.rewrites.registry import adapter, before_broadcast, result_type, rewrite, stored

_INT32 = np.dtype("int32")

# These give the same bits whether 64-bit integers are read as signed or not.
_SIGN_BLIND = ("neg", "add", "sub", "mul", "eq", "select", "reduce_sum", "reduce_prod", "cumsum", "matmul", "pad")
_ORDERING = ("lt", "le", "maximum", "minimum", "reduce_max", "reduce_min", "argsort")
_MOVING = ("gather", "reshape", "transpose", "slice", "concat", "broadcast")
_OTHERS = ("abs", "pow", "mod", "floordiv", "conv", "scatter")
_OF_FLOATS = (
    "floor", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "logistic", "erf", "sin", "cos", "atan2",
    "div",
)  # fmt: skip


def _wider(name: str, dtype: DType) -> DType | None:
    if dtype in dtypes.HALVES:
        return dtypes.FLOAT32
    if dtype in dtypes.NARROW:
        return dtypes.widened(dtype)
    if name == "pow" and dtype in dtypes.INTEGERS:
        return None  # it is meant to wrap, which a wide power, computed in floating point, would not do
    if dtype.itemsize < 4:
        return _INT32
    if dtype == np.uint32 and name in _SIGN_BLIND:
        return _INT32
    fits = dtype == np.uint32 or (dtype == dtypes.UINT64 and name in (*_SIGN_BLIND, *_ORDERING, "scatter"))
    return dtypes.INT64 if fits and stored(dtypes.INT64) == dtypes.INT64 else None


def _data(name: str) -> slice:
    """The operands that have the op's dtype."""
    return slice(1, 3) if name == "select" else slice(0, {"gather": 1, "scatter": 2}.get(name))


def _cast(x: Tensor, dtype: DType) -> Tensor:
    return broadcast_to(before_broadcast(x).astype(dtype), x.shape)


def _computed_in(dtype: DType, name: str, operands: Sequence[Tensor], attributes: dict[str, Any]) -> Tensor:
    own = operands[_data(name)][0].dtype
    # Flipping the top bit maps unsigned order to signed order.
    is_ordered = name in _ORDERING or attributes.get("combine") in ("maximum", "minimum")
    offset = dtypes.lowest(dtype) if own == dtypes.UINT64 and is_ordered else 0
    converted = list(operands)
    converted[_data(name)] = [_cast(x, dtype) + offset if offset else _cast(x, dtype) for x in operands[_data(name)]]
    result = emit(name, *converted, **attributes)
    if result.dtype != dtype or result_type().dtype != own:
        return result
    if name in ("reduce_max", "reduce_min") and (own == dtypes.BOOL or own in dtypes.SIGNED - {dtypes.INT64}):
        result = _within(own, name, result, count_along(operands[0], attributes["axes"]))
    return (result - offset if offset else result).astype(own)


def _within(own: DType, name: str, result: Tensor, count: Dim) -> Tensor:
    """The extreme of no elements is that of the wider dtype, which a cast would not turn into that of `own`."""
    if dims.is_nonnegative(count - 1) or (name, own) == ("reduce_min", dtypes.BOOL):
        return result
    if name == "reduce_max":
        return maximum(result, int(dtypes.lowest(own)))
    return minimum(result, dtypes.highest(own))


def _widened(name: str, *operands: Tensor, **attributes: Any) -> Tensor | None:
    wide = _wider(name, operands[_data(name)][0].dtype)
    return (
        None
        if wide is None or wide in dtypes.FLOATS - {stored(wide)}
        else _computed_in(wide, name, operands, attributes)
    )


def _converted(own: DType, dtype: DType, name: str, *operands: Tensor, **attributes: Any) -> Tensor | None:
    fits = operands[_data(name)][0].dtype == own == stored(own)
    return _computed_in(dtype, name, operands, attributes) if fits else None


for _name in (*_SIGN_BLIND, *_ORDERING, *_MOVING, *_OTHERS, *_OF_FLOATS):
    rewrite(_name, role="widening", label="a wider dtype")(functools.partial(_widened, _name))
    if _name not in _OF_FLOATS:
        adapter(_name, role="dtype", label="int32", last_resort=True)(
            functools.partial(_converted, dtypes.INT64, _INT32, _name)
        )
    adapter(_name, role="dtype", label="float16", bound="11 bits of precision, and inf beyond 65504")(
        functools.partial(_converted, dtypes.FLOAT32, dtypes.FLOAT16, _name)
    )
for _narrow in map(np.dtype, ("int8", "int16", "uint8", "uint16")):
    adapter("pow", role="dtype", label="int32", last_resort=True)(functools.partial(_converted, _narrow, _INT32, "pow"))
for _name in (*_MOVING, "pad", "reduce_max", "reduce_min"):
    adapter(_name, role="dtype", label="bool as a float")(
        functools.partial(_converted, dtypes.BOOL, dtypes.FLOAT32, _name)
    )


def _with_32_bit_indices(name: str, *operands: Tensor, **attributes: Any) -> Tensor | None:
    data, indices = operands[_data(name)], operands[_data(name).stop :]
    if stored(indices[0].dtype) != dtypes.INT64:
        return None
    return emit(name, *data, *(_cast(index, _INT32) for index in indices), **attributes)


for _name in ("gather", "scatter"):
    adapter(_name, role="dtype", label="int32 indices")(functools.partial(_with_32_bit_indices, _name))


@rewrite("cast", label="a narrow dtype by way of a byte or float32", takes_narrow=True)
def _cast_in_two_steps(x: Tensor, *, dtype: DType) -> Tensor | None:
    if x.dtype in dtypes.NARROW:
        wide = dtypes.widened(x.dtype)
        return None if wide == dtype else x.astype(wide).astype(dtype)
    if x.dtype not in dtypes.FLOATS or dtype not in dtypes.NARROW_INTEGERS:
        return None
    inside = minimum(maximum(x.astype(dtypes.widened(dtype)), dtypes.lowest(dtype)), dtypes.highest(dtype))
    return inside.astype(dtype)


@rewrite("dequantize_linear", label="narrow integers as bytes", role="widening", needs=["dequantize_linear"])
def _dequantized_from_bytes(x: Tensor, scale: Any, zero_point: Any, *others: Any) -> Tensor | None:
    """A weight then stays quantised for a target that has only int8."""
    if x.dtype not in dtypes.NARROW_INTEGERS or (zero_point is not None and zero_point.dtype != x.dtype):
        return None
    byte = dtypes.widened(x.dtype)
    return dequantize_linear(x.astype(byte), scale, None if zero_point is None else zero_point.astype(byte), *others)
