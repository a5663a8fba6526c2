"""A block's plan: its steps in order, and the buffer that holds each value. Writes return to being in place here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pir import Block, Operation, Value
from pir.requirement import Requirement
from pirkit.backend.fusion.ordering import Stretch, fuse
from pirkit.backend.fusion.storage import Storage, runs_on_host
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.runtime.aliasing import may_come_back, passed_on_by_branches, written_by_branches


@dataclass(eq=False)
class Kernels:
    """Kernels that run in one native call, once the requirements are known to hold."""

    requirements: Mapping[Requirement, Operation] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)


class Backup(NamedTuple):
    """Saves what `write` is about to overwrite in the program's state, in case the run fails later."""

    write: Operation


Step = Kernels | Operation | Backup


class Plan:
    """`writable` maps the arguments that may be overwritten to the position of the result that succeeds each.

    A write to one that is `backed_up` is preceded by a `Backup`.
    """

    def __init__(self, block: Block, writable: Mapping[Value, int], backed_up: Container[Value] = ()) -> None:
        self.block = block
        self._storage = Storage(block)
        self._taken_over: dict[Value, Value] = {}
        stretches = fuse(block, self._storage)
        self._made = {value for stretch in stretches for kernel in stretch.kernels for value in kernel.writes}
        ops = [stretch.host_op for stretch in stretches if stretch.host_op]
        self.native_ops = set(filter(runs_natively, ops))
        self._made.update(result for op in self.native_ops for result in op.results)
        self.writable, self._backed_up = writable, backed_up
        self._last_reader = self._last_readers(stretches)
        # What may come back as a host op's result no longer has one owner.
        self._lent: dict[Value, set[Operation]] = {}
        for op in ops:
            for value in () if op in self.native_ops else may_come_back(op):
                self._lent.setdefault(self.buffer(value), set()).add(op)
        self.handed_to: dict[Operation, dict[Value, int]] = {}
        """For a `cond`: the outer values that its branches may overwrite, as `writable` is for this block."""
        self.steps = list(self._steps(stretches))
        self.regions = {op: self._plans_inside(op) for op in ops if op.regions}
        taken = set(self._taken_over.values())
        self.overwritten = [argument for argument in writable if argument in taken]
        buffers = [self.buffer(result) for result in block.results]
        counts = Counter([*buffers, *map(self.buffer, self._lent)])
        self._sole_results = {buffer for buffer in buffers if counts[buffer] == 1}

    def is_unshared(self, place: int, made_on_host: Container[Value]) -> bool:
        """Whether nothing else refers to the memory of the block's result at `place`."""
        buffer = self.buffer(self.block.results[place])
        is_own = buffer in self._made or buffer in made_on_host or self.writable.get(buffer) == place
        return is_own and buffer in self._sole_results

    def buffer(self, value: Value) -> Value:
        """The value in whose memory `value` lies."""
        home = self._storage.home(value)
        return self._taken_over.get(home, home)

    def buffers_of(self, step: Step) -> list[Value]:
        if isinstance(step, Kernels):
            values = [value for kernel in step.kernels for value in (*kernel.reads, *kernel.writes)]
        else:
            values = list(step.write.operands) if isinstance(step, Backup) else [*_inputs(step), *step.results]
        return list(dict.fromkeys(map(self.buffer, values)))

    def needs_backup(self, value: Value) -> bool:
        return self.buffer(value) in self._backed_up

    def makes(self, buffer: Value) -> bool:
        """Whether a native step of this block is the first to write it."""
        return buffer in self._made

    def _plans_inside(self, op: Operation) -> list[Plan]:
        if op.name == "cond":
            handed = self.handed_to.get(op, {})
            return [Plan(branch, handed, set(filter(self.needs_backup, handed))) for branch in op.regions]
        *tests, body = op.regions
        carried = body.arguments[: op.attributes.get("carried")]
        return [*(Plan(test, {}) for test in tests), Plan(body, {value: place for place, value in enumerate(carried)})]

    def _last_readers(self, stretches: list[Stretch]) -> dict[Value, Kernel | Operation]:
        readers: dict[Value, Kernel | Operation] = {}
        for stretch in stretches:
            readers |= {value: kernel for kernel in stretch.kernels for value in kernel.reads}
            if stretch.host_op:
                readers |= dict.fromkeys(map(self.buffer, _inputs(stretch.host_op)), stretch.host_op)
        return readers | dict.fromkeys(map(self.buffer, self.block.results), self.block.terminator)

    def _may_overwrite(self, user: Kernel | Operation, old: Value) -> bool:
        """Whether the memory is this block's alone, and nothing after `user` reads it."""
        is_owned = (old in self._made or old in self.writable) and self._lent.get(old, set()) <= {user}
        return is_owned and self._last_reader.get(old) is user

    def _steps(self, stretches: list[Stretch]) -> Iterator[Step]:
        for stretch in stretches:
            step = Kernels(stretch.requirements)
            for kernel in stretch.kernels:
                if kernel.copies is None or not self._may_overwrite(kernel, kernel.copies):
                    step.kernels.append(kernel)
                    continue
                (new,) = kernel.writes
                self._taken_over[new] = self.buffer(kernel.copies)
                if self.needs_backup(new):
                    assert new.op
                    yield from (step, Backup(new.op))
                    step = Kernels()
            if step.kernels or step.requirements:
                yield step
            if op := stretch.host_op:
                if op.name == "cond":
                    self._hand_to_branches(op)
                elif op.regions and op in self.native_ops:
                    self._hand_to_loop(op)
                yield op

    def _hand_to_branches(self, cond: Operation) -> None:
        """A loop's variable that a branch only passes on is handed over too, or each iteration would copy it."""
        names = Counter(map(self._storage.home, _inputs(cond)))
        passed_on = passed_on_by_branches(cond) if cond in self.native_ops else {}
        variables = {p: v for p, v in passed_on.items() if self.buffer(v) in self.writable and not self.needs_backup(v)}
        for value, place in {v: p for p, v in (variables | written_by_branches(cond)).items()}.items():
            home = self._storage.home(value)
            if names[home] == 1 and self._may_overwrite(cond, home):
                self.handed_to.setdefault(cond, {})[value] = place
                self._lent.pop(home, None)
                self._made.add(cond.results[place])
                self._taken_over[cond.results[place]] = self.buffer(home)

    def _hand_to_loop(self, loop: Operation) -> None:
        names = Counter(map(self._storage.home, _inputs(loop)))
        for first, result in zip(loop.operands[: loop.attributes.get("carried")], loop.results, strict=False):
            home = self._storage.home(first)
            if names[home] == 1 and self._may_overwrite(loop, home) and not self.needs_backup(home):
                self._taken_over[result] = self.buffer(home)


def runs_natively(op: Operation) -> bool:
    """Whether the driver can run an op that is no kernel. It cannot find a size in the data: that needs new memory."""
    if op.name not in ("cond", "while", "scan") or op.defines:
        return op.name == "assert_range"
    return all(runs_natively(inner) for region in op.regions for inner in region if runs_on_host(inner))


def _inputs(op: Operation) -> list[Value]:
    return [*op.operands, *op.captures()]
