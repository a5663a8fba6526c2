"""A sequence of kernel calls and jumps that runs in native code from start to end."""

import bisect
import itertools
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


class Steering(NamedTuple):
    """A step that calls no kernel. `Control` says what its operands are."""

    control: driver.Control
    a: int
    b: int = 0
    c: int = 0


class Fault(NamedTuple):
    """A step that stopped the run. For a kernel: the index that `checked_index` found out of range, before wrapping."""

    step: int
    index: int  # type: ignore[assignment]
    size: int


class StepTable:
    """Steps whose sizes and addresses are read at each run from an int64 array of *cells*.

    `array_cells` are the cells that receive the data addresses of the arrays given to `run`. A step that is None
    does nothing, but keeps its number.
    """

    def __init__(
        self, steps: Iterable[Steering | tuple[int, int, int, Sequence[int]] | None], array_cells: Sequence[int]
    ) -> None:
        listed = list(steps)
        encoded = [[] if s is None else [*s] if isinstance(s, Steering) else [*s[:3], len(s[3]), *s[3]] for s in listed]
        self._starts = list(itertools.accumulate(map(len, encoded), initial=driver.TABLE_HEADER + len(array_cells)))
        cells = list(array_cells)
        for step, own in zip(listed, encoded, strict=True):
            if not isinstance(step, Steering):
                cells += [*own[1:3], *own[driver.STEP_HEADER :]]
            elif step.control in (driver.Control.JUMP_IF_ZERO, driver.Control.JUMP_IF_FALSE):
                cells.append(step.b)
                own[1] = self._starts[step.a]
            else:
                cells += own[1:]
        if min(cells, default=0) < 0:
            raise ValueError(f"a cell must not be negative, but one is {min(cells)}")
        self._cell_count, self._array_count = max(cells, default=-1) + 1, len(array_cells)
        words = [0] * driver.TABLE_HEADER + list(array_cells)
        words[driver.POOL] = POOL.address
        words[driver.ARRAY_TYPE] = id(np.ndarray)
        words[driver.TABLE_END] = self._starts[-1]
        words[driver.ARRAY_COUNT] = self._array_count
        words[driver.CELL_COUNT] = self._cell_count
        words[driver.MOST_ARGUMENTS] = max(map(len, encoded), default=0)
        words += itertools.chain.from_iterable(encoded)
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
            start, index, size = struct.unpack("3q", outcome)
            return Fault(bisect.bisect(self._starts, start) - 1, index, size)
        raise ValueError(
            f"a run needs at least {self._cell_count} contiguous int64 cells and {self._array_count} NumPy arrays, "
            f"but got {cells.dtype}{list(cells.shape)} and [{', '.join(type(array).__name__ for array in arrays)}]"
        )
