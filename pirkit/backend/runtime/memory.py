"""Where buffers live: packed into one arena if they die within a native call, else in arrays of their own."""

from __future__ import annotations

import bisect
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from pir.dtypes import Array, DType

ALIGNMENT = 64
RECYCLED_BYTES = 1 << 14
"""From here on, fresh pages and unaligned vectors cost more than keeping memory for the next run."""

_BYTE = np.dtype(np.uint8)
_SPARES = 2


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(sizes: Sequence[int], events: Iterable[tuple[bool, int]]) -> tuple[list[int], int]:
    """An offset for each buffer, and the arena's size. An event is the birth (True) or the death of a buffer."""
    offsets, top = [0] * len(sizes), 0
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    for is_birth, buffer in events:
        size = aligned(sizes[buffer])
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


class _Allocation:
    __slots__ = ("address", "memory", "size", "skipped")

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + ALIGNMENT, _BYTE)
        start = self.memory.ctypes.data
        self.address = aligned(start)
        self.skipped = self.address - start

    def references(self) -> int:
        return sys.getrefcount(self.memory)


_UNREFERENCED = _Allocation(0).references()


class Workspace:
    """The memory that one run works in, kept for the next. Runs at the same time each have their own."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.arena = _Allocation(0)
        self.bindings: dict[Hashable, Any] = {}
        self.undo: list[Any] = []
        """Functions that restore what this run overwrote in the program's state."""
        self.timings: dict[Any, list[float]] | None = None
        """If set, each kernel and host op runs by itself, and adds its seconds to its list here."""
        self._handed_out: dict[Hashable, deque[_Allocation]] = {}

    def grow(self, size: int) -> None:
        self.arena = _Allocation(0)  # so that the two never exist together
        self.arena = _Allocation(size)

    def new_array(self, purpose: Hashable, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        """Memory that an earlier run used for this purpose serves again, once no array refers to it any more."""
        spares = self._handed_out.get(purpose) or self._handed_out.setdefault(purpose, deque(maxlen=_SPARES))
        for allocation in spares:
            if size <= allocation.size <= 2 * size and allocation.references() == _UNREFERENCED:
                break
        else:
            # An array that grows from run to run, as a cache of keys does, finds room for a while.
            allocation = _Allocation(size + size // 4 if spares and spares[-1].size < size else size)
            spares.append(allocation)
        return np.ndarray(shape, dtype, allocation.memory, allocation.skipped)


class Slab(Workspace):
    """For one run whose results live and die together. In one allocation, they are large enough for huge pages."""

    def __init__(self, threads: int, sizes: Iterable[int]) -> None:
        super().__init__(threads)
        self._slab, self._used = _Allocation(sum(map(aligned, sizes))), 0

    def new_array(self, purpose: Hashable, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        start = self._used
        if start + size > self._slab.size:
            return super().new_array(purpose, shape, dtype, size)
        self._used += aligned(size)
        return np.ndarray(shape, dtype, self._slab.memory, self._slab.skipped + start)
