"""Spellings of built-in composites that differ from their rules by more than the canonical form evens out.

Each is an identity of real numbers. Its formula is matched as a rule's body is, and its builder calls the composite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from passes.raising.evidence import has_equal_pairs, is_causal_mask, is_filled_with, sees_some_key
from passes.raising.sites import Site
from passes.raising.templates import Arguments, Formula
from pir import Tensor, dtypes
from pir.composite import COMPOSITE_TABLE, Composite
from pir.ops import abs, concatenate, exp, expand_dims, log, log1p, maximum, rsqrt, swapaxes, tanh, where, zeros
from pir.ops.movement import reshaped
from pir.types import TensorType
from prim_rules.activations import below_largest, softmax, softplus
from prim_rules.attention import attention, group_size, grouped_product, rotary_embedding
from prim_rules.dense import linear
from prim_rules.elementwise import isnan
from prim_rules.layouts import per_channel
from prim_rules.normalizations import group_norm, instance_norm, layer_norm
from prim_rules.reductions import logsumexp, mean

_Function = Callable[..., Tensor]

_HIDING = -1e9
"""No score comes near this, so it hides a key whether it is added or put in the score's place."""


def _floats(*shape: int) -> TensorType:
    return TensorType(dtypes.FLOAT32, shape)


_HEADS = {"query": _floats(2, 4, 4, 4), "key": _floats(2, 2, 4, 4), "value": _floats(2, 2, 4, 4)}
_FLAGS = TensorType(dtypes.BOOL, (4, 4))

EXAMPLES: dict[str, Sequence[Arguments]] = {
    "attention": [_HEADS, {**_HEADS, "query": _floats(2, 4, 1, 4)}],
    "rotary_embedding": [{"x": _floats(4, size), "cos": _floats(4, 2), "sin": _floats(4, 2)} for size in (4, 8)],
    "cross": [{"x": _floats(4, 3), "y": _floats(4, 3)}],
    "tril": [{"x": _floats(4, size)} for size in (4, 3)],
    "triu": [{"x": _floats(4, size)} for size in (4, 3)],
    "masked_fill": [{"x": _floats(4, 4), "mask": _FLAGS, "value": 0.5}],
    "weight_norm": [{"v": _floats(4, 4), "g": _floats(4)}],
    "dequantize_linear": [{"x": TensorType(dtypes.as_dtype("int8"), (4, 4)), "scale": _floats(4)}],
}
"""Operands for the rules that take none of the usual guesses, or whose outline depends on their sizes."""

GUARDS: dict[str, Callable[..., Tensor | None]] = {
    "linear": lambda site, x, weight, bias: linear(x, weight, bias) if bias is None or bias.ndim < 2 else None,
}
"""Builders for rules that take more than a backend expects of them. A residual is no bias."""

SPELLINGS: dict[str, list[Formula]] = {}


def _spelling(
    name: str, build: Callable[..., Tensor | None] | None = None, *examples: Arguments, **fixed: Any
) -> Callable[[_Function], _Function]:
    """Without `build`, the composite is called with the formula's arguments and `fixed`."""

    def called(site: Site, **arguments: Any) -> Tensor:
        result: Tensor = COMPOSITE_TABLE[name](**arguments, **fixed)
        return result

    def register(formula: _Function) -> _Function:
        SPELLINGS.setdefault(name, []).append(Formula(name, Composite(name, formula), build or called, examples))
        return formula

    return register


@_spelling("softmax")
def _softmax_without_shift(x: Tensor, axis: int = -1) -> Tensor:
    return exp(x) / exp(x).sum(axis, keepdim=True)


@_spelling("log_softmax")
def _log_softmax_by_sum(x: Tensor, axis: int = -1) -> Tensor:
    return x - log(exp(x).sum(axis, keepdim=True))


@_spelling("log_softmax")
def _log_softmax_by_shifted_sum(x: Tensor, axis: int = -1) -> Tensor:
    shifted = below_largest(x, (axis,))
    return shifted - log(exp(shifted).sum(axis, keepdim=True))


@_spelling("log_softmax")
def _log_softmax_by_logsumexp(x: Tensor, axis: int = -1) -> Tensor:
    return x - logsumexp(x, axis, keepdim=True)


@_spelling("log_softmax")
def _log_of_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return log(softmax(x, axis))


@_spelling("softplus", threshold=math.inf)
def _plain_softplus(x: Tensor) -> Tensor:
    return log1p(exp(x))


@_spelling("softplus", threshold=math.inf)
def _stable_softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


@_spelling("mish")
def _mish_by_plain_softplus(x: Tensor) -> Tensor:
    return x * tanh(_plain_softplus(x))


@_spelling("mish")
def _mish_by_stable_softplus(x: Tensor) -> Tensor:
    return x * tanh(_stable_softplus(x))


@_spelling("mish")
def _mish_with_threshold(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))  # beyond the threshold, tanh is 1 either way


def _normalized(site: Site, x: Tensor, is_clamped: bool, **arguments: Any) -> Tensor:
    return layer_norm(x, x.shape[-1:], **arguments)


