"""Activations without a selection, and softmax along another axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.composite import COMPOSITE_TABLE
from pir.dtypes import FLOATS, INTEGERS
from pir.ops import abs, constant, exp, expm1, log, log1p, maximum, minimum, moveaxis, tanh
from pir.ops.movement import reshaped
from pir.tensor import emit
from pir.types import as_axis
from prim_rules.rewrites.axes import with_rank
from prim_rules.rewrites.registry import (
    adapter,
    result_type,
    rewrite,
    stored,
)


def is_plain_softplus(x: Tensor, beta: float, threshold: float) -> bool:
    """Beyond such a threshold, softplus(x) rounds to x anyway."""
    return beta == 1 and threshold >= (37 if x.dtype == dtypes.FLOAT64 else 17)


@rewrite("gelu", label="x * sigmoid, for the tanh form", last_resort=True)
def gelu_by_logistic(x: Tensor, approximate: bool) -> Tensor | None:
    """1 + tanh cancels for a negative x, and leaves the error of a backend's tanh."""
    if not approximate or x.dtype not in FLOATS - dtypes.HALVES:
        return None
    return x * emit("logistic", math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def slopes_of(x: Tensor, weight: Tensor, data_format: str) -> Tensor:
    if weight.size == 1:
        return reshaped(weight, [1] * min(x.ndim, 1))
    is_per_channel = weight.ndim == 1 and data_format.startswith("NC")
    return reshaped(weight, [weight.size, *[1] * (x.ndim - 2)]) if is_per_channel else weight


def clip_bounds(x: Tensor, low: Any, high: Any) -> list[Tensor] | None:
    """Both bounds as tensors, if they are of x's dtype. A missing one is infinite."""
    if not isinstance(x, Tensor) or result_type() != x.type or x.dtype == dtypes.BOOL:
        return None
    lowest, highest = dtypes.lowest(stored(x.dtype)), dtypes.highest(stored(x.dtype))
    bounds = []
    for bound, default in ((low, lowest), (high, highest)):
        if isinstance(bound, int | float) and x.dtype in INTEGERS:
            bound = min(max(bound, lowest), highest)
        if isinstance(bound, Tensor) and bound.dtype != x.dtype:
            return None
        bounds.append(bound if isinstance(bound, Tensor) else constant(default if bound is None else bound, x.dtype))
    return bounds


def _between(x: Tensor, low: Any = 0, high: Any = 6) -> Tensor | None:
    if (bounds := clip_bounds(x, low, high)) is None:
        return None
    x = x if low is None else maximum(x, bounds[0])
    return x if high is None else minimum(x, bounds[1])


rewrite("clip", "hardtanh", "relu6", label="max and min")(_between)
rewrite("relu", label="max(x, 0)")(lambda x: _between(x, 0, None))


def _without_where(
    name: str, formula: Callable[..., Tensor | None], label: str = "max and min", **details: Any
) -> None:
    def of_wide_floats(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return formula(x, *args, **kwargs) if x.dtype in FLOATS - dtypes.HALVES and result_type() == x.type else None

    rewrite(name, label=label, **details)(of_wide_floats)


def _softplus(x: Tensor, beta: float = 1) -> Tensor:
    if beta == 1:
        return maximum(x, 0) + log1p(exp(-abs(x)))
    return (maximum(x, 0) if beta > 0 else minimum(x, 0)) + log1p(exp(-abs(x * beta))) / beta  # x * beta may overflow


def _prelu(x: Tensor, weight: Tensor, data_format: str) -> Tensor:
    return maximum(x, 0) + minimum(x, 0) * slopes_of(x, weight, data_format).astype(x.dtype)


def _holds_finite_numbers(x: Tensor) -> bool:
    """Whether x is a constant or a weight, or a view of one, without inf or NaN."""
    value = x.value
    while value.op and value.op.name in ("reshape", "broadcast", "stretch"):
        value = value.op.operands[0]
    if value.op:
        return value.op.name == "constant" and bool(np.isfinite(value.op.attributes["value"]).all())
    if value.block is None or (prog := value.block.program) is None:
        return False
    return any(w is value and np.isfinite(prog.state[name]).all() for name, w in prog.parameters.items())


def _log_softmax(x: Tensor, axis: int, dtype: Any) -> Tensor | None:
    if result_type() != x.type or x.dtype in dtypes.HALVES:
        return None
    shifted = x - x.max(axis, keepdim=True)
    return shifted - log(exp(shifted).sum(axis, keepdim=True))


_without_where("leaky_relu", lambda x, slope: maximum(x, x * slope) if 0 < slope <= 1 else None, "max(x, slope * x)")
_without_where("leaky_relu", lambda x, slope: maximum(x, 0) + minimum(x, 0) * slope if math.isfinite(slope) else None)
_without_where(
    "prelu",
    lambda x, weight, layout: _prelu(x, weight, layout) if _holds_finite_numbers(weight) else None,
    "max and min, for finite weights",
)
_without_where("prelu", _prelu, bound="exact unless a slope is inf or NaN")
_without_where("elu", lambda x, alpha: maximum(x, 0) + alpha * expm1(minimum(x, 0)))
_without_where("celu", lambda x, alpha: maximum(x, 0) + alpha * expm1(minimum(x, 0) / alpha))
_without_where("selu", lambda x, scale, alpha: scale * (maximum(x, 0) + alpha * expm1(minimum(x, 0))))
_without_where("softplus", lambda x, beta, limit: _softplus(x, beta) if is_plain_softplus(x, 1, limit) else None)
_without_where("log_sigmoid", lambda x: -_softplus(-x))
_without_where("mish", lambda x: x * tanh(_softplus(x)))
# A last resort, since it rounds the log of a probability near 1 to 0.
rewrite("log_softmax", label="x - log(sum(exp(x))), shifted", last_resort=True)(_log_softmax)


def _along_another_axis(name: str, rank: int, place: int, x: Tensor, axis: Any, *others: Any) -> Tensor | None:
    """At `rank`, with the axis moved to `place`, which is 1 or -1."""
    if (
        not x.ndim
        or not isinstance(axis, int)
        or (rank or x.ndim, as_axis(place, max(x.ndim, 2))) == (x.ndim, axis % x.ndim)
    ):
        return None
    moved = moveaxis(x, axis, -1)
    if not rank:
        return moveaxis(COMPOSITE_TABLE[name](moved, -1, *others), -1, axis)
    rows = reshaped(moved, [dims.product(moved.shape[:-1]), moved.shape[-1]])
    rows = with_rank(rows, rank) if place == -1 else reshaped(rows, [*rows.shape, *[1] * (rank - 2)])
    return moveaxis(reshaped(COMPOSITE_TABLE[name](rows, place, *others), moved.shape), -1, axis)


for _name in ("softmax", "log_softmax", "hardmax"):
    for _rank, _place in ((0, -1), (2, -1), (3, -1), (4, -1), (4, 1)):
        _label = f"axis {_place}" + (f" at rank {_rank}" if _rank else "")
        adapter(_name, label=_label, needs=[_name])(functools.partial(_along_another_axis, _name, _rank, _place))
