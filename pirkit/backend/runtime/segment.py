"""Kernels that run in one native call: their table of cells, and their memory for each set of sizes."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir import Operation, PirError, Value, dims
from pir.dims import Dim, Sizes, SymDim
from pir.dtypes import Array
from pir.primitives.indexing import index_error
from pirkit.backend.codegen.kernels import Routine, generate
from pirkit.backend.loops.ir import BLOCK_SIZES, Kernel
from pirkit.backend.native import Fault, StepTable, host_cpu, load_kernels, with_polls
from pirkit.backend.runtime.launch import Launch, Words
from pirkit.backend.runtime.memory import RECYCLED_BYTES, Request, Workspace, bytes_of, pack
from pirkit.backend.runtime.plan import Kernels, Plan
from pirkit.backend.verifier import is_verifying, verify_kernels

_MOST_BINDINGS = 1024


@dataclass(slots=True)
class Binding:
    """A segment at one set of sizes. The arena starts with each thread's scratch."""

    cells: Array
    offsets: Array
    arena_bytes: int
    scratch_bytes: int
    small_arrays: list[Request]
    large_arrays: list[Request]
    long_launches: set[int]
    """The first cell of each launch that needs its kernel `with_polls`."""
    table: StepTable | None = None
    arena_address: int = 0


def _symbols_in(sizes: Iterable[Dim]) -> list[SymDim]:
    return list(frozenset().union(*map(dims.symbols, sizes)).difference(BLOCK_SIZES))


def _getter(buffers: Sequence[Value]) -> Callable[[Mapping[Value, Array]], Sequence[Array]]:
    """itemgetter is the quickest, but gives a tuple only for several."""
    return operator.itemgetter(*buffers) if len(buffers) > 1 else lambda values: [values[each] for each in buffers]


