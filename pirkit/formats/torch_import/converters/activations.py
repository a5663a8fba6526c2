"""Activations, and the gradients of those whose backward op is given the input."""

from __future__ import annotations

from typing import Any

from pir import Tensor
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, backward_of, converted, converts, fitting, is_one, plain
from prim_rules.activations import safe_softmax
from prim_rules.precision import computed_in

for _name in ("relu", "relu6", "hardshrink", "hardsigmoid", "hardswish", "leaky_relu", "log_sigmoid", "mish", "silu",
              "selu", "celu", "softplus", "softshrink", "glu", "hardtanh"):  # fmt: skip
    converts(_name)(plain(getattr(pk, _name)))


@converts("gelu")
def gelu(call: Call, x: Tensor, approximate: str) -> Tensor:
    return pk.gelu(x, approximate == "tanh")


@converts("elu")
def elu(call: Call, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    (x,) = call.operands(x)
    if is_one(input_scale):
        y = pk.elu(x, alpha)
    else:
        y = pk.where(x > 0, x, alpha * pk.expm1(pk.minimum(x, 0) * input_scale))
    return y if is_one(scale) else y * scale


@converts("threshold")
def threshold(call: Call, x: Tensor, limit: Any, value: Any) -> Tensor:
    value = converted(fitting(value, computed_in(x.dtype)), x.dtype)
    return pk.where(pk.less_equal(*call.operands(x, limit)), value, x)


@converts("softmax.int", "_softmax")
def softmax(call: Call, x: Tensor, axis: int, _: Any) -> Tensor:
    return pk.softmax(pk.cast(x, call.dtype), axis)


@converts("log_softmax.int", "_log_softmax")
def log_softmax(call: Call, x: Tensor, axis: int, _: Any) -> Tensor:
    return pk.log_softmax(pk.cast(x, call.dtype), axis)


converts("_safe_softmax")(lambda call, x, axis, _: safe_softmax(pk.cast(x, call.dtype), axis))
converts("gelu_backward")(backward_of(gelu))
for _name in ("mish", "silu", "softplus"):
    converts(f"{_name}_backward")(backward_of(plain(getattr(pk, _name))))
