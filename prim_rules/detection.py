"""Choosing among overlapping boxes."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes, register_composite
from pir.ops import (
    arange,
    argsort,
    as_tensor,
    gather_axes,
    maximum,
    minimum,
    nonzero,
    ones_like,
    take_along_axis,
    where,
    while_loop,
    with_shape,
    zeros_like,
)
from prim_rules.arguments import has_rank
from prim_rules.shapes import stack

__all__: list[str] = []


def _overlap(low: Tensor, high: Tensor, other_low: Tensor, other_high: Tensor) -> Tensor:
    """The area that two boxes share over the area that they cover; 0 if they share none."""
    shared = maximum(minimum(high, other_high) - maximum(low, other_low), 0).prod(-1)
    covered = (high - low).prod(-1) + (other_high - other_low).prod(-1) - shared
    return where(shared > 0, shared / covered, 0)


@register_composite("non_max_suppression")
def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Any, iou_threshold: Any = 0.0, score_threshold: Any = None
) -> Tensor:
    """Rows of (image, class, box): for each image and class, the `limit` best boxes that no better one overlaps.

    boxes[images, count, 4] holds two opposite corners of each, and scores is [images, classes, count].
    """
    has_rank(scores, [3], "non_max_suppression: scores")
    images, _, count = scores.shape
    boxes = with_shape(boxes, [images, count, 4], "non_max_suppression: boxes")
    order, place = argsort(scores, descending=True), arange(count)
    ranked = gather_axes(boxes, [order], [1], batch=1)
    low, high = minimum(ranked[..., :2], ranked[..., 2:]), maximum(ranked[..., :2], ranked[..., 2:])
    if score_threshold is None:
        candidates = ones_like(order, dtypes.BOOL)
    else:
        candidates = take_along_axis(scores, order, -1) > score_threshold

    def choose_best(step: Tensor, alive: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        best = where(alive, place, count - 1).min(-1, keepdim=True)
        corners = (gather_axes(corner, [best], [2], batch=2) for corner in (low, high))
        survives = ~(_overlap(low, high, *corners) > iou_threshold) & (place != best)
        return step + 1, alive & survives, kept | (alive & (place == best))

    start = as_tensor(0), candidates, zeros_like(candidates)
    _, _, kept = while_loop(lambda step, alive, _: (step < limit) & alive.any(), choose_best, start)
    image, category, rank = nonzero(kept)
    return stack([image, category, order[image, category, rank]], -1)
