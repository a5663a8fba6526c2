"""Running a block: its segments in native code, and between them the ops that stay on the host."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from pir import Block, Operation, PirError, Value, dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.interpreter import evaluate_primitive
from pir.primitive import PRIMITIVE_TABLE
from pir.primitives.control import bind_defined
from pirkit.backend.runtime.memory import Workspace, kind_of
from pirkit.backend.runtime.plan import Plan, Step
from pirkit.backend.runtime.segment import Segment, getter
from pirkit.backend.verifier import is_verifying, verify_order

Values = dict[Value, Array]


class Runner:
    """The results at the positions `unshared` are arrays that nothing else refers to."""

    def __init__(self, plan: Plan, unshared: Iterable[int] = ()) -> None:
        block = plan.block
        self.arguments, self.overwritten = block.arguments, plan.overwritten
        results = [plan.buffer(result) for result in block.results]
        parts = list(_parts(plan))
        touched = [
            list(dict.fromkeys(buffer for step in part for buffer in plan.buffers_of(step)))
            if isinstance(part, list)
            else plan.buffers_of(part)
            for part in parts
        ]
        last_step = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
        last_step |= dict.fromkeys(results, len(touched))
        self.constants = {buffer: array for buffer in last_step if (array := _known_array(buffer, block)) is not None}
        existing = {*block.arguments, *plan.writable}
        self.steps: list[tuple[Segment | HostOp, list[Value]]] = []
        for number, (part, buffers) in enumerate(zip(parts, touched, strict=True)):
            runnable: Segment | HostOp
            if isinstance(part, list):
                runnable = Segment(part, plan, existing, {buffer for buffer in buffers if last_step[buffer] > number})
                existing.update(runnable.created)
                inner = [buffer for buffer in runnable.given if buffer not in last_step]
                self.constants |= {b: array for b in inner if (array := _known_array(b, b.block)) is not None}
            else:
                runnable = HostOp(part, plan)
                existing.update(buffers)
            dead = [b for b in buffers if last_step[b] == number and b.op and b.block is block and b in existing]
            self.steps.append((runnable, dead))
        handed_on = {*unshared, *(plan.writable[argument] for argument in plan.overwritten)}
        made_on_host = {value for step, _ in self.steps if isinstance(step, HostOp) for value in step.unshared()}
        readers = [_Reader(result, plan) for result in block.results]
        must_copy = {place for place in handed_on if not plan.is_unshared(place, made_on_host)}
        self._results_in = getter(results)
        self._indirect = [
            (place, reader, place in must_copy)
            for place, reader in enumerate(readers)
            if reader.reshapes or place in must_copy
        ]
        self.copied = [block.results[place] for place in must_copy]

    def run(self, values: Values, sizes: Sizes, workspace: Workspace) -> list[Array]:
        """`values` has the arrays of the arguments and of what the block uses from outside; it is used up."""
        values.update(self.constants)
        for step, dead in self.steps:
            step.run(values, sizes, workspace)
            for buffer in dead:
                del values[buffer]
        results = list(self._results_in(values))
        for place, reader, must_copy in self._indirect:
            results[place] = reader.copy(values, sizes, workspace) if must_copy else reader.read(values, sizes)
        return results

    def segments(self) -> Iterator[Segment]:
        """Those of its regions too."""
        for step, _ in self.steps:
            if isinstance(step, Segment):
                yield step
            for region in step.regions if isinstance(step, HostOp) else ():
                yield from region.segments()


def runner_of(block: Block, state: Mapping[Value, int] = {}, unshared: Iterable[int] = ()) -> Runner:
    """`state` has the arguments that may be written in place, each with the position of the result that succeeds it."""
    plan = Plan(block, state, backed_up=state)
    if is_verifying():
        verify_order(plan)
    return Runner(plan, unshared)


def _parts(plan: Plan) -> Iterator[list[Step] | Operation]:
    """The ops that Python runs, and the steps between them."""
    for is_native, steps in itertools.groupby(
        plan.steps, lambda s: s in plan.native_ops or not isinstance(s, Operation)
    ):
        if is_native:
            yield list(steps)
        else:
            yield from (step for step in steps if isinstance(step, Operation))


def _known_array(buffer: Value, block: Block | None) -> Array | None:
    """That of a constant; or a stand-in for a value that has no elements, which no kernel makes."""
    if buffer.op and buffer.op.name == "constant":
        return np.require(buffer.op.attributes["value"], requirements=("C", "A"))
    return np.empty(0, buffer.dtype) if buffer.op and buffer.block is block and 0 in buffer.shape else None


class _Reader:
    """Gives a value's array, in its own shape rather than that of its buffer."""

    def __init__(self, value: Value, plan: Plan) -> None:
        self._buffer, self._kind = plan.buffer(value), kind_of(value)
        self._shape = None if value.shape == self._buffer.shape and 0 not in value.shape else value.shape
        self.reshapes = self._shape is not None

    def read(self, values: Values, sizes: Sizes) -> Array:
        array = values[self._buffer]
        return array if self._shape is None else array.reshape([dims.evaluate(dim, sizes) for dim in self._shape])

    def copy(self, values: Values, sizes: Sizes, workspace: Workspace) -> Array:
        return workspace.pool.copy(self.read(values, sizes), self._kind)


class HostOp:
    """An op that NumPy computes, or control flow around one, which steers the runners of its regions."""

    def __init__(self, op: Operation, plan: Plan) -> None:
        self.op = op
        self._operands = [_Reader(operand, plan) for operand in op.operands]
        self._captures = {value: _Reader(value, plan) for value in op.captures()}
        self._buffers = [plan.buffer(result) for result in op.results]
        self.created = [result for result in op.results if plan.buffer(result) is result]
        plans, handed = plan.regions.get(op, []), plan.handed_to.get(op, {})
        self.regions = [Runner(region, handed.values()) for region in plans]
        is_loop = op.name in ("while", "scan")
        self._overwritten = [plans[-1].writable[argument] for argument in plans[-1].overwritten] if is_loop else []

    def unshared(self) -> Sequence[Value]:
        """The results that never lie in the memory of another value."""
        op = self.op
        if op.name == "nonzero":
            return op.results
        stacks = op.results[op.attributes["carried"] :] if op.name == "scan" else ()
        return [*(op.results[place] for place in self._overwritten), *stacks]

    def run(self, values: Values, sizes: Sizes, workspace: Workspace) -> None:
        op, arrays = self.op, [reader.read(values, sizes) for reader in self._operands]
        for place in self._overwritten:
            arrays[place] = self._operands[place].copy(values, sizes, workspace)
        outer = {value: reader.read(values, sizes) for value, reader in self._captures.items()}
        try:
            if execute := PRIMITIVE_TABLE[op.name].execute:
                regions = [functools.partial(_run_region, region, outer, sizes, workspace) for region in self.regions]
                results = execute(op, arrays, regions, sizes)
            else:
                start = time.perf_counter()
                results = evaluate_primitive(op, arrays, sizes)
                if workspace.timings is not None:
                    workspace.timings.setdefault(op, []).append(time.perf_counter() - start)
        except PirError as error:
            error.at(op.location)
            raise
        bind_defined(op, results, sizes)
        for result, buffer, array in zip(op.results, self._buffers, results, strict=True):
            array = np.asarray(array, order="C")
            values[buffer] = array if buffer is result else array.reshape(values[buffer].shape)


def _run_region(
    region: Runner, outer: Values, sizes: Sizes, workspace: Workspace, arguments: Sequence[Array]
) -> list[Array]:
    return region.run(outer | dict(zip(region.arguments, arguments, strict=True)), sizes, workspace)
