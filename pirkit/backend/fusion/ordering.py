"""Fusing a block: which group each job joins, and the order of the groups among the ops that run on the host."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pir import Block, Operation, Value
from pir.primitive import PRIMITIVE_TABLE, requirements
from pir.requirement import Requirement
from pirkit.backend.fusion.group import Group, Readers
from pirkit.backend.fusion.jobs import Job, PanelProduct, Reduction, jobs_for
from pirkit.backend.fusion.pieces import with_pieces_fused
from pirkit.backend.fusion.recurrences import recurrence_kernel
from pirkit.backend.fusion.sandwiches import with_sandwiches_fused
from pirkit.backend.fusion.scores import with_passes_fused
from pirkit.backend.fusion.staging import kernel_for
from pirkit.backend.fusion.storage import Storage, runs_on_host
from pirkit.backend.fusion.tracing import MustStore
from pirkit.backend.loops.ir import Kernel

_RECENT_GROUPS = 4


class Stretch(NamedTuple):
    """Conditions on sizes, then the kernels that rely on them, then the host op that ends the stretch, if any."""

    requirements: dict[Requirement, Operation]
    kernels: list[Kernel]
    host_op: Operation | None


def fuse(block: Block, storage: Storage) -> list[Stretch]:
    orders = [_Order(storage)]
    for op in block.ops:
        orders[-1].add(op)
        if orders[-1].host_op:
            orders.append(_Order(orders[-1].storage))
    readers: Readers = defaultdict(set)
    for order in orders:
        order.close()
        for group in order.groups:
            for value in group.reads:
                readers[value].add(group)
    for op in (block.terminator, *(order.host_op for order in orders if order.host_op)):
        for value in (*op.operands, *op.captures()):
            readers[storage.home(value)].add(op)
    stretches = []
    for order in orders:
        groups = with_sandwiches_fused(with_passes_fused(order.groups, readers), readers)
        kernels = [kernel_for(group, readers) for group in with_pieces_fused(groups, readers)]
        host_op = order.host_op
        if host_op and host_op.name == "scan" and (recurrence := recurrence_kernel(host_op, storage)):
            kernels, host_op = [*kernels, recurrence], None
        stretches.append(Stretch(order.requirements, kernels, host_op))
    return stretches


class _Order:
    """The groups of a stretch. A job joins the last that it reads from, a recent one with its input, or a new one."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.requirements: dict[Requirement, Operation] = {}
        self.groups: list[Group] = []
        self.host_op: Operation | None = None
        self._first_readable: dict[Value, int] = {}

    def add(self, op: Operation) -> None:
        for requirement in requirements(op) if op.name in PRIMITIVE_TABLE else ():
            self.requirements.setdefault(requirement, op)
        if runs_on_host(op):
            self.host_op = op
        elif op.name == "barrier":
            self._first_readable[op.result] = len(self.groups)
        elif op.results and op.result in self.storage:
            self._schedule(op)

    def _schedule(self, op: Operation) -> None:
        if op.name == "constant" or 0 in op.result.shape:
            return
        for job in jobs_for(op):
            while True:
                job.storage = self.storage
                try:
                    self._first_readable[job.target] = self._place(job)
                    break
                except MustStore as failure:
                    needed = self.storage.home(failure.value)
                    assert needed.op and needed not in self.storage
                    self.storage = self.storage.including(needed)
                    self._schedule(needed.op)

    def _place(self, job: Job) -> int:
        sources = job.sources if job.fuses else []
        earliest = max((self._first_readable.get(value, -1) for value in sources), default=-1)
        last = len(self.groups) - 1
        candidates = [earliest] if 0 <= earliest <= last else []
        recent = range(last, max(earliest, last - _RECENT_GROUPS), -1)
        candidates += [number for number in recent if self._shares_input(job, sources, self.groups[number])]
        for number in candidates:
            if joined := self.groups[number].joined_by([job]):
                self.groups[number] = joined
                return number
        self.groups.append(Group.of(job))
        return last + 1

    def _shares_input(self, job: Job, sources: list[Value], group: Group) -> bool:
        """Whether one pass over a tensor would serve both."""
        size = job.frame.rows * job.frame.width
        large = {self.storage.home(value) for value in sources if value.type.size == size != 1}
        # Elementwise work would be stranded in a pass down columns, away from the rows that use it.
        suits = not isinstance(group.jobs[0], PanelProduct) and (isinstance(job, Reduction) or not group.after)
        return suits and not large.isdisjoint(group.reads)

    def close(self) -> None:
        """Merge each group into the last that it reads from: its first job may have had no reason to join that."""
        moved: dict[int, int] = {}
        for number, group in enumerate(self.groups):
            sources = [value for job in group.jobs if job.fuses for value in job.sources]
            places = [self._first_readable.get(value, -1) for value in sources if value not in group.members]
            earliest = max((moved.get(place, place) for place in places), default=-1)
            is_fenced = any(value.op and value.op.name == "barrier" for value in sources)
            if 0 <= earliest < number and not is_fenced and (joined := self.groups[earliest].joined_by(group.jobs)):
                self.groups[earliest], moved[number] = joined, earliest
        self.groups = [group for number, group in enumerate(self.groups) if number not in moved]
