"""From a finished group to its kernel: where each value lives, and in which order each phase runs its loops."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from pir import Value, dims
from pir.dims import Dim
from pir.dtypes import FLOAT64, DType
from pir.primitives.reductions import accumulator_dtype, identity_of
from pirkit.backend.fusion.group import Group, Traced
from pirkit.backend.fusion.jobs import Element, Fill, PanelProduct, Pointwise, Reduction, RunningTotal, Selection
from pirkit.backend.loops.index import ZERO, Axis, Index, Position, Start
from pirkit.backend.loops.ir import (
    BLOCK_SIZES,
    MANY_WEIGHTS,
    SHUFFLED_STRIDES,
    Accumulate,
    Apply,
    AtLeastZero,
    Buffer,
    Expression,
    Kernel,
    Literal,
    Load,
    Product,
    Reduce,
    Select,
    Stage,
    Statement,
    Store,
    Temporary,
    Transposition,
    accesses_in,
    data_in,
    expressions_in,
    is_looked_up,
    is_scattered,
    margins_of,
    shared_loads,
)

_SHORT_LOOP = 8
_SCATTERED_COST = 3
_SHORT_ROW = 256
_FEW_STREAMS = 9
_CACHED_SPAN = 1 << 15


def kernel_for(group: Group, readers: Mapping[Value, Collection[object]]) -> Kernel:
    """A value with no `readers` outside the group never reaches memory."""
    staging = _Staging(group, [value for value in group.members if readers.get(value) or not group.jobs[0].fuses])
    stages: list[Stage | Product | Transposition] = [*staging.transpositions()]
    stages += [stage for phase in range(len(group.phases)) for stage in staging.stages(phase)]
    ops = list(dict.fromkeys(op for member in group.members.values() for op in member.ops))
    job = group.jobs[0]
    copied = job.storage.home(job.source) if isinstance(job, Fill) and job.source else None
    copies = copied if copied and copied in job.storage else None
    return Kernel(staging.outer, staging.blocked, stages, group.reads, staging.writes, ops, copies, _spanned(group))


def _spanned(group: Group) -> list[Axis]:
    """The axes along a pass's scores, if nothing else runs along them. Marks the products whose depth they are."""
    first = next(iter(group.members.values()))
    if not group.scores or not isinstance(first.result, Product) or not first.result.span:
        return []
    length, axes = first.result.columns.extent, dict[Axis, None]()
    for member in group.members.values():
        phase = group.phases[member.phase]
        if dims.product(axis.extent for axis in phase) == length:
            is_as_large = member.job.target.type.size == first.job.target.type.size
            if len(phase) > 1 or (not is_as_large and group.scores.isdisjoint(member.job.sources)):
                return []
            axes[phase[0]] = None
    for member in group.members.values():
        if isinstance(member.result, Product):
            member.result.is_depth_spanned = not group.scores.isdisjoint(member.job.sources)
    return list(axes)


