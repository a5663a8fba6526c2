"""Choosing among overlapping boxes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from pir import Tensor, dims, dtypes, register_composite
from pir.ops import (
    arange,
    argsort,
    as_tensor,
    cumsum,
    gather_axes,
    maximum,
    minimum,
    nonzero,
    ones_like,
    scan,
    scatter_axes,
    where,
    while_loop,
    with_shape,
    zeros,
    zeros_like,
)
from prim_rules.arguments import has_rank
from prim_rules.precision import computed_in
from prim_rules.shapes import narrow, stack

__all__: list[str] = []

_BLOCK = 128  # candidates that are settled together
_CHUNK = 16  # boxes that were chosen earlier, and that a block meets at one time


class _Boxes(NamedTuple):
    """A vector for each side."""

    top: Tensor
    left: Tensor
    bottom: Tensor
    right: Tensor

    @staticmethod
    def picked(boxes: Tensor, places: Tensor) -> _Boxes:
        y0, x0, y1, x1 = gather_axes(boxes, [places], [0], wrap=False).T
        return _Boxes(minimum(y0, y1), minimum(x0, x1), maximum(y0, y1), maximum(x0, x1))

    def overlaps(self, other: _Boxes) -> Tensor:
        """For each pair, the area that they share over the area that they cover; 0 if they share none."""
        mine = _Boxes(*(side[:, None] for side in self))
        height = maximum(minimum(mine.bottom, other.bottom) - maximum(mine.top, other.top), 0)
        shared = height * maximum(minimum(mine.right, other.right) - maximum(mine.left, other.left), 0)
        own, others = ((each.bottom - each.top) * (each.right - each.left) for each in (mine, other))
        return where(shared > 0, shared / (others + own - shared), 0)


def _unbeaten(alive: Tensor, beats: Tensor) -> Tensor:
    """Those that no unbeaten one beats. Each round settles one more link of the longest chain, and chains are short."""

    def again(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        now = alive & ~(beats & kept[:, None]).any(0)
        return now, (now != kept).any()

    kept: Tensor = while_loop(lambda _, has_changed: has_changed, again, (alive, as_tensor(True)))[0]
    return kept


def _chosen(boxes: Tensor, keys: Tensor, waiting: Tensor, limit: Any, iou_threshold: Any) -> Tensor:
    """A mask of the boxes that are chosen from those `waiting`, a block of the least keys at a time."""
    count = keys.shape[0]
    place = arange(dims.dim_min(count, _BLOCK))

    def settle_block(total: Tensor, earlier: Tensor, chosen: Tensor, waiting: Tensor) -> tuple[Tensor, ...]:
        best = narrow(argsort(where(waiting, keys, math.nan)), 0, 0, place.shape[0])
        block = _Boxes.picked(boxes, best)

        def meet_chunk(start: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
            chunk = _Boxes.picked(boxes, earlier[minimum(start + arange(_CHUNK), total - 1)])
            return start + _CHUNK, alive & ~(chunk.overlaps(block) > iou_threshold).any(0)

        _, alive = while_loop(lambda start, _: start < total, meet_chunk, (as_tensor(0), waiting[best]))
        kept = _unbeaten(alive, (block.overlaps(block) > iou_threshold) & (place[:, None] < place))
        rank = total + cumsum(kept.astype(dtypes.INT64), 0)
        kept &= rank <= limit
        return (
            total + kept.sum(),
            scatter_axes(earlier, best, [where(kept, rank - 1, count)], [0]),
            scatter_axes(chosen, kept, [best], [0], combine="maximum"),
            scatter_axes(waiting, zeros_like(kept), [best], [0]),
        )

    start = as_tensor(0), zeros([count + 1], dtypes.INT64), zeros_like(waiting), waiting
    chosen: Tensor = while_loop(lambda total, *masks: (total < limit) & masks[-1].any(), settle_block, start)[2]
    return chosen


@register_composite("non_max_suppression")
def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Any, iou_threshold: Any = 0.0, score_threshold: Any = None
) -> Tensor:
    """Rows of (image, class, box): for each image and class, the `limit` best boxes that no better one overlaps.

    boxes[images, count, 4] holds two opposite corners of each, and scores is [images, classes, count].
    """
    has_rank(scores, [3], "non_max_suppression: scores")
    images, classes, count = scores.shape
    boxes = with_shape(boxes, [images, count, 4], "non_max_suppression: boxes")
    if 0 in scores.shape:
        return zeros([0, 3], dtypes.INT64)

    def keys_of(scores: Tensor) -> Tensor:
        """The best is the least, and none is NaN, which sorts last."""
        return where(scores != scores, -math.inf, -scores.astype(computed_in(scores.dtype)))

    def of_class(boxes: Tensor, scores: Tensor) -> tuple[None, Tensor]:
        candidates = ones_like(scores, dtypes.BOOL) if score_threshold is None else scores > score_threshold
        return None, _chosen(boxes, keys_of(scores), candidates, limit, iou_threshold)

    def of_image(_: None, image: tuple[Tensor, Tensor]) -> tuple[None, Tensor]:
        return None, scan(lambda _, scores: of_class(image[0], scores), None, image[1])[1]

    (found,) = nonzero(scan(of_image, None, (boxes, scores))[1].reshape([scores.size]))
    found = found[argsort(keys_of(scores.reshape([scores.size])[found]))]
    if images * classes != 1:
        found = found[argsort(found // count)]
    return stack([found // (classes * count), found // count % classes, found % count], -1)
