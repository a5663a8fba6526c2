"""Softmax attention and its position embeddings."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim, Shape
from pir.errors import ArgumentError, DTypeError, ShapeError
from pir.ops import concatenate, expand_dims, iota, require, swapaxes, tanh, where, with_shape, zeros
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast, broadcast_shapes
from pir.types import shape_text
from prim_rules.activations import softmax
from prim_rules.arguments import divided, one_of, static_int, whole_or_tensor
from prim_rules.precision import real_valued
from prim_rules.random import dropout
from prim_rules.shapes import narrow

__all__ = ["attention", "cached_attention", "rotary_embedding", "scaled_dot_product_attention"]


def group_size(query: Tensor, key: Tensor) -> Dim:
    """How many query heads share each head of the keys."""
    if query.ndim < 3 or query.shape[-3] in (key.shape[-3], 1) or key.shape[-3] == 1:
        return 1
    return divided(query.shape[-3], key.shape[-3], "attention: the number of query heads")


def grouped_product(x: Tensor, shared: Tensor, group: Dim) -> Tensor:
    """x @ shared, where `group` neighbouring heads of x meet one head of `shared`, which is not copied."""
    if group == 1:
        return x @ shared
    *batch, heads, rows, depth = x.shape
    product = reshaped(x, [*batch, shared.shape[-3], group * rows, depth]) @ shared
    return reshaped(product, [*product.shape[:-3], heads, rows, shared.shape[-1]])


def _fitted_mask(mask: Tensor, scores: Shape) -> Tensor:
    """The mask with an axis for queries and one for keys. It keeps its sizes of 1, so that work on it stays small."""
    if mask.dtype != dtypes.BOOL and mask.dtype not in dtypes.FLOATS:
        raise DTypeError(f"attention: the mask must be bool or floating-point, but is {mask.type}")
    sizes = (1,) * (2 - mask.ndim) + mask.shape
    wanted = [1 if size == 1 else full for size, full in zip(reversed(sizes), reversed(scores), strict=False)]
    what = f"attention: to broadcast to the scores, {shape_text(scores)}, the mask"
    return with_shape(reshaped(mask, sizes), wanted[::-1], what)


class _Visibility(NamedTuple):
    """Which keys each query sees. None stands for "all"."""

    allowed: Tensor | None
    live: Tensor | None
    """The queries that see some key."""
    hides_keys: bool
    """Whether there may be a key that no query sees."""


def _visibility(scores: Shape, mask: Tensor | None, is_causal: bool, offset: Any, window: Any) -> _Visibility:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentError(f"attention: window must be a pair, each None or an int from 0 up, but is {window!r}")
    back, ahead = (None if reach is None else static_int(reach, "attention: window", at_least=0) for reach in window)
    ahead, offset = 0 if is_causal else ahead, whole_or_tensor(offset, "attention: offset")
    limits = [] if mask is None else [mask if mask.dtype == dtypes.BOOL else mask != -math.inf]
    if back is not None or ahead is not None:
        position = iota(scores[-2:], 0) + (expand_dims(offset, (-2, -1)) if isinstance(offset, Tensor) else offset)
        limits += [] if back is None else [iota(scores[-2:], 1) >= position - back]
        limits += [] if ahead is None else [iota(scores[-2:], 1) <= (position + ahead if ahead else position)]
    if not limits:
        return _Visibility(None, None, False)
    allowed = functools.reduce(operator.and_, limits)
    if mask is None and back is None and not isinstance(offset, Tensor) and dims.is_nonnegative(offset):
        return _Visibility(allowed, None, scores[-2] + offset != scores[-1])  # each query sees the first key
    return _Visibility(allowed, allowed.max(-1, keepdim=True), True)


def _without_unseen(rows: Tensor, visible: _Visibility, group: Dim) -> Tensor:
    """Zero the keys or values that no query sees: a weight of 0 would not stop their NaN or inf."""
    if visible.allowed is None or not visible.hides_keys:
        return rows
    seen = visible.allowed.max(-2)
    if group != 1 and seen.ndim > 1 and seen.shape[-2] != 1:
        seen = reshaped(seen, [*seen.shape[:-2], rows.shape[-3], group, seen.shape[-1]]).max(-2)
    return where(expand_dims(seen, -1), rows, 0)


def _only(kept: Tensor | None, x: Tensor, fill: Any = 0) -> Tensor:
    return x if kept is None else where(kept, x, fill)


@register_composite("attention")
@real_valued
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    offset: Any = 0,
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    return_scores: str | None = None,
) -> Any:
    """softmax(query @ keyᵀ * scale + mask) @ value, on [..., heads, length, size]. Keys may have fewer heads.

    A bool `attn_mask` is true where a key may be seen; a floating-point one is added to the scores. A query that
    sees no key gives 0. Query i stands at key position i + `offset`, a size or an integer tensor that broadcasts
    to [..., heads]; `is_causal` hides the keys after it, and `window` says how far back and ahead it sees.
    `scale` is 1 / sqrt(size) by default, and `softcap` bounds the scores by softcap * tanh(scores / softcap).
    With `return_scores` the result is (y, the scores when "scaled", "capped", "masked" or "normalized").
    """
    if not query.ndim == key.ndim == value.ndim >= 2:
        raise ShapeError(
            f"attention: query, key and value must have one rank, of 2 or more, "
            f"but are {query.type}, {key.type} and {value.type}"
        )
    one_of(return_scores, (None, "scaled", "capped", "masked", "normalized"), "attention: return_scores")
    key = with_shape(key, [*key.shape[:-1], query.shape[-1]], "attention: key, to match query,")
    value = with_shape(value, [*value.shape[:-2], key.shape[-2], value.shape[-1]], "attention: value, to match key,")
    group = group_size(query, key)
    key_batch = key.shape[:-2] if group == 1 else (*key.shape[:-3], 1)
    shape = (*broadcast_shapes([query.shape[:-2], key_batch], "attention"), query.shape[-2], key.shape[-2])
    mask = None if attn_mask is None else _fitted_mask(attn_mask, shape)
    visible = _visibility(shape, mask, is_causal, offset, window)
    if return_scores not in ("scaled", "capped"):  # for the gradients' sake
        query, key = _only(visible.live, query), _without_unseen(key, visible, group)

    scale = dims.dim_max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    scaled = grouped_product(query, swapaxes(key, -1, -2), group) * scale
    capped = softcap * tanh(scaled / softcap) if softcap else scaled
    biased = capped if mask is None or mask.dtype == dtypes.BOOL else capped + mask.astype(capped.dtype)
    # A row that is all hidden takes even weights rather than NaN, and is zeroed afterwards.
    hidden = -math.inf if visible.live is None else where(visible.live, -math.inf, zeros((), biased.dtype))
    weights = softmax(_only(visible.allowed, biased, hidden))
    kept = weights if dropout_p == 0 else dropout(weights, dropout_p)
    y = _only(visible.live, grouped_product(kept, _without_unseen(value, visible, group), group))
    if return_scores is None:
        return y
    masked, normalized = _only(visible.allowed, biased, -math.inf), _only(visible.live, weights)
    return y, {"scaled": scaled, "capped": capped, "masked": masked, "normalized": normalized}[return_scores]


@register_composite("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    *,
    scale: float | None = None,
) -> Tensor:
    """`attention` in Paddle's layout, [batch, length, heads, size]; the mask is [batch, heads, queries, keys].

    [batch, length, size] and [length, size] are one head.
    """
    if not query.ndim == key.ndim == value.ndim in (2, 3, 4):
        raise ShapeError(
            f"scaled_dot_product_attention: query, key and value must be [batch, length, heads, size], "
            f"but are {query.type}, {key.type} and {value.type}"
        )

    def turned(x: Tensor) -> Tensor:
        return swapaxes(x, 1, 2).copy() if x.ndim == 4 else x

    dropout_p = dropout_p if training else 0.0
    return turned(attention(turned(query), turned(key), turned(value), attn_mask, dropout_p, is_causal, scale=scale))


@register_composite("cached_attention")
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_key: Tensor,
    past_value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    return_scores: str | None = None,
) -> tuple[Tensor, ...]:
    """`attention` for queries that follow a cache, which may be empty. Returns (y, all keys, all values).

    The scores, if asked for, come fourth.
    """
    key, value = concatenate([past_key, key], -2), concatenate([past_value, value], -2)
    options: dict[str, Any] = {"scale": scale, "window": window, "softcap": softcap, "return_scores": return_scores}
    result = attention(query, key, value, attn_mask, dropout_p, is_causal, offset=past_key.shape[-2], **options)
    return (result[0], key, value, result[1]) if return_scores else (result, key, value)


@register_composite("rotary_embedding")
@real_valued
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate n pairs of the first 2n features of `x` by the angles of cos[..., n] and sin[..., n], which broadcast.

    Feature i pairs with feature n + i; with `interleaved`, neighbours pair.
    """
    if not x.ndim or not cos.ndim:
        raise ShapeError(f"rotary_embedding: x and cos must have an axis of features, but are {x.type} and {cos.type}")
    *leading, features = x.shape
    pairs, sin = cos.shape[-1], with_shape(sin, cos.shape, "rotary_embedding: sin, like cos,")
    require(features, ">=", 2 * pairs, "rotary_embedding: x must have two features for each angle")
    cos, sin = (broadcast(each, (*leading, pairs), "rotary_embedding: cos and sin") for each in (cos, sin))
    member = -1 if interleaved else -2
    paired = reshaped(narrow(x, -1, 0, 2 * pairs), [*leading, *((pairs, 2) if interleaved else (2, pairs))])
    a, b = (reshaped(narrow(paired, member, which, 1), cos.shape) for which in (0, 1))
    turned = concatenate([expand_dims(part, member) for part in (a * cos - b * sin, a * sin + b * cos)], member)
    y = reshaped(turned, [*leading, 2 * pairs])
    return y if features == 2 * pairs else concatenate([y, narrow(x, -1, 2 * pairs, features - 2 * pairs)], -1)
