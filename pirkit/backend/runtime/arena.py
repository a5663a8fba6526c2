"""The places of the buffers that are born and die within one native call."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pir.dtypes import Array
from pirkit.backend.runtime.memory import ALIGNMENT, aligned, with_room

Event = tuple[bool, int]
"""The birth (True) or the death of a buffer."""


class Layout(NamedTuple):
    """Buffers of one kind have one size. The layout serves while each kind's lies between its floor and its room."""

    offsets: Array
    size: int
    sizes: Sequence[int]
    """Those that it was made for."""
    floors: Sequence[int]
    rooms: Sequence[int]

    def suits(self, sizes: Sequence[int]) -> bool:
        return all(map(operator.le, sizes, self.rooms)) and all(map(operator.ge, sizes, self.floors))


def lay_out(sizes: Sequence[int], kinds: Sequence[int], events: Iterable[Event], earlier: Layout | None) -> Layout:
    """`kinds` says which of the sizes each buffer has. Those that creep up from an `earlier` layout get some room."""
    rooms = [aligned(size) for size in sizes]
    if earlier and all(room <= with_room(old) + ALIGNMENT for room, old in zip(rooms, earlier.rooms, strict=True)):
        rooms = [
            aligned(with_room(size)) if size > old_size else room
            for size, room, old_size in zip(sizes, rooms, earlier.sizes, strict=True)
        ]
    offsets, top = _pack([rooms[kind] for kind in kinds], events)
    return Layout(np.array(offsets, np.int64), top, sizes, [size // 2 for size in sizes], rooms)


def _pack(sizes: Sequence[int], events: Iterable[Event]) -> tuple[list[int], int]:
    """An offset for each buffer, and the arena's size."""
    offsets, top = [0] * len(sizes), 0
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    for is_birth, buffer in events:
        size = sizes[buffer]
        if size <= 0:
            continue
        if not is_birth:
            _release(gaps, offsets[buffer], offsets[buffer] + size)
            continue
        fitting = [(end - start, place) for place, (start, end) in enumerate(gaps) if end - start >= size]
        if fitting:
            place = min(fitting)[1]
            start, end = gaps[place]
            gaps[place : place + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
            top = start + size
        offsets[buffer] = start
    return offsets, top


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    first = last = bisect.bisect(gaps, (start, end))
    if last < len(gaps) and gaps[last][0] == end:
        end, last = gaps[last][1], last + 1
    if first and gaps[first - 1][1] == start:
        start, first = gaps[first - 1][0], first - 1
    gaps[first:last] = [(start, end)]
