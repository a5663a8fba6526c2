"""The numbers that a kernel is called with, worked out from the sizes of a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pir import Value, dims
from pir.dims import Atom, Dim, SymDim
from pirkit.backend.codegen.blocks import Workload
from pirkit.backend.codegen.kernels import KernelSource, Routine
from pirkit.backend.loops.ir import BLOCK_SIZES, Kernel, Temporary
from pirkit.backend.runtime.memory import aligned


def size_evaluator(sizes: Mapping[SymDim, int]) -> Callable[[Dim], int]:
    """`dims.evaluate` for many dims at the same sizes: each is worked out once."""
    known = {symbol.text: size for symbol, size in sizes.items()}

    def of_atom(atom: Atom) -> int:
        if atom.text not in known:
            if atom.kind == "symbol":
                return dims.evaluate(dims.from_atom(atom), sizes)  # raises, naming it
            first, *rest = map(size_of, atom.operands)
            known[atom.text] = max(first, 0) if not rest else first // rest[0] if rest[0] else 0
        return known[atom.text]

    def size_of(dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim.text not in known:
            known[dim.text] = sum(by * math.prod(map(of_atom, atoms)) for atoms, by in dim.terms.items())
        return known[dim.text]

    return size_of


class Scratch(NamedTuple):
    """A temporary's size in bytes."""

    size: Dim


class Launch(NamedTuple):
    """A kernel's call, but for its addresses. Equal layers of a model have equal launches."""

    workload: Workload
    numbers: tuple[Dim | Scratch, ...]

    @staticmethod
    def of(kernel: Kernel, source: KernelSource) -> Launch:
        numbers = [
            Scratch(argument.size * argument.dtype.itemsize) if isinstance(argument, Temporary) else argument
            for argument in source.arguments
            if not isinstance(argument, Value | Routine)
        ]
        return Launch(Workload.of(kernel), tuple(numbers))

    @property
    def dims(self) -> list[Dim]:
        workload = self.workload
        numbers = (number.size if isinstance(number, Scratch) else number for number in self.numbers)
        return [workload.outer, *workload.blocked, *workload.widths, workload.work_per_row, *numbers]

    def words(self, sizes: Mapping[SymDim, int], threads: int) -> tuple[list[int], int]:
        """The units, the units per task and the numbers; and the bytes of scratch that each thread needs."""
        blocking = self.workload.blocking(size_evaluator(sizes), threads)
        size_of = size_evaluator({**sizes, **dict(zip(BLOCK_SIZES, blocking.sizes, strict=False))})
        words, scratch = [blocking.units, blocking.units_per_task], 0
        for number in self.numbers:
            if isinstance(number, Scratch):
                words.append(scratch)
                scratch += aligned(size_of(number.size))
            else:
                words.append(size_of(number))
        return words, scratch if blocking.units else 0
