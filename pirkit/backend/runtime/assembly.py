"""Steps of a plan as one flat list of instructions for the driver, with their branches and loops as jumps.

Instructions work on *cells*. A Value's cell holds the address of its buffer, and a Dim's its number. A region copies
as little as it can: a scan reads its xs where they lie, and a result is computed straight into its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pir import Block, Operation, Value
from pir.dims import Dim, SymDim
from pir.requirement import Requirement
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.native import Control
from pirkit.backend.runtime.backups import Saved
from pirkit.backend.runtime.memory import bytes_of
from pirkit.backend.runtime.plan import Backup, Kernels, Plan, Step

_MOST_ITERATIONS = 2**63 - 1


class Register:
    """A cell that instructions write."""


class Label:
    """The target of a jump."""


@dataclass(eq=False)
class Guard:
    """A cell that is 0 if a region cannot run at these sizes. That is an error only if the run gets there."""

    op: Operation | None
    requirements: dict[Requirement, Operation] = field(default_factory=dict)


Address = Value | Register
Cell = Address | Guard | int | SymDim


class Call(NamedTuple):
    kernel: Kernel
    addresses: Mapping[Value, Address]
    guard: Guard
    is_in_loop: bool


class Steer(NamedTuple):
    control: Control
    operands: tuple[Cell | Label, ...]


class Failure(NamedTuple):
    """The run ends with the error that `op` raises for its operand."""

    op: Operation
    operand: Address


class Undo(NamedTuple):
    """Once the cell `is_due` is set, `target` may have been overwritten."""

    is_due: Register
    target: Value
    saved: Saved


Instruction = Call | Steer | Failure | Label


@dataclass
class _Scope:
    plan: Plan
    guard: Guard
    outer: _Scope | None = None
    placed: dict[Value, Address] = field(default_factory=dict)

    @property
    def is_in_loop(self) -> bool:
        return bool(self.outer and self.guard.op and (self.guard.op.name != "cond" or self.outer.is_in_loop))

    def address(self, value: Value) -> Address:
        buffer = self.plan.buffer(value)
        if buffer in self.placed:
            return self.placed[buffer]
        return self.outer.address(buffer) if self.outer and buffer.block is not self.plan.block else buffer


class Assembly:
    def __init__(self, steps: Iterable[Step], plan: Plan) -> None:
        self.instructions: list[Instruction] = []
        self.guards = [Guard(None)]
        """The first is that of the steps themselves."""
        self.work: list[Kernel | Operation] = []
        """The kernels, branches and loops, in the order of the program."""
        self.in_place: list[Value] = []
        self.undos: list[Undo] = []
        self.uses: dict[Value, list[int]] = {}
        """For each buffer, the first and the last instruction that needs it."""
        self.written: dict[Value, Guard] = {}
        """The buffers that are written, each with the outermost region that does so."""
        self._steps(steps, _Scope(plan, self.guards[0]))

    def _steps(self, steps: Iterable[Step], scope: _Scope) -> None:
        for step in steps:
            if isinstance(step, Kernels):
                for requirement, op in step.requirements.items():
                    scope.guard.requirements.setdefault(requirement, op)
                for kernel in step.kernels:
                    self._call(kernel, scope)
            elif isinstance(step, Backup):
                self._back_up(step.write, scope)
            elif step.name == "assert_range":
                self._use([operand := scope.address(step.operands[0])])
                self._write([scope.address(step.result)], scope)
                self.instructions.append(Failure(step, operand))
            else:
                self.work.append(step)
                results = [scope.address(result) for result in step.results]
                self._write(results, scope)
                (self._cond if step.name == "cond" else self._loop)(step, results, scope)
                self._use([*results, *map(scope.address, (*step.operands, *step.captures()))])

    def _call(self, kernel: Kernel, scope: _Scope) -> None:
        addresses = {value: scope.address(value) for value in (*kernel.reads, *kernel.writes)}
        self._use(addresses.values())
        self._write([addresses[value] for value in kernel.writes], scope)
        self.in_place += [value for value in kernel.writes if scope.plan.buffer(value) is not value]
        self.work.append(kernel)
        self.instructions.append(Call(kernel, addresses, scope.guard, scope.is_in_loop))

    def _cond(self, op: Operation, results: Sequence[Address], scope: _Scope) -> None:
        otherwise, end = Label(), Label()
        self._emit_control(Control.JUMP_IF_FALSE, otherwise, scope.address(op.operands[0]))
        for plan, after in zip(scope.plan.regions[op], (otherwise, end), strict=True):
            branch = self._enter(op, plan, scope, ())
            # The branch may still read a value whose memory a result takes over.
            taken_over = set(scope.plan.handed_to.get(op, {}).values())
            self._place_results(branch, [None if place in taken_over else to for place, to in enumerate(results)])
            self._steps(plan.steps, branch)
            for result, target, given in zip(op.results, results, plan.block.results, strict=True):
                if scope.plan.needs_backup(result) and branch.address(given) is not target:
                    self._back_up_whole(result, branch)
            self._deliver(branch, results)
            if after is otherwise:
                self._emit_control(Control.JUMP_IF_ZERO, end, 0)
            self.instructions.append(after)

    def _loop(self, op: Operation, results: Sequence[Address], scope: _Scope) -> None:
        """A variable that is not updated in place takes turns between its result's buffer and a spare one."""
        *tests, plan = scope.plan.regions[op]
        count, block = op.attributes.get("carried", len(results)), plan.block
        now, following, spares = list(results[:count]), list(results[:count]), []
        for place, (operand, argument) in enumerate(zip(op.operands[:count], block.arguments, strict=False)):
            self._copy(results[place], scope.address(operand), operand)
            if plan.buffer(block.results[place]) is not argument:
                spares.append(self._spare(argument, scope))
                now[place], following[place] = self._register(results[place]), self._register(spares[-1])
        stacks = [*map(scope.address, op.operands[count:]), *results[count:]]
        strides = [bytes_of(item) for item in (*block.arguments[count:], *block.results[count:])]
        limit = op.attributes["length" if op.name == "scan" else "max_iterations"]
        limit = _MOST_ITERATIONS if limit is None else min(limit, _MOST_ITERATIONS) if tests else limit
        is_reversed = op.attributes.get("reverse", False)
        items = [
            self._register(stack, (limit - 1) * stride if is_reversed else 0)
            for stack, stride in zip(stacks, strides, strict=True)
        ]
        xs, ys = items[: len(op.operands) - count], items[len(op.operands) - count :]

        remaining, start, end = self._register(limit), Label(), Label()
        self.instructions.append(start)
        self._emit_control(Control.JUMP_IF_ZERO, end, remaining)
        for test_plan in tests:
            self._steps(test_plan.steps, test := self._enter(op, test_plan, scope, now))
            self._emit_control(Control.JUMP_IF_FALSE, end, test.address(test_plan.block.results[0]))
        body = self._enter(op, plan, scope, [*now, *xs])
        self._place_results(body, [*following, *ys])
        self._steps(plan.steps, body)
        self._deliver(body, [*following, *ys])
        for pair in zip(now, following, strict=True):
            if pair[0] is not pair[1]:
                self._emit_control(Control.SWAP, *pair)
        for item, stride in zip(items, strides, strict=True):
            self._emit_control(Control.ADD, item, item, -stride if is_reversed else stride)
        self._emit_control(Control.ADD, remaining, remaining, -1)
        self._emit_control(Control.JUMP_IF_ZERO, start, 0)
        self.instructions.append(end)

        for result, last, value in zip(results, now, op.results, strict=False):
            self._copy(result, last, value)
        self._use(spares)

    def _enter(self, op: Operation, plan: Plan, outer: _Scope, arguments: Sequence[Address]) -> _Scope:
        self.guards.append(guard := Guard(op))
        self._emit_control(Control.STOP_IF_ZERO, guard)
        return _Scope(plan, guard, outer, dict(zip(plan.block.arguments, arguments, strict=True)))

    def _place_results(self, region: _Scope, targets: Sequence[Address | None]) -> None:
        for result, target in zip(region.plan.block.results, targets, strict=True):
            if target is not None and region.plan.makes(buffer := region.plan.buffer(result)):
                region.placed.setdefault(buffer, target)

    def _deliver(self, region: _Scope, targets: Sequence[Address]) -> None:
        """Copy the results that lie elsewhere, as if all at once."""
        pairs = zip(targets, region.plan.block.results, strict=True)
        moves = [(to, source, result) for to, result in pairs if (source := region.address(result)) is not to]
        overwritten = {to for to, _, _ in moves}
        for place, (to, source, result) in enumerate(moves):
            if source in overwritten:
                self._copy(spare := self._spare(result, region), source, result)
                moves[place] = to, spare, result
        for move in moves:
            self._copy(*move)

    def _back_up(self, write: Operation, scope: _Scope) -> None:
        if 0 not in write.operands[1].shape:
            saved, block = Saved.part_for(write)
            self._steps((plan := Plan(block, {})).steps, _Scope(plan, scope.guard, scope))
            self._may_undo(scope.address(write.result), saved)

    def _back_up_whole(self, value: Value, region: _Scope) -> None:
        self._copy(spare := self._spare(value, region), target := region.address(value), value)
        self._may_undo(target, Saved([spare]))

    def _may_undo(self, target: Address, saved: Saved) -> None:
        assert isinstance(target, Value), "no loop writes the state in place"
        self.undos.append(Undo(self._register(1), target, saved))

    def _spare(self, like: Value, scope: _Scope) -> Value:
        self._write([spare := Block().add_argument(like.type)], scope)
        return spare

    def _register(self, start: Cell, offset: Dim = 0) -> Register:
        self._emit_control(Control.ADD, register := Register(), start, offset)
        return register

    def _copy(self, target: Address, source: Address, like: Value) -> None:
        if target is not source and 0 not in like.shape:
            self._emit_control(Control.COPY, target, source, bytes_of(like))

    def _emit_control(self, control: Control, *operands: Cell | Label) -> None:
        self._use(operands)
        self.instructions.append(Steer(control, operands))

    def _write(self, addresses: Sequence[Address], scope: _Scope) -> None:
        self._use(addresses)
        for address in addresses:
            if isinstance(address, Value):
                self.written.setdefault(address, scope.guard)

    def _use(self, cells: Iterable[Cell | Label]) -> None:
        now = len(self.instructions)
        for cell in cells:
            if isinstance(cell, Value):
                self.uses.setdefault(cell, [now, now])[1] = now
