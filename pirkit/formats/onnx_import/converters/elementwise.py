"""Arithmetic, comparisons, logic and the elementary functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from pir import Tensor, dtypes, ops
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules import elementwise, trigonometry

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs,
    "Acos": trigonometry.acos,
    "Acosh": trigonometry.acosh,
    "Asin": trigonometry.asin,
    "Asinh": trigonometry.asinh,
    "Atan": trigonometry.atan,
    "Atanh": trigonometry.atanh,
    "BitwiseNot": ops.bitwise_not,
    "Ceil": elementwise.ceil,
    "Cos": ops.cos,
    "Cosh": trigonometry.cosh,
    "Erf": lambda x: ops.erf(x).astype(x.dtype),  # it takes integers too
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": lambda x: elementwise.isnan(x.astype(dtypes.widened(x.dtype))),
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": elementwise.reciprocal,
    "Round": ops.round,
    "Sign": elementwise.sign,
    "Sin": ops.sin,
    "Sinh": trigonometry.sinh,
    "Sqrt": ops.sqrt,
    "Tan": trigonometry.tan,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": lambda x, y: x / y if x.dtype in dtypes.FLOATS else elementwise.trunc_divide(x, y),
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "Sub": ops.subtract,
    "Xor": ops.logical_xor,
}


converts(*_UNARY)(lambda node: _UNARY[node.op_type](node.input(0)))
converts(*_BINARY)(lambda node: _BINARY[node.op_type](*node.of_one_dtype(0, 1)))
converts("Mod")(lambda node: (elementwise.fmod if node["fmod"] else ops.remainder)(*node.of_one_dtype(0, 1)))
converts("Max")(lambda node: functools.reduce(ops.maximum, node.of_one_dtype()))
converts("Min")(lambda node: functools.reduce(ops.minimum, node.of_one_dtype()))
converts("Sum")(lambda node: elementwise.add_n(ops.broadcast_together(*node.of_one_dtype(), name="Sum")))
converts("Clip")(lambda node: elementwise.clip(node.input(0), node["min"], node["max"]))
converts("Clip", since=11)(lambda node: elementwise.clip(node.input(0), node.scalar(1), node.scalar(2)))


@converts("Where")
def _where(node: Node) -> Tensor:
    if (condition := node.input(0)).dtype != dtypes.BOOL:
        raise node.invalid(f"the condition must be bool, but is {condition.type}")
    return ops.where(condition, *node.of_one_dtype(1, 2))


@converts("Mean")
def _mean(node: Node) -> Tensor:
    terms = ops.broadcast_together(*node.of_one_dtype(), name="Mean")
    wide = dtypes.promote(terms[0].dtype, dtypes.FLOAT32)
    return (elementwise.add_n([x.astype(wide) for x in terms]) / len(terms)).astype(terms[0].dtype)


@converts("Pow")
def _power(node: Node) -> Tensor:
    base, exponent = node.input(0), node.input(1)
    if base.dtype in dtypes.FLOATS and exponent.ndim <= base.ndim and node.is_among(1, (2, 3, -2, -3)):
        return base ** node.number(1)  # a product is much cheaper than a power
    if {base.dtype, exponent.dtype} <= dtypes.INTEGERS:
        exponent = exponent.astype(base.dtype)  # a signed and an unsigned integer would meet in float64
    return (base**exponent).astype(base.dtype)


@converts("BitShift")
def _bit_shift(node: Node) -> Tensor:
    shift = node.choice("direction", {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})
    return shift(*node.of_one_dtype(0, 1))


@converts("IsInf")
def _is_infinite(node: Node) -> Any:
    x, positive, negative = node.input(0), node["detect_positive"], node["detect_negative"]
    x = x.astype(dtypes.widened(x.dtype))
    if positive and negative:
        return elementwise.isinf(x)
    if positive or negative:
        return x == (math.inf if positive else -math.inf)
    return ops.zeros_like(x, dtypes.BOOL)
