"""Activation functions, and the family of Softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

from pir import Tensor, dims, dtypes
from pir.ops import with_shape
from pir.types import as_axis
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules import activations

converts("Celu")(lambda node: activations.celu(node.input(0), node["alpha"]))
converts("Elu")(lambda node: activations.elu(node.input(0), node["alpha"]))
converts("Gelu")(lambda node: activations.gelu(node.input(0), _is_approximate(node)))
converts("HardSigmoid")(lambda node: activations.hardsigmoid(node.input(0), node["alpha"], node["beta"]))
converts("HardSwish")(lambda node: activations.hardswish(node.input(0)))
converts("LeakyRelu")(lambda node: activations.leaky_relu(node.input(0), node["alpha"]))
converts("Mish")(lambda node: activations.mish(node.input(0)))
converts("Relu")(lambda node: activations.relu(node.input(0)))
converts("Selu")(lambda node: activations.selu(node.input(0), node["gamma"], node["alpha"]))
converts("Sigmoid")(lambda node: activations.sigmoid(node.input(0)))
converts("Softplus")(lambda node: activations.softplus(node.input(0), threshold=math.inf))
converts("Softsign")(lambda node: activations.softsign(node.input(0)))
converts("Swish")(lambda node: activations.swish(node.input(0), node["alpha"]))
converts("ThresholdedRelu")(lambda node: activations.thresholded_relu(node.input(0), node["alpha"]))


def _is_approximate(node: Node) -> bool:
    return node.choice("approximate", {"none": False, "tanh": True})


@converts("PRelu")
def _prelu(node: Node) -> Tensor:
    x, slope = node.input(0), node.input(1)
    # To the rule a vector runs along the channels, but here it broadcasts along the last axis.
    return activations.prelu(x, slope.reshape((1,) * (x.ndim - slope.ndim) + slope.shape))


@converts("Shrink")
def _shrink(node: Node) -> Tensor:
    x, bias, threshold = node.input(0), node["bias"], node["lambd"]
    if x.dtype in dtypes.FLOATS and threshold >= 0 and bias in (0, threshold):
        return (activations.softshrink if bias else activations.hardshrink)(x, threshold)
    return activations.shrink(x, threshold, bias)


def _gated(node: Node, activate: Callable[[Tensor], Tensor]) -> Tensor:
    gate = node.input(0)
    value = with_shape(node.input(1), gate.shape, f"{node.op_type}: B, like A,")
    wide = dtypes.promote(gate.dtype, dtypes.FLOAT32)
    return (activate(gate.astype(wide)) * value.astype(wide)).astype(gate.dtype)


converts("GeGLU")(lambda node: _gated(node, lambda gate: activations.gelu(gate, _is_approximate(node))))


@converts("SwiGLU")
def _swiglu(node: Node) -> Tensor:
    if node["alpha"] != 1:
        return _gated(node, lambda gate: activations.swish(gate, node["alpha"]))
    return activations.swiglu(node.input(0), with_shape(node.input(1), node.input(0).shape, "SwiGLU: B, like A,"))


_ALONG_AXIS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Hardmax": activations.hardmax,
    "LogSoftmax": activations.log_softmax,
    "Softmax": activations.softmax,
}

converts(*_ALONG_AXIS, since=13)(lambda node: _ALONG_AXIS[node.op_type](node.input(0), node["axis"]))


@converts(*_ALONG_AXIS)
def _over_trailing_axes(node: Node) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    x = node.input(0)
    axis = x.ndim if node["axis"] == x.ndim and node.opset < 11 else as_axis(node["axis"], x.ndim)
    rows = x.reshape([*x.shape[:axis], dims.product(x.shape[axis:])])
    return _ALONG_AXIS[node.op_type](rows, -1).reshape(x.shape)
