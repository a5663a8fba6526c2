"""Compiling within a memory budget: the variant that recomputes least among those whose planned peak fits."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from passes.checkpoints import Costs, recomputing_variants
from pir import Operation, PirError, Program, Value, dims
from pir.dims import Dim, Sizes
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.forks import ForkSafe
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.executable import Executable
from pirkit.backend.pickling import Recompilable
from pirkit.backend.preparation import lowered_copy
from pirkit.backend.runtime.inputs import Inputs
from pirkit.backend.runtime.peak import OverBudget, Peak

_VIEWS = frozenset({"reshape", "transpose", "broadcast", "identity", "barrier", "constant", "iota", "dim_value"})
_MOST_CHOICES = 1024


class MemoryBudgetError(PirError, MemoryError, ValueError):
    """No choice of what to recompute brings the planned peak within the budget."""


def compile_within_budget(prog: Program, threads: int | None, memory_budget: Any) -> BudgetedExecutable:
    """With static sizes the choice is made now; otherwise at the first call with each set of sizes."""
    if isinstance(memory_budget, bool) or not isinstance(memory_budget, Real) or not float(memory_budget) >= 0:
        raise ArgumentError(f"compile: memory_budget must be a number of bytes, but is {memory_budget!r}")
    lowered = lowered_copy(prog)
    executable = BudgetedExecutable(lowered, threads, float(memory_budget))
    inputs = lowered.inputs
    if not any(value.type.symbols for value in inputs.values()) and not executable.depends_on_data:
        executable.peak_bytes({name: np.zeros(x.shape, x.dtype) for name, x in inputs.items()})
    return executable


class BudgetedExecutable(Recompilable):
    """An executable that runs, for each set of sizes, a variant of the program that fits the budget."""

    def __init__(self, lowered: Program, threads: int | None, budget: float) -> None:
        self._lowered, self._budget = lowered, budget
        self._plain = self._latest = Executable(lowered, threads, budget)
        self.threads = self._plain.threads
        self._inputs = Inputs(lowered.inputs)
        self._by_sizes: dict[tuple[int, ...], tuple[Executable, Peak]] = {}
        self._held = Peak()
        """The most that the latest variant's runs have planned since it last let go of its memory."""
        self._turns = ForkSafe()
        self.depends_on_data = any(op.defines for op in lowered.walk())

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        anew = False
        while True:
            try:
                return self._choice_for(feed, anew)[0](feed)
            except OverBudget:  # the run has been undone
                anew = True

    def peak_bytes(self, feed: Mapping[str, Any]) -> int:
        """The planned peak of a run on `feed`."""
        return sum(self._choice_for(feed, anew=self.depends_on_data)[1])

    def source(self) -> str:
        """The kernels of the variant that was chosen last."""
        return self._latest.source()

    def release_memory(self) -> None:
        """Let go of what earlier runs worked in."""
        with self._turns.lock:
            self._latest.release_memory()
            self._held = Peak()

    def _choice_for(self, feed: Mapping[str, Any], anew: bool) -> tuple[Executable, Peak]:
        _, sizes = self._inputs.bind(feed)
        key = tuple(sizes.values())
        with self._turns.lock:
            if anew or key not in self._by_sizes:
                if self.depends_on_data:  # choosing takes runs of its own
                    self._latest.release_memory()
                if len(self._by_sizes) >= _MOST_CHOICES:
                    self._by_sizes.clear()
                self._by_sizes[key] = self._choose(feed, sizes)
            self._switch_to(*self._by_sizes[key])
            return self._by_sizes[key]

    def _switch_to(self, variant: Executable, peak: Peak) -> None:
        """Memory stays with a variant from run to run, so what other sizes left counts against the budget too."""
        held = self._held.joined(peak)
        if variant is not self._latest or sum(held) > self._budget:
            self._latest.release_memory()
            held = peak
        variant.spare_bytes = 0 if self.depends_on_data else int(min(self._budget - sum(held), sys.maxsize))
        self._latest, self._held = variant, held

    def _choose(self, feed: Mapping[str, Any], sizes: Sizes) -> tuple[Executable, Peak]:
        plain_peak = least = sum(peak := self._plain.planned(feed))
        if plain_peak <= self._budget:
            return self._plain, peak
        # The search is slow, and a variant that suited other sizes mostly suits these.
        for earlier in dict.fromkeys(variant for variant, _ in self._by_sizes.values()):
            if sum(peak := earlier.planned(feed)) <= self._budget:
                return earlier, peak
        known: Sizes = defaultdict(lambda: 1, sizes)  # a size that depends on data is not known yet
        for variant in recomputing_variants(self._lowered, costs_at(known)):
            executable = Executable(variant, self.threads, self._budget)
            least = min(least, sum(peak := executable.planned(feed)))
            if least <= self._budget:
                return executable, peak
        given = f" at {', '.join(f'{symbol} = {size}' for symbol, size in sizes.items())}" if sizes else ""
        more = " or more" if self.depends_on_data else ""
        raise MemoryBudgetError(
            f"the memory_budget of {int(self._budget):,} bytes cannot be met{given}: the planned peak is "
            f"{plain_peak:,} bytes{more}, and the least that recomputing reaches is {least:,}{more}; "
            "raise the budget, or use a smaller batch"
        )


def costs_at(sizes: Sizes) -> Costs:
    return Costs(functools.partial(_memory, sizes=sizes), functools.partial(_work, sizes=sizes))


def _count(size: Dim, sizes: Sizes) -> int:
    return max(dims.evaluate(size, {symbol: sizes[symbol] for symbol in dims.symbols(size)}), 1)


def _memory(value: Value, sizes: Sizes) -> int:
    return _count(value.type.size, sizes) * value.dtype.itemsize


def _work(op: Operation, sizes: Sizes) -> int:
    """Roughly the instructions that the op takes."""
    if op.name in _VIEWS:
        return 0
    elements = _count(op.result.type.size, sizes)
    if op.name == "matmul":
        return elements * _count(op.operands[0].shape[-1], sizes)
    if op.name == "conv":
        return elements * _count(dims.product(op.operands[1].shape[1:]), sizes)
    if op.name.startswith("reduce_"):
        return _count(op.operands[0].type.size, sizes)
    return elements * max(PRIMITIVE_TABLE[op.name].cost, 1)
