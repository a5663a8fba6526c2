"""Activations."""

from __future__ import annotations

from pir import Tensor, ops
from pirkit.formats.paddle_import.table import Node, converts, direct
from prim_rules import activations

for _name in ("relu", "relu6", "sigmoid", "silu", "swish", "mish", "softsign", "hardswish", "swiglu"):
    direct(_name, getattr(activations, _name))
direct("celu", activations.celu, "alpha")
direct("elu", activations.elu, "alpha")
direct("gelu", activations.gelu, "approximate")
direct("hardsigmoid", activations.hardsigmoid, "slope", "offset")
direct("hardtanh", activations.hardtanh, min="t_min", max="t_max")
direct("leaky_relu", activations.leaky_relu, "negative_slope")
direct("log_softmax", activations.log_softmax, "axis")
direct("logsigmoid", activations.log_sigmoid)
direct("maxout", activations.maxout, "groups", "axis")
direct("selu", activations.selu, "scale", "alpha")
direct("softmax", activations.softmax, "axis")
direct("softplus", activations.softplus, "beta", "threshold")
direct("softshrink", activations.softshrink, "threshold")
direct("stanh", activations.stanh, "scale_a", "scale_b")
direct("tanh_shrink", activations.tanhshrink)
direct("thresholded_relu", activations.thresholded_relu, "threshold", "value")


@converts("hardshrink")
def _hardshrink(node: Node) -> Tensor:
    """Paddle's kernel keeps an element that is exactly at the threshold, which the rule drops."""
    x = node.input(0)
    return ops.where(abs(x) < node["threshold"], 0, x)


@converts("prelu")
def _prelu(node: Node) -> Tensor:
    if node["mode"] == "element":
        raise node.unsupported("a slope for each element")
    return activations.prelu(node.input(0), node.input(1), node["data_format"])


@converts("rrelu")
def _rrelu(node: Node) -> Tensor:
    if not node["is_test"]:
        raise node.unsupported("training")
    return activations.leaky_relu(node.input(0), (node["lower"] + node["upper"]) / 2)
