"""A sequence of kernel calls that runs in native code from start to end."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from . import driver
from .pool import POOL

_WORD = np.dtype(np.int64)


class Step(NamedTuple):
    """A kernel's address, and the cells that hold its count of work units, its units per task and its arguments."""

    kernel: int
    units: int
    grain: int
    arguments: Sequence[int]


class Fault(NamedTuple):
    """An index that `checked_index` found out of range, as it was before wrapping."""

    step: int
    index: int  # type: ignore[assignment]
    size: int


class StepTable:
    """Steps whose sizes and addresses are read at each run from an int64 array of *cells*.

    `array_cells` are the cells that receive the data addresses of the arrays given to `run`.
    """

    def __init__(self, steps: Iterable[tuple[int, int, int, Sequence[int]]], array_cells: Sequence[int]) -> None:
        listed = [Step(*step) for step in steps]
        cells = [*array_cells, *(cell for step in listed for cell in (step.units, step.grain, *step.arguments))]
        if min(cells, default=0) < 0:
            raise ValueError(f"a cell must not be negative, but one is {min(cells)}")
        self._cell_count, self._array_count = max(cells, default=-1) + 1, len(array_cells)
        words = [0] * driver.TABLE_HEADER + list(array_cells)
        words[driver.POOL] = POOL.address
        words[driver.ARRAY_TYPE] = id(np.ndarray)
        words[driver.STEP_COUNT] = len(listed)
        words[driver.ARRAY_COUNT] = self._array_count
        words[driver.CELL_COUNT] = self._cell_count
        words[driver.MOST_ARGUMENTS] = max((len(step.arguments) for step in listed), default=0)
        for step in listed:
            words += [step.kernel, step.units, step.grain, len(step.arguments), *step.arguments]
        self._drive = POOL.bind(np.array(words, _WORD))

    def run(
        self, cells: np.ndarray, arrays: Sequence[np.ndarray], threads: int, scratch_address: int, scratch_stride: int
    ) -> Fault | None:
        """Run the steps in order, without the GIL, and stop after the first that faults.

        A kernel is called once for each task, on at most its units per task. Thread t's scratch is at
        `scratch_address + t * scratch_stride`. Concurrent runs need cells and scratch of their own. Signal handlers
        run between tasks, and within those of a kernel `with_polls`. What they raise ends the run.
        """
        if threads > POOL.threads:
            POOL.grow(threads)
        outcome = cells.dtype != _WORD or self._drive(cells, threads, scratch_address, scratch_stride, *arrays)
        if not outcome:
            return None
        if isinstance(outcome, bytes):
            return Fault(*struct.unpack("3q", outcome))
        raise ValueError(
            f"a run needs at least {self._cell_count} contiguous int64 cells and {self._array_count} NumPy arrays, "
            f"but got {cells.dtype}{list(cells.shape)} and [{', '.join(type(array).__name__ for array in arrays)}]"
        )
