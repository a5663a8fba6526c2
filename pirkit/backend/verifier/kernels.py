"""Within kernels, at the sizes of a run: each element that is read exists and has been written.

Rows may run in any order and on any thread. So no two may write one element, and of a buffer that its own kernel
writes, a row may read only what it wrote itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from pir import Value, dims
from pir.dims import Dim, Sizes
from pirkit.backend.codegen.blocks import Workload
from pirkit.backend.loops.index import Start
from pirkit.backend.loops.ir import BLOCK_SIZES, Buffer, Checked, Kernel, Stage, Store, Temporary, data_in
from pirkit.backend.verifier.accesses import Access, Accesses
from pirkit.backend.verifier.failure import failure
from pirkit.backend.verifier.footprints import Footprint


def verify_kernels(kernels: Sequence[Kernel], in_place: Collection[Value], sizes: Sizes, threads: int) -> None:
    """The values `in_place` start as the value that they overwrite. The kernels must write all of every other."""
    size_of = dims.evaluator(sizes)
    coverage = _Coverage(in_place, size_of)
    for kernel in kernels:
        blocking = Workload.of(kernel).blocking(size_of, threads)
        if blocking.units:
            blocks = dict(zip(BLOCK_SIZES, blocking.sizes, strict=False))
            for write in _Unit(kernel, dims.evaluator({**sizes, **blocks}), coverage).verified_writes():
                coverage.add(write)
    for kernel in kernels:
        for value in kernel.writes:
            if value not in coverage:
                raise failure(kernel, "leaves some of {} unwritten", value)


class _Coverage:
    """The values that are wholly written. Pieces make a whole if their places have its count and its sum."""

    def __init__(self, whole: Collection[Value], size_of: Callable[[Dim], int]) -> None:
        self._whole, self._size_of = set(whole), size_of
        self._counts: Counter[Value] = Counter()
        self._doubled_sums: Counter[Value] = Counter()

    def __contains__(self, buffer: Buffer) -> bool:
        return isinstance(buffer, Value) and (buffer in self._whole or self._size_of(buffer.type.size) == 0)

    def add(self, write: Access) -> None:
        value, places = write.buffer, write.footprint
        if isinstance(value, Value) and places.separated() == places.terms.keys():
            self._counts[value] += places.points
            self._doubled_sums[value] += places.points * (places.low + places.high)
            size = self._size_of(value.type.size)
            if (self._counts[value], self._doubled_sums[value]) == (size, size * (size - 1)):
                self._whole.add(value)


class _Unit:
    """Follows any one of a kernel's units through the stages."""

    def __init__(self, kernel: Kernel, size_of: Callable[[Dim], int], written_before: _Coverage) -> None:
        self._kernel, self._size_of, self._written_before = kernel, size_of, written_before
        self._accesses = Accesses(kernel, size_of)
        self._rows = [axis for axis in (*kernel.outer, *kernel.blocked) if size_of(axis.extent) > 1]
        blocks = zip(kernel.blocked, BLOCK_SIZES, strict=False)
        self._rows_in_block = [Start(axis) for axis, size in blocks if axis in self._rows and size_of(size) > 1]
        self._writes: list[Access] = []

    def verified_writes(self) -> list[Access]:
        for stage in self._kernel.stages:
            accesses = self._accesses.of(stage)
            for number, access in enumerate(accesses):
                if access.is_write:
                    self._verify_write(access)
                else:
                    self._verify_read(access, accesses[:number], accesses[number:])
            if isinstance(stage, Stage):
                self._verify_lanes(stage)
            self._writes += [access for access in accesses if access.is_write and not access.is_spill]
        return self._writes

    def _verify_write(self, write: Access) -> None:
        buffer, places = write.buffer, write.footprint
        self._require(isinstance(buffer, Temporary) or buffer in self._kernel.writes, "does not list {}", buffer)
        self._require(self._is_inside(buffer, places.low, places.high), "writes outside {}", buffer)
        rows = places.terms if write.is_spill else self._rows_of(buffer)
        apart = places.separated()
        digits = [digit for digit in apart if isinstance(digit, Checked)]
        for axis in self._rows:
            if math.prod(places.terms[d].extent for d in digits if d.digit_of is axis) == self._size_of(axis.extent):
                apart.add(axis)
        self._require(apart.issuperset(rows), "writes an element of {} from two rows", buffer)

    def _verify_read(self, read: Access, earlier: list[Access], later: list[Access]) -> None:
        """`earlier` and `later` are the other accesses of its stage."""
        buffer, places = read.buffer, read.footprint
        is_own = isinstance(buffer, Temporary) or buffer in self._kernel.writes
        self._require(is_own or buffer in self._kernel.reads, "does not list {}", buffer)
        if not self._is_inside(buffer, places.low, places.high):
            if (bounds := places.bounds_where(read.margins)) is None:
                return
            self._require(self._is_inside(buffer, *bounds), "reads outside {}", buffer)
        if not is_own:
            return
        before, after = ([a.footprint for a in part if a.is_write and a.buffer is buffer] for part in (earlier, later))
        accumulates = not before and after == [places] and read.is_fresh
        self._require(accumulates or not (before or after), "reads {} in the loop that writes it", buffer)
        is_written = any(self._same_row_wrote(buffer, w.footprint, places) for w in self._writes if w.buffer is buffer)
        is_written = is_written or (accumulates and buffer in self._written_before)
        self._require(is_written, "reads an element of {} that its row has not written", buffer)

    def _verify_lanes(self, stage: Stage) -> None:
        """If the loop that runs in vectors is over rows, those are known to lie apart."""
        if stage.sequential or not stage.loops or (last := stage.vectorised) in self._kernel.blocked:
            return
        if all(self._size_of(axis.extent) for axis in stage.loops) and self._size_of(last.extent) > 1:
            for store in (statement for statement in stage.statements if type(statement) is Store):
                lie_apart = self._size_of(store.index.stride(last)) != 0 and not data_in(store.index)
                self._require(lie_apart, "writes an element of {} from two lanes", store.buffer)

    def _same_row_wrote(self, buffer: Buffer, written: Footprint, read: Footprint) -> bool:
        rows = self._rows_of(buffer)
        is_same_row = all(written.stride(row) == read.stride(row) for row in rows)
        return is_same_row and written.without(rows).includes(read.without(rows))

    def _rows_of(self, buffer: Buffer) -> Sequence[Hashable]:
        """The variables that tell apart the rows which share a buffer. Each unit has its own temporaries."""
        return self._rows_in_block if isinstance(buffer, Temporary) else self._rows

    def _is_inside(self, buffer: Buffer, low: int, high: int) -> bool:
        return low >= 0 and high < self._size_of(buffer.size if isinstance(buffer, Temporary) else buffer.type.size)

    def _require(self, condition: bool, problem: str, buffer: Buffer) -> None:
        if not condition:
            raise failure(self._kernel, problem, buffer)
