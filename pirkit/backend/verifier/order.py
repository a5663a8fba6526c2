"""Between the steps of a plan: a value is read after its last write, and before its memory holds another."""

from __future__ import annotations

from pir import Operation, Value
from pirkit.backend.fusion.storage import ALIASES
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.runtime.plan import Backup, Kernels, Plan
from pirkit.backend.verifier.failure import failure


def verify_order(plan: Plan) -> None:
    memory = _Memory(plan)
    for step in plan.steps:
        if isinstance(step, Kernels):
            for kernel in step.kernels:
                memory.run_kernel(kernel)
        elif isinstance(step, Backup):
            for operand in step.write.operands:
                memory.read(step.write, operand)
        else:
            memory.run_host_op(step)
    memory.run_host_op(plan.block.terminator)
    for regions in plan.regions.values():
        for region in regions:
            verify_order(region)


class _Memory:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        kernels = [kernel for step in plan.steps if isinstance(step, Kernels) for kernel in step.kernels]
        self._last_writer = {value: kernel for kernel in kernels for value in kernel.writes}
        self._finished: set[Value] = set()
        self._held: dict[Value, Value] = {}  # by buffer

    def run_kernel(self, kernel: Kernel) -> None:
        for value in kernel.writes:
            buffer = self._plan.buffer(value)
            if buffer is not value and self._held.get(buffer) is not value:
                self.read(kernel, _first_operand(value))
            self._held[buffer] = value
        for value in kernel.reads:
            self.read(kernel, value)
        self._finished.update(value for value in kernel.writes if self._last_writer[value] is kernel)

    def run_host_op(self, op: Operation) -> None:
        for value in (*op.operands, *op.captures()):
            self.read(op, value)
        self._finished.update(op.results)
        self._held |= {self._plan.buffer(result): result for result in op.results}

    def read(self, reader: Kernel | Operation, value: Value) -> None:
        if 0 in value.shape:
            return
        op, buffer = value.op, self._plan.buffer(value)
        if op and op.block is self._plan.block and op.name != "constant" and value not in self._finished:
            if op.name in ALIASES or (buffer is not value and value not in self._last_writer):
                return self.read(reader, _first_operand(value))  # a view, or a write of no elements
            raise failure(reader, "reads {} before it is written", value)
        if self._held.get(buffer, buffer) is not value:
            raise failure(reader, "reads {} after it is overwritten", value)


def _first_operand(value: Value) -> Value:
    assert value.op
    return value.op.operands[0]
