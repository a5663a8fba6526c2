"""The ways to share out one op among a group of ranks.

Most follow from the primitive's axis map. The rest are for axes that the map cannot label, because the op shifts,
regroups or indexes their positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from passes.sharding.layout import SUM, Part, Span, Split, Terms, additive, even_split
from passes.sharding.mesh import Over, ProcessMesh
from pir import Operation, dims
from pir.dims import Dim, Shape
from pir.primitive import axis_map
from pir.primitives.indexing import gathered
from pir.rewrite import uniform_value

RESULT = -1

# Applied to the terms of all their operands, these give the terms of their result, and nothing larger.
_LINEAR = frozenset({"add", "sub", "neg", "reshape", "transpose", "slice", "reduce_sum"})


class Cut(NamedTuple):
    """What each member of the group takes of each operand, and so has of the result. None is the whole."""

    over: Over
    parts: tuple[Part | None, ...]
    """The operands', then the result's."""


class Anchor(NamedTuple):
    """A split that a cut should start from: that of operand `position`, or of the RESULT."""

    mesh: ProcessMesh
    over: Over
    position: int
    split: Split

    def even(self, axis: int, size: Dim) -> Split:
        return even_split(self.mesh, self.over, axis, size)


Parts = Sequence[Part | None]


def cut_from(op: Operation, anchor: Anchor) -> Cut | None:
    """The cut that keeps the anchor's data split, as it is if possible. None if the op needs that axis whole."""
    parts = _by_label(op, anchor)
    if parts is None and op.name in _UNLABELLED:
        parts = _UNLABELLED[op.name](op, anchor)
    return None if parts is None else Cut(anchor.over, tuple(parts))


def linear_cut(op: Operation, over: Over, position: int) -> Cut | None:
    """The cut that leaves operand `position` unsummed, if the op is linear in it."""
    if op.name in _LINEAR:
        return Cut(over, (SUM,) * (len(op.operands) + 1))
    if op.name == "mul":
        factor = uniform_value(op.operands[1 - position])
        if factor is not None and math.isfinite(float(factor)):  # an empty term times inf would be NaN
            return Cut(over, (SUM, None, SUM) if position == 0 else (None, SUM, SUM))
    return None


def may_keep_terms(op: Operation) -> bool:
    return op.name in _LINEAR or op.name == "mul"


def _by_label(op: Operation, anchor: Anchor) -> Parts | None:
    axes = axis_map(op)
    if axes is None:
        return None
    tensors = [*axes.operands, axes.result]
    label = tensors[anchor.position][anchor.split.axis]
    if label is None:
        return None
    parts: list[Part | None] = [anchor.split.on_axis(own.index(label)) if label in own else None for own in tensors]
    if label not in axes.result:
        assert axes.combine is not None
        parts[RESULT] = Terms(axes.combine)
    return parts


def _iota(op: Operation, anchor: Anchor) -> Parts:
    return [anchor.split]


def _reshape(op: Operation, anchor: Anchor) -> Parts | None:
    """A split carries over where its spans are whole rows of an axis on the other side; else it moves to one."""
    old, new = op.operands[0].shape, op.result.shape
    if anchor.position == RESULT:
        before = _regrouped(anchor.split, new, old)
        return None if before is None else [before, anchor.split]
    if after := _regrouped(anchor.split, old, new):
        return [anchor.split, after]
    outer = dims.product(old[: anchor.split.axis])
    for axis in sorted(range(len(new)), key=lambda axis: dims.product(new[:axis]) != outer):
        after = anchor.even(axis, new[axis])
        if all(span.size != 0 for span in after.spans) and (before := _regrouped(after, new, old)):
            return [before, after]
    return None


def _regrouped(split: Split, old: Shape, new: Shape) -> Split | None:
    if 0 in old or 0 in new:
        return None
    outer, inner = dims.product(old[: split.axis]), dims.product(old[split.axis + 1 :])
    for axis in range(len(new)):
        if dims.product(new[:axis]) == outer:
            row = dims.product(new[axis + 1 :])
            scaled = [[dims.long_divide(dim * inner, row) for dim in span] for span in split.spans]
            if all(rest == 0 for span in scaled for _, rest in span):
                return replace(split, axis=axis, spans=tuple(Span(start, size) for (start, _), (size, _) in scaled))
    return None


def _within(split: Split, start: Dim, count: Dim, step: int = 1) -> Split:
    """Which of the positions start, start + step, ... lie in each span."""

    def passed(distance: Dim) -> Dim:
        return dims.dim_min(dims.dim_max(dims.ceil_divide(distance, abs(step)), 0), count)

    def ends(span: Span) -> Iterator[Dim]:
        nearest = span.start - start if step > 0 else start - (span.start + span.size - 1)
        return map(passed, (nearest, nearest + span.size))

    return Split(split.axis, tuple(Span(low, high - low) for low, high in map(ends, split.spans)), is_window=True)


def _slice(op: Operation, anchor: Anchor) -> Parts | None:
    if anchor.position == RESULT:
        return None
    window = (op.attributes[name][anchor.split.axis] for name in ("starts", "sizes", "steps"))
    return [anchor.split, _within(anchor.split, *window)]


def _target(op: Operation, anchor: Anchor, like_result: Sequence[int] = (RESULT,)) -> Split:
    """The result's split, for an op that writes operands into windows of its result."""
    axis = anchor.split.axis
    return anchor.split if anchor.position in like_result else anchor.even(axis, op.result.shape[axis])


def _update_slice(op: Operation, anchor: Anchor) -> Parts:
    target, axis = _target(op, anchor, (0, RESULT)), anchor.split.axis
    start, step = op.attributes["starts"][axis], op.attributes["steps"][axis]
    return [target, _within(target, start, op.operands[1].shape[axis], step), target]


def _pad(op: Operation, anchor: Anchor) -> Parts:
    target, axis = _target(op, anchor), anchor.split.axis
    return [_within(target, op.attributes["low"][axis], op.operands[0].shape[axis]), None, target]


def _concat(op: Operation, anchor: Anchor) -> Parts:
    target = _target(op, anchor)
    sizes = [operand.shape[target.axis] for operand in op.operands]
    return [*(_within(target, sum(sizes[:place]), size) for place, size in enumerate(sizes)), target]


def _gather(op: Operation, anchor: Anchor) -> Parts | None:
    """Each rank looks up the indices that fall in its span."""
    if anchor.position != 0:
        return None
    return [anchor.split, *[None] * (len(op.operands) - 1), additive(op.result.dtype)]


def _scatter(op: Operation, anchor: Anchor) -> Parts | None:
    """Each rank applies the updates that fall in its span; or, if they are added, the updates that it holds."""
    x, _, *indices = op.operands
    if anchor.position in (0, RESULT):
        return [anchor.split, None, *[None] * len(indices), anchor.split]
    if op.attributes["combine"] != "add":
        return None
    index_axes = gathered([None] * x.ndim, range(indices[0].ndim), op.attributes["axes"], op.attributes["batch"])
    axis = index_axes[anchor.split.axis] if anchor.position == 1 else anchor.split.axis
    return [SUM, anchor.split.on_axis(index_axes.index(axis)), *[anchor.split.on_axis(axis)] * len(indices), SUM]


_UNLABELLED: dict[str, Callable[[Operation, Anchor], Parts | None]] = {
    "iota": _iota,
    "reshape": _reshape,
    "slice": _slice,
    "update_slice": _update_slice,
    "pad": _pad,
    "concat": _concat,
    "gather": _gather,
    "scatter": _scatter,
}
