"""Elementwise composites and softmax, as the ONNX ops that they stay whole as."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor
from pir.dtypes import FLOATS, INTEGERS
from pir.ops import moveaxis
from pir.types import as_axis
from pirkit.formats.onnx_export.nodes import node, target, whole
from prim_rules.rewrites.activations import clip_bounds, is_plain_softplus, slopes_of
from prim_rules.rewrites.registry import result_type, splat_value

_PLAIN = {
    "relu": "Relu", "sigmoid": "Sigmoid", "hardswish": "HardSwish", "mish": "Mish", "softsign": "Softsign",
    "silu": "Swish", "ceil": "Ceil", "sign": "Sign", "reciprocal": "Reciprocal", "isnan": "IsNaN", "isinf": "IsInf",
    "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan", "sinh": "Sinh", "cosh": "Cosh", "asinh": "Asinh",
    "acosh": "Acosh", "atanh": "Atanh", "leaky_relu": "LeakyRelu", "elu": "Elu", "celu": "Celu", "selu": "Selu",
    "hardsigmoid": "HardSigmoid", "swish": "Swish",
}  # fmt: skip


def _with_attributes(op_type: str, x: Tensor, *values: Any) -> Tensor | None:
    """The rule's arguments after x are the op's attributes, in order."""
    fits = x.dtype in FLOATS or (op_type in ("Relu", "Sign") and x.dtype in INTEGERS)
    if op_type == "Swish" and not target().names(op_type):
        return None  # onnxruntime has it in opset 24 alone
    attributes = ("gamma", "alpha") if op_type == "Selu" else ("alpha", "beta")
    return node(op_type, x, **dict(zip(attributes, values, strict=False))) if fits else None


for _name, _op_type in _PLAIN.items():
    whole(_op_type, _name, shared=True)(_with_attributes)

whole("Gelu", "gelu")(lambda x, approximate: node("Gelu", x, approximate="tanh" if approximate else None))
whole("ThresholdedRelu", "thresholded_relu")(
    lambda x, threshold, value: node("ThresholdedRelu", x, alpha=threshold) if value == 0 else None
)
whole("Shrink", "hardshrink")(lambda x, threshold: node("Shrink", x, lambd=threshold) if threshold >= 0 else None)
whole("Shrink", "softshrink")(lambda x, threshold: node("Shrink", x, lambd=threshold, bias=threshold))
whole("Softplus", "softplus")(lambda x, *limits: node("Softplus", x) if is_plain_softplus(x, *limits) else None)


@whole("PRelu", "prelu")
def _prelu(x: Tensor, weight: Tensor, data_format: str) -> Tensor | None:
    return node("PRelu", x, slopes_of(x, weight, data_format)) if x.dtype in FLOATS else None


@whole("Clip", "clip", "hardtanh", "relu6")
def _clip(x: Tensor, low: Any = 0, high: Any = 6) -> Tensor | None:
    bounds = clip_bounds(x, low, high)
    if bounds is None or any(bound.ndim or math.isnan(splat_value(bound) or 0) for bound in bounds):
        return None
    return node("Clip", x, min=bounds[0], max=bounds[1])


@whole("Softmax", "softmax", shared=True)
@whole("LogSoftmax", "log_softmax", shared=True)
@whole("Hardmax", "hardmax", shared=True)
def _along_axis(op_type: str, x: Tensor, axis: Any, dtype: Any = None) -> Tensor | None:
    if not x.ndim or not isinstance(axis, int) or result_type().dtype not in FLOATS:
        return None
    # Before opset 13 the op runs over all the axes from `axis` on.
    place = as_axis(axis, x.ndim) if target().opset >= 13 else x.ndim - 1
    moved = moveaxis(x.astype(result_type().dtype), axis, place)
    return moveaxis(node(op_type, moved, axis=place, gives=moved.type), place, axis)


@whole("Sum", "add_n")
def _sum(inputs: Any) -> Tensor | None:
    terms = inputs if isinstance(inputs, tuple | list) else [inputs]
    fits = result_type().dtype in FLOATS and all(x.type == result_type() for x in terms)
    return node("Sum", *terms) if fits else None
