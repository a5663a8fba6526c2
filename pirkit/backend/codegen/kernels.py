"""A kernel in the kernel language: its stages in turn, each with one loop in vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pir import dims
from pir.primitives.reductions import accumulator_dtype, identity_of
from pirkit.backend.codegen.expressions import Lanes, dtype_name
from pirkit.backend.codegen.lookahead import lookahead, streamed
from pirkit.backend.codegen.nests import Nest
from pirkit.backend.codegen.routines import RoutineEmitter
from pirkit.backend.codegen.vectors import VectorPass, vector_passes
from pirkit.backend.codegen.writer import Code
from pirkit.backend.loops.index import Axis
from pirkit.backend.loops.ir import (
    Accumulate,
    AtLeastZero,
    Kernel,
    Load,
    Product,
    Reduce,
    Select,
    Stage,
    Store,
    Transposition,
    data_in,
    expressions_in,
)
from pirkit.backend.native import Cpu

_NARROW_RECURRENCE = 64
_ACROSS_LANES = {"add": "reduce_add", "mul": "reduce_mul", "maximum": "reduce_max", "minimum": "reduce_min"}


_Totals = dict[Reduce | Accumulate, Code]


class KernelSource(NamedTuple):
    text: str
    arguments: list[Any]
    """What each argument is: a Value's address, a Temporary's offset in the scratch, a Routine's address or a size."""


def generate(kernel: Kernel, cpu: Cpu) -> KernelSource:
    nest = Nest(kernel)
    routines = RoutineEmitter(nest, cpu)
    stages = _StageEmitter(nest, routines, cpu)
    with nest.units():
        for stage in kernel.stages:
            if isinstance(stage, Product):
                routines.product(stage)
            elif isinstance(stage, Transposition):
                routines.transposition(stage)
            else:
                stages.stage(stage)
            nest.expressions.forget_loads()
    stages.fence()
    return KernelSource(nest.writer.source(), nest.writer.arguments)