class Segment:
    """The cells are the addresses of the arena's buffers, of the arrays and of the routines, then the launches'."""

    def __init__(self, step: Kernels, plan: Plan, existing: Container[Value], needed_later: Container[Value]) -> None:
        self.kernels, self._requirements = step.kernels, step.requirements
        self.generated = [generate(kernel, host_cpu()) for kernel in step.kernels]
        buffers = plan.buffers_of(step)
        written = {plan.buffer(value) for kernel in step.kernels for value in kernel.writes}
        self._in_place = [v for kernel in step.kernels for v in kernel.writes if plan.buffer(v) is not v]
        made = [buffer for buffer in buffers if buffer in written and buffer not in existing]
        self.created = [buffer for buffer in made if buffer in needed_later]
        self._transient = [buffer for buffer in made if buffer not in needed_later]
        self._transient_bytes = list(map(bytes_of, self._transient))
        own = set(made)
        self._arrays = [*(buffer for buffer in buffers if buffer not in own), *self.created]
        self._arrays_in = _getter(self._arrays)
        self._created_bytes = list(map(bytes_of, self.created))
        self._routines = list(
            {a: None for source in self.generated for a in source.arguments if isinstance(a, Routine)}
        )
        addressed = [*self._transient, *self._arrays, *self._routines]
        self._address_cells = {thing: cell for cell, thing in enumerate(addressed)}
        self._events = self._lifetimes(plan)
        self._launches: dict[Launch, int] = {}
        self._calls = self._lay_out_calls(plan)
        sizes = [size for launch in self._launches for size in launch.dims]
        sizes += [size for buffer in made for size in buffer.shape]
        sizes += [side for requirement in self._requirements for side in (requirement.left, requirement.right)]
        self._symbols = _symbols_in(sizes)
        # A decoder meets a new length at every token, and most of its launches do not depend on that.
        self._static_launches = {cell for launch, cell in self._launches.items() if not _symbols_in(launch.dims)}
        self._static_words: dict[tuple[int, int], Words] = {}
        self._addresses: Mapping[str, int] = {}
        self._table: StepTable

    @property
    def sources(self) -> list[str]:
        return [*(routine.source for routine in self._routines), *(source.text for source in self.generated)]

    def link(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses
        self._table = self._table_for(range(len(self.kernels)), ())

    def _table_for(self, numbers: Iterable[int], long_launches: Container[int]) -> StepTable:
        steps = []
        for number in numbers:
            source, call = self.generated[number].text, self._calls[number]
            (address,) = load_kernels([with_polls(source)]) if call[0] in long_launches else [self._addresses[source]]
            steps.append((address, *call))
        first = len(self._transient)
        return StepTable(steps, range(first, first + len(self._arrays)))

    def _linked(self, binding: Binding) -> Binding:
        if binding.long_launches:
            binding.table = self._table_for(range(len(self.kernels)), binding.long_launches)
            for routine in self._routines:
                (binding.cells[self._address_cells[routine]],) = load_kernels([with_polls(routine.source)])
        return binding

    def run(self, values: dict[Value, Array], sizes: Sizes, workspace: Workspace) -> None:
        key = (self, *map(sizes.get, self._symbols)) if self._symbols else self
        binding = workspace.bindings.get(key)
        if binding is None:
            if len(workspace.bindings) >= _MOST_BINDINGS:
                workspace.bindings.clear()
            self._check(sizes)
            if is_verifying():
                verify_kernels(self.kernels, self._in_place, sizes, workspace.threads)
            binding = workspace.bindings[key] = self._linked(self.bind(sizes, workspace.threads))
        if binding.arena_bytes > workspace.arena.size:
            workspace.grow(binding.arena_bytes)
        address = workspace.arena.address
        if binding.arena_address != address:
            binding.cells[: len(binding.offsets)] = binding.offsets + address
            binding.arena_address = address
        for buffer, _, shape, dtype, _ in binding.small_arrays:
            values[buffer] = np.empty(shape, dtype)
        if binding.large_arrays:
            workspace.pool.fill(values, binding.large_arrays)
        arrays = self._arrays_in(values)
        if workspace.timings is None:
            table = binding.table or self._table
            fault = table.run(binding.cells, arrays, workspace.threads, address, binding.scratch_bytes)
        else:
            arguments = binding.cells, arrays, workspace.threads, address, binding.scratch_bytes
            fault = self._run_timed(workspace.timings, binding, *arguments)
        if fault:
            raise _index_error(self.kernels[fault.step], fault, sizes)

    def _run_timed(self, timings: dict[Any, list[float]], binding: Binding, *arguments: Any) -> Fault | None:
        tables = [self._table_for([number], binding.long_launches) for number in range(len(self.kernels))]
        for number, (kernel, table) in enumerate(zip(self.kernels, tables, strict=True)):
            start = time.perf_counter()
            if fault := table.run(*arguments):
                return fault._replace(step=number)
            timings.setdefault(kernel, []).append(time.perf_counter() - start)
        return None

    def _check(self, sizes: Sizes) -> None:
        size_of = dims.evaluator(sizes)
        for requirement, op in self._requirements.items():
            if any(size_of(margin) < 0 for margin in requirement.margins):
                try:
                    requirement.check(sizes)
                except PirError as error:
                    raise error.at(op.location) from None

    def bind(self, sizes: Sizes, threads: int) -> Binding:
        size_of = dims.evaluator(sizes)
        cells = [0] * (len(self._address_cells) - len(self._routines))
        cells += [self._addresses.get(routine.source, 0) for routine in self._routines]
        scratch, long_launches = 0, set()
        for launch, first_cell in self._launches.items():
            words = self._static_words.get((first_cell, threads)) or launch.words(sizes, threads)
            if first_cell in self._static_launches:
                self._static_words[first_cell, threads] = words
            cells += words.cells
            scratch = max(scratch, words.scratch_bytes)
            if words.is_long:
                long_launches.add(first_cell)
        offsets, top = pack([size_of(size) for size in self._transient_bytes], self._events)
        small: list[Request] = []
        large: list[Request] = []
        for buffer, kind in zip(self.created, self._created_bytes, strict=True):
            shape = tuple(map(size_of, buffer.shape))
            size = math.prod(shape) * buffer.dtype.itemsize
            (small if size < RECYCLED_BYTES else large).append((buffer, kind, shape, buffer.dtype, size))
        placed = np.array(offsets, np.int64) + scratch * threads
        return Binding(np.array(cells, np.int64), placed, scratch * threads + top, scratch, small, large, long_launches)

    def _lifetimes(self, plan: Plan) -> list[tuple[bool, int]]:
        """The births and deaths of the arena's buffers, in order."""
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for number, kernel in enumerate(self.kernels):
            for value in (*kernel.writes, *kernel.reads):
                if (cell := self._address_cells[plan.buffer(value)]) < len(self._transient):
                    first.setdefault(cell, number)
                    last[cell] = number
        events = [(number, 0, cell) for cell, number in first.items()]
        events += [(number, 1, cell) for cell, number in last.items()]
        return [(not is_death, cell) for _, is_death, cell in sorted(events)]

    def _lay_out_calls(self, plan: Plan) -> list[tuple[int, int, list[int]]]:
        """For each kernel, the cells of its units, its units per task and its arguments."""
        calls, free = [], len(self._address_cells)
        for kernel, source in zip(self.kernels, self.generated, strict=True):
            launch = Launch.of(kernel, source)
            if launch not in self._launches:
                self._launches[launch] = free
                free += 2 + len(launch.numbers)
            own = iter(range(self._launches[launch], free))
            units, grain = next(own), next(own)
            things = [plan.buffer(thing) if isinstance(thing, Value) else thing for thing in source.arguments]
            cells = [self._address_cells[t] if isinstance(t, Value | Routine) else next(own) for t in things]
            calls.append((units, grain, cells))
        return calls


def _index_error(kernel: Kernel, fault: Fault, sizes: Sizes) -> PirError:
    """Of a kernel's lookups, it blames the first that has an axis of the size that was exceeded."""
    lookups = [op for op in kernel.ops if op.name in ("gather", "scatter")]

    def indexed_sizes(op: Operation) -> list[int]:
        return [dims.evaluate(op.operands[0].shape[axis], sizes) for axis in op.attributes["axes"]]

    blamed = next((op for op in lookups if fault.size in indexed_sizes(op)), lookups[0])
    return index_error(fault.index, fault.size).at(blamed.location)
