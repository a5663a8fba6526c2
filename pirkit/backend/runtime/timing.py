"""Timing each kernel of a native call, by a step after it that reads the clock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.dtypes import Array
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.native import Step, load_kernels
from pirkit.backend.native.driver import NOW

# Adds the time since the last tick to a kernel's total, and 1 to the count after that.
TICK = f"""
def kernel(args, begin, end, scratch):
    clock = stack_words(2)
    last, total = word(args, 0), word(args, 1)
    now = {NOW}
    set_word(total, 0, word(total, 0) + now - word(last, 0))
    set_word(total, 1, word(total, 1) + 1)
    set_word(last, 0, now)
"""


class Stopwatch:
    """Its `cells` are those of the run, followed by its own."""

    def __init__(self, kernels: Sequence[Kernel], cells: Array) -> None:
        self._kernels, self._first_cell = kernels, len(cells)
        self._board = np.zeros((2 + len(kernels), 2), np.int64)
        rows = self._board.ctypes.data + self._board.strides[0] * np.arange(len(self._board))
        self.cells = np.concatenate([cells, [1], rows])

    def tick(self, kernel: int = -1) -> Step:
        """The step that follows the kernel of this number; without one, the first step."""
        one = self._first_cell
        return Step(load_kernels([TICK])[0], one, one, [one + 1, one + 3 + kernel])

    def add_to(self, timings: dict[Any, list[float]]) -> None:
        for kernel, (nanoseconds, count) in zip(self._kernels, self._board[2:].tolist(), strict=True):
            if count:
                timings.setdefault(kernel, []).append(nanoseconds / 1e9)
