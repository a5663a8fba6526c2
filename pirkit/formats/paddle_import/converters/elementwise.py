"""Arithmetic, comparisons and logic."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, dtypes, ops
from pir.ops.operands import may_equal
from pir.ops.stretching import stretched_together
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts
from prim_rules.elementwise import round_to_decimals

_SAME_NAME = (
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not",
    "bitwise_or", "bitwise_xor", "ceil", "cos", "cosh", "equal", "erf", "floor", "floor_divide", "fmax", "fmin",
    "greater_equal", "heaviside", "isfinite", "isinf", "isnan", "lerp", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "multiply", "not_equal", "reciprocal", "remainder", "rsqrt",
    "sign", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "trunc_divide", "where",
)  # fmt: skip

_RENAMED = {
    "bitwise_left_shift": "left_shift",
    "elementwise_pow": "power",
    "greater_than": "greater",
    "less_than": "less",
    "share_data": "stop_gradient",
}

converts("broadcast_tensors")(lambda node: ops.broadcast_together(*stretched_together(node.sequence(0))))
converts("add_n")(lambda node: rules.add_n(node.sequence(0)))
converts("cast")(lambda node: ops.cast(node.input(0), node.dtype()))
converts("logit")(lambda node: rules.logit(node.input(0), node["eps"] or None))
converts("pow")(lambda node: rules.pow(node.input(0), _like(node.input(0), node["y"])))
converts("increment")(lambda node: node.input(0) + _like(node.input(0), node["value"]))


@converts(*_SAME_NAME, *_RENAMED)
def _elementwise(node: Node) -> Any:
    return getattr(rules, _RENAMED.get(node.op_type, node.op_type))(*stretched_together(node.inputs))


@converts("exp", "expm1", "log", "log1p", "log2", "log10")
def _exponential(node: Node) -> Any:
    """Paddle computes these of any integers in float32."""
    x = node.input(0)
    return getattr(rules, node.op_type)(x if x.dtype in dtypes.FLOATS else x.astype(dtypes.FLOAT32))


@converts("copysign")
def _copysign(node: Node) -> Tensor:
    x, y = stretched_together(node.inputs)
    return rules.copysign(x, y) if x.dtype in dtypes.FLOATS else ops.where(y < 0, -abs(x), abs(x))


def _like(x: Tensor, scalar: Any) -> Any:
    """Paddle converts a setting to the dtype of the tensor."""
    if isinstance(scalar, Tensor):
        return scalar.astype(x.dtype)
    if x.dtype in dtypes.FLOATS:
        return scalar
    return int(min(max(scalar, dtypes.lowest(dtypes.INT64)), dtypes.highest(dtypes.INT64)))


@converts("divide")
def _divide(node: Node) -> Tensor:
    x, y = stretched_together(node.inputs)
    return rules.trunc_divide(x, y) if {x.dtype, y.dtype} <= dtypes.INTEGERS else x / y


@converts("scale")
def _scale(node: Node) -> Tensor:
    x = node.input(0)
    factor, bias = _like(x, node.scalar(1)), _like(x, node["bias"])
    if not isinstance(factor, Tensor) and factor == 1:  # Paddle's spelling of x + number
        return x + bias if bias else x
    return rules.scale(x, factor, bias, node["bias_after_scale"])


@converts("clip")
def _clip(node: Node) -> Tensor:
    x = node.input(0)
    return rules.clip(x, _like(x, node.scalar(1)), _like(x, node.scalar(2)))


@converts("round")
def _round(node: Node) -> Tensor:
    """Paddle leaves integers as they are, even for negative `decimals`."""
    x, decimals = node.input(0), node.get("decimals", 0)
    if x.dtype not in dtypes.FLOATS:
        return x
    return round_to_decimals(x, decimals) if decimals else ops.round(x)


@converts("bitwise_right_shift")
def _right_shift(node: Node) -> Tensor:
    x, y = stretched_together(node.inputs)
    if node["is_arithmetic"]:
        return ops.right_shift(x, y)
    unsigned = f"uint{8 * x.dtype.itemsize}"
    return ops.right_shift(x.astype(unsigned), y.astype(unsigned)).astype(x.dtype)


@converts("isclose", "allclose")
def _close(node: Node) -> Tensor:
    rule = rules.isclose if node.op_type == "isclose" else rules.allclose
    return rule(node.input(0), node.input(1), node.number(2), node.number(3), node["equal_nan"])


@converts("equal_all")
def _equal_all(node: Node) -> Tensor:
    x, y = node.inputs
    if x.ndim != y.ndim or not all(map(may_equal, x.shape, y.shape)):
        return ops.constant(False)
    if x.shape == y.shape:
        return rules.all(x == y)
    shared = list(map(dims.dim_min, x.shape, y.shape))
    alike = [ops.as_tensor(a) == b for a, b in zip(x.shape, y.shape, strict=True)]
    left, right = (ops.slice_axes(each, [0] * x.ndim, shared) for each in (x, y))
    return rules.all(rules.stack([*alike, rules.all(left == right)]))
