"""Kernels that run in one native call: their table of cells, and their memory for each set of sizes."""

from __future__ import annotations

import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir import Operation, PirError, Value, dims
from pir.dims import Sizes, SymDim
from pir.dtypes import Array
from pir.primitives.indexing import index_error
from pir.requirement import Requirement
from pir.types import TensorType
from pirkit.backend.codegen.kernels import generate
from pirkit.backend.codegen.products.calls import Routine
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.native import Fault, StepTable, host_cpu, load_kernels, with_polls
from pirkit.backend.runtime.arena import Layout, lay_out
from pirkit.backend.runtime.formulas import formula, numbered, symbols_in
from pirkit.backend.runtime.launch import Launch, LaunchGroup, Words
from pirkit.backend.runtime.memory import RECYCLED_BYTES, Request, Workspace, bytes_of, kind_of
from pirkit.backend.runtime.plan import Kernels, Plan
from pirkit.backend.verifier import is_verifying, verify_kernels

_MOST_BINDINGS = 1024


@dataclass(slots=True)
class Binding:
    """A segment at one set of sizes. The arena starts with each thread's scratch."""

    sizes: tuple[int, ...]
    cells: Array
    layout: Layout
    words: list[Words]
    """For each group of launches, without their cells."""
    scratch_bytes: int
    arena_bytes: int
    small_arrays: list[Request]
    large_arrays: list[Request]
    long_launches: list[Launch]
    table: StepTable | None = None
    arena_address: int = 0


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
        own = set(made)
        self._arrays = [*(buffer for buffer in buffers if buffer not in own), *self.created]
        self._arrays_in = _getter(self._arrays)
        self._routines = list(
            {a: None for source in self.generated for a in source.arguments if isinstance(a, Routine)}
        )
        addressed = [*self._transient, *self._arrays, *self._routines]
        self._address_cells = {thing: cell for cell, thing in enumerate(addressed)}
        self._events = self._lifetimes(plan)
        self._launches = [Launch.of(*pair) for pair in zip(self.kernels, self.generated, strict=True)]
        kinds = {size: kind for kind, size in enumerate(dict.fromkeys(map(bytes_of, self._transient)))}
        self._kinds = [kinds[bytes_of(buffer)] for buffer in self._transient]
        alike: defaultdict[TensorType, list[Value]] = defaultdict(list)
        for buffer in self.created:
            alike[buffer.type].append(buffer)
        self._alike = [(group, kind_of(group[0]), each.dtype) for each, group in alike.items()]
        margins = tuple({margin for requirement in self._requirements for margin in requirement.margins})
        needs = tuple(kinds), tuple((tuple(each.shape), bytes_of(group[0])) for each, group in alike.items())
        by_symbols: defaultdict[frozenset[SymDim], list[Launch]] = defaultdict(list)
        for launch in dict.fromkeys(self._launches):
            by_symbols[launch.symbols].append(launch)
        self._symbols = numbered(symbols_in((margins, needs)).union(*by_symbols))
        self._margins_at, self._needs_at = formula(margins, self._symbols), formula(needs, self._symbols)
        self._groups: list[tuple[LaunchGroup, frozenset[int], slice]] = []
        first_cells, self._cell_count = {}, len(addressed)
        for symbols, launches in by_symbols.items():
            start = self._cell_count
            for launch in launches:
                first_cells[launch] = self._cell_count
                self._cell_count += launch.cell_count
            places = frozenset(self._symbols[symbol] for symbol in symbols)
            self._groups.append((LaunchGroup(launches, self._symbols), places, slice(start, self._cell_count)))
        self._calls = self._lay_out_calls(plan, first_cells)
        self._addresses: Mapping[str, int] = {}
        self._table: StepTable

    @property
    def sources(self) -> list[str]:
        return [*(routine.source for routine in self._routines), *(source.text for source in self.generated)]

    def link(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses
        self._table = self._table_for(range(len(self.kernels)), ())

    def _table_for(self, numbers: Iterable[int], long_launches: Container[Launch]) -> StepTable:
        steps = []
        for number in numbers:
            source, call = self.generated[number].text, self._calls[number]
            is_long = self._launches[number] in long_launches
            (address,) = load_kernels([with_polls(source)]) if is_long else [self._addresses[source]]
            steps.append((address, *call))
        first = len(self._transient)
        return StepTable(steps, range(first, first + len(self._arrays)))

    def run(self, values: dict[Value, Array], sizes: Sizes, workspace: Workspace) -> None:
        key = (self, *map(sizes.get, self._symbols)) if self._symbols else self
        binding = workspace.bindings.get(key)
        if binding is None:
            if len(workspace.bindings) >= _MOST_BINDINGS:
                workspace.bindings.clear()
            binding = workspace.bindings[key] = workspace.latest[self] = self._new_binding(sizes, workspace)
        if binding.arena_bytes > workspace.arena.size:
            workspace.grow(binding.arena_bytes)
        address = workspace.arena.address
        if binding.arena_address != address:
            offsets = binding.layout.offsets
            binding.cells[: len(offsets)] = offsets + (address + binding.scratch_bytes * workspace.threads)
            binding.arena_address = address
        for buffers, _, shape, dtype, _ in binding.small_arrays:
            for buffer in buffers:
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

    def arena_bytes(self, sizes: Sizes, threads: int) -> int:
        return self._bind(self._numbers(sizes), threads, None).arena_bytes

    def _numbers(self, sizes: Sizes) -> tuple[int, ...]:
        try:
            return tuple(map(sizes.__getitem__, self._symbols))
        except KeyError:
            return tuple(dims.evaluate(symbol, sizes) for symbol in self._symbols)  # it names the one that is missing

    def _new_binding(self, sizes: Sizes, workspace: Workspace) -> Binding:
        numbers = self._numbers(sizes)
        if min(self._margins_at(numbers), default=0) < 0:
            _check(self._requirements, sizes)
        if is_verifying():
            verify_kernels(self.kernels, self._in_place, sizes, workspace.threads)
        is_exact = workspace.pool.spare_bytes is not None
        binding = self._bind(numbers, workspace.threads, None if is_exact else workspace.latest.get(self))
        sources = [routine.source for routine in self._routines]
        first = len(self._address_cells) - len(sources)
        if binding.long_launches:
            binding.table = self._table_for(range(len(self.kernels)), binding.long_launches)
            binding.cells[first : first + len(sources)] = load_kernels(list(map(with_polls, sources)))
        elif sources:
            binding.cells[first : first + len(sources)] = [self._addresses[source] for source in sources]
        return binding

    def _bind(self, sizes: tuple[int, ...], threads: int, earlier: Binding | None) -> Binding:
        """A decoder meets a new length at every token, and little of an `earlier` binding depends on that."""
        cells = earlier.cells.copy() if earlier else np.zeros(self._cell_count, np.int64)
        changed = {place for place, size in enumerate(sizes) if size != earlier.sizes[place]} if earlier else set()
        all_words, scratch, long_launches = [], 0, []
        for number, (group, places, own_cells) in enumerate(self._groups):
            if earlier and changed.isdisjoint(places):
                words = earlier.words[number]
            else:
                words = group.words(sizes, threads)
                cells[own_cells] = words.cells
                words.cells.clear()
            all_words.append(words)
            scratch = max(scratch, words.scratch_bytes)
            long_launches += words.long_launches
        buffer_sizes, arrays = self._needs_at(sizes)
        if earlier and earlier.layout.suits(buffer_sizes):
            layout = earlier.layout
        else:
            layout = lay_out(buffer_sizes, self._kinds, self._events, earlier.layout if earlier else None)
        small: list[Request] = []
        large: list[Request] = []
        for (buffers, kind, dtype), (shape, size) in zip(self._alike, arrays, strict=True):
            (small if size < RECYCLED_BYTES else large).append((buffers, kind, shape, dtype, size))
        arena_bytes = scratch * threads + layout.size
        return Binding(sizes, cells, layout, all_words, scratch, arena_bytes, small, large, long_launches)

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

    def _lay_out_calls(self, plan: Plan, first_cells: Mapping[Launch, int]) -> list[tuple[int, int, list[int]]]:
        """For each kernel, the cells of its units, its units per task and its arguments."""
        calls = []
        for launch, source in zip(self._launches, self.generated, strict=True):
            own = itertools.count(first_cells[launch])
            units, grain = next(own), next(own)
            things = [plan.buffer(thing) if isinstance(thing, Value) else thing for thing in source.arguments]
            cells = [self._address_cells[t] if isinstance(t, Value | Routine) else next(own) for t in things]
            calls.append((units, grain, cells))
        return calls


def _check(requirements: Mapping[Requirement, Operation], sizes: Sizes) -> None:
    for requirement, op in requirements.items():
        try:
            requirement.check(sizes)
        except PirError as error:
            raise error.at(op.location) from None


def _index_error(kernel: Kernel, fault: Fault, sizes: Sizes) -> PirError:
    """Of a kernel's lookups, it blames the first that has an axis of the size that was exceeded."""
    lookups = [op for op in kernel.ops if op.name in ("gather", "scatter")]

    def indexed_sizes(op: Operation) -> list[int]:
        return [dims.evaluate(op.operands[0].shape[axis], sizes) for axis in op.attributes["axes"]]

    blamed = next((op for op in lookups if fault.size in indexed_sizes(op)), lookups[0])
    return index_error(fault.index, fault.size).at(blamed.location)
