"""Running a block: its segments in native code, and between them the ops that stay on the host."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from pir import Block, Operation, PirError, Value, dims
from pir.attributes import map_dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.interpreter import evaluate_primitive
from pir.primitive import PRIMITIVE_TABLE
from pir.primitives.control import bind_defined
from pirkit.backend.runtime.memory import Workspace, bytes_of, kind_of
from pirkit.backend.runtime.plan import Backup, Kernels, Plan
from pirkit.backend.runtime.segment import Segment
from pirkit.backend.verifier import is_verifying, verify_order

Values = dict[Value, Array]


class Runner:
    """The results at the positions `unshared` are arrays that nothing else refers to. See `Plan` for the rest."""

    def __init__(
        self, block: Block, writable: Mapping[Value, int] = {}, backs_up: bool = False, unshared: Iterable[int] = ()
    ) -> None:
        plan = Plan(block, writable, backs_up)
        if is_verifying():
            verify_order(plan)
        self.arguments, self.overwritten = block.arguments, plan.overwritten
        results = [plan.buffer(result) for result in block.results]
        touched = [plan.buffers_of(step) for step in plan.steps]
        last_step = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
        last_step |= dict.fromkeys(results, len(touched))
        self.constants = {buffer: array for buffer in last_step if (array := _known_array(buffer, block)) is not None}
        existing = {*block.arguments, *writable}
        self.steps: list[tuple[Segment | HostOp | BackupStep, list[Value]]] = []
        for number, (step, buffers) in enumerate(zip(plan.steps, touched, strict=True)):
            runnable: Segment | HostOp | BackupStep
            if isinstance(step, Kernels):
                runnable = Segment(step, plan, existing, {buffer for buffer in buffers if last_step[buffer] > number})
                existing.update(runnable.created)
            else:
                runnable = BackupStep(step.write, plan) if isinstance(step, Backup) else HostOp(step, plan)
                existing.update(buffers)
            dead = [b for b in buffers if last_step[b] == number and b.op and b.block is block and b in existing]
            self.steps.append((runnable, dead))
        handed_on = {*unshared, *(writable[argument] for argument in plan.overwritten)}
        made_on_host = {value for step, _ in self.steps if isinstance(step, HostOp) for value in step.unshared()}
        self._results = [
            (_Reader(result, plan), place in handed_on and not plan.is_unshared(place, made_on_host))
            for place, result in enumerate(block.results)
        ]
        self.copied = [result for result, (_, must_copy) in zip(block.results, self._results, strict=True) if must_copy]

    def run(self, values: Values, sizes: Sizes, workspace: Workspace) -> list[Array]:
        """`values` has the arrays of the arguments and of what the block uses from outside; it is used up."""
        values.update(self.constants)
        for step, dead in self.steps:
            step.run(values, sizes, workspace)
            for buffer in dead:
                del values[buffer]
        return [
            reader.copy(values, sizes, workspace) if must_copy else reader.read(values, sizes)
            for reader, must_copy in self._results
        ]

    def segments(self) -> Iterator[Segment]:
        """Those of its regions too."""
        for step, _ in self.steps:
            if isinstance(step, Segment):
                yield step
            for region in step.regions if isinstance(step, HostOp) else ():
                yield from region.segments()


def _known_array(buffer: Value, block: Block) -> Array | None:
    """That of a constant; or a stand-in for a value that has no elements, which no kernel makes."""
    if buffer.op and buffer.op.name == "constant":
        return np.require(buffer.op.attributes["value"], requirements=("C", "A"))
    return np.empty(0, buffer.dtype) if buffer.op and buffer.block is block and 0 in buffer.shape else None


class _Reader:
    """Gives a value's array, in its own shape rather than that of its buffer."""

    def __init__(self, value: Value, plan: Plan) -> None:
        self._buffer, self._kind = plan.buffer(value), kind_of(value)
        self._shape = None if value.shape == self._buffer.shape and 0 not in value.shape else value.shape

    def read(self, values: Values, sizes: Sizes) -> Array:
        array = values[self._buffer]
        return array if self._shape is None else array.reshape([dims.evaluate(dim, sizes) for dim in self._shape])

    def copy(self, values: Values, sizes: Sizes, workspace: Workspace) -> Array:
        return workspace.pool.copy(self.read(values, sizes), self._kind)


class HostOp:
    """Control flow, which steers the runners of its regions, or an op that NumPy computes."""

    def __init__(self, op: Operation, plan: Plan) -> None:
        self.op = op
        self._operands = [_Reader(operand, plan) for operand in op.operands]
        self._captures = {value: _Reader(value, plan) for value in op.captures()}
        self._buffers = [plan.buffer(result) for result in op.results]
        self.created = [result for result in op.results if plan.buffer(result) is result]
        self._overwritten: list[int] = []
        if op.name in ("while", "scan"):
            *tests, body = op.regions
            carried = body.arguments[: op.attributes.get("carried")]
            writable = {argument: place for place, argument in enumerate(carried)}
            self.regions = [*map(Runner, tests), Runner(body, writable)]
            self._overwritten = [writable[argument] for argument in self.regions[-1].overwritten]
        else:
            handed = plan.handed_to.get(op, {})
            backs_up = any(map(plan.needs_backup, handed))
            self.regions = [Runner(region, handed, backs_up, handed.values()) for region in op.regions]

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
            array = np.require(array, requirements=("C", "A"))
            values[buffer] = array if buffer is result else array.reshape(values[buffer].shape)


def _run_region(
    region: Runner, outer: Values, sizes: Sizes, workspace: Workspace, arguments: Sequence[Array]
) -> list[Array]:
    return region.run(outer | dict(zip(region.arguments, arguments, strict=True)), sizes, workspace)


class BackupStep:
    def __init__(self, write: Operation, plan: Plan) -> None:
        self._write = write
        self.saved_bytes = bytes_of(write.operands[1])
        self._operands = [_Reader(operand, plan) for operand in write.operands]

    def run(self, values: Values, sizes: Sizes, workspace: Workspace) -> None:
        target, update, *indices = (reader.read(values, sizes) for reader in self._operands)
        attributes = dict(map_dims(lambda dim: dims.evaluate(dim, sizes), self._write.attributes))
        if self._write.name == "scatter":
            del attributes["combine"]
            reading, extra, restoring = "gather", {}, {"combine": "set"}
        else:
            reading, extra, restoring = "slice", {"sizes": update.shape}, {}
        read, write = (PRIMITIVE_TABLE[name].evaluate for name in (reading, self._write.name))
        assert read and write
        try:
            old = np.array(read(target, *indices, **attributes, **extra))
        except PirError as error:
            raise error.at(self._write.location) from None
        workspace.undo.append(lambda: np.copyto(target, write(target, old, *indices, **attributes, **restoring)))
