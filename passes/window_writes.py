"""A write to a part of a window, as in `cache[layer][position] = row`, becomes one write to the whole tensor.

Indexing builds such a write in three steps: read the window, write into it, store it back. That copies the window
twice, where a single write can be done in place and costs only what it writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Tensor, Value, dims
from pir.dims import Dim, Shape
from pir.ops import arange, gather_axes, iota
from pir.ops.indexing import scatter_axes
from pir.ops.movement import reshaped, transposed
from pir.rewrite import Custom, Driver, Match, Rewrite
from pir.tensor import emit

_SCATTER_SLOWDOWN = 8
"""Roughly how many elements can be copied in the time that scattering one takes."""


class _Span(NamedTuple):
    start: Dim
    size: Dim
    step: int


class _Write(NamedTuple):
    target: Value
    places: list[_Span | Value]
    """For each axis of the target, a span or an array of positions. The arrays have one shape."""
    content: Value

    @property
    def indexed(self) -> list[int]:
        return [axis for axis, place in enumerate(self.places) if isinstance(place, Value)]

    @property
    def index_shape(self) -> Shape:
        return next((place.shape for place in self.places if isinstance(place, Value)), ())

    @property
    def sizes(self) -> list[Dim]:
        return [place.size if isinstance(place, _Span) else 1 for place in self.places]


def merge_window_writes(block: Block) -> None:
    """Rewrite the lowered `block` and its regions."""
    Driver([Rewrite(_one_write, [Custom(("update_slice", "scatter"), _find)], bitwise=True)], once=True).run(block.ops)
    remove_dead_ops(block)


def _find(op: Operation) -> Iterator[Match]:
    outer = _as_write(op)
    inner_op = before_reshapes(outer.content).op if outer and not outer.index_shape else None
    inner = _as_write(inner_op) if inner_op and inner_op.block is op.block else None
    if outer and inner_op and inner:
        read = before_reshapes(inner.target).op
        if read and _reads_window(read, outer) and (axes := _window_axes(outer, inner)) and _pays(outer, inner, axes):
            yield Match((op.result, inner_op.result), inner_op, (read, outer, inner, axes))


def _one_write(read: Operation, outer: _Write, inner: _Write, axes: dict[int, int]) -> tuple[Tensor, Tensor]:
    """The whole, and the written window, whose other users now read it from the whole."""
    merged = _merged(outer, inner, axes)
    again = emit(read.name, merged, *map(Tensor, read.operands[1:]), **read.attributes)
    return merged, reshaped(again, inner.target.shape)


def _as_write(op: Operation) -> _Write | None:
    if op.name == "update_slice":
        target, content = op.operands
        return _Write(target, [*map(_Span, op.attributes["starts"], content.shape, op.attributes["steps"])], content)
    if op.name == "scatter" and op.attributes["combine"] == "set" and (places := _indexed_places(op, op.operands[2:])):
        return _Write(op.operands[0], places, op.operands[1])
    return None


def _indexed_places(op: Operation, indices: tuple[Value, ...]) -> list[_Span | Value] | None:
    """Of a gather or a scatter such as indexing builds."""
    axes = op.attributes["axes"]
    if op.attributes["batch"] or not op.attributes["wrap"] or list(axes) != sorted(axes):
        return None
    by_axis = dict(zip(axes, indices, strict=True))
    return [by_axis.get(axis, _Span(0, size, 1)) for axis, size in enumerate(op.operands[0].shape)]


def before_reshapes(value: Value) -> Value:
    while value.op and value.op.name == "reshape":
        value = value.op.operands[0]
    return value


def _reads_window(read: Operation, write: _Write) -> bool:
    if read.operands[:1] != (write.target,):
        return False
    if read.name == "slice":
        return write.places == [*map(_Span, *(read.attributes[name] for name in ("starts", "sizes", "steps")))]
    return read.name == "gather" and write.places == _indexed_places(read, read.operands[1:])


def _window_axes(outer: _Write, inner: _Write) -> dict[int, int] | None:
    """From the whole's axes to the window's, if the two differ only in axes of size 1 that the write covers."""
    of_whole = [axis for axis, size in enumerate(outer.sizes) if size != 1]
    of_window = [axis for axis, size in enumerate(inner.target.shape) if size != 1]
    if [outer.sizes[axis] for axis in of_whole] != [inner.target.shape[axis] for axis in of_window]:
        return None
    others = (place for axis, place in enumerate(inner.places) if axis not in of_window)
    if not all(isinstance(place, _Span) and place.size == 1 for place in others):
        return None
    return dict(zip(of_whole, of_window, strict=True))


def _pays(outer: _Write, inner: _Write, axes: dict[int, int]) -> bool:
    """A scatter needs a position for each element along an axis that it covers in part, so it must be small."""
    partial = (inner.sizes[own] not in (1, outer.target.shape[axis]) for axis, own in axes.items())
    if not (outer.indexed or inner.indexed) or not any(partial):
        return True
    written, window = inner.content.type.size, inner.target.type.size
    return dims.dim_min(written * _SCATTER_SLOWDOWN, window) == written * _SCATTER_SLOWDOWN


def _merged(outer: _Write, inner: _Write, axes: dict[int, int]) -> Tensor:
    places = list(outer.places)
    for axis, own in axes.items():
        window, part = places[axis], inner.places[own]
        assert isinstance(window, _Span)
        if isinstance(part, _Span):
            places[axis] = _Span(window.start + window.step * part.start, part.size, window.step * part.step)
        elif window == (0, outer.target.shape[axis], 1):
            places[axis] = part
        else:  # the gather checks the positions against the window's size
            places[axis] = gather_axes(window.start + window.step * arange(window.size), [Tensor(part)], [0]).value
    content = Tensor(inner.content)
    if inner.indexed:
        first = inner.indexed[0]
        content = _moved_to_front(content, range(first, first + len(inner.index_shape)))
    return _written(Tensor(outer.target), places, content, inner.index_shape)


def _written(target: Tensor, places: list[_Span | Value], content: Tensor, index_shape: Shape) -> Tensor:
    """`content` holds the axes of the index arrays first, then those of the spans."""
    spans = {axis: place for axis, place in enumerate(places) if isinstance(place, _Span)}
    content = reshaped(content, [*index_shape, *(span.size for span in spans.values())])
    if len(spans) == len(places):
        starts, _, steps = zip(*spans.values(), strict=True)
        return emit("update_slice", target, content, starts=starts, steps=steps)
    partial = [axis for axis, span in spans.items() if span != (0, target.shape[axis], 1)]
    shape = [*index_shape, *(spans[axis].size for axis in partial)]
    indices = {}
    for axis, place in enumerate(places):
        if isinstance(place, Value):
            indices[axis] = reshaped(Tensor(place), [*place.shape, *[1] * len(partial)])
        elif axis in partial:
            indices[axis] = place.start + place.step * iota(shape, len(index_shape) + partial.index(axis))
    # A scatter wants the axes of its index arrays where the first of them stands.
    in_content = {axis: len(index_shape) + position for position, axis in enumerate(spans)}
    whole = [in_content[axis] for axis in spans if axis not in partial]
    first = min(indices)
    order = [*whole[:first], *range(len(index_shape)), *(in_content[axis] for axis in partial), *whole[first:]]
    return scatter_axes(target, transposed(content, order), list(indices.values()), list(indices))


def _moved_to_front(x: Tensor, axes: range) -> Tensor:
    return transposed(x, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
