"""Comparisons, Boolean logic and selection, also for a target that holds a bool as the number 0 or 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pir import Operation, Tensor, dtypes, scope
from pir.dtypes import BOOL, FLOATS
from pir.ops import abs, concatenate, constant, expand_dims, gather_axes, maximum, minimum, where
from pir.types import TensorType
from prim_rules.rewrites.registry import approximation, constant_last, rewrite, splat_value, stored

AS_FLAG = "as_flag"
"""An op that takes a number, which is 0 or 1, for a bool. It goes when the bools become numbers."""


def _is_bool(x: Tensor) -> bool:
    return x.dtype == BOOL


def _number(flag: Tensor) -> Tensor:
    return flag.astype(dtypes.FLOAT32 if stored(BOOL) == BOOL else stored(BOOL))


def _flag(number: Tensor) -> Tensor:
    """From a number that is 0 or 1."""
    if stored(BOOL) == BOOL:
        return number.astype(BOOL)
    operands, types = [number.astype(stored(BOOL)).value], [TensorType(BOOL, number.shape)]
    return Tensor(scope.append(AS_FLAG, operands, lambda at: Operation(AS_FLAG, operands, types, location=at)).result)


def _identities(name: str, takes: frozenset[dtypes.DType], formulas: dict[str, Callable[..., Any]]) -> None:
    def register(label: str, formula: Callable[..., Any]) -> None:
        rewrite(name, label=label)(lambda *operands: formula(*operands) if operands[0].dtype in takes else None)

    for label, formula in formulas.items():
        register(label, formula)


_BOOLS = frozenset({BOOL})
_INTEGERS = dtypes.INTEGERS  # no value is NaN, so "not less" means "greater or equal"

_identities("eq", _BOOLS, {"not xor": lambda x, y: ~(x ^ y)})
_identities("eq", dtypes.NUMBERS, {"x <= y and y <= x": lambda x, y: (x <= y) & (y <= x)})
_identities("eq", _INTEGERS, {"neither is less": lambda x, y: ~((x < y) | (y < x))})

_identities("ne", _BOOLS, {"xor": lambda x, y: x ^ y})
_identities("ne", dtypes.NUMBERS, {"not equal": lambda x, y: ~(x == y)})
_identities("ne", dtypes.NUMBERS, {"a cast": lambda x, y: x.astype(BOOL) if splat_value(y) == 0 else None})
_identities("ne", _INTEGERS, {"either is less": lambda x, y: (x < y) | (y < x)})

_identities("lt", _BOOLS, {"not x and y": lambda x, y: ~x & y})
_identities("lt", _INTEGERS, {"not y <= x": lambda x, y: ~(y <= x)})
_identities("lt", FLOATS, {"x <= y and not y <= x": lambda x, y: (x <= y) & ~(y <= x)})

_identities("le", _BOOLS, {"not x or y": lambda x, y: ~x | y})
_identities("le", _INTEGERS, {"not y < x": lambda x, y: ~(y < x), "min(x, y) == x": lambda x, y: minimum(x, y) == x})
_identities("le", FLOATS, {"less or equal": lambda x, y: (x < y) | (x == y)})


@rewrite("le", label="less than the next number, for a constant")
def _less_than_next(x: Tensor, y: Tensor) -> Tensor | None:
    """Against a constant, x <= y is x < the next number after y."""
    bound = splat_value(x) if splat_value(y) is None else splat_value(y)
    if stored(x.dtype) != x.dtype or x.dtype != dtypes.FLOAT32 or bound is None or not np.isfinite(bound):
        return None
    if splat_value(y) is None:
        return constant(np.nextafter(np.float32(bound), np.float32(-np.inf))) < y
    return x < constant(np.nextafter(np.float32(bound), np.float32(np.inf)))


@rewrite("le", label="not greater, nor NaN")
def _not_greater_nor_nan(x: Tensor, y: Tensor) -> Tensor | None:
    def is_number(t: Tensor) -> Tensor:
        return (t < np.inf) | (t > -np.inf)

    return ~(y < x) & is_number(x) & is_number(y) if x.dtype in FLOATS else None


@rewrite("lt", label="a clipped difference")
def _less_by_clipping(x: Tensor, y: Tensor) -> Tensor | None:
    """The difference may wrap, but not to 0."""
    if stored(BOOL) == BOOL or x.dtype not in _INTEGERS:
        return None
    clipped = minimum(maximum(x, y) - x, 1)
    return _flag(abs(maximum(clipped, -1)) if x.dtype in dtypes.SIGNED else clipped)


@approximation("lt", "a clipped difference", "exact unless an operand is NaN, or both are one infinity")
def _less_by_difference(x: Tensor, y: Tensor) -> Tensor | None:
    if stored(BOOL) == BOOL or x.dtype not in FLOATS:
        return None
    large = 2.0**15 if stored(x.dtype) == dtypes.FLOAT16 else 2.0**127 if stored(x.dtype).itemsize < 8 else 2.0**1023
    return _flag(minimum(maximum(y - x, 0) * large * large, 1))


@approximation("eq", "neither is less", "exact unless an operand is NaN")
def _equal_unless_nan(x: Tensor, y: Tensor) -> Tensor | None:
    return ~((x < y) | (y < x)) if stored(BOOL) != BOOL and x.dtype in FLOATS else None


def _with_constant(neutral: bool) -> Callable[[Tensor, Tensor], Tensor | None]:
    def formula(x: Tensor, y: Tensor) -> Tensor | None:
        x, y = constant_last(x, y)
        return None if splat_value(y) is None else x if splat_value(y) == neutral else y

    return formula


_identities("not", _INTEGERS, {"-1 - x": lambda x: constant(~np.zeros((), x.dtype)) - x})
_identities(
    "not",
    _BOOLS,
    {
        "xor True": lambda x: x ^ True,
        "equal to False": lambda x: x == constant(False),
        "1 - x": lambda x: _flag(1 - _number(x)),
        "selection": lambda x: where(x, constant(0, dtypes.FLOAT32), 1).astype(BOOL),
        "x < 0.5": lambda x: x.astype(dtypes.FLOAT32) < 0.5,
    },
)

_identities("and", _BOOLS, {"a constant": _with_constant(True)})
_identities("and", dtypes.BITS, {"De Morgan": lambda x, y: ~(~x | ~y)})
_identities("and", _BOOLS, {"x * y": lambda x, y: _flag(_number(x) * _number(y))})
_identities("and", _BOOLS, {"selection": lambda x, y: _flag(where(x, _number(y), 0))})

_identities("or", _BOOLS, {"a constant": _with_constant(False)})
_identities("or", dtypes.BITS, {"De Morgan": lambda x, y: ~(~x & ~y)})
_identities("or", _INTEGERS, {"x + y - (x & y)": lambda x, y: x + y - (x & y)})
_identities(
    "or",
    _BOOLS,
    {
        "x + y": lambda x, y: (_number(x) + _number(y)).astype(BOOL),
        "max(x, y)": lambda x, y: _flag(maximum(_number(x), _number(y))),
        "selection": lambda x, y: _flag(where(x, 1, _number(y))),
    },
)

_identities("xor", _INTEGERS, {"(x | y) - (x & y)": lambda x, y: (x | y) - (x & y)})
_identities("xor", _BOOLS, {"not equal": lambda x, y: ~(x == y)})
_identities("xor", _BOOLS, {"x - y": lambda x, y: (_number(x) - _number(y)).astype(BOOL)})
_identities("xor", dtypes.BITS, {"or, but not and": lambda x, y: (x | y) & ~(x & y)})


@rewrite("select", label="logic")
def _select_by_logic(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    return (chosen & x) | (~chosen & y) if _is_bool(x) else None


def _blended(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor:
    weight = chosen.astype(x.dtype)
    if splat_value(y) == 0:
        return x if splat_value(x) == 0 else x * weight
    return y * (1 - weight) if splat_value(x) == 0 else x * weight + y * (1 - weight)


@rewrite("select", label="a weighted sum of integers or finite constants")
def _blend_of_finite(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    is_finite = x.dtype in _INTEGERS or all(splat_value(t) is not None and np.isfinite(splat_value(t)) for t in (x, y))
    return _blended(chosen, x, y) if is_finite and not _is_bool(x) else None


@rewrite("select", label="concat and gather")
def _pick_from_pair(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor:
    pairs = concatenate([expand_dims(y, -1), expand_dims(x, -1)], -1)
    return gather_axes(pairs, [chosen.astype(dtypes.INT64)], [x.ndim], batch=x.ndim, wrap=False)


@approximation("select", "Max and Min", "exact unless the value that is not chosen is NaN")
def _clamped(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype not in FLOATS:
        return None
    gate = (chosen.astype(x.dtype) - 0.5) * np.inf
    return maximum(minimum(x, gate), minimum(y, -gate))


@approximation("select", "a weighted sum", "exact unless the value that is not chosen is inf or NaN", last_resort=True)
def _blend(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    is_infinite = any(splat_value(t) is not None and not np.isfinite(splat_value(t)) for t in (x, y))
    return _blended(chosen, x, y) if x.dtype in FLOATS and not is_infinite else None