class _Staging:
    def __init__(self, group: Group, writes: list[Value]) -> None:
        self.group, self.writes = group, writes
        rows, self._turned = _row_order(group)
        count = min(len(rows), 1 if any(group.phases) else 2)
        self.outer, self.blocked = rows[: len(rows) - count], rows[len(rows) - count :]
        self._temporaries: dict[Value, tuple[Temporary, Dim]] = {}
        for value, member in group.members.items():
            if isinstance(member.result, Product):
                self._give_product_room(value, member.result)
        for member in group.members.values():
            for load, value, place in member.row_reads:
                if value not in writes and value not in self._temporaries:
                    self._temporaries[value] = self._room_for(value)
                if value in self._temporaries:
                    load.buffer, load.index = self._in_temporary(value, place)

    def transpositions(self) -> Iterator[Transposition]:
        for load in self._turned:
            source, temporary = Load(load.buffer, load.index, load.guard), self._temporary(load.dtype, 1)
            load.buffer, load.index = temporary, self._row_in_block()
            yield Transposition(self.blocked[0], self.blocked[1], source, temporary)

    def stages(self, phase: int) -> Iterator[Stage | Product]:
        members = [member for member in self.group.members.values() if member.phase == phase]
        inner, first = self.group.phases[phase], members[0]
        if isinstance(first.result, Product):
            yield first.result
            if first.job.target in self.writes:
                product = Load(*self._in_temporary(first.job.target, Position.over(inner).flat))
                place = Position.over([*self.group.before, *inner, *self.group.after]).flat
                yield Stage([*self.blocked, *inner], [Store(first.job.target, place, product)])
            return
        if isinstance(first.job, Selection):
            yield from self._selection(first, inner)
            return
        along = Stage([*self.blocked, *inner], [], reduced=len(inner))
        for member in members:
            along.statements += self._statements(member, inner)
        if first.job.sequential and inner and not self.group.after:
            # Lanes add in another order, which would show in most float64 sums. In a scatter they could collide.
            is_short = isinstance(inner[-1].extent, int) and inner[-1].extent < _SHORT_LOOP
            along.sequential = is_short or first.job.target.dtype == FLOAT64 or not isinstance(first.job, RunningTotal)
            yield along
        elif first.job.sequential:
            yield from self._across(members, inner)
        elif not inner:
            yield Stage(self.blocked[::-1], along.statements, inside=1) if self._rows_share_lanes(along) else along
        elif self._prefers_along(along):
            yield along
        elif first.job.fuses and self._has_short_columns(inner):
            along.inside = len(inner)
            yield along
        else:
            yield from self._across(members, inner)

    def _selection(self, member: Traced, inner: list[Axis]) -> Iterator[Stage]:
        assert isinstance(member.result, Element)
        (place, key), target, length = member.result, member.job.target, member.job.frame.width
        keys, row = self._temporary(key.dtype, length), self._row_in_block() * length
        yield Stage([*self.blocked, *inner], [*member.checks, Store(keys, row + Position.over(inner).flat, key)])
        yield Stage(self.blocked, [Select(target, place, Load(keys, row), length, target.shape[-1])], sequential=True)

    def _statements(self, member: Traced, inner: list[Axis]) -> list[Statement]:
        job, element = member.job, member.result
        assert isinstance(element, Element)
        value = element.value
        if isinstance(job, Reduction) and inner:
            assert job.combine
            places = self._places(member, ZERO)
            return [*member.checks, *(Reduce(buffer, index, value, job.combine) for buffer, index in places)]
        if isinstance(job, RunningTotal):
            return [*member.checks, Accumulate(job.target, element.place, value, "add")]
        if job.combine and not isinstance(job, Reduction):
            value = Apply(job.combine, (Load(job.target, element.place, repeats=tuple(inner)), value), value.dtype)
        places = self._places(member, Position.over(inner).flat)
        return [*member.checks, *(Store(buffer, index, value) for buffer, index in places)]

    def _prefers_along(self, along: Stage) -> bool:
        """Whether the innermost loop should run along the row, rather than across the block's rows."""
        accesses = accesses_in(along.statements)

        def cost(axis: Axis) -> float:
            length = min(axis.extent, _SHORT_LOOP) if isinstance(axis.extent, int) else _SHORT_LOOP
            return (1 + sum(_extra_cost(access, axis) for access in accesses)) / max(length, 1)

        return not self.blocked or cost(along.loops[-1]) <= cost(self.blocked[-1])

    def _has_short_columns(self, inner: list[Axis]) -> bool:
        """Whether what one vector of columns passes is still in the cache for the next, or is only a few streams."""
        width = dims.product(axis.extent for axis in inner)
        span = width * self.group.frame.after
        return isinstance(width, int) and (width <= _FEW_STREAMS or (isinstance(span, int) and span <= _CACHED_SPAN))

    def _rows_share_lanes(self, stage: Stage) -> bool:
        """Whether all rows of a block have the same indices, masks or weights, so that once would do."""
        if (
            len(self.blocked) < 2
            or len(self.group.phases) > 1
            or self._turned
            or isinstance(self.group.jobs[0], PanelProduct)
        ):
            return False
        (rows, columns), found = self.blocked, expressions_in(stage.statements)
        data = [Index.of(each) for e in found if isinstance(e, Load) for each in data_in(e.index)]
        lookups = [index for index in data if is_looked_up(index, columns)]
        masks = [e.index for e in found if isinstance(e, AtLeastZero) and columns in e.index.terms]
        if lookups:
            return not any(is_looked_up(index, rows) for index in lookups)
        if len(shared_loads(stage.statements, rows, columns)) >= MANY_WEIGHTS:
            return True
        is_short = isinstance(columns.extent, int) and columns.extent <= _SHORT_ROW
        return is_short and len(masks) > 1 and not any(rows in index.terms for index in masks)

    def _across(self, members: list[Traced], inner: list[Axis]) -> Iterator[Stage]:
        """All the block's rows advance together, so their totals are kept in temporaries."""
        start: list[Statement] = []
        step: list[Statement] = []
        finish: list[Statement] = []
        for member in members:
            job, element = member.job, member.result
            if not isinstance(job, Reduction | RunningTotal):
                step += self._statements(member, inner)
                continue
            assert job.combine and isinstance(element, Element)
            dtype = accumulator_dtype(job.combine, job.target.dtype)
            totals, row = self._temporary(dtype, 1), self._row_in_block()
            so_far = Load(totals, row, repeats=tuple(inner))
            total = Apply(job.combine, (so_far, _cast(element.value, dtype)), dtype)
            start.append(Store(totals, row, Literal(dtype, identity_of(job.combine, dtype))))
            step += [*member.checks, Store(totals, row, total)]
            if isinstance(job, RunningTotal):
                step.append(Store(job.target, element.place, _cast(total, job.target.dtype)))
            else:
                result = _cast(Load(totals, row), job.target.dtype)
                finish += [Store(buffer, index, result) for buffer, index in self._places(member, ZERO)]
        if start:
            yield Stage(self.blocked, start)
        yield Stage([*inner, *self.blocked], step, sequential=not self.blocked)
        if finish:
            yield Stage(self.blocked, finish)

    def _places(self, member: Traced, within_row: Index) -> list[tuple[Buffer, Index]]:
        """Where a job's element goes: nowhere, if only its own phase reads it."""
        target = member.job.target
        assert isinstance(member.result, Element)
        if target in self._temporaries:
            return [self._in_temporary(target, within_row)]
        return [(target, member.result.place)] if target in self.writes else []

    def _room_for(self, value: Value) -> tuple[Temporary, Dim]:
        """That of a value which it is the last to read, element by element, so that less passes through the cache."""
        group, maker, size = self.group, self.group.members[value], self.group.row_size(value)
        inner = group.phases[maker.phase]
        for load, source, _ in maker.row_reads if isinstance(maker.job, Pointwise) and inner else ():
            reads = [(each, read) for each in group.members.values() for read in each.row_reads if read.value is source]
            late = [(each, read.place) for each, read in reads if each.phase >= maker.phase]
            is_alike = source.dtype == value.dtype and group.row_size(source) == size and source not in self.writes
            if is_alike and late == [(maker, Position.over(inner).flat)]:
                load.repeats = tuple(inner)
                return self._temporaries[source]
        return self._temporary(value.dtype, size), size

    def _give_product_room(self, value: Value, product: Product) -> None:
        padded = dims.ceil_divide(self.group.row_size(value), product.form.width) * product.form.width
        row_size = 1 if product.columns in self.blocked else padded
        product.row_stride = BLOCK_SIZES[1] if product.columns in self.blocked else padded
        product.result = Temporary(value.dtype, (BLOCK_SIZES[0] + Product.SPARE_ROWS) * product.row_stride)
        self._temporaries[value] = product.result, row_size

    def _temporary(self, dtype: DType, row_size: Dim) -> Temporary:
        return Temporary(dtype, self._rows_in_block() * row_size)

    def _in_temporary(self, value: Value, within_row: Index) -> tuple[Buffer, Index]:
        """A temporary keeps the order of the value's own axes."""
        temporary, row_size = self._temporaries[value]
        if self.group.after:
            return temporary, within_row * self._rows_in_block() + self._row_in_block()
        return temporary, self._row_in_block() * row_size + within_row

    def _rows_in_block(self) -> Dim:
        return dims.product(BLOCK_SIZES[: len(self.blocked)])

    def _row_in_block(self) -> Index:
        row = ZERO
        for axis, size in zip(self.blocked, BLOCK_SIZES, strict=False):
            row = row * size + Index({axis: 1, Start(axis): -1})
        return row


