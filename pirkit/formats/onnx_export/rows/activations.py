"""Elementwise composites: the ONNX ops that they stay whole as, and forms that need no Where."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir import Tensor, dtypes
from pir.dtypes import FLOATS, INTEGERS
from pir.ops import abs, broadcast_together, constant, exp, expm1, log, log1p, maximum, minimum, tanh, where
from pir.ops.movement import reshaped
from pir.types import as_axis
from pirkit.formats.onnx_export.forms import known, node, rewrite, target, wanted, whole
from pirkit.formats.onnx_export.rows.arithmetic import safe_divisor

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


def _is_plain_softplus(x: Tensor, beta: float, threshold: float) -> bool:
    """Beyond such a threshold, softplus(x) rounds to x anyway."""
    return beta == 1 and threshold >= (37 if x.dtype == dtypes.FLOAT64 else 17)


whole("Softplus", "softplus")(lambda x, *limits: node("Softplus", x) if _is_plain_softplus(x, *limits) else None)


@whole("PRelu", "prelu")
def _prelu(x: Tensor, weight: Tensor, data_format: str) -> Tensor | None:
    return node("PRelu", x, _slopes(x, weight, data_format)) if x.dtype in FLOATS else None


def _slopes(x: Tensor, weight: Tensor, data_format: str) -> Tensor:
    if weight.size == 1:
        return reshaped(weight, [1] * min(x.ndim, 1))
    is_per_channel = weight.ndim == 1 and data_format.startswith("NC")
    return reshaped(weight, [weight.size, *[1] * (x.ndim - 2)]) if is_per_channel else weight


def _bounds(x: Tensor, low: Any, high: Any) -> list[Tensor] | None:
    """Both bounds as tensors, if they are of x's dtype. A missing one is infinite: Clip's default would not be."""
    if not isinstance(x, Tensor) or wanted() != x.type or x.dtype == dtypes.BOOL:
        return None
    stored = target().stored(x.dtype)
    lowest, highest = dtypes.lowest(stored), dtypes.highest(stored)
    bounds = []
    for bound, default in ((low, lowest), (high, highest)):
        if isinstance(bound, int | float) and x.dtype in INTEGERS:
            bound = min(max(bound, lowest), highest)
        if isinstance(bound, Tensor) and bound.dtype != x.dtype:
            return None
        bounds.append(bound if isinstance(bound, Tensor) else constant(default if bound is None else bound, x.dtype))
    return bounds


def _is_nan(x: Tensor) -> bool:
    return known(x) is not None and math.isnan(known(x))


def _clip(x: Tensor, low: Any = 0, high: Any = 6) -> Tensor | None:
    bounds = _bounds(x, low, high)
    if bounds is None or any(bound.ndim or _is_nan(bound) for bound in bounds):
        return None
    return node("Clip", x, min=bounds[0], max=bounds[1])


def _between(x: Tensor, low: Any = 0, high: Any = 6) -> Tensor | None:
    if (bounds := _bounds(x, low, high)) is None:
        return None
    x = x if low is None else maximum(x, bounds[0])
    return x if high is None else minimum(x, bounds[1])


whole("Clip", "clip", "hardtanh", "relu6")(_clip)
rewrite("clip", "hardtanh", "relu6")(_between)
rewrite("relu")(lambda x: _between(x, 0, None))


def _without_where(name: str, formula: Callable[..., Tensor | None]) -> None:
    def form(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if target().has("Where") or x.dtype not in FLOATS else formula(x, *args, **kwargs)

    rewrite(name)(form)


def _softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _log_softmax(x: Tensor, axis: int, dtype: Any) -> Tensor | None:
    if wanted() != x.type or x.dtype in dtypes.HALVES:
        return None
    shifted = x - x.max(axis, keepdim=True)
    return shifted - log(exp(shifted).sum(axis, keepdim=True))


_without_where("leaky_relu", lambda x, slope: maximum(x, x * slope) if 0 < slope <= 1 else None)
_without_where("leaky_relu", lambda x, slope: maximum(x, 0) + minimum(x, 0) * slope)
_without_where("prelu", lambda x, *slopes: maximum(x, 0) + minimum(x, 0) * _slopes(x, *slopes).astype(x.dtype))
_without_where("elu", lambda x, alpha: maximum(x, 0) + alpha * expm1(minimum(x, 0)))
_without_where("celu", lambda x, alpha: maximum(x, 0) + alpha * expm1(minimum(x, 0) / alpha))
_without_where("selu", lambda x, scale, alpha: scale * (maximum(x, 0) + alpha * expm1(minimum(x, 0))))
_without_where(
    "softplus", lambda x, beta, limit: _softplus(x * beta) / beta if _is_plain_softplus(x, 1, limit) else None
)
_without_where("log_sigmoid", lambda x: -_softplus(-x))
_without_where("mish", lambda x: x * tanh(_softplus(x)))
rewrite("log_softmax")(_log_softmax)


def _along_axis(name: str, op_type: str) -> None:
    @whole(op_type, name)
    def form(x: Tensor, axis: Any, dtype: Any = None) -> Tensor | None:
        if not x.ndim or not isinstance(axis, int) or wanted().dtype not in FLOATS:
            return None
        axis = as_axis(axis, x.ndim)
        if target().opset < 13 and axis != x.ndim - 1:
            return None  # there the op runs over all the axes from `axis` on
        return node(op_type, x.astype(wanted().dtype), axis=axis)


_along_axis("softmax", "Softmax")
_along_axis("log_softmax", "LogSoftmax")
_along_axis("hardmax", "Hardmax")


def _like_the_result(*operands: Any) -> bool:
    return all(isinstance(x, Tensor) and x.dtype == wanted().dtype for x in operands)


@rewrite("trunc_divide")
def _integer_div(x: Any, y: Any) -> Tensor | None:
    if not _like_the_result(x, y) or x.dtype not in INTEGERS:
        return None
    x, y = broadcast_together(x, y)
    if known(y) not in (None, 0, -1) or not target().has("Where"):
        return node("Div", x, y)
    return where(safe_divisor(y) == y, node("Div", x, safe_divisor(y)), x * y)


@rewrite("fmod")
def _fmod(x: Any, y: Any) -> Tensor | None:
    return node("Mod", *broadcast_together(x, y), fmod=1) if _like_the_result(x, y) and x.dtype in FLOATS else None


@whole("Sum", "add_n")
def _sum(inputs: Any) -> Tensor | None:
    terms = inputs if isinstance(inputs, tuple | list) else [inputs]
    return node("Sum", *terms) if all(x.type == wanted() for x in terms) and wanted().dtype in FLOATS else None