@_spelling("layer_norm", _normalized)
def _layer_norm_in_one_pass(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5, is_clamped: bool = False
) -> Tensor:
    """The variance is E[x²] - E[x]², which Flax also keeps from falling below 0."""
    centre = mean(x, -1, keepdim=True)
    variance = mean(x * x, -1, keepdim=True) - centre * centre
    y = (x - centre) * rsqrt((maximum(variance, 0) if is_clamped else variance) + epsilon)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _grouped(site: Site, x: Tensor, groups: int, epsilon: float, weight: Any, bias: Any, **inner: Tensor) -> Any:
    is_plain = is_filled_with(site, inner["scale"], 1) and is_filled_with(site, inner["shift"], 0)
    return group_norm(x, groups, epsilon, weight, bias) if is_plain else None


@_spelling("group_norm", _grouped, {"x": _floats(4, 4, 4), "scale": _floats(2), "shift": _floats(2), "groups": 2})
def _instance_norm_of_groups(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """As PyTorch exports it, where `scale` and `shift` are initializers of ones and zeros."""
    rows = reshaped(x, [x.shape[0], groups, math.prod(x.shape[1:]) // groups])
    y = reshaped(instance_norm(rows, weight=scale, bias=shift, eps=epsilon), x.shape)
    y = y if weight is None else y * per_channel(weight, y, "weight")
    return y if bias is None else y + per_channel(bias, y, "bias")


def _rotated(site: Site, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    if not all(has_equal_pairs(site, angles, interleaved) for angles in (cos, sin)):
        return None
    half = slice(None, None, 2) if interleaved else slice(x.shape[-1] // 2)
    return rotary_embedding(x, cos[..., half], sin[..., half], interleaved)


@_spelling("rotary_embedding", _rotated)
def _rotary_on_whole_heads(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Each angle stands twice in cos and sin."""
    half = x.shape[-1] // 2
    if interleaved:
        turned = reshaped(concatenate([expand_dims(each, -1) for each in (-x[..., 1::2], x[..., ::2])], -1), x.shape)
    else:
        turned = concatenate([-x[..., half:], x[..., :half]], -1)
    return x * cos + turned * sin


def _scores(query: Tensor, key: Tensor, scale: float | None, softcap: float | None = None) -> Tensor:
    scores = grouped_product(query, swapaxes(key, -1, -2), group_size(query, key))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    return softcap * tanh(scores / softcap) if softcap else scores


def _weighted(scores: Tensor, value: Tensor, is_safe: bool = False) -> Tensor:
    weights = softmax(scores)
    return grouped_product(where(isnan(weights), 0, weights) if is_safe else weights, value, group_size(scores, value))


def _hiding(query: Tensor) -> float:
    """float16 ends long before -1e9, so its least number hides a key too."""
    return max(_HIDING, float(ml_dtypes.finfo(query.dtype).min))


def _with_added_masks(site: Site, mask: Any, bias: Any, is_safe: bool, **given: Any) -> Any:
    terms = [x for x in (mask, bias) if x is not None]
    total = functools.reduce(Tensor.__add__, terms) if terms else None
    query, key = given["query"], given["key"]
    if total is not None and is_causal_mask(site, total, query.shape[-2], key.shape[-2], _HIDING):
        return attention(**given, is_causal=True)
    return attention(**given, attn_mask=total)


@_spelling("attention", _with_added_masks, _HEADS)
def _attention_with_added_masks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    is_safe: bool = False,
) -> Tensor:
    """With `is_safe`, a query that sees no key gives 0, as in the rule. Otherwise it gives NaN."""
    scores = _scores(query, key, scale, softcap)
    for term in (x for x in (mask, bias) if x is not None):
        if term.dtype not in dtypes.FLOATS:
            raise TypeError("a mask that is added must be floating-point")
        scores = scores + term
    return _weighted(scores, value, is_safe)


def _with_filled_scores(
    site: Site, flags: Tensor, fill: Tensor, before: Any, after: Any, hides: bool, **given: Any
) -> Any:
    query, filling = given["query"], site.number_of(fill)
    if filling is None or not filling <= _hiding(query):
        return None
    seen, lengths = ~flags if hides else flags, (query.shape[-2], given["key"].shape[-2])
    if filling != -math.inf and not sees_some_key(site, flags, hides, *lengths):
        # A query that sees no key has equal scores, whatever it is.
        given["query"] = where(seen.max(-1, keepdim=True), query, 0)
    elif before is None and after is None:
        if is_causal_mask(site, flags, *lengths, _HIDING, hides):
            return attention(**given, is_causal=True)
        return attention(**given, attn_mask=seen)
    mask = where(seen, zeros((), query.dtype) if before is None else before, filling)
    return attention(**given, attn_mask=mask if after is None else mask + after)


@_spelling("attention", _with_filled_scores, {**_HEADS, "flags": _FLAGS, "fill": _floats()})
def _attention_with_filled_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    flags: Tensor,
    fill: Tensor,
    before: Tensor | None = None,
    after: Tensor | None = None,
    scale: float | None = None,
    hides: bool = False,
) -> Tensor:
    scores = _scores(query, key, scale) if before is None else _scores(query, key, scale) + before
    scores = where(flags, fill, scores) if hides else where(flags, scores, fill)
    return _weighted(scores if after is None else scores + after, value)
