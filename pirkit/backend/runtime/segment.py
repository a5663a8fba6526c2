"""Steps of a plan that run in one native call."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from pir import Operation, PirError, Value, dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.interpreter import evaluate_primitive
from pir.primitives.indexing import index_error
from pirkit.backend.codegen.kernels import generate
from pirkit.backend.codegen.products.calls import Routine
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.native import Control, Fault, Steering, Step, StepTable, host_cpu, load_kernels, with_polls
from pirkit.backend.runtime import plan as plans
from pirkit.backend.runtime.assembly import Assembly, Call, Failure, Guard, Instruction, Label, Steer
from pirkit.backend.runtime.binding import Binder, Binding
from pirkit.backend.runtime.launch import Launch
from pirkit.backend.runtime.memory import Workspace
from pirkit.backend.runtime.timing import Stopwatch
from pirkit.backend.verifier import is_verifying, verify_kernels

_MOST_BINDINGS = 1024


def getter(buffers: Sequence[Value]) -> Callable[[Mapping[Value, Array]], Sequence[Array]]:
    """itemgetter is the quickest, but gives a tuple only for several."""
    return operator.itemgetter(*buffers) if len(buffers) > 1 else functools.partial(_listed, buffers)


def _listed(buffers: Sequence[Value], values: Mapping[Value, Array]) -> list[Array]:
    return [values[buffer] for buffer in buffers]


class Segment:
    """Of the buffers that it makes, those that are `needed_later` are arrays, and the others lie in the arena."""

    def __init__(
        self, steps: Sequence[plans.Step], plan: plans.Plan, existing: Container[Value], needed_later: Container[Value]
    ) -> None:
        assembly = self._assembly = Assembly(steps, plan)
        self.work = assembly.work
        self._calls = [call for call in assembly.instructions if isinstance(call, Call)]
        self.kernels = [call.kernel for call in self._calls]
        self.generated = [generate(kernel, host_cpu()) for kernel in self.kernels]
        self._launches = [
            Launch.of(call.kernel, source, call.is_in_loop)
            for call, source in zip(self._calls, self.generated, strict=True)
        ]
        self._routines = list(
            {a: None for source in self.generated for a in source.arguments if isinstance(a, Routine)}
        )
        self.saved = [value for undo in assembly.undos for value in undo.saved.values]
        """What it makes in case the run has to be undone."""
        made = dict.fromkeys(buffer for buffer in assembly.written if buffer not in existing)
        self.given = [buffer for buffer in assembly.uses if buffer not in made]
        self.created = [buffer for buffer in made if buffer in needed_later]
        own = dict.fromkeys([*self.created, *self.saved])
        transient, arrays = [buffer for buffer in made if buffer not in own], [*self.given, *own]
        self._arrays_in = getter(arrays)
        self._binder = Binder(assembly, transient, arrays, list(own), self._routines, self._launches)
        self._array_cells = range(len(transient), len(transient) + len(arrays))
        self._undone = [*(undo.target for undo in assembly.undos), *self.saved]
        self._undone_in = getter(self._undone)
        self._undo_cells = np.array([self._binder.cells[undo.is_due] for undo in assembly.undos], np.intp)
        self._addresses: Mapping[str, int] = {}
        self._table: StepTable

    @property
    def sources(self) -> list[str]:
        return [*(routine.source for routine in self._routines), *(source.text for source in self.generated)]

    def link(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses
        self._table = self._table_for(())

    def arena_bytes(self, sizes: Sizes, threads: int) -> int:
        numbers = self._binder.numbers(sizes)
        return self._binder.bind(numbers, threads, self._binder.unmet(numbers), None).arena_bytes

    def run(self, values: dict[Value, Array], sizes: Sizes, workspace: Workspace) -> None:
        symbols = self._binder.symbols
        key = (self, *map(sizes.get, symbols)) if symbols else self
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
        cells, table, stopwatch = binding.cells, binding.table or self._table, None
        if workspace.timings is not None:
            stopwatch = Stopwatch(self.kernels, cells)
            cells, table = stopwatch.cells, self._table_for(binding.long_launches, stopwatch)
        if self.saved:
            cells[self._undo_cells] = 0
            workspace.undo.append(functools.partial(self._undo, cells, self._undone_in(values), sizes))
        if fault := table.run(cells, self._arrays_in(values), workspace.threads, address, binding.scratch_bytes):
            self._fail(self._sequence(stopwatch)[fault.step], fault, cells, sizes)
        if stopwatch and workspace.timings is not None:
            stopwatch.add_to(workspace.timings)

    def _new_binding(self, sizes: Sizes, workspace: Workspace) -> Binding:
        binder, numbers = self._binder, self._binder.numbers(sizes)
        if closed := binder.unmet(numbers):
            _check(self._assembly.guards[0], sizes)
        earlier = workspace.latest.get(self) if workspace.pool.spare_bytes is None else None
        binding = binder.bind(numbers, workspace.threads, closed, earlier)
        while binding.arena_bytes > workspace.arena.size:
            try:
                workspace.grow(binding.arena_bytes)
            except MemoryError:  # a branch may be there for small sizes only
                if (largest := binder.largest_region(binding)) is None:
                    raise
                binding = binder.bind(numbers, workspace.threads, closed := [*closed, largest], earlier := None)
        if is_verifying():
            kernels = [call.kernel for call in self._calls if call.guard not in closed]
            verify_kernels(kernels, self._assembly.in_place, sizes, workspace.threads)
        if binding.long_launches or not earlier or earlier.long_launches:
            sources = [routine.source for routine in self._routines]
            if binding.long_launches:
                binding.table, sources = self._table_for(binding.long_launches), list(map(with_polls, sources))
            first = self._array_cells.stop
            binding.cells[first : first + len(sources)] = load_kernels(sources)
        return binding

    def _sequence(self, stopwatch: Stopwatch | None) -> list[Instruction | Step]:
        """What each step of a table stands for. The labels are among them, as steps that do nothing."""
        if not stopwatch:
            return list(self._assembly.instructions)
        sequence: list[Instruction | Step] = [stopwatch.tick()]
        numbers = itertools.count()
        for instruction in self._assembly.instructions:
            sequence += [instruction, stopwatch.tick(next(numbers))] if isinstance(instruction, Call) else [instruction]
        return sequence

    def _table_for(self, long_launches: Container[Launch], stopwatch: Stopwatch | None = None) -> StepTable:
        sequence, calls = self._sequence(stopwatch), zip(self._launches, self.generated, strict=True)
        cells = self._binder.cells | {each: place for place, each in enumerate(sequence) if isinstance(each, Label)}
        steps: list[Step | Steering | None] = []
        for each in sequence:
            if isinstance(each, Call):
                launch, (text, arguments) = next(calls)
                (address,) = load_kernels([with_polls(text)]) if launch in long_launches else [self._addresses[text]]
                own = itertools.count(cells[launch])
                units, grain = next(own), next(own)
                things = [each.addresses[thing] if isinstance(thing, Value) else thing for thing in arguments]
                is_addressed = [isinstance(thing, Value | Routine) for thing in arguments]
                given = [
                    cells[thing] if is_so else next(own) for thing, is_so in zip(things, is_addressed, strict=True)
                ]
                steps.append(Step(address, units, grain, given))
            elif isinstance(each, Steer):
                steps.append(Steering(each.control, *(cells[operand] for operand in each.operands)))
            elif isinstance(each, Failure):
                steps.append(Steering(Control.STOP_IF_ZERO, cells[0]))
            else:
                steps.append(None if isinstance(each, Label) else each)
        return StepTable(steps, self._array_cells)

    def _undo(self, cells: Array, arrays: Sequence[Array], sizes: Sizes) -> None:
        kept = dict(zip(self._undone, arrays, strict=True))
        for undo, cell in reversed(list(zip(self._assembly.undos, self._undo_cells, strict=True))):
            if cells[cell]:
                undo.saved.restore(kept[undo.target], kept, sizes)

    def _fail(self, instruction: Instruction | Step, fault: Fault, cells: Array, sizes: Sizes) -> None:
        if isinstance(instruction, Call):
            raise _index_error(instruction.kernel, fault, sizes)
        if isinstance(instruction, Failure):
            op, address = instruction.op, int(cells[self._binder.cells[instruction.operand]])
            dtype = op.result.dtype
            try:
                evaluate_primitive(op, [np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)], sizes)
            except PirError as error:
                raise error.at(op.location) from None
        assert isinstance(instruction, Steer)
        (guard,) = instruction.operands
        assert isinstance(guard, Guard) and guard.op
        _check(guard, sizes)
        raise MemoryError(f"there is not enough memory for the {guard.op.name} at {guard.op.location}")


def _check(guard: Guard, sizes: Sizes) -> None:
    for requirement, op in guard.requirements.items():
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
