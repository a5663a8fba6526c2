"""The gradient of the normalisation layers, for a front end whose backward pass is given saved statistics."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, register_composite
from pir.ops import sum_to
from prim_rules.precision import real_valued
from prim_rules.reductions import mean

__all__: list[str] = []


@register_composite("standardised_gradients")
@real_valued
def standardised_gradients(
    x: Tensor, cotangent: Tensor, centre: Tensor, scale: Tensor, weight: Tensor, axis: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of (x - centre) * scale * weight + bias for x, the weight and the bias.

    `centre` is the mean of x over `axis`, and `scale` the reciprocal of its deviation, both with the axes kept.
    """
    unit, pulled = (x - centre) * scale, cotangent * weight
    through_statistics = mean(pulled, axis, keepdim=True) + unit * mean(pulled * unit, axis, keepdim=True)
    return (
        (pulled - through_statistics) * scale,
        sum_to(cotangent * unit, weight.shape),
        sum_to(cotangent, weight.shape),
    )
