"""The memory of a run: one arena for what dies within a native call, and a pool of arrays for the rest."""

from __future__ import annotations

import math
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from pir import Value
from pir.dims import Dim
from pir.dtypes import Array, DType

ALIGNMENT = 64
RECYCLED_BYTES = 1 << 14
"""From here on, fresh pages and unaligned vectors cost more than keeping memory for the next run."""

_BYTE = np.dtype(np.uint8)
_SPARE_SHARE, _LEAST_SPARE_BYTES = 4, 4 << 20

Request = tuple[Sequence[Any], Hashable, tuple[int, ...], DType, int]
"""The keys of some arrays, then their kind, shape, dtype and size in bytes. A kind has one size within a run."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def with_room(size: int) -> int:
    """What grows from run to run, as a cache of keys does, then finds room for a while."""
    return size + size // 4


class _Allocation:
    __slots__ = ("address", "last_run", "memory", "size", "skipped")

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + ALIGNMENT, _BYTE)
        start = self.memory.ctypes.data
        self.address = aligned(start)
        self.skipped, self.last_run = self.address - start, 0

    def references(self) -> int:
        return sys.getrefcount(self.memory)


_UNREFERENCED = _Allocation(0).references()


class ArrayPool:
    """Memory for arrays. It serves another array of its kind, in this run or a later one, once nothing refers to it.

    It holds what its arrays have needed at one time, and a little to spare so that unlike arrays need not evict each
    other in every run.
    """

    def __init__(self) -> None:
        self.spare_bytes: int | None = None
        self._kinds: defaultdict[Hashable, deque[_Allocation]] = defaultdict(deque)
        self._run = self._held = self._most_needed = self._limit = 0

    def begin_run(self, spare_bytes: int | None = None) -> None:
        """With `spare_bytes`, no more than that is spare, and no array gets more memory than it needs."""
        self._run += 1
        if self._held > self._limit or spare_bytes != self.spare_bytes:  # earlier results may have come back
            self.spare_bytes = spare_bytes
            self._make_room(0)

    def new(self, shape: tuple[int, ...], dtype: DType, kind: Hashable) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < RECYCLED_BYTES:
            return np.empty(shape, dtype)
        arrays: dict[None, Array] = {}
        self.fill(arrays, [([None], kind, shape, dtype, size)])
        return arrays[None]

    def copy(self, array: Array, kind: Hashable) -> Array:
        if array.nbytes < RECYCLED_BYTES:
            return array.copy()
        copy = self.new(array.shape, array.dtype, kind)
        np.copyto(copy, array)
        return copy

    def fill(self, arrays: dict[Any, Array], requests: Iterable[Request]) -> None:
        """Put a new array under each of the requests' keys."""
        missed: list[Request] = []
        for keys, kind, shape, dtype, size in requests:
            allocations, largest = self._kinds[kind], 2 * size if self.spare_bytes is None else size
            found = seen = 0
            for seen, allocation in enumerate(allocations, 1):  # noqa: B007
                if size <= allocation.size <= largest and sys.getrefcount(allocation.memory) == _UNREFERENCED:
                    allocation.last_run = self._run
                    arrays[keys[found]] = np.ndarray(shape, dtype, allocation.memory, allocation.skipped)
                    found += 1
                    if found == len(keys):
                        break
            else:
                missed.append((keys[found:], kind, shape, dtype, size))
            allocations.rotate(-seen)  # the next search goes on from here, so it mostly wastes no step
        if missed:
            self._allocate(arrays, missed)

    def _allocate(self, arrays: dict[Any, Array], requests: Sequence[Request]) -> None:
        sizes = [self._size_to_allocate(kind, size) for _, kind, _, _, size in requests]
        self._make_room(sum(size * len(request[0]) for size, request in zip(sizes, requests, strict=True)))
        for (keys, kind, shape, dtype, _), size in zip(requests, sizes, strict=True):
            for key in keys:
                allocation = _Allocation(size)
                allocation.last_run = self._run
                self._held += size
                self._kinds[kind].append(allocation)
                arrays[key] = np.ndarray(shape, dtype, allocation.memory, allocation.skipped)

    def _size_to_allocate(self, kind: Hashable, size: int) -> int:
        is_growing = self.spare_bytes is None and any(each.size < size for each in self._kinds[kind])
        return with_room(size) if is_growing else size

    def _make_room(self, size: int) -> None:
        """What the caller keeps of earlier runs' results is the caller's, and is soon forgotten."""
        unused, needed, lent, dropped = [], size, 0, set()
        for allocations in self._kinds.values():
            for allocation in allocations:
                if allocation.references() == _UNREFERENCED:
                    unused.append(allocation)
                elif allocation.last_run == self._run:
                    needed += allocation.size
                elif allocation.last_run < self._run - 1:
                    dropped.add(allocation)
                else:
                    lent += allocation.size
        self._most_needed = max(self._most_needed, needed)
        spare = max(self._most_needed // _SPARE_SHARE, _LEAST_SPARE_BYTES)
        self._limit = self._most_needed + (spare if self.spare_bytes is None else min(spare, self.spare_bytes))
        excess = needed + sum(allocation.size for allocation in unused) - self._limit
        if self.spare_bytes is None:  # a caller that feeds each run's results to the next always holds one set
            self._limit += lent
        for allocation in sorted(unused, key=lambda each: each.last_run) if excess > 0 else ():
            if excess > 0:
                dropped.add(allocation)
                excess -= allocation.size
        if dropped:
            kept = {kind: deque(a for a in each if a not in dropped) for kind, each in self._kinds.items()}
            self._kinds = defaultdict(deque, {kind: each for kind, each in kept.items() if each})
            self._held = sum(allocation.size for each in kept.values() for allocation in each)


class Slab(ArrayPool):
    """For one run whose results live and die together. In one allocation, they are large enough for huge pages."""

    def __init__(self, sizes: Iterable[int]) -> None:
        super().__init__()
        self._slab, self._used = _Allocation(sum(map(aligned, sizes))), 0

    def fill(self, arrays: dict[Any, Array], requests: Iterable[Request]) -> None:
        for keys, kind, shape, dtype, size in requests:
            for key in keys:
                if self._used + size > self._slab.size:
                    super().fill(arrays, [([key], kind, shape, dtype, size)])
                else:
                    arrays[key] = np.ndarray(shape, dtype, self._slab.memory, self._slab.skipped + self._used)
                    self._used += aligned(size)


class Workspace:
    """The memory that one run works in, kept for the next. Runs at the same time each have their own."""

    def __init__(self, threads: int, pool: ArrayPool) -> None:
        self.threads, self.pool = threads, pool
        self.arena = _Allocation(0)
        self.bindings: dict[Hashable, Any] = {}
        self.latest: dict[Hashable, Any] = {}
        """Of each segment, the binding that was made last. The next keeps what it can of that."""
        self.undo: list[Any] = []
        """Functions that restore what this run overwrote in the program's state."""
        self.timings: dict[Any, list[float]] | None = None
        """If set, each kernel and host op runs by itself, and adds its seconds to its list here."""

    def grow(self, size: int) -> None:
        self.arena = _Allocation(0)  # so that the two never exist together
        self.arena = _Allocation(size)


def bytes_of(value: Value) -> Dim:
    return value.type.size * value.dtype.itemsize


def kind_of(value: Value) -> Hashable:
    """That of its array in the pool. A text is quicker to look up than a dim."""
    return str(bytes_of(value))
