"""Quotients and roots for a target that has only 1 / x and 1 / sqrt(x).

A product with a reciprocal is off in its last bit, which matters where the result is then rounded: 41 * (1 / 41) is
below 1. There one step of Newton's method follows, with a residual that is computed without rounding.
"""

from __future__ import annotations

import numpy as np

from pir import Tensor, dtypes
from pir.ops import abs, broadcast_to, constant, rsqrt, where
from prim_rules.elementwise import reciprocal
from prim_rules.rewrites.arithmetic import is_rounded
from prim_rules.rewrites.registry import before_broadcast, fixed_numbers, replaced_op, rewrite, splat_value, stored


def _limits(x: Tensor) -> np.finfo[np.floating] | None:
    """None in half precision, which is widened first."""
    is_wide = x.dtype in dtypes.FLOATS - dtypes.HALVES and stored(x.dtype) not in dtypes.HALVES
    return np.finfo(stored(x.dtype)) if is_wide else None


def _leading_half(x: Tensor) -> Tensor:
    """x with half its digits, so that the product of two such numbers is exact (Veltkamp's split)."""
    spread = x * (2.0 ** (np.finfo(stored(x.dtype)).nmant // 2 + 1) + 1)
    return spread - (spread - x)


def _if_near(refined: Tensor, estimate: Tensor) -> Tensor:
    """A residual is useless at 0, inf and the ends of the range."""
    return where(
        abs(refined - estimate) < abs(estimate) * (4 * float(np.finfo(stored(refined.dtype)).eps)), refined, estimate
    )


def refined_quotient(x: Tensor, y: Tensor, inverse: Tensor) -> Tensor:
    """x / y, rounded correctly unless it lies very near the middle of two floats. No step may overflow."""
    head, y_head = _leading_half(x * inverse), _leading_half(y)
    return head + (x - head * y_head - head * (y - y_head)) * inverse


def is_moderate(y: Tensor) -> bool:
    """Whether y is a constant that is so far from the ends of its range that its reciprocal is too."""
    limits, numbers = _limits(y), fixed_numbers(y)
    if limits is None or numbers is None:
        return False
    bound = 2.0 ** (limits.maxexp // 2)
    return bool(((np.abs(numbers) >= 1 / bound) & (np.abs(numbers) <= bound)).all())


@rewrite("div", needs=["reciprocal"], label="x * reciprocal(y), scaled where that would leave the range")
def _times_reciprocal(x: Tensor, y: Tensor) -> Tensor | None:
    if (limits := _limits(x)) is None or splat_value(x) == 1:
        return None
    shape, y, is_exact = x.shape, before_broadcast(y), is_rounded(replaced_op().result)
    if (root := y.value.op) and root.name == "sqrt" and not is_exact:  # a root is never near the ends of the range
        return x * rsqrt(Tensor(root.operands[0]))
    if not is_moderate(y):
        bound = 2.0 ** (limits.maxexp // 2)
        scale = where(abs(y) < 1 / bound, bound, where(abs(y) > bound, constant(1 / bound, y.dtype), 1))
        x, y = x * scale, y * scale
    inverse = reciprocal(y)
    if not is_exact:
        return broadcast_to(x * inverse, shape)
    return broadcast_to(_if_near(refined_quotient(x, y, inverse), x * inverse), shape)


@rewrite("sqrt", needs=["reciprocal", "rsqrt"], label="reciprocal(rsqrt(x))")
def _root_by_inverse_root(x: Tensor) -> Tensor | None:
    if _limits(x) is None:
        return None
    inverse = rsqrt(x)
    root: Tensor = reciprocal(inverse)
    if not is_rounded(replaced_op().result):
        return root
    head = _leading_half(root)
    tail = root - head
    return _if_near(root + (x - head * head - tail * (head + root)) * (0.5 * inverse), root)
