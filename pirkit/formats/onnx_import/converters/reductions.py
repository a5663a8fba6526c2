"""Reductions, the positions of extremes, and running results."""

from __future__ import annotations

from collections.abc import Callable

from pir import Tensor, dims, dtypes, ops
from pir.types import as_axis
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.cumulative import cumprod, logcumsumexp
from prim_rules.elementwise import trunc_divide
from prim_rules.norms import p_norm
from prim_rules.reductions import argmax, argmin, logsumexp, mean
from prim_rules.shapes import flip

_Axes = tuple[int, ...]
_Reduction = Callable[[Tensor, _Axes, bool], Tensor]


def _sum(x: Tensor, axes: _Axes, keepdim: bool) -> Tensor:
    return ops.sum(x, axes, x.dtype, keepdim)


def _mean(x: Tensor, axes: _Axes, keepdim: bool) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return mean(x, axes, keepdim)
    return trunc_divide(ops.sum(x, axes, keepdim=keepdim), dims.product(x.shape[axis] for axis in axes)).astype(x.dtype)


def _l1(x: Tensor, axes: _Axes, keepdim: bool) -> Tensor:
    return p_norm(x, 1, axes, keepdim=keepdim) if x.dtype in dtypes.FLOATS else _sum(ops.abs(x), axes, keepdim)


def _sum_of_squares(x: Tensor, axes: _Axes, keepdim: bool) -> Tensor:
    wide = x.astype(dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x
    return _sum(wide * wide, axes, keepdim).astype(x.dtype)


def _log_of_sum(x: Tensor, axes: _Axes, keepdim: bool) -> Tensor:
    return ops.log(ops.sum(x, axes, dtypes.promote(x.dtype, dtypes.FLOAT32), keepdim)).astype(x.dtype)


def _also_of_integers(reduction: _Reduction) -> _Reduction:
    return lambda x, axes, keepdim: reduction(x.astype(dtypes.to_float(x.dtype)), axes, keepdim).astype(x.dtype)


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": _l1,
    "ReduceL2": _also_of_integers(lambda x, axes, keepdim: p_norm(x, 2, axes, keepdim=keepdim)),
    "ReduceLogSum": _log_of_sum,
    "ReduceLogSumExp": _also_of_integers(logsumexp),
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": lambda x, axes, keepdim: ops.prod(x, axes, keepdim, x.dtype),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of_squares,
}


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    """The axes are an attribute in older opsets, and an input in newer ones."""
    x, reduction, listed = node.input(0), _REDUCTIONS[node.op_type], node.optional(1)
    named = node["axes"] if listed is None else [] if listed.size == 0 else node.ints(1)
    if not named and node["noop_with_empty_axes"]:
        # Only the reducing is left out: ReduceSumSquare still squares.
        return reduction(ops.expand_dims(x, -1), (x.ndim,), False)
    chosen = {as_axis(axis, max(x.ndim, 1)) for axis in named or ()}  # a scalar may be reduced along 0 or -1
    axes = tuple(axis for axis in range(x.ndim) if axis in chosen or not chosen)
    return reduction(x, axes, bool(node["keepdims"]))


@converts("ArgMax", "ArgMin")
def _position_of_extreme(node: Node) -> Tensor:
    x, axis, keepdim = node.input(0), node["axis"], bool(node["keepdims"])
    first = argmax if node.op_type == "ArgMax" else argmin
    if node["select_last_index"] and x.ndim:
        from_end = first(flip(x, axis), axis, keepdim)
        return x.shape[axis] - 1 - from_end
    return first(x, axis, keepdim)


@converts("CumSum", "CumProd")
def _running(node: Node) -> Tensor:
    x = node.input(0)
    axis = as_axis(node.number(1), x.ndim)
    accumulate, identity = (ops.cumsum, 0) if node.op_type == "CumSum" else (cumprod, 1)
    y = accumulate(flip(x, axis) if node["reverse"] else x, axis, x.dtype)
    if node["exclusive"]:
        shift = [int(each == axis) for each in range(x.ndim)]
        y = ops.pad_constant(y, shift, [-amount for amount in shift], identity)
    return flip(y, axis) if node["reverse"] else y


converts("LogCumSumExp")(lambda node: logcumsumexp(node.input(0), node["axis"]))
