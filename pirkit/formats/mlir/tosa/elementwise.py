"""Elementwise ops on floats and bools, comparisons, clamps and casts."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.dtypes import BOOL, FLOATS, INTEGERS, UNSIGNED, DType
from pir.ops import floor, maximum, minimum, where
from pir.ops.movement import reshaped
from pirkit.formats.mlir.attributes import Scalar
from pirkit.formats.mlir.tosa.limits import MAX_RANK
from pirkit.formats.mlir.tosa.ops import INT32, KEEPS_NAN, constant_value, converts, elementwise
from prim_rules.elementwise import ceil, reciprocal
from prim_rules.rewrites.functions import expm1_by_series
from prim_rules.rewrites.registry import replaced_op, result_type, stored

_OF_FLOATS = {
    "add": "add", "sub": "sub", "neg": "negate", "abs": "abs", "floor": "floor", "ceil": "ceil", "exp": "exp",
    "log": "log", "rsqrt": "rsqrt", "reciprocal": "reciprocal", "tanh": "tanh", "logistic": "sigmoid", "erf": "erf",
    "sin": "sin", "cos": "cos",
}  # fmt: skip
_WHOLE = frozenset({"floor", "round", "tosa.floor", "tosa.ceil"})


def _of_floats(name: str, *operands: Any) -> Tensor | None:
    fits = all(isinstance(x, Tensor) and x.dtype in FLOATS for x in operands)
    return elementwise(name, *operands) if fits else None


for _name, _own in _OF_FLOATS.items():
    converts(_name)(functools.partial(_of_floats, _own))
converts("reciprocal")(  # a composite has no rewrite to another rank
    lambda x: reshaped(reciprocal(reshaped(x, [x.size])), x.shape) if result_type().ndim > MAX_RANK else None
)
converts("mul")(functools.partial(elementwise, "mul"))
converts("select")(functools.partial(elementwise, "select"))
converts("maximum", "minimum")(lambda x, y: elementwise(replaced_op().name, x, y, nan_mode=KEEPS_NAN))
converts("eq")(lambda x, y: elementwise("equal", x, y, dtype=BOOL))
converts("lt")(lambda x, y: elementwise("greater", y, x, dtype=BOOL))
converts("le")(lambda x, y: elementwise("greater_equal", y, x, dtype=BOOL))
converts("not", "and", "or", "xor")(
    lambda *xs: elementwise(f"{'logical' if xs[0].dtype == BOOL else 'bitwise'}_{replaced_op().name}", *xs)
)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    bounds = Scalar(low, stored(x.dtype)), Scalar(high, stored(x.dtype))
    return elementwise("clamp", x, min_val=bounds[0], max_val=bounds[1], nan_mode=KEEPS_NAN)


@converts("clip", "hardtanh")
def _clip(x: Any, low: Any, high: Any) -> Tensor | None:
    if not isinstance(x, Tensor) or x.type != result_type() or x.dtype == BOOL:
        return None
    lowest, highest = dtypes.lowest(stored(x.dtype)), dtypes.highest(stored(x.dtype))
    bounds = [
        constant_value(default if bound is None else bound) for bound, default in ((low, lowest), (high, highest))
    ]
    numbers = [bound.item() for bound in bounds if bound is not None and bound.size == 1]
    if len(numbers) < 2 or not numbers[0] <= numbers[1] or numbers[0] > highest or numbers[1] < lowest:
        return None
    with np.errstate(over="ignore"):
        low, high = (
            np.array(each).astype(x.dtype).item() for each in (max(numbers[0], lowest), min(numbers[1], highest))
        )
    return clamp(x, low, high)


converts("relu")(lambda x: _clip(x, 0, None))
# The other ways lean on tanh near 0 or log near 1, where TOSA bounds only the absolute error.
converts("expm1")(lambda x: None if x.dtype in dtypes.HALVES else expm1_by_series(x))


def plain_cast(x: Tensor, dtype: DType) -> Tensor:
    """TOSA's own: it extends the sign, drops high bits, and rounds a float to the nearest even integer."""
    is_same = {x.dtype, dtype} <= INTEGERS and stored(x.dtype).itemsize == stored(dtype).itemsize
    return elementwise("identity" if is_same else "cast", x, dtype=dtype)


def _truncated(x: Tensor) -> Tensor:
    """Rounded towards 0, and 0 for NaN."""
    if x.value.op and x.value.op.name in _WHOLE:
        return where(x == x, x, 0)
    return where(x > 0, floor(x), where(x < 0, ceil(x), 0))


@converts("cast")
def _cast(x: Tensor, *, dtype: DType) -> Tensor | None:
    source, result = stored(x.dtype), stored(dtype)
    if source in FLOATS and result == BOOL:
        return None
    if source in FLOATS and result in UNSIGNED:
        return minimum(maximum(x.astype(INT32), 0), dtypes.highest(result)).astype(dtype)
    if source in FLOATS and result in INTEGERS:
        return plain_cast(_truncated(x), dtype)
    if source in UNSIGNED and result in INTEGERS and result.itemsize > source.itemsize:
        return plain_cast(x, dtype) & dtypes.highest(source)
    if result in FLOATS and (source == BOOL or source in UNSIGNED):
        return plain_cast(x.astype(INT32), dtype)
    return plain_cast(x, dtype)
