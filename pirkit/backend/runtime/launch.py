"""The numbers that a kernel is called with, worked out from the sizes of a run."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pir import Value, dims
from pir.dims import Dim, SymDim
from pirkit.backend.codegen.blocks import Blocking, Workload
from pirkit.backend.codegen.kernels import KernelSource
from pirkit.backend.codegen.products.calls import Routine
from pirkit.backend.loops.ir import BLOCK_SIZES, Kernel, Product, Temporary
from pirkit.backend.runtime.formulas import formula, symbols_in
from pirkit.backend.runtime.memory import aligned

# The work of a unit that may take a tenth of a second. That of a product is the more densely packed.
_LONG_WORK, _LONG_PRODUCT_WORK = 200_000_000, 2_000_000_000
# In a loop it pays to share a smaller product: the workers are awake, and each keeps its panels in its own cache.
_LOOP_WEIGHT = 4


class Scratch(NamedTuple):
    """A temporary's size in bytes."""

    size: Dim


class Launch(NamedTuple):
    """A kernel's call, but for its addresses. Equal layers of a model have equal launches."""

    workload: Workload
    numbers: tuple[Dim | Scratch, ...]
    long_work: int

    @staticmethod
    def of(kernel: Kernel, source: KernelSource, is_in_loop: bool) -> Launch:
        numbers = [
            Scratch(argument.size * argument.dtype.itemsize) if isinstance(argument, Temporary) else argument
            for argument in source.arguments
            if not isinstance(argument, Value | Routine)
        ]
        has_product = any(isinstance(stage, Product) for stage in kernel.stages)
        workload, weight = Workload.of(kernel), _LOOP_WEIGHT if is_in_loop and has_product else 1
        workload = workload._replace(work_per_row=weight * workload.work_per_row)
        return Launch(workload, tuple(numbers), weight * (_LONG_PRODUCT_WORK if has_product else _LONG_WORK))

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
    choice: _Choice

    @property
    def long_launches(self) -> list[Launch]:
        """Those in which Ctrl-C should not have to wait for the end of a unit."""
        return self.choice.long_launches


class _Choice(NamedTuple):
    """The blocks of some launches. They are kept while the extents and the work grow by no more than a sixteenth."""

    blockings: list[Blocking]
    long_launches: list[Launch]
    least: Sequence[int]
    most: Sequence[int]

    def suits(self, measures: Sequence[int]) -> bool:
        return all(map(operator.le, self.least, measures)) and all(map(operator.le, measures, self.most))


class LaunchGroup:
    """Launches that depend on the same symbols, and so are worked out again together."""

    def __init__(self, launches: Sequence[Launch], symbols: Mapping[SymDim, int]) -> None:
        self._launches, self._formulas = launches, []
        places = {**symbols, **{block: len(symbols) + axis for axis, block in enumerate(BLOCK_SIZES)}}
        for launch in launches:
            numbers = tuple(number.size if isinstance(number, Scratch) else number for number in launch.numbers)
            temporaries = [place - len(numbers) for place, n in enumerate(launch.numbers) if isinstance(n, Scratch)]
            counts = map(dims.ceil_divide, launch.workload.blocked, BLOCK_SIZES)
            self._formulas.append(
                (formula((launch.workload.outer, *counts), places), formula(numbers, places), temporaries)
            )
        workloads = tuple(launch.workload for launch in launches)
        measures = {
            dim
            for each in workloads
            for dim in (each.outer, *each.blocked, *each.widths, each.work_per_row, each.depth)
        }
        self._workloads_at = formula(workloads, places)
        self._measures_at = formula(tuple(dim for dim in measures if isinstance(dim, SymDim)), places)

    def words(self, sizes: tuple[int, ...], threads: int, earlier: Words | None) -> Words:
        measures = self._measures_at(sizes)
        choice = (
            earlier.choice if earlier and earlier.choice.suits(measures) else self._choose(sizes, threads, measures)
        )
        cells: list[int] = []
        most_scratch = 0
        for (counts_at, numbers_at, temporaries), (blocks, units, grain, _) in zip(
            self._formulas, choice.blockings, strict=True
        ):
            with_blocks, is_one_task = sizes + blocks, grain >= units
            units = units and math.prod(counts_at(with_blocks))
            cells += units, units if is_one_task else grain
            cells += numbers_at(with_blocks)
            scratch = 0
            for place in temporaries:
                cells[place], scratch = scratch, scratch + aligned(cells[place])
            if units == 1:  # the caller runs it alone, and may use the scratch of all threads
                scratch = aligned(-(-scratch // threads))
            if scratch > most_scratch and units:
                most_scratch = scratch
        return Words(cells, most_scratch, choice)

    def _choose(self, sizes: tuple[int, ...], threads: int, measures: Sequence[int]) -> _Choice:
        blockings = [workload.blocking(int, threads) for workload in self._workloads_at(sizes)]
        pairs = zip(self._launches, blockings, strict=True)
        long_launches = [launch for launch, blocking in pairs if blocking.work_per_unit > launch.long_work]
        return _Choice(blockings, long_launches, measures, [measure + measure // 16 for measure in measures])
