"""Norms, and the measures of one vector against another that are made of them."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor, register_composite
from pir.errors import ArgumentError
from pir.ops import abs, broadcast_together, max, maximum, min, sum, where
from prim_rules.arguments import number
from prim_rules.elementwise import clip, guarded_sqrt, usable_scale
from prim_rules.precision import real_valued
from prim_rules.reductions import axes_or_all, count_nonzero

__all__ = [
    "clip_by_norm", "cosine_similarity", "dist", "norm", "normalize", "p_norm", "pairwise_distance",
    "squared_l2_norm",
]  # fmt: skip


@register_composite("p_norm")
@real_valued
def p_norm(
    x: Tensor, porder: float = 2, axis: Any = -1, epsilon: float = 1e-12, keepdim: bool = False, asvector: bool = False
) -> Tensor:
    """sum(|x| ** porder) ** (1 / porder) over `axis`, or over all if `asvector`. Order 0 counts what is not 0.

    Nothing overflows that the result does not, and the gradient at 0 is 0. So `epsilon`, with which Paddle guards
    its gradient, changes nothing.
    """
    p, axes = number(porder, "p_norm: porder"), axes_or_all(None if asvector else axis, x.ndim)
    if p == 0:
        return count_nonzero(x, axes, keepdim).astype(x.dtype)
    if p == 1:
        return sum(abs(x), axes, keepdim=keepdim)
    if math.isinf(p):
        return clip(max(abs(x), axes, keepdim), 0) if p > 0 else min(abs(x), axes, keepdim)
    unit = usable_scale((max if p > 0 else min)(abs(x), axes, keepdim=True))
    total = sum((x / unit) ** 2 if p == 2 else abs(x / unit) ** p, axes, keepdim=keepdim)
    if p == 2:
        root = guarded_sqrt(total)
    else:
        root = where(total == 0, 0 if p > 0 else math.inf, where(total == 0, 1, total) ** (1 / p))
    return root * unit.reshape(total.shape)


@register_composite("norm")
def norm(x: Tensor, p: float | str | None = "fro", axis: Any = None, keepdim: bool = False) -> Tensor:
    """The p-norm of the elements over `axis`, or of all. "fro" is 2. Two axes count as one vector, as in Paddle 2."""
    if isinstance(p, str) and p != "fro":
        raise ArgumentError(f"norm: p must be a number or 'fro', but is {p!r}")
    return p_norm(x, 2 if p is None or isinstance(p, str) else p, axis, keepdim=keepdim)


@register_composite("squared_l2_norm")
@real_valued
def squared_l2_norm(x: Tensor) -> Tensor:
    """The sum of all squares, of shape [1]."""
    return sum(x * x).reshape([1])


@register_composite("dist")
@real_valued
def dist(x: Tensor, y: Tensor, p: float = 2) -> Tensor:
    """The p-norm of all of x - y."""
    return p_norm(x - y, p, asvector=True)


@register_composite("pairwise_distance")
@real_valued
def pairwise_distance(x: Tensor, y: Tensor, p: float = 2.0, epsilon: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x - y + epsilon along the last axis."""
    return p_norm(x - y + number(epsilon, "pairwise_distance: epsilon"), p, keepdim=keepdim)


@register_composite("normalize")
@real_valued
def normalize(x: Tensor, p: float = 2, axis: Any = 1, epsilon: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `axis`, or by `epsilon` if that is larger."""
    return x / clip(p_norm(x, p, axis, keepdim=True), number(epsilon, "normalize: epsilon", at_least=0))


@register_composite("cosine_similarity")
@real_valued
def cosine_similarity(x1: Tensor, x2: Tensor, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `axis`. A norm below `eps` counts as `eps`."""
    x1, x2 = broadcast_together(x1, x2, name="cosine_similarity")
    return sum(normalize(x1, 2, axis, eps) * normalize(x2, 2, axis, eps), axis)


@register_composite("clip_by_norm")
@real_valued
def clip_by_norm(x: Tensor, max_norm: float) -> Tensor:
    """Scale x down, if need be, so that the 2-norm of all of it is at most `max_norm`."""
    limit = number(max_norm, "clip_by_norm: max_norm", above=0)
    return x * (limit / maximum(p_norm(x, asvector=True), limit))
