"""How a value lies on the mesh: placements, made exact by the span of each rank."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from passes.sharding.mesh import Over, Partial, Placement, ProcessMesh, Replicate, Seat, Shard
from pir import dims, dtypes
from pir.dims import Dim, SymDim
from pir.dtypes import Array, DType
from pir.primitives.collectives import PARTIAL
from pir.types import TensorType


class Span(NamedTuple):
    start: Dim
    size: Dim


@dataclass(frozen=True)
class Split:
    """Each member of a group holds one span of `axis`."""

    axis: int
    spans: tuple[Span, ...]
    is_window: bool = field(default=False, compare=False)
    """The spans are what a slice left of each shard, so most of them may be empty."""

    def on_axis(self, axis: int) -> Split:
        return self if axis == self.axis else replace(self, axis=axis)


@dataclass(frozen=True)
class Terms:
    """The value is what the members of a group hold, combined by this binary primitive."""

    combine: str


SUM = Terms("add")

Part = Split | Terms
Layout = tuple[tuple[Over, Part], ...]
"""Sorted by group. Groups share no mesh axis and splits no tensor axis. Along other mesh axes, ranks hold copies."""

WHOLE: Layout = ()


def as_layout(entries: Iterable[tuple[Over, Part | None]]) -> Layout:
    """Terms get an entry for each mesh axis, so that equal layouts compare equal."""
    found: dict[Over, Part] = {}
    for over, part in entries:
        if isinstance(part, Terms):
            found |= {(axis,): part for axis in over}
        elif part is not None:
            found[over] = part
    return tuple(sorted(found.items(), key=lambda entry: entry[0]))


def splits(layout: Layout) -> list[tuple[Over, Split]]:
    return [(over, part) for over, part in layout if isinstance(part, Split)]


def has_terms(layout: Layout) -> bool:
    return any(isinstance(part, Terms) for _, part in layout)


def mesh_axes(layout: Layout) -> set[int]:
    return {axis for over, _ in layout for axis in over}


def has_room(layout: Layout, over: Over, part: Part | None) -> bool:
    is_taken = isinstance(part, Split) and any(split.axis == part.axis for _, split in splits(layout))
    return not is_taken and mesh_axes(layout).isdisjoint(over)


def symbols_of(layout: Layout) -> set[SymDim]:
    return {s for _, split in splits(layout) for span in split.spans for dim in span for s in dims.symbols(dim)}


def even_split(mesh: ProcessMesh, over: Over, axis: int, size: Dim) -> Split:
    """What Shard means. Each further mesh axis splits the parts of the one before."""
    return Split(axis, _even_spans(size, tuple(mesh.shape[mesh_axis] for mesh_axis in over)))


@functools.lru_cache(maxsize=1024, typed=True)
def _even_spans(size: Dim, counts: tuple[int, ...]) -> tuple[Span, ...]:
    if not counts:
        return (Span(0, size),)
    count, spans = counts[0], []
    start: Dim = 0
    for member in range(count):
        length = (size + count - 1 - member) // count
        spans += [Span(start + inner.start, inner.size) for inner in _even_spans(length, counts[1:])]
        start += length
    return tuple(spans)


def evened(mesh: ProcessMesh, layout: Layout, value_type: TensorType) -> Layout:
    """The splits of `layout` as Shard would make them, and no terms."""
    return tuple((over, even_split(mesh, over, s.axis, value_type.shape[s.axis])) for over, s in splits(layout))


def marked_layout(mesh: ProcessMesh, placements: Sequence[int | str], value_type: TensorType) -> Layout:
    entries: list[tuple[Over, Part]] = []
    for placement in dict.fromkeys(placements):
        over = tuple(axis for axis, other in enumerate(placements) if other == placement and mesh.shape[axis] > 1)
        if over and isinstance(placement, int):
            entries.append((over, even_split(mesh, over, placement, value_type.shape[placement])))
        elif placement == PARTIAL:
            entries.append((over, additive(value_type.dtype)))
    return as_layout(entries)


def as_placements(mesh: ProcessMesh, layout: Layout) -> list[Placement]:
    placed = {
        axis: Shard(part.axis) if isinstance(part, Split) else Partial() for over, part in layout for axis in over
    }
    return [placed.get(axis, Replicate()) for axis in range(mesh.ndim)]


def additive(dtype: DType) -> Terms:
    """The terms in which a rank that has nothing to add holds `nothing(dtype)`."""
    return Terms("maximum") if dtype == dtypes.BOOL else SUM


def nothing(dtype: DType) -> Array:
    """What changes no sum. For floats that is -0.0, since 0.0 would turn -0.0 into 0.0."""
    return np.array(-0.0 if dtype in dtypes.FLOATS else 0).astype(dtype)


def own_spans(seat: Seat, layout: Layout) -> dict[int, Span]:
    """This rank's span of each axis that is split."""
    return {split.axis: split.spans[seat.position(over)] for over, split in splits(layout)}


def local_type(seat: Seat, layout: Layout, value_type: TensorType) -> TensorType:
    spans = own_spans(seat, layout)
    return value_type.with_shape(spans[axis].size if axis in spans else n for axis, n in enumerate(value_type.shape))


def holds_value(seat: Seat, layout: Layout) -> bool:
    """When a whole value becomes terms, the first member keeps it and the others hold nothing."""
    return all(seat.position(over) == 0 for over, part in layout if isinstance(part, Terms))
