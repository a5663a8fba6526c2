"""Evaluating ops on small arrays whose elements are numbers, symbolic dims or unknown.

A truth value is the dim 0 or 1, so comparisons and selections stay polynomials. A float is followed only
while it is a size divided by a power of two, which floating point holds exactly unless it is huge.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir import Operation, PirError, Value, dims, dtypes
from pir.attributes import map_dims
from pir.dims import Dim, SymDim, dim_max, dim_min
from pir.dtypes import Array
from pir.interpreter import evaluate_primitive
from pir.primitive import requirements
from pir.rewrite import evaluated

MAX_NUMBERS = 4096
MAX_DIMS = 64
_MAX_DIM_TEXT = 400  # repeated squaring would otherwise grow a polynomial without end


@dataclass(frozen=True)
class Unknown:
    """The element at a flat `position` of `value`, which only a run can tell."""

    value: Value
    position: int


def is_small(value: Value, limit: int = MAX_NUMBERS) -> bool:
    return all(type(size) is int for size in value.shape) and value.type.size <= limit


def as_objects(array: Array | None, value: Value) -> Array:
    """`array`, the content of `value`, as Python objects; None becomes an `Unknown` for each element."""
    if array is None:
        unknowns = (Unknown(value, position) for position in range(int(value.type.size)))
        return np.fromiter(unknowns, object).reshape(value.shape)
    return (array.astype(dtypes.INT64) if array.dtype == dtypes.BOOL else array).astype(object)


def _less(a: Dim, b: Dim) -> Dim:
    return dim_min(dim_max(b - a, 0), 1)


def _differ(a: Dim, b: Dim) -> Dim:
    return _less(a, b) + _less(b, a)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "abs": lambda a: dim_max(a, -a),
    "maximum": dim_max,
    "minimum": dim_min,
    "lt": _less,
    "le": lambda a, b: 1 - _less(b, a),
    "ne": _differ,
    "eq": lambda a, b: 1 - _differ(a, b),
}
_ON_TRUTHS: dict[str, Callable[..., Any]] = {
    **{name: _ON_INTEGERS[name] for name in ("maximum", "minimum", "lt", "le", "ne", "eq")},
    "not": lambda a: 1 - a,
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
}
_REDUCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "reduce_sum": operator.add,
    "reduce_prod": operator.mul,
    "reduce_max": dim_max,
    "reduce_min": dim_min,
}
# These only move elements; the number says how many leading operands hold them (None: all).
_MOVEMENTS = {"gather": 1, "scatter": 2} | dict.fromkeys(
    ("identity", "stop_gradient", "reshape", "transpose", "broadcast", "slice", "update_slice", "pad", "concat")
)
_WIDE = frozenset(map(np.dtype, ("int32", "int64", "bool")))


def evaluate(op: Operation, arrays: Sequence[Array | None]) -> list[Array | None]:
    """What is known of the results of `op`. An op that would fail gives nothing, and fails if it is ever run."""
    nothing: list[Array | None] = [None] * len(op.results)
    if op.name == "dim_value":
        return [_simplified(np.array(op.attributes["dim"], object), op.result)]
    moves = op.name in _MOVEMENTS or op.body
    if (arrays and all(array is None for array in arrays) and not moves) or op.defines:
        return nothing
    try:
        if op.body:
            return _evaluate_body(op, arrays) or nothing
        if op.name == "custom_vjp":
            return list(arrays[: len(op.results)])
        if op.regions or _mentions_sizes(op) or not all(map(is_small, op.results)) or requirements(op):
            return nothing
        numbers = [array for array in arrays if array is not None and array.dtype != object]
        if len(numbers) == len(arrays):
            folded = evaluated(op, numbers, MAX_NUMBERS)
            return nothing if folded is None else [np.broadcast_to(folded, [int(size) for size in op.result.shape])]
        with np.errstate(all="ignore"):
            if len(op.results) != 1 or not all(is_small(value, MAX_DIMS) for value in (*op.operands, *op.results)):
                return nothing
            return [_simplified(_evaluate_on_dims(op, arrays), op.result)]
    except (PirError, ZeroDivisionError):
        return nothing


def _mentions_sizes(op: Operation) -> bool:
    found: list[SymDim] = []
    map_dims(found.append, op.attributes)
    return bool(found)


def _evaluate_body(op: Operation, arrays: Sequence[Array | None]) -> list[Array | None] | None:
    assert op.body is not None
    if any(array is None and value.dtype not in _WIDE for array, value in zip(arrays, op.operands, strict=True)):
        return None
    block = op.body.block
    known = dict(zip(block.arguments, arrays, strict=True))
    for inner in block:
        if inner.name == "require":
            return None
        known.update(zip(inner.results, evaluate(inner, [known[value] for value in inner.operands]), strict=True))
    # An unknown element must be named by a value of the program, not by one inside the rule.
    return [
        _simplified(known[inner], outer, lambda item: item.value.block is not block)
        for inner, outer in zip(block.results, op.results, strict=True)
    ]


def _evaluate_on_dims(op: Operation, arrays: Sequence[Array | None]) -> Array | None:
    """An array of objects, in which None marks what is unknown."""
    operands = [as_objects(array, value) for array, value in zip(arrays, op.operands, strict=True)]
    if op.name in _MOVEMENTS and op.attributes.get("combine", "set") == "set":
        count = _MOVEMENTS[op.name] or len(arrays)
        indices = [array for array in arrays[count:] if array is not None and array.dtype != object]
        if len(indices) != len(arrays) - count:
            return None
        return evaluate_primitive(op, [*operands[:count], *indices], {})[0]
    if op.name in _REDUCTIONS and op.result.dtype in _WIDE:
        axes = op.attributes["axes"]
        rows = np.moveaxis(operands[0], axes, range(-len(axes), 0)).reshape(int(op.result.type.size), -1)
        combine = _if_known(_REDUCTIONS[op.name])
        return np.fromiter((functools.reduce(combine, row) for row in rows), object).reshape(op.result.shape)
    function = _scalar_function(op) if all(value.shape == op.result.shape for value in op.operands) else None
    if function is None:
        return None
    results = (function(*items) for items in zip(*(operand.flat for operand in operands), strict=True))
    return np.fromiter(results, object).reshape(op.result.shape)


def _if_known(function: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*items: Any) -> Any:
        if any(item is None or isinstance(item, Unknown) or len(str(item)) > _MAX_DIM_TEXT for item in items):
            return None
        return function(*items)

    return guarded


def _select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, int):
        return a if condition else b
    whole = all(isinstance(item, int | SymDim) for item in (condition, a, b))
    return _if_known(lambda c, a, b: b + c * (a - b))(condition, a, b) if whole else None


def _scalar_function(op: Operation) -> Callable[..., Any] | None:
    source, target = op.operands[0].dtype, op.result.dtype
    if op.name == "select":
        return _select
    if op.name == "cast" and source in _WIDE and target in _WIDE:
        if target == dtypes.INT64:
            return lambda item: item
        return _if_known((lambda a: _differ(a, 0)) if target == dtypes.BOOL else _within_32_bits)
    if source in _WIDE and op.name != "cast":
        function = (_ON_TRUTHS if source == dtypes.BOOL else _ON_INTEGERS).get(op.name)
    elif {source, target} <= _WIDE - {dtypes.BOOL} | {dtypes.FLOAT32, dtypes.FLOAT64}:
        function = functools.partial(_on_ratios, op.name, target)
    else:
        function = None
    return function and _if_known(function)


def _within_32_bits(a: Dim) -> Dim | None:
    return a if all(abs(coefficient) < 2**31 for coefficient in dims.terms(a).values()) else None


def may_outgrow(array: Array | None, dtype: dtypes.DType) -> bool:
    """Whether a formula in `array` wraps round or is rounded at sizes that are possible, as n * n is in 32 bits."""
    if array is None or array.dtype != object or dtype.itemsize != 4:
        return False
    return any(isinstance(item, _Ratio) or (isinstance(item, SymDim) and item.name is None) for item in array.flat)


@dataclass(frozen=True)
class _Ratio:
    """A float that is `top / bottom`, for a small power of two `bottom`."""

    top: Dim
    bottom: int


def _as_ratio(item: Any) -> _Ratio | None:
    if not isinstance(item, float):
        return item if isinstance(item, _Ratio) else _Ratio(item, 1)
    top, bottom = item.as_integer_ratio() if math.isfinite(item) else (0, 0)
    return _Ratio(top, bottom) if 1 <= bottom <= 256 and abs(top) <= 256 else None


def _on_ratios(name: str, target: dtypes.DType, *items: Any) -> Any:
    a, b = _as_ratio(items[0]), _as_ratio(items[-1])
    if a is None or b is None:
        return None
    if name == "cast" and target not in dtypes.FLOATS:
        return a.top // a.bottom if a.bottom == 1 or dims.is_nonnegative(a.top) else None
    if name in ("cast", "neg"):
        return a if name == "cast" else _Ratio(-a.top, a.bottom)
    if name == "floor":
        return _Ratio(a.top // a.bottom, 1)
    if name in ("add", "sub"):
        return _Ratio(_ON_INTEGERS[name](a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)
    if name == "mul":
        return _Ratio(a.top * b.top, a.bottom * b.bottom)
    if name == "div" and isinstance(b.top, int) and b.top > 0 and b.top.bit_count() == 1:
        return _Ratio(a.top * b.bottom, a.bottom * b.top)
    return None


def _simplified(array: Array | None, value: Value, keeps: Callable[[Unknown], bool] = lambda _: True) -> Array | None:
    """The content of `value` in its plainest form."""
    if array is None or array.dtype != object:
        return array
    items = [
        item.top / item.bottom if isinstance(item, _Ratio) and isinstance(item.top, int) else item
        for item in array.flat
    ]
    if value.dtype in dtypes.INTEGERS:  # a number that overflows is left to the run
        low, high = dtypes.lowest(value.dtype), dtypes.highest(value.dtype)
        items = [None if isinstance(item, int) and not low <= item <= high else item for item in items]
    if all(isinstance(item, int | float) for item in items):
        return np.array(items, value.dtype).reshape(array.shape)
    for position, item in enumerate(items):
        if item is None or (isinstance(item, Unknown) and not keeps(item)):
            items[position] = Unknown(value, position)
    return np.fromiter(items, object).reshape(array.shape)