class _StageEmitter:
    def __init__(self, nest: Nest, routines: RoutineEmitter, cpu: Cpu) -> None:
        self.nest, self._routines, self.cpu = nest, routines, cpu
        self.kernel, self.writer, self.expressions = nest.kernel, nest.writer, nest.expressions
        self._streamed = streamed(self.kernel)
        self._lookahead = lookahead(self.kernel, self._streamed)

    def fence(self) -> None:
        """Other threads see what was written past the cache only after this."""
        writer = self.writer
        if self._streamed:
            flags = dict.fromkeys(self.expressions.flag(flag).text for flag in self._streamed.values())
            with writer.scope(f"if {' | '.join(flags)}:"):
                writer.line("fence()")

    def stage(self, stage: Stage) -> None:
        passes = vector_passes(stage, self.kernel, self.cpu)
        if stage.inside:
            self._stage_in_vectors(stage, passes)
            return
        if stage.variables:
            self._recurrence(stage, passes)
            return
        kept, lanes = len(stage.loops) - stage.reduced, self.cpu.vector_bytes // 4 if passes else 1
        with self.nest.loops(stage.loops[: min(kept, len(stage.loops) - 1)], expressions_in(stage.statements)):
            totals = self._start_totals(stage, lanes)
            with self.nest.loops(stage.loops[kept:-1]):
                for _ in self._versions(stage, stage.loops[-1:]):
                    for _ in self._vector_loops(stage, passes):
                        self._iteration(stage, totals, lanes)
            for reduction, total in totals.items():
                if isinstance(reduction, Reduce):
                    self._store_total(reduction, Code(f"{_ACROSS_LANES[reduction.combine]}({total})", total.depth))

    def _stage_in_vectors(self, stage: Stage, passes: list[VectorPass]) -> None:
        """Each lane has totals of its own, and what depends only on the lane is computed before the loops inside."""
        with self.nest.loops(stage.loops[: -1 - stage.inside]):
            for _ in self._vector_loops(stage, passes):
                lanes = self.expressions.lanes.width
                totals = self._start_totals(stage, lanes)
                with self.nest.loops(stage.loops[-stage.inside :]):
                    for _ in self._versions(stage, [stage.vectorised]):
                        self._iteration(stage, totals, lanes)
                for reduction, total in totals.items():
                    self._store_total(reduction, total)

    def _recurrence(self, stage: Stage, passes: list[VectorPass]) -> None:
        """Few vectors each take all the steps in registers. Many take a step together, and so read memory in order."""
        writer, width = self.writer, stage.vectorised.extent if passes else 1
        is_narrow = f"{self.nest.size(width, stage)} <= {_NARROW_RECURRENCE}"
        if not isinstance(width, int) or width > _NARROW_RECURRENCE:
            with writer.scope(f"if not {is_narrow}:"):
                self.stage(replace(stage, variables=()))
        if not isinstance(width, int) or width <= _NARROW_RECURRENCE:
            with writer.scope(f"if {is_narrow}:"):
                for _ in self._vector_loops(stage, passes) if passes else [None]:
                    self._steps_in_registers(stage)

    def _steps_in_registers(self, stage: Stage) -> None:
        writer, expressions, time = self.writer, self.expressions, stage.loops[0]
        writer.remember(time, Code("0", writer.depth))  # for the loads before the first step
        held = {}
        for load in stage.variables:
            first = expressions.value(load)
            held[load.buffer] = first._replace(text=writer.name("held"))
            writer.line(f"{held[load.buffer]} = {first}")
        updates = [each for each in stage.statements if isinstance(each, Store) and each.buffer in held]
        with self.nest.loop(time, *self.nest.bounds(time), 1) as step:
            for load in stage.variables:
                writer.remember(load, writer.let("v", held[load.buffer].text, held[load.buffer], step))
            self._iteration(
                replace(stage, statements=[each for each in stage.statements if each not in updates]), {}, 1
            )
            for update in updates:
                writer.line(f"{held[update.buffer]} = {expressions.all_lanes(expressions.value(update.value))}")
        for update in updates:
            expressions.store(update, held[update.buffer])

    def _iteration(self, stage: Stage, totals: _Totals, lanes: int) -> None:
        if self.expressions.lanes.axis and (stage.inside or not self.expressions.lanes.live):
            for buffer, index in self._lookahead.get(stage, ()):
                self.expressions.prefetch(buffer, index)
        for statement in stage.statements:
            if isinstance(statement, Select):
                self._routines.select(statement)
                continue
            self.expressions.evaluate(expressions_in([statement]))
            if isinstance(statement, Accumulate):
                self._accumulate(statement, totals[statement])
            elif isinstance(statement, Reduce):
                self._add_to_total(statement, totals[statement], lanes, are_lanes_apart=stage.inside > 0)
            elif isinstance(statement, Store):
                value = self.expressions.value(statement.value)
                self.expressions.store(statement, value, self._streamed.get(statement.buffer, 0))

    def _versions(self, stage: Stage, varying: list[Axis]) -> Iterator[None]:
        """A stencil is written twice: away from the edges of a pad, it needs no masks."""
        writer, expressions = self.writer, expressions_in(stage.statements)
        bounds = [
            bound
            for bound in expressions
            if isinstance(bound, AtLeastZero) and not data_in(bound.index)
            if varying and bound.index.terms.keys().isdisjoint(varying)
        ]
        if not bounds or sum(isinstance(load, Load) and load.guard is not None for load in expressions) < 2:
            yield
            return
        inside = " & ".join(dict.fromkeys(self.expressions.value(bound).text for bound in bounds))
        with writer.scope(f"if {inside}:"):
            for bound in bounds:
                writer.remember(bound, writer.let("c", "const(bool_, True)", depth=writer.depth))
            yield
        with writer.scope(f"if not ({inside}):"):
            yield

    def _vector_loops(self, stage: Stage, passes: list[VectorPass]) -> Iterator[None]:
        """Yields inside each of the loops that together run over the stage's vectorised axis."""
        if not passes:
            with self.nest.loops([stage.vectorised] if stage.loops else []):
                yield
            return
        writer, axis = self.writer, stage.vectorised
        start, stop = self.nest.bounds(axis)
        repeats = dims.product(inner.extent for inner in stage.loops[len(stage.loops) - stage.inside :])
        for number, (lanes, is_masked) in enumerate(passes, 1):
            end = stop
            if number < len(passes):
                end = writer.let("whole", f"{stop} - (({stop} - {start}) & {lanes - 1})", start, stop)
            with self.nest.loop(axis, start, end, lanes) as place:
                live = f"first_lanes({stop} - {place}, {lanes})"
                mask = writer.let("live", live, place, is_vector=True) if is_masked else None
                self.expressions.lanes = Lanes(axis, lanes, mask, repeats)
                yield
            start = end
        self.expressions.lanes = Lanes()

    def _start_totals(self, stage: Stage, lanes: int) -> _Totals:
        totals: _Totals = {}
        for statement in stage.statements:
            if isinstance(statement, Reduce | Accumulate):
                dtype = accumulator_dtype(statement.combine, statement.buffer.dtype)
                identity = self.expressions.literal(dtype, identity_of(statement.combine, dtype))
                totals[statement] = Code(self.writer.name("total"), self.writer.depth, lanes > 1)
                self.writer.line(f"{totals[statement]} = splat({identity}, {lanes})")
        return totals

    def _accumulate(self, statement: Accumulate, total: Code) -> None:
        """The total is the same in all lanes."""
        expressions, writer, dtype = self.expressions, self.writer, statement.value.dtype
        value, wide = expressions.all_lanes(expressions.value(statement.value)), accumulator_dtype("add", dtype)
        if live := expressions.lanes.live:
            value = expressions.apply("select", [live, value, expressions.literal(dtype, 0)], dtype)
        sums = writer.let("v", f"running_sums({total}, cast({value}, {dtype_name(wide)}))", value, depth=writer.depth)
        self._store_total(statement, sums)
        writer.line(f"{total} = spread_last({sums})")

    def _add_to_total(self, reduction: Reduce, total: Code, total_lanes: int, are_lanes_apart: bool) -> None:
        """The registers of one iteration are combined first, so that only one is widened and waits for the total."""
        expressions, combine, dtype = self.expressions, reduction.combine, reduction.value.dtype
        value, lanes = expressions.all_lanes(expressions.value(reduction.value)), expressions.lanes.width
        if (live := expressions.lanes.live) and not are_lanes_apart:
            value = expressions.apply(
                "select", [live, value, expressions.literal(dtype, identity_of(combine, dtype))], dtype
            )
        while lanes > total_lanes:
            halves = [value._replace(text=f"{half}({value})") for half in ("low_half", "high_half")]
            value, lanes = expressions.apply(combine, halves, dtype), lanes // 2
        if (wide := accumulator_dtype(combine, dtype)) != dtype:
            value = expressions.apply("cast", [value], wide)
        so_far = total._replace(depth=self.writer.depth)
        self.writer.line(f"{total} = {expressions.apply(combine, [value, so_far], wide)}")

    def _store_total(self, statement: Store, total: Code) -> None:
        self.expressions.store(statement, total._replace(text=f"cast({total}, {dtype_name(statement.buffer.dtype)})"))
