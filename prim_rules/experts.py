"""Mixtures of experts."""

from __future__ import annotations

import math

from pir import Tensor, dims, register_composite
from pir.ops import expand_dims, gather_axes, iota, log, maximum, swapaxes, where, with_shape
from prim_rules.activations import gelu, relu, sigmoid, silu, softmax, swish
from prim_rules.arguments import divided, has_rank, one_of, static_int
from prim_rules.elementwise import clip
from prim_rules.precision import real_or_whole, real_valued
from prim_rules.shapes import flip
from prim_rules.sorting import topk

_ACTIVATIONS = {"relu": relu, "gelu": lambda x: gelu(x, approximate=True), "silu": silu, "identity": lambda x: x}


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x @ swapaxes(weight, 1, 2)
    return y if bias is None else y + expand_dims(with_shape(bias, weight.shape[:2], "routed_experts: a bias"), 1)


@register_composite("grouped_linear")
@real_or_whole
def grouped_linear(x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, k, out]: x[tokens, in] by each of the weights[groups, in, out] that chosen[tokens, k] names."""
    for operand, rank, name in ((x, 2, "x"), (weights, 3, "weights"), (chosen, 2, "chosen")):
        has_rank(operand, (rank,), f"grouped_linear: {name}")
    products = swapaxes(x @ weights, 0, 1)  # of every group: a copy of the weights for each choice would cost more
    if bias is not None:
        products = products + with_shape(bias, products.shape[1:], "grouped_linear: bias")
    chosen = with_shape(chosen, (x.shape[0], chosen.shape[1]), "grouped_linear: chosen")
    return gather_axes(products, [chosen], [1], batch=1, wrap=False)


@register_composite("routed_experts")
@real_valued
def routed_experts(
    x: Tensor,
    logits: Tensor,
    up_weight: Tensor,
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    *,
    k: int = 1,
    normalize: bool = False,
    activation: str = "relu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
) -> Tensor:
    """Two layers, with weights [experts, out, in], of the `k` experts that have a token's largest `logits`.

    They are weighted by the softmax of all logits, or with `normalize` of theirs alone. For "swiglu" the first layer
    gives gates and values in turn, and the activation is swish(gate, alpha) * (value + beta), both cut off at `limit`.
    Every expert runs on every token of x[tokens, size], so that no size depends on data. Of equal logits the last wins.
    """
    one_of(activation, (*_ACTIVATIONS, "swiglu"), "routed_experts: activation")
    has_rank(x, (2,), "routed_experts: x")
    for weight in (up_weight, down_weight):
        has_rank(weight, (3,), "routed_experts: a weight")
    experts, tokens = up_weight.shape[0], x.shape[0]
    logits = with_shape(logits, [tokens, experts], "routed_experts: logits")
    hidden = _dense(x, up_weight, up_bias)
    if activation == "swiglu":
        pairs = hidden.reshape([experts, tokens, divided(hidden.shape[2], 2, "routed_experts: the hidden size"), 2])
        gate, value = clip(pairs[..., 0], None, limit), clip(pairs[..., 1], None if limit is None else -limit, limit)
        hidden = swish(gate, alpha) * (value + beta)
    else:
        hidden = _ACTIVATIONS[activation](hidden)
    _, from_last = topk(flip(logits, 1), static_int(k, "routed_experts: k", at_least=1))
    is_chosen = (expand_dims(from_last, 0) == experts - 1 - iota([experts, 1, 1], 0)).max(2, keepdim=True)
    shares = where(is_chosen, expand_dims(softmax(logits).T, 2), 0)
    shares = shares / shares.sum(0) if normalize else shares
    return (where(is_chosen, _dense(hidden, down_weight, down_bias), 0) * shares).sum(0)


def _is_among_largest(x: Tensor, k: int) -> Tensor:
    return (expand_dims(topk(x, k)[1], 1) == iota([1, x.shape[1], 1], 1)).max(2)


@register_composite("route_by_groups")
@real_valued
def route_by_groups(
    logits: Tensor, bias: Tensor, k: int, groups: int = 1, k_groups: int = 1, k_in_group: int = 2, fill: float = -1e4
) -> Tensor:
    """DeepSeek-V3's router: the log of sigmoid(logits[tokens, experts]) for the `k` chosen experts, and else `fill`.

    An expert's merit is its sigmoid plus `bias`, and a group's the sum of its best `k_in_group`. The experts come
    from the best `k_groups` groups. Of equal merits the first wins.
    """
    has_rank(logits, (2,), "route_by_groups: logits")
    for name, count in {"k": k, "groups": groups, "k_groups": k_groups, "k_in_group": k_in_group}.items():
        static_int(count, f"route_by_groups: {name}", at_least=1)
    (tokens, experts), scores = logits.shape, sigmoid(logits)
    size = divided(experts, groups, "route_by_groups: the number of experts")
    merits = (scores + with_shape(bias, [experts], "route_by_groups: bias")).reshape([tokens, groups, size])
    is_open = _is_among_largest(topk(merits, dims.dim_min(k_in_group, size))[0].sum(2), k_groups)
    merits = where(expand_dims(is_open, 2), merits, -math.inf).reshape(logits.shape)
    return where(_is_among_largest(merits, k) & (merits > -math.inf), log(maximum(scores, 1e-20)), fill)