def _row_order(group: Group) -> tuple[list[Axis], list[Load]]:
    """The axes of the rows, outermost first; and the loads that are worth transposing, a block at a time, for that."""
    rows = [*group.before, *group.after]
    elements = [member.result for member in group.members.values()]
    if len(rows) < 2 or any(group.phases) or not all(isinstance(element, Element) for element in elements):
        return rows, []
    long = [axis for axis in rows if not isinstance(axis.extent, int) or axis.extent >= _SHORT_LOOP]
    if rows[-1] not in long:  # most lanes would idle
        return [*(axis for axis in rows if axis not in long[-1:]), *long[-1:]], []
    stores: list[Statement] = [
        Store(group.jobs[0].target, e.place, e.value) for e in elements if isinstance(e, Element)
    ]
    loads = [
        load
        for load in expressions_in(stores)
        if isinstance(load, Load) and load.dtype.itemsize == 4 and not data_in(load.index)
        if load.buffer not in group.members and load.index.stride(rows[-1]) not in (0, 1)
    ]
    for axis in long[-2::-1]:
        if turned := [load for load in loads if load.index.stride(axis) == 1 and _is_boxed(load, axis, rows[-1])]:
            return [*(other for other in rows[:-1] if other is not axis), axis, rows[-1]], turned
    return rows, []


def _is_boxed(load: Load, *axes: Axis) -> bool:
    """Whether its guard leaves a range of each axis."""
    return all(
        not data_in(margin) and [margin.stride(axis) for axis in axes if axis in margin.terms] in ([], [1], [-1])
        for margin in margins_of(load.guard)
    )


def _extra_cost(access: Load | Store, axis: Axis) -> float:
    if isinstance(access, Load) and access.index.stride(axis) in SHUFFLED_STRIDES and not data_in(access.index):
        return 0.5
    return _SCATTERED_COST * is_scattered(access.index, axis)


def _cast(value: Expression, dtype: DType) -> Expression:
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)
