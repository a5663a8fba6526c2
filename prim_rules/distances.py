"""The distances between all pairs of rows."""

from __future__ import annotations

from pir import Tensor, register_composite
from pir.ops import arange, expand_dims, sum, take, with_shape
from prim_rules.arguments import has_matrices, has_rank, number
from prim_rules.norms import p_norm
from prim_rules.precision import real_valued

__all__ = ["cdist", "pdist"]


@register_composite("cdist")
@real_valued
def cdist(x: Tensor, y: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm of the difference between each row of x[..., m, size] and each of y[..., n, size]."""
    has_matrices(x, "cdist: x")
    has_matrices(y, "cdist: y")
    y = with_shape(y, [*y.shape[:-1], x.shape[-1]], "cdist: y, to match x,")
    return p_norm(expand_dims(x, -2) - expand_dims(y, -3), number(p, "cdist: p", at_least=0))


@register_composite("pdist")
@real_valued
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    """The distances between the rows of a matrix, for the pairs (0, 1), (0, 2), ..., (1, 2), ..."""
    has_rank(x, (2,), "pdist: x")
    count = x.shape[0]
    pairs, rows = arange(count * (count - 1) // 2), arange(count)
    first_pairs = rows * (2 * count - 1 - rows) // 2
    first = sum(first_pairs <= expand_dims(pairs, 1), 1) - 1
    second = pairs - take(first_pairs, first) + first + 1
    return p_norm(take(x, first, 0) - take(x, second, 0), number(p, "pdist: p", at_least=0))
