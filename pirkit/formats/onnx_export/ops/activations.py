"""Elementwise composites and softmax, as the ONNX ops that they stay whole as."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor
from pir.dtypes import FLOATS, INTEGERS
from pir.types import as_axis
from pirkit.formats.onnx_export.nodes import node, target, whole
from prim_rules.rewrites.activations import clip_bounds, is_plain_softplus, slopes_of
from prim_rules.rewrites.registry import result_type, splat_value

_PLAIN = {
    "relu": "Relu", "sigmoid": "Sigmoid", "hardswish": "HardSwish", "mish": "Mish", "softsign": "Softsign",
    "silu": "Swish", "ceil": "Ceil", "sign": "Sign", "reciprocal": "Reciprocal", "isnan": "IsNaN", "isinf": "IsInf",
    "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan", "sinh": "Sinh", "cosh": "Cosh", "asinh": "Asinh",
    "acosh": "Acosh", "atanh": "Atanh",
}  # fmt: skip


def _with_attributes(name: str, op_type: str, *attributes: str) -> None:
    """The rule's arguments after x are the op's attributes, in order."""

    @whole(op_type, name)
    def form(x: Tensor, *values: Any) -> Tensor | None:
        fits = x.dtype in FLOATS or (op_type in ("Relu", "Sign") and x.dtype in INTEGERS)
        if op_type == "Swish" and not target().names(op_type):
            return None  # onnxruntime has it in opset 24 alone
        return node(op_type, x, **dict(zip(attributes, values, strict=False))) if fits else None


for _name, _op_type in _PLAIN.items():
    _with_attributes(_name, _op_type)
_with_attributes("leaky_relu", "LeakyRelu", "alpha")
_with_attributes("elu", "Elu", "alpha")
_with_attributes("celu", "Celu", "alpha")
_with_attributes("selu", "Selu", "gamma", "alpha")
_with_attributes("hardsigmoid", "HardSigmoid", "alpha", "beta")
_with_attributes("swish", "Swish", "alpha")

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


def _is_nan(x: Tensor) -> bool:
    return splat_value(x) is not None and math.isnan(splat_value(x))


def _clip(x: Tensor, low: Any = 0, high: Any = 6) -> Tensor | None:
    bounds = clip_bounds(x, low, high)
    if bounds is None or any(bound.ndim or _is_nan(bound) for bound in bounds):
        return None
    return node("Clip", x, min=bounds[0], max=bounds[1])


whole("Clip", "clip", "hardtanh", "relu6")(_clip)


def _along_axis(name: str, op_type: str) -> None:
    @whole(op_type, name)
    def form(x: Tensor, axis: Any, dtype: Any = None) -> Tensor | None:
        if not x.ndim or not isinstance(axis, int) or result_type().dtype not in FLOATS:
            return None
        axis = as_axis(axis, x.ndim)
        if target().opset < 13 and axis != x.ndim - 1:
            return None  # there the op runs over all the axes from `axis` on
        return node(op_type, x.astype(result_type().dtype), axis=axis)


_along_axis("softmax", "Softmax")
_along_axis("log_softmax", "LogSoftmax")
_along_axis("hardmax", "Hardmax")


@whole("Sum", "add_n")
def _sum(inputs: Any) -> Tensor | None:
    terms = inputs if isinstance(inputs, tuple | list) else [inputs]
    return (
        node("Sum", *terms) if all(x.type == result_type() for x in terms) and result_type().dtype in FLOATS else None
    )
