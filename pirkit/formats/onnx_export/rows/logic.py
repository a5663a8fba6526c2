"""Comparisons, Boolean logic and selection."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dtypes
from pir.dtypes import BOOL, FLOATS
from pir.ops import concatenate, constant, expand_dims, gather_axes, maximum, minimum, where
from pirkit.formats.onnx_export.forms import approximation, constant_last, known, node, rewrite, row
from pirkit.formats.onnx_export.rows.arithmetic import same_op


def _is_ordered(x: Tensor) -> bool:
    """No value is NaN, so that "not less" means "greater or equal"."""
    return x.dtype not in FLOATS


def _is_bool(x: Tensor) -> bool:
    return x.dtype == BOOL


def _number(flag: Tensor) -> Tensor:
    return flag.astype(dtypes.FLOAT32)


same_op("eq", "Equal")
rewrite("eq")(lambda x, y: ~(x ^ y) if _is_bool(x) else (x <= y) & (y <= x))
rewrite("eq")(lambda x, y: ~((x < y) | (y < x)) if _is_ordered(x) else None)

rewrite("ne")(lambda x, y: x ^ y if _is_bool(x) else ~(x == y))
rewrite("ne")(lambda x, y: (x < y) | (y < x) if _is_ordered(x) else None)
rewrite("ne")(lambda x, y: node("Cast", x, to=BOOL) if known(y) == 0 else None)

row("lt")(lambda x, y: ~x & y if _is_bool(x) else node("Less", x, y))
rewrite("lt")(lambda x, y: node("Greater", y, x))
rewrite("lt")(lambda x, y: ~(y <= x) if _is_ordered(x) else (x <= y) & ~(y <= x))

row("le")(lambda x, y: ~x | y if _is_bool(x) else node("LessOrEqual", x, y))
rewrite("le")(lambda x, y: node("GreaterOrEqual", y, x))
rewrite("le")(lambda x, y: ~(y < x) if _is_ordered(x) else (x < y) | (x == y))


@rewrite("le")
def _less_than_next(x: Tensor, y: Tensor) -> Tensor | None:
    """Against a constant, x <= y is x < the next number after y."""
    bound = known(x) if known(y) is None else known(y)
    if x.dtype != dtypes.FLOAT32 or bound is None or not np.isfinite(bound):
        return None
    if known(y) is None:
        return constant(np.nextafter(np.float32(bound), np.float32(-np.inf))) < y
    return x < constant(np.nextafter(np.float32(bound), np.float32(np.inf)))


@rewrite("le")
def _not_greater_nor_nan(x: Tensor, y: Tensor) -> Tensor | None:
    def is_number(t: Tensor) -> Tensor:
        return (t < np.inf) | (t > -np.inf)

    return None if _is_ordered(x) else ~(y < x) & is_number(x) & is_number(y)


rewrite("le")(lambda x, y: minimum(x, y) == x if _is_ordered(x) else None)

row("not")(lambda x: node("Not" if _is_bool(x) else "BitwiseNot", x))
rewrite("not")(lambda x: node("Xor", x, constant(True)) if _is_bool(x) else constant(~np.zeros((), x.dtype)) - x)
rewrite("not")(lambda x: node("Equal", x, constant(False)) if _is_bool(x) else None)
rewrite("not")(lambda x: where(x, constant(0, dtypes.FLOAT32), 1).astype(BOOL) if _is_bool(x) else None)
rewrite("not")(lambda x: (1 - _number(x)).astype(BOOL) if _is_bool(x) else None)
rewrite("not")(lambda x: _number(x) < 0.5 if _is_bool(x) else None)

row("and")(lambda x, y: _with_constant(x, y, True))
row("and")(lambda x, y: node("And" if _is_bool(x) else "BitwiseAnd", x, y))
rewrite("and")(lambda x, y: ~node("Or" if _is_bool(x) else "BitwiseOr", ~x, ~y))
rewrite("and")(lambda x, y: (_number(x) * _number(y)).astype(BOOL) if _is_bool(x) else None)
rewrite("and")(lambda x, y: where(x, _number(y), 0).astype(BOOL) if _is_bool(x) else None)

row("or")(lambda x, y: _with_constant(x, y, False))
row("or")(lambda x, y: node("Or" if _is_bool(x) else "BitwiseOr", x, y))
rewrite("or")(lambda x, y: ~node("And" if _is_bool(x) else "BitwiseAnd", ~x, ~y))
rewrite("or")(lambda x, y: (_number(x) + _number(y)).astype(BOOL) if _is_bool(x) else x + y - (x & y))
rewrite("or")(lambda x, y: where(x, 1, _number(y)).astype(BOOL) if _is_bool(x) else None)

row("xor")(lambda x, y: node("Xor" if _is_bool(x) else "BitwiseXor", x, y))
rewrite("xor")(lambda x, y: ~node("Equal", x, y) if _is_bool(x) else (x | y) - (x & y))
rewrite("xor")(lambda x, y: (_number(x) - _number(y)).astype(BOOL) if _is_bool(x) else None)
rewrite("xor")(lambda x, y: (x | y) & ~(x & y))


def _with_constant(x: Tensor, y: Tensor, neutral: bool) -> Tensor | None:
    x, y = constant_last(x, y)
    if not _is_bool(x) or known(y) is None:
        return None
    return x if known(y) == neutral else y


same_op("select", "Where")
rewrite("select")(lambda chosen, x, y: (chosen & x) | (~chosen & y) if _is_bool(x) else None)


def _blended(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor:
    weight = chosen.astype(x.dtype)
    if known(y) == 0:
        return x if known(x) == 0 else x * weight
    return y * (1 - weight) if known(x) == 0 else x * weight + y * (1 - weight)


@rewrite("select")
def _blend_of_finite(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    is_finite = x.dtype in dtypes.INTEGERS or all(known(t) is not None and np.isfinite(known(t)) for t in (x, y))
    return _blended(chosen, x, y) if is_finite and not _is_bool(x) else None


@rewrite("select")
def _pick_from_pair(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor:
    pairs = concatenate([expand_dims(y, -1), expand_dims(x, -1)], -1)
    return gather_axes(pairs, [chosen.astype(dtypes.INT64)], [x.ndim], batch=x.ndim, wrap=False)


@approximation("select", "Max and Min", "exact unless the value that is not chosen is NaN")
def _clamped(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype not in FLOATS:
        return None
    gate = (chosen.astype(x.dtype) - 0.5) * np.inf
    return maximum(minimum(x, gate), minimum(y, -gate))


@approximation("select", "a weighted sum", "exact unless the value that is not chosen is inf or NaN")
def _blend(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    is_infinite = any(known(t) is not None and not np.isfinite(known(t)) for t in (x, y))
    return _blended(chosen, x, y) if x.dtype in FLOATS and not is_infinite else None
