"""A group: jobs that share their rows, and so make one kernel.

The one condition for fusion is that **a job reads only elements that are already written**. Its sources are fixed when
it is placed (`Job.storage`), so they all come from jobs placed before it, and it never runs in an earlier kernel than
they do. A source in its own kernel is written only within the job's own row: all of that row if an earlier phase made
it, and otherwise just the element of this very iteration (`Group._read`).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pir import Operation, Value, dims
from pir.dims import Dim
from pirkit.backend.fusion.jobs import Element, Frame, Job, Loops, PanelProduct, Piece, Pointwise, Reduction
from pirkit.backend.fusion.tracing import Guard, MustStore, Tracer
from pirkit.backend.loops.index import ZERO, Axis, Index, NotAffine, Position, SplitNeeded, exact_quotient
from pirkit.backend.loops.ir import (
    MANY_WEIGHTS,
    Checked,
    Expression,
    Load,
    Product,
    Statement,
    Store,
    accesses_in,
    shared_loads,
)

_MOST_JOBS = 24
_MOST_OPS = 400
_SHORTEST_RUN = 16  # of a product's rows


class _DoesNotFit(Exception):
    """A job reads a value of its group from another row, or before it is ready."""


class RowRead(NamedTuple):
    """A load of a value that an earlier phase made, and its place within the row."""

    load: Load
    value: Value
    place: Index


@dataclass
class Traced:
    """A job in terms of its group's axes."""

    job: Job
    phase: int
    result: Element | Product = field(init=False)
    checks: list[Checked] = field(default_factory=list)
    ops: list[Operation] = field(default_factory=list)
    outer_reads: list[Value] = field(default_factory=list)
    row_reads: list[RowRead] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    """Jobs in phases. A phase is one pass over the row, by the axes listed for it in `phases`."""

    before: list[Axis]
    after: list[Axis]
    phases: list[list[Axis]] = field(default_factory=list)
    members: dict[Value, Traced] = field(default_factory=dict)
    scores: set[Value] = field(default_factory=set)
    """If it is a whole pass: the scores."""

    @staticmethod
    def of(job: Job) -> Group:
        """A group of one job. Raises MustStore if that needs an operand stored."""
        if isinstance(job, PanelProduct):
            group = Group(_product_rows(job), [Axis(job.frame.after, rigid=True)])
        else:
            group = Group(_axes(job.frame.before), _axes(job.frame.after))
        return group._with_job(job, job.frame.width, None)

    @staticmethod
    def of_whole_rows(jobs: Sequence[Job]) -> Group | None:
        """A group that starts with a product and holds whole rows of it, so that they can be reduced."""
        *matrices, rows = _product_rows(jobs[0])
        # Grouped heads are stacked in one matrix, and each has the same mask. Apart, each would read the keys anew.
        group = Group([*matrices, Axis(rows.extent, divided=True)], [])._with_jobs(jobs)
        run = group.before[-1].extent if group else 0
        return group if run == rows.extent or not isinstance(run, int) or run >= _SHORTEST_RUN else None

    @property
    def jobs(self) -> list[Job]:
        return [member.job for member in self.members.values()]

    @property
    def frame(self) -> Frame:
        return Frame(_extent(self.before), 1, _extent(self.after))

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(value for member in self.members.values() for value in member.outer_reads))

    def row_size(self, value: Value) -> Dim:
        size = exact_quotient(value.type.size, self.frame.rows)
        assert size is not None
        return size

    def joined_by(self, jobs: Sequence[Job]) -> Group | None:
        """This group and some more jobs, if they all fit."""
        group: Group | None = self
        for job in jobs:
            group = group and group._joined_by(job)
        return group

    def with_piece(self, piece: Piece) -> Group | None:
        """If this is a product and its epilogue, and the piece has their shape and stores it in whole vectors."""
        is_product = isinstance(self.jobs[0], PanelProduct) and self.after
        group = self._with_jobs([piece]) if is_product and piece.target not in self.members else None
        if group is None:
            return None
        member = group.members[piece.target]
        assert isinstance(member.result, Element)
        return group if member.result.place.stride(self.after[-1]) == 1 and not group.phases[member.phase] else None

    def _joined_by(self, job: Job) -> Group | None:
        jobs = self.jobs
        is_full = len(jobs) >= _MOST_JOBS or sum(len(member.ops) for member in self.members.values()) >= _MOST_OPS
        if not isinstance(job, Pointwise | Reduction) or not jobs[0].fuses or is_full:
            return None
        if isinstance(job, Reduction) and all(isinstance(other, Pointwise) for other in jobs):
            if jobs[0].frame.rows != job.frame.rows * job.frame.width or job.frame.width == 0 or self._transposes():
                return None
            if job.frame.after != 1 and self._is_stencil():  # threads could share only its columns
                return None
            return Group(_axes(job.frame.before), _axes(job.frame.after))._with_jobs([*jobs, job])
        widths = [1, *map(_extent, self.phases)]
        # A longer row would lose parallelism, and a product's rows are not whole.
        if self._width_of(job) not in widths:
            return None
        return self._with_jobs([job])

    def _stores(self) -> list[Statement]:
        results = [member.result for member in self.members.values()]
        return [Store(self.jobs[0].target, *each) for each in results if isinstance(each, Element)]

    def _is_stencil(self) -> bool:
        rows = self.before[-2:]
        return len(rows) == 2 and len(shared_loads(self._stores(), *rows)) >= MANY_WEIGHTS

    def _transposes(self) -> bool:
        """Whether it reads a matrix by columns, which only elementwise work does in tiles."""
        long = [axis for axis in self.before if not isinstance(axis.extent, int) or axis.extent >= _SHORTEST_RUN]
        return any(
            load.index.stride(self.before[-1]) not in (0, 1) and any(load.index.stride(axis) == 1 for axis in long)
            for load in accesses_in(self._stores() if self.before[-1:] == long[-1:] and long else [])
        )

    def _width_of(self, job: Job) -> Dim | None:
        if isinstance(job, Reduction):
            return job.frame.width if job.frame._replace(width=1) == self.frame else None
        if isinstance(job, PanelProduct):
            in_one_matrix = exact_quotient(_product_rows(job)[-1].extent, self.before[-1].extent) is not None
            return job.frame.after if job.frame.before == self.frame.before and in_one_matrix else None
        return exact_quotient(job.frame.rows, self.frame.rows)

    def _with_jobs(self, jobs: Sequence[Job]) -> Group | None:
        group = self
        for job in jobs:
            if (width := group._width_of(job)) is None:
                return None
            for phase in (*group._phase_to_share(job, width), None):
                try:
                    group = group._with_job(job, width, phase)
                    break
                except (_DoesNotFit, MustStore, NotAffine):
                    continue
            else:
                return None
        return group

    def _phase_to_share(self, job: Job, width: Dim) -> list[int]:
        products = {member.phase for member in self.members.values() if isinstance(member.job, PanelProduct)}
        equal = [phase for phase, axes in enumerate(self.phases) if _extent(axes) == width and phase not in products]
        return [] if isinstance(job, PanelProduct) else equal[-1:]

    def _with_job(self, job: Job, width: Dim, phase: int | None) -> Group:
        """A copy with the job added to a phase, or in a new one, and with the axes split as that needs."""
        group = replace(self, phases=list(self.phases), members=dict(self.members))
        if phase is None:
            phase = len(group.phases)
            is_columns = isinstance(job, PanelProduct) and not self.after
            group.phases.append([Axis(width, rigid=True)] if is_columns else _axes(width))
        pending = [(job, phase)]
        while pending:
            try:
                group._trace(*pending[0])
                del pending[0]
            except SplitNeeded as split:
                group.before, group.after, *group.phases = (
                    _split(axes, split) for axes in (group.before, group.after, *group.phases)
                )
                pending = [(member.job, member.phase) for member in group.members.values()] + pending
                group.members = {}
        return group

    def _trace(self, job: Job, phase: int) -> None:
        traced = Traced(job, phase)
        tracer = Tracer(job.storage, functools.partial(self._read, traced))
        traced.result = job.trace(tracer, Loops(self.before, self.phases[phase], self.after))
        traced.checks, traced.ops = tracer.checks, list({**tracer.ops, job.op: None})
        if isinstance(job, PanelProduct):
            assert isinstance(traced.result, Product)
            whole = [load.buffer for load in traced.result.right if isinstance(load.buffer, Value)]
            whole += map(job.storage.home, (job.op.operands[0], *job.op.operands[-2:]) if job.is_conv else ())
            if any(value in self.members for value in whole):
                raise _DoesNotFit
            traced.outer_reads += whole
        self.members[job.target] = traced

    def _read(self, reader: Traced, value: Value, index: Index, guard: Guard) -> Expression:
        load = Load(value, index, guard)
        if value not in self.members:
            reader.outer_reads.append(value)
            return load
        if isinstance(self.members[value].job, Piece):
            raise _DoesNotFit
        maker, size = self.members[value], self.row_size(value)
        row_start = Position.over(self.before).flat * (size * self.frame.after) + Position.over(self.after).flat
        offset = index - row_start
        # Other rows belong to other units, which may run later or on another thread.
        if any(axis in offset.terms for axis in (*self.before, *self.after)):
            raise _DoesNotFit
        place, stray = offset.divide(self.frame.after)
        if stray != ZERO or not place.lies_within(size) or maker.phase > reader.phase:
            raise _DoesNotFit
        if maker.phase < reader.phase:
            reader.row_reads.append(RowRead(load, value, place))
            return load
        # Within one phase only the element of this very iteration exists yet.
        if not isinstance(maker.job, Pointwise) or place != Position.over(self.phases[maker.phase]).flat:
            raise _DoesNotFit
        assert isinstance(maker.result, Element)
        return maker.result.value


def _axes(extent: Dim) -> list[Axis]:
    return [] if extent == 1 else [Axis(extent)]


def _extent(axes: Sequence[Axis]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def _product_rows(job: Job) -> list[Axis]:
    """The axes over the matrices and over the rows of each. With one right matrix for all, the rows are one run."""
    shape = job.target.shape
    batch_rank = job.op.attributes["batch_rank"]
    return [*_axes(dims.product(shape[:batch_rank])), Axis(dims.product(shape[batch_rank:-1]), rigid=True)]


Readers = dict[Value, set[Group | Operation]]
"""For each stored value, the groups and host ops that read it from memory."""


def _split(axes: list[Axis], split: SplitNeeded) -> list[Axis]:
    if split.axis not in axes:
        return axes
    place = axes.index(split.axis)
    return [*axes[:place], Axis(split.axis.extent // split.inner), Axis(split.inner), *axes[place + 1 :]]
