"""One rank's part of one primitive: the same op, with the sizes and positions in its attributes made local."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from passes.sharding.layout import Span, nothing
from pir import Operation, Tensor, dims, dtypes, scope
from pir.dims import Dim, Shape
from pir.ops import constant, gather_axes, pad_constant, slice_axes, where
from pir.ops.movement import reshaped
from pir.primitives.indexing import gathered
from pir.tensor import emit

Spans = Mapping[int, Span]


class Local(NamedTuple):
    """This rank's operands, and its spans of the split axes of each operand and, last, of the result."""

    operands: Sequence[Tensor]
    spans: Sequence[Spans]


def local_results(op: Operation, local: Local) -> list[Tensor]:
    if op.name in _ADAPTED and any(local.spans):
        return [_ADAPTED[op.name](op, local)]
    copy = scope.append_primitive(op.name, [operand.value for operand in local.operands], op.attributes)
    return [Tensor(result) for result in copy.results]


def narrowed(x: Tensor, spans: Spans) -> Tensor:
    window = [spans.get(axis, Span(0, size)) for axis, size in enumerate(x.shape)]
    return slice_axes(x, [span.start for span in window], [span.size for span in window])


def _result_shape(op: Operation, local: Local) -> Shape:
    spans = local.spans[-1]
    return tuple(spans[axis].size if axis in spans else size for axis, size in enumerate(op.result.shape))


def _shaped(op: Operation, local: Local) -> Tensor:
    return emit(op.name, *local.operands, shape=_result_shape(op, local))


def _iota(op: Operation, local: Local) -> Tensor:
    """It counts global positions, which is what keeps random draws the same on any mesh."""
    span = local.spans[-1][0]
    return emit("iota", size=span.size) + constant(span.start, dtypes.INT64)


def _window_starts(starts: Shape, steps: Sequence[int], tensor: Spans, window: Spans) -> Shape:
    """Where this rank's part of a window begins in its part of the tensor."""
    return tuple(
        start + window[axis].start * step - tensor[axis].start if axis in tensor else start
        for axis, (start, step) in enumerate(zip(starts, steps, strict=True))
    )


def _slice(op: Operation, local: Local) -> Tensor:
    steps = op.attributes["steps"]
    starts = _window_starts(op.attributes["starts"], steps, *local.spans)
    return emit("slice", *local.operands, starts=starts, sizes=_result_shape(op, local), steps=steps)


def _update_slice(op: Operation, local: Local) -> Tensor:
    (x, update), steps = local.operands, op.attributes["steps"]
    starts = _window_starts(op.attributes["starts"], steps, *local.spans[:2])
    return x if 0 in update.shape else emit("update_slice", x, update, starts=starts, steps=steps)


def _pad(op: Operation, local: Local) -> Tensor:
    x, value = local.operands
    low = _window_starts(op.attributes["low"], [1] * x.ndim, local.spans[-1], local.spans[0])
    high = tuple(size - before - own for size, before, own in zip(_result_shape(op, local), low, x.shape, strict=True))
    return emit("pad", x, value, low=low, high=high)


def _concat(op: Operation, local: Local) -> Tensor:
    """Symbolic parts add up to this rank's span, but not provably."""
    return reshaped(emit("concat", *local.operands, **op.attributes), _result_shape(op, local))


def _local_indices(op: Operation, spans: Spans, indices: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
    """The indices counted from this rank's spans, and which of them fall inside. None if no indexed axis is split."""
    shifted, inside = [], None
    for axis, index in zip(op.attributes["axes"], indices, strict=True):
        if axis in spans:
            # Looking the index up among the positions wraps it, and rejects it as one process would.
            positions = emit("iota", size=op.operands[0].shape[axis])
            index = gather_axes(positions, [index], [0], wrap=op.attributes["wrap"]) - _number(spans[axis].start)
            hit = (index >= 0) & (index < _number(spans[axis].size))
            inside = hit if inside is None else inside & hit
        shifted.append(index)
    return shifted, inside


def _number(dim: Dim) -> Tensor:
    return constant(dim, dtypes.INT64)


def _with_spare_row(x: Tensor, axes: Sequence[int]) -> Tensor:
    return pad_constant(x, [0] * x.ndim, [int(axis in axes) for axis in range(x.ndim)], constant(nothing(x.dtype)))


def _gather(op: Operation, local: Local) -> Tensor:
    (x, *indices), spans = local.operands, local.spans[0]
    axes, batch = op.attributes["axes"], op.attributes["batch"]
    indices, inside = _local_indices(op, spans, indices)
    if inside is None:
        return emit("gather", x, *indices, **op.attributes)
    x = _with_spare_row(x, [axis for axis in axes if axis in spans and not dims.is_nonnegative(x.shape[axis] - 1)])
    indices = [where(inside, index, 0) if axis in spans else index for axis, index in zip(axes, indices, strict=True)]
    inside = reshaped(inside, gathered([*x.shape[:batch], *[1] * (x.ndim - batch)], inside.shape, axes, batch))
    return where(inside, emit("gather", x, *indices, **op.attributes), constant(nothing(x.dtype)))


def _scatter(op: Operation, local: Local) -> Tensor:
    """Updates for other ranks land in a spare row."""
    (x, updates, *indices), spans, axes = local.operands, local.spans[0], op.attributes["axes"]
    indices, inside = _local_indices(op, spans, indices)
    if inside is None:
        return emit("scatter", x, updates, *indices, **op.attributes)
    indices = [
        where(inside, index, _number(x.shape[axis])) if axis in spans else index
        for axis, index in zip(axes, indices, strict=True)
    ]
    roomy = _with_spare_row(x, [axis for axis in axes if axis in spans])
    return slice_axes(emit("scatter", roomy, updates, *indices, **op.attributes), [0] * x.ndim, x.shape)


_ADAPTED: dict[str, Callable[[Operation, Local], Tensor]] = {
    "reshape": _shaped,
    "broadcast": _shaped,
    "stretch": _shaped,
    "iota": _iota,
    "slice": _slice,
    "update_slice": _update_slice,
    "pad": _pad,
    "concat": _concat,
    "gather": _gather,
    "scatter": _scatter,
}
