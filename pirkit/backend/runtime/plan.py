"""A block's plan: its steps in order, and the buffer that holds each value. Writes return to being in place here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pir import Block, Operation, Value
from pir.requirement import Requirement
from pirkit.backend.fusion.ordering import Stretch, fuse
from pirkit.backend.fusion.storage import Storage
from pirkit.backend.loops.ir import Kernel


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

    With `backs_up`, each such write is preceded by a `Backup`.
    """

    def __init__(self, block: Block, writable: Mapping[Value, int], backs_up: bool = False) -> None:
        self.block = block
        self._storage = Storage(block)
        self._taken_over: dict[Value, Value] = {}
        stretches = fuse(block, self._storage)
        self._made = {value for stretch in stretches for kernel in stretch.kernels for value in kernel.writes}
        # What a branch or a loop is given may come back as its result, so it no longer has one owner.
        self._lent = {self.buffer(v) for s in stretches if s.host_op and s.host_op.regions for v in _inputs(s.host_op)}
        self.steps = list(self._steps(stretches, writable, backs_up))
        self.overwritten = [argument for argument in writable if argument in self._taken_over.values()]
        buffers = [self.buffer(result) for result in block.results]
        counts = Counter([*buffers, *map(self.buffer, self._lent)])
        self.is_unshared = [
            counts[buffer] == 1 and (buffer in self._made or writable.get(buffer) == place)
            for place, buffer in enumerate(buffers)
        ]
        """For each result: whether nothing else refers to its memory."""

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

    def _steps(self, stretches: list[Stretch], writable: Collection[Value], backs_up: bool) -> Iterator[Step]:
        last_reader: dict[Value, object] = {}
        for stretch in stretches:
            last_reader |= {value: kernel for kernel in stretch.kernels for value in kernel.reads}
            last_reader |= dict.fromkeys(map(self.buffer, _inputs(stretch.host_op) if stretch.host_op else ()))
        last_reader |= dict.fromkeys(map(self.buffer, self.block.results))
        for stretch in stretches:
            step = Kernels(stretch.requirements)
            for kernel in stretch.kernels:
                # The copy before a write is dropped if the old value is ours alone and this is its last use.
                old = kernel.copies
                is_owned = old not in self._lent and (old in self._made or old in writable)
                if old is None or not is_owned or last_reader.get(old) is not kernel:
                    step.kernels.append(kernel)
                    continue
                (new,) = kernel.writes
                self._taken_over[new] = self.buffer(old)
                if backs_up and self.buffer(old) in writable:
                    assert new.op
                    yield from (step, Backup(new.op))
                    step = Kernels()
            if step.kernels or step.requirements:
                yield step
            if stretch.host_op:
                yield stretch.host_op


def _inputs(op: Operation) -> list[Value]:
    return [*op.operands, *op.captures()]
