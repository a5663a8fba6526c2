"""The numbers that a kernel is called with, worked out from the sizes of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from pir import Value, dims
from pir.dims import Dim, SymDim
from pirkit.backend.codegen.blocks import Workload
from pirkit.backend.codegen.kernels import KernelSource, Routine
from pirkit.backend.loops.ir import BLOCK_SIZES, Kernel, Product, Temporary
from pirkit.backend.runtime.memory import aligned

# The work of a unit that may take a tenth of a second. That of a product is the more densely packed.
_LONG_WORK, _LONG_PRODUCT_WORK = 200_000_000, 2_000_000_000


class Scratch(NamedTuple):
    """A temporary's size in bytes."""

    size: Dim


class Words(NamedTuple):
    """A launch at one set of sizes."""

    cells: list[int]
    """The units, the units per task and the numbers."""
    scratch_bytes: int
    """For each thread."""
    is_long: bool
    """Whether Ctrl-C should not have to wait for the end of a unit."""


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
    def dims(self) -> list[Dim]:
        workload = self.workload
        numbers = (number.size if isinstance(number, Scratch) else number for number in self.numbers)
        return [workload.outer, *workload.blocked, *workload.widths, workload.work_per_row, *numbers]

    def words(self, sizes: Mapping[SymDim, int], threads: int) -> Words:
        blocking = self.workload.blocking(dims.evaluator(sizes), threads)
        size_of = dims.evaluator({**sizes, **dict(zip(BLOCK_SIZES, blocking.sizes, strict=False))})
        words, scratch = [blocking.units, blocking.units_per_task], 0
        for number in self.numbers:
            if isinstance(number, Scratch):
                words.append(scratch)
                scratch += aligned(size_of(number.size))
            else:
                words.append(size_of(number))
        return Words(words, scratch if blocking.units else 0, blocking.work_per_unit > self.long_work)
