"""Reductions, running results, norms and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir import Tensor, dtypes, ops
from pir.ops.stretching import stretched_together
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts, direct
from prim_rules.reductions import mean_all

_REDUCTIONS: dict[str, Any] = {
    "all": rules.all,
    "any": rules.any,
    "max": ops.max,
    "min": ops.min,
    "amax": ops.max,
    "amin": ops.min,
    "logsumexp": rules.logsumexp,
}

direct("mean_all", mean_all)
direct("p_norm", rules.p_norm, "porder", "axis", "epsilon", "keepdim", "asvector")
converts("frobenius_norm")(lambda node: rules.norm(node.input(0), "fro", _axes(node), node["keep_dim"]))
converts("cummax", "cummin")(
    lambda node: tuple(getattr(rules, node.op_type)(node.input(0), node["axis"], node.dtype()))
)


def _axes(node: Node) -> list[int] | None:
    """No axes stand for all."""
    return None if node.get("reduce_all") else node.sizes("axis", 1) or None


@converts(*_REDUCTIONS)
def _reduction(node: Node) -> Tensor:
    return _REDUCTIONS[node.op_type](node.input(0), _axes(node), keepdim=node["keepdim"])


@converts("dist")
def _dist(node: Node) -> Tensor:
    x, y = stretched_together(node.inputs)
    return rules.dist(x, y, node["p"])


@converts("mean")
def _mean(node: Node) -> Tensor:
    """That of integers is rounded toward zero."""
    x = node.input(0)
    return rules.mean(x, _axes(node), keepdim=node["keepdim"]).astype(x.dtype)


@converts("sum")
def _sum(node: Node) -> Tensor:
    return ops.sum(node.input(0), _axes(node), node.dtype(), node["keepdim"])


@converts("prod")
def _prod(node: Node) -> Tensor:
    x = node.input(0)
    return ops.prod(x, _axes(node), node.get("keepdim", node.get("keep_dim")), x.dtype)


@converts("argmax", "argmin")
def _position(node: Node) -> Tensor:
    axis = None if node["flatten"] else node.ints(1)[0]
    return getattr(rules, node.op_type)(node.input(0), axis, node["keepdims"], node.dtype() or dtypes.INT64)


def _running(node: Node, rule: Callable[..., Tensor], axis: int) -> Tensor:
    if node.get("exclusive") or node.get("reverse"):
        raise node.unsupported("`exclusive` or `reverse`")
    return rule(node.input(0), None if node.get("flatten") else axis, node.input(0).dtype)


converts("cumsum")(lambda node: _running(node, ops.cumsum, node.ints(1)[0]))
converts("cumprod")(lambda node: _running(node, rules.cumprod, node["dim"]))
converts("logcumsumexp")(lambda node: _running(node, rules.logcumsumexp, node["axis"]))


@converts("topk")
def _topk(node: Node) -> tuple[Tensor, ...]:
    return tuple(rules.topk(node.input(0), node.dim(1), node["axis"], node["largest"]))


@converts("argsort")
def _argsort(node: Node) -> tuple[Tensor, Tensor]:
    order = ops.argsort(node.input(0), node["axis"], node["descending"])
    return ops.take_along_axis(node.input(0), order, node["axis"]), order


@converts("kthvalue")
def _kth_value(node: Node) -> tuple[Tensor, ...]:
    smallest = rules.topk(node.input(0), node["k"], node["axis"], largest=False)
    return tuple(ops.take(each, [-1] if node["keepdim"] else -1, node["axis"]) for each in smallest)


@converts("median")
def _median(node: Node) -> Tensor:
    if node["mode"] != "avg" or len(node["axis"]) > 1:
        raise node.unsupported(f"the mode {node['mode']!r} over the axes {node['axis']}")
    return rules.median(node.input(0), node["axis"][0] if node["axis"] else None, node["keepdim"])


@converts("unique")
def _unique(node: Node) -> tuple[Tensor, ...]:
    (axis,) = node["axis"] or [None]
    values, first, inverse, counts = rules.unique(node.input(0), True, True, True, axis, dtype=node.dtype())
    return values, first, inverse.reshape([inverse.size]), counts
