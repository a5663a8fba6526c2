"""The last form of many primitives: the same op in a wider dtype, for the dtypes that its ONNX op does not take."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.dtypes import DType
from pir.tensor import emit
from pirkit.formats.onnx_export.forms import target, wanted, widening
from pirkit.formats.onnx_export.rows.arithmetic import integer_power

_INT32 = np.dtype("int32")

# These give the same bits whether 64-bit integers are read as signed or not.
_SIGN_BLIND = ("neg", "add", "sub", "mul", "eq", "select", "reduce_sum", "reduce_prod", "cumsum", "matmul", "pad")
_ORDERING = ("lt", "le", "maximum", "minimum", "reduce_max", "reduce_min", "argsort")
_OTHERS = (
    "abs", "floor", "round", "exp", "log", "sqrt", "tanh", "logistic", "erf", "sin", "cos", "div", "pow", "mod",
    "floordiv", "conv", "scatter", "gather", "reshape", "transpose", "slice", "concat",
)  # fmt: skip


def _wider(name: str, dtype: DType) -> DType | None:
    if dtype in dtypes.HALVES:
        return dtypes.FLOAT32
    if dtype.itemsize < 4:
        return _INT32
    if dtype == np.uint32:
        if name in _SIGN_BLIND:
            return _INT32
        return None if target().narrow else dtypes.INT64
    fits = dtype == dtypes.UINT64 and name in (*_SIGN_BLIND, *_ORDERING, "scatter") and not target().narrow
    return dtypes.INT64 if fits else None


@widening("pow")
def _wrapping_power(x: Tensor, y: Tensor) -> Tensor | None:
    """A narrow power is meant to wrap, which a wide Pow, computed in floating point, would not do."""
    if x.dtype not in dtypes.INTEGERS or (wide := _wider("pow", x.dtype)) is None:
        return None
    power = integer_power(x.astype(wide), y.astype(wide))
    return None if power is None else power.astype(x.dtype)


def _widened(name: str, *operands: Tensor, **attributes: Any) -> Tensor | None:
    data = slice(1, 3) if name == "select" else slice(0, {"gather": 1, "scatter": 2}.get(name))
    dtype = operands[data][0].dtype
    if (wide := _wider(name, dtype)) is None:
        return None
    # Flipping the top bit maps unsigned order to signed order.
    is_ordered = name in _ORDERING or attributes.get("combine") in ("maximum", "minimum")
    offset = dtypes.lowest(wide) if dtype == dtypes.UINT64 and is_ordered else 0
    wide_operands = list(operands)
    wide_operands[data] = [x.astype(wide) + offset if offset else x.astype(wide) for x in operands[data]]
    result = emit(name, *wide_operands, **attributes)
    if wanted().dtype != dtype:
        return result
    return (result - offset if offset else result).astype(dtype)


for _name in (*_SIGN_BLIND, *_ORDERING, *_OTHERS):
    widening(_name)(functools.partial(_widened, _name))
