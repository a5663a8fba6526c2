"""The numbers that a kernel is called with, worked out from the sizes of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pir import Value
from pir.dims import Dim, SymDim
from pirkit.backend.codegen.blocks import Workload
from pirkit.backend.codegen.kernels import KernelSource
from pirkit.backend.codegen.products.calls import Routine
from pirkit.backend.loops.ir import BLOCK_SIZES, Kernel, Product, Temporary
from pirkit.backend.runtime.formulas import formula, symbols_in
from pirkit.backend.runtime.memory import aligned

# The work of a unit that may take a tenth of a second. That of a product is the more densely packed.
_LONG_WORK, _LONG_PRODUCT_WORK = 200_000_000, 2_000_000_000


class Scratch(NamedTuple):
    """A temporary's size in bytes."""

    size: Dim


class Launch(NamedTuple):
    """A kernel's call, but for its addresses. Equal layers of a model have equal launches."""

    workload: Workload
    numbers: tuple[Dim | Scratch, ...]
    long_work: int

    @staticmethod
    def of(kernel: Kernel, source: KernelSource) -> Launch:
        numbers = [
            Scratch(argument.size * argument.dtype.itemsize) if isinstance(argument, Temporary) else argument
            for argument in source.arguments
            if not isinstance(argument, Value | Routine)
        ]
        has_product = any(isinstance(stage, Product) for stage in kernel.stages)
        return Launch(Workload.of(kernel), tuple(numbers), _LONG_PRODUCT_WORK if has_product else _LONG_WORK)

    @property
    def symbols(self) -> frozenset[SymDim]:
        return symbols_in(self).difference(BLOCK_SIZES)

    @property
    def cell_count(self) -> int:
        """Its cells are the units, the units per task and the numbers."""
        return 2 + len(self.numbers)


class Words(NamedTuple):
    """Some launches at one set of sizes."""

    cells: list[int]
    scratch_bytes: int
    """For each thread."""
    long_launches: list[Launch]
    """Those in which Ctrl-C should not have to wait for the end of a unit."""


class LaunchGroup:
    """Launches that depend on the same symbols, and so are worked out again together."""

    def __init__(self, launches: Sequence[Launch], symbols: Mapping[SymDim, int]) -> None:
        self._launches = []
        places = {**symbols, **{block: len(symbols) + axis for axis, block in enumerate(BLOCK_SIZES)}}
        for launch in launches:
            numbers = tuple(number.size if isinstance(number, Scratch) else number for number in launch.numbers)
            temporaries = [place - len(numbers) for place, n in enumerate(launch.numbers) if isinstance(n, Scratch)]
            self._launches.append((launch, formula(launch.workload, places), formula(numbers, places), temporaries))

    def words(self, sizes: tuple[int, ...], threads: int) -> Words:
        cells: list[int] = []
        most_scratch, long_launches = 0, []
        for launch, workload_at, numbers_at, temporaries in self._launches:
            blocking = workload_at(sizes).blocking(int, threads)
            cells += blocking.units, blocking.units_per_task
            cells += numbers_at(sizes + blocking.sizes)
            scratch = 0
            for place in temporaries:
                cells[place], scratch = scratch, scratch + aligned(cells[place])
            if scratch > most_scratch and blocking.units:
                most_scratch = scratch
            if blocking.work_per_unit > launch.long_work:
                long_launches.append(launch)
        return Words(cells, most_scratch, long_launches)
