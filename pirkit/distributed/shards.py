"""Between whole arrays and this rank's shards of them, for inputs, outputs and state."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from passes.sharding.layout import WHOLE, Layout, Split, holds_value, nothing, own_spans
from passes.sharding.mesh import ProcessMesh, Seat
from passes.sharding.moves import moves_to_whole
from pir import dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.state import State
from pir.types import TensorType
from pirkit.distributed.job import this_job
from pirkit.formats.pir_file import InFile, block_checksums

_SAVING = "saving a program that has sharded state"


def window(seat: Seat, layout: Layout, ndim: int, sizes: Sizes) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole."""
    index = [slice(None)] * ndim
    for axis, (start, size) in own_spans(seat, layout).items():
        index[axis] = slice(dims.evaluate(start, sizes), dims.evaluate(start + size, sizes))
    return tuple(index)


def as_term(part: Array, seat: Seat, layout: Layout) -> Array:
    """Of the ranks that hold a value as terms, one has all of it."""
    return part if holds_value(seat, layout) else np.full_like(part, nothing(part.dtype))


def assembled(part: Array, seat: Seat, layout: Layout, whole_type: TensorType, sizes: Sizes) -> Array:
    """The whole. Every rank must call it."""
    for move in moves_to_whole(layout, whole_type):
        group, old = this_job().group(seat, move.over), move.old
        if isinstance(old, Split):
            spans = [(dims.evaluate(start, sizes), dims.evaluate(size, sizes)) for start, size in old.spans]
            part = group.all_gather(part, axis=old.axis, spans=spans, size=sum(size for _, size in spans))
        elif old:
            (part,) = group.all_reduce(part, combine=old.combine)
    return part


@dataclass(frozen=True)
class OnRanks:
    """The Remainder of a state entry that lies on a mesh."""

    mesh: ProcessMesh
    layout: Layout
    type: TensorType
    seat: Seat = field(compare=False)

    @property
    def needs_other_ranks(self) -> bool:
        return self.layout != WHOLE

    def whole(self, name: str, held: Array | None) -> Array:
        assert held is not None
        if not self.needs_other_ranks:
            return held
        job = this_job()
        with job.lock:
            job.meet(f"reading the sharded state {name!r}")
            with job.aborting_on_error():
                return assembled(held, self.seat, self.layout, self.type, {}).copy()  # out of recycled memory

    @contextmanager
    def saving(self, path: Path) -> Iterator[bool]:
        """Whether this rank is the first of those that name `path`, and so writes it. All return or raise together."""
        job = this_job()
        with job.lock:
            paths = job.meet(_SAVING, os.path.abspath(path))
            with job.sharing_errors(_SAVING):
                yield paths.index(paths[job.rank]) == job.rank
            job.meet(_SAVING)


def misplaced(state: State, places: Mapping[str, OnRanks]) -> dict[str, int | None]:
    """The entries that are not where they belong, each with a checksum, or None if it lies on a mesh already."""
    found: dict[str, int | None] = {}
    for name, place in places.items():
        array, rest = state.held(name)
        if isinstance(rest, InFile):
            found[name] = hash(tuple(rest.checksums(name)))
        elif isinstance(rest, OnRanks):
            if rest != place:
                found[name] = None
        elif array is not None or rest is not None:
            found[name] = hash(tuple(block_checksums(state.peek(name))))
    return found


def put_in_place(state: State, name: str, place: OnRanks) -> None:
    """Keep only this rank's shard of an entry. Every rank must call it."""
    index = window(place.seat, place.layout, place.type.ndim, {})
    rest = state.held(name)[1]
    if isinstance(rest, InFile):
        part = rest.part(name, index)
    else:
        part = np.array(state.peek(name)[index], order="C") if place.layout != WHOLE else state.share(name)
    state.hold({name: (as_term(part, place.seat, place.layout), place)})
