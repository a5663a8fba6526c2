"""The gates of language models that mix attention with recurrences."""

from __future__ import annotations

import math

from pir import Tensor, register_composite
from pir.ops import exp, expand_dims, with_shape
from pir.ops.operands import broadcast
from prim_rules.activations import sigmoid, silu, softplus
from prim_rules.arguments import divided, has_rank, one_of
from prim_rules.normalizations import rms_norm
from prim_rules.precision import real_valued

_ACTIVATIONS = {"silu": silu, "sigmoid": sigmoid}


@register_composite("decay_gate")
@real_valued
def decay_gate(x: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    """scale * softplus(x + bias), the log of a state's decay. `bias` and `scale` run along the last axis."""
    bias, scale = (with_shape(each, x.shape[-1:], "decay_gate: bias and scale") for each in (bias, scale))
    return scale * softplus(x + bias, threshold=math.inf)


@register_composite("delta_decay")
@real_valued
def delta_decay(x: Tensor, bias: Tensor, log_rate: Tensor, bound: float | None = None) -> Tensor:
    """The log of a delta net's decay, from x[..., heads, size], a `bias` that broadcasts to it and log_rate[heads].

    It is -rate * softplus(x + bias), or if it has a lower `bound`, bound * sigmoid(rate * (x + bias)).
    """
    rate = expand_dims(exp(with_shape(log_rate, x.shape[-2:-1], "delta_decay: log_rate")), 1)
    x = x + broadcast(bias, x.shape, "delta_decay: bias")
    return -rate * softplus(x, threshold=math.inf) if bound is None else bound * sigmoid(rate * x)


@register_composite("gated_rms_norm")
@real_valued
def gated_rms_norm(x: Tensor, weight: Tensor, gate: Tensor, epsilon: float = 1e-5, activation: str = "silu") -> Tensor:
    """`rms_norm` of each run of as many features as `weight` has, times the activation of `gate`."""
    one_of(activation, list(_ACTIVATIONS), "gated_rms_norm: activation")
    has_rank(weight, (1,), "gated_rms_norm: weight")
    heads = x.reshape(
        [*x.shape[:-1], divided(x.shape[-1], weight.size, "gated_rms_norm: the hidden size"), weight.size]
    )
    y = rms_norm(heads, weight.shape, weight, epsilon).reshape(x.shape)
    return y * _ACTIVATIONS[activation](with_shape(gate, x.shape, "gated_rms_norm: gate"))
