"""Compiling within a memory budget: the variant that recomputes least among those whose planned peak fits."""

from __future__ import annotations

import functools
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
from pirkit.backend.preparation import lowered_copy
from pirkit.backend.runtime.inputs import Inputs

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
    if not any(value.type.symbols for value in inputs.values()) and not any(op.defines for op in lowered.walk()):
        executable.peak_bytes({name: np.zeros(x.shape, x.dtype) for name, x in inputs.items()})
    return executable


class BudgetedExecutable:
    """An executable that runs, for each set of sizes, a variant of the program that fits the budget."""

    def __init__(self, lowered: Program, threads: int | None, budget: float) -> None:
        self._lowered, self._budget = lowered, budget
        self._plain = self._latest = Executable(lowered, threads)
        self.threads = self._plain.threads
        self._inputs = Inputs(lowered.inputs)
        self._by_sizes: dict[tuple[int, ...], Executable] = {}
        self._turns = ForkSafe()

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._variant_for(feed)(feed)

    def peak_bytes(self, feed: Mapping[str, Any]) -> int:
        """The planned peak of a run on `feed`."""
        return self._variant_for(feed).peak_bytes(feed)

    def source(self) -> str:
        """The kernels of the variant that was chosen last."""
        return self._latest.source()

    def _variant_for(self, feed: Mapping[str, Any]) -> Executable:
        _, sizes = self._inputs.bind(feed)
        key = tuple(sizes.values())
        with self._turns.lock:
            if key not in self._by_sizes:
                if len(self._by_sizes) >= _MOST_CHOICES:
                    self._by_sizes.clear()
                self._by_sizes[key] = self._choose(feed, sizes)
            self._latest = self._by_sizes[key]
            return self._latest

    def _choose(self, feed: Mapping[str, Any], sizes: Sizes) -> Executable:
        plain_peak = least = self._plain.peak_bytes(feed)
        if plain_peak <= self._budget:
            return self._plain
        # The search is slow, and a variant that suited other sizes mostly suits these.
        for earlier in dict.fromkeys(self._by_sizes.values()):
            if earlier.peak_bytes(feed) <= self._budget:
                return earlier
        known: Sizes = defaultdict(lambda: 1, sizes)  # a size that depends on data is not known yet
        costs = Costs(functools.partial(_memory, sizes=known), functools.partial(_work, sizes=known))
        for variant in recomputing_variants(self._lowered, costs):
            executable = Executable(variant, self.threads)
            least = min(least, executable.peak_bytes(feed))
            if least <= self._budget:
                return executable
        given = f" at {', '.join(f'{symbol} = {size}' for symbol, size in sizes.items())}" if sizes else ""
        raise MemoryBudgetError(
            f"the memory_budget of {int(self._budget):,} bytes cannot be met{given}: the planned peak is "
            f"{plain_peak:,} bytes, and the least that recomputing reaches is {least:,}; "
            "raise the budget, or use a smaller batch"
        )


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
