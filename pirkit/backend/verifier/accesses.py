"""What each stage of a kernel reads and writes, once the sizes and the blocks are known."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from pir import dims
from pir.dims import Dim
from pirkit.backend.loops.forms import Bytes
from pirkit.backend.loops.index import Axis, Index, Start
from pirkit.backend.loops.ir import (
    BLOCK_SIZES,
    Buffer,
    Expression,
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
    margins_of,
)
from pirkit.backend.verifier.footprints import Footprint, Term


class Access(NamedTuple):
    """In a footprint, the variable `Start(axis)` stands for the place within the axis's block."""

    buffer: Buffer
    footprint: Footprint
    is_write: bool = False
    margins: Sequence[Footprint] = ()
    """It happens only where none of these is negative."""
    is_fresh: bool = False
    """Whether a read is repeated in each iteration of its stage, and so sees what the last one wrote."""
    is_spill: bool = False
    """Whether a write only shows how much room is used: what it writes means nothing."""


class Accesses:
    def __init__(self, kernel: Kernel, size_of: Callable[[Dim], int]) -> None:
        self._kernel, self._size_of = kernel, size_of

    def of(self, stage: Stage | Product | Transposition) -> list[Access]:
        """In the order of one iteration, and without those that never happen at these sizes."""
        if isinstance(stage, Stage):
            found = self._of_loops(stage)
        else:
            found = self._of_product(stage) if isinstance(stage, Product) else self._of_transposition(stage)
        return [access for access in found if all(term.extent > 0 for term in access.footprint.terms.values())]

    def _of_loops(self, stage: Stage) -> Iterator[Access]:
        extents = [self._size_of(axis.extent) for axis in stage.loops]
        seen: set[Expression] = set()
        for statement in stage.statements:
            if isinstance(statement, Select):
                yield Access(statement.value.buffer, self._footprint(statement.value.index + _run(statement.length)))
                yield Access(statement.buffer, self._footprint(statement.index + _run(statement.count)), is_write=True)
                continue
            for load in expressions_in([statement]) if all(extents) else ():
                if isinstance(load, Load) and load not in seen:
                    seen.add(load)
                    margins = [self._footprint(margin) for margin in margins_of(load.guard)]
                    is_fresh = {*stage.loops} <= {*load.repeats, *self._kernel.blocked}
                    yield Access(load.buffer, self._footprint(load.index), margins=margins, is_fresh=is_fresh)
            around = extents[: len(extents) - stage.reduced] if isinstance(statement, Reduce) else extents
            if isinstance(statement, Store) and all(around):
                yield Access(statement.buffer, self._footprint(statement.index), is_write=True)

    def _of_product(self, stage: Product) -> Iterator[Access]:
        if stage.taps:
            # Where a conv's patches lie is data, in two tables. So only those are known to be read.
            for table in data_in(stage.left.index):
                assert isinstance(table, Load)
                yield Access(table.buffer, self._footprint(table.index))
            yield Access(stage.taps, self._footprint(_run(stage.tap_count)))
        else:
            units = {*self._kernel.outer, stage.rows, Start(stage.rows)}
            start = Index({v: by for v, by in stage.left.index.terms.items() if v in units}, stage.left.index.offset)
            yield Access(
                stage.left.buffer,
                self._footprint(start + _run(stage.depth * (stage.form.group if isinstance(stage.form, Bytes) else 1))),
            )
        yield from (Access(load.buffer, self._footprint(load.index)) for load in stage.right)
        rows, columns = self._in_unit(stage.rows), self._in_unit(stage.columns)
        height, width = (self._footprint(index).points for index in (rows, columns))
        room = _run(height + Product.SPARE_ROWS) * stage.row_stride + _run(_whole_panels(stage, width))
        yield Access(stage.result, self._footprint(room), is_write=True, is_spill=True)
        yield Access(stage.result, self._footprint(rows * stage.row_stride + columns), is_write=True)

    def _of_transposition(self, stage: Transposition) -> Iterator[Access]:
        source, margins = stage.source.index, [self._footprint(margin) for margin in margins_of(stage.source.guard)]
        read = self._footprint(Index({**source.terms, stage.rows: 1}, source.offset))
        yield Access(stage.source.buffer, read, margins=margins)
        tile = self._in_unit(stage.rows) * BLOCK_SIZES[1] + self._in_unit(stage.columns)
        yield Access(stage.result, self._footprint(tile), is_write=True)

    def _in_unit(self, axis: Axis) -> Index:
        return Index({axis: 1, Start(axis): -1}) if axis in self._kernel.blocked else Index.of(axis)

    def _footprint(self, index: Index) -> Footprint:
        size_of = self._size_of
        terms: dict[Hashable, Term] = {}
        for variable, stride in index.terms.items():
            if isinstance(variable, Start):
                assert index.stride(variable.axis) == -stride, "a block's start is only ever subtracted from its axis"
                block = BLOCK_SIZES[self._kernel.blocked.index(variable.axis)]
                terms[variable] = Term(-size_of(stride), min(size_of(block), size_of(variable.axis.extent)))
            elif Start(variable) not in index.terms:
                terms[variable] = Term(size_of(stride), size_of(variable.extent))
        varying = {v: term for v, term in terms.items() if term.extent < 1 or (term.extent > 1 and term.stride)}
        return Footprint(varying, size_of(index.offset))


def _run(length: Dim) -> Index:
    return Index.of(Axis(length))


def _whole_panels(stage: Product, columns: Dim) -> Dim:
    return dims.ceil_divide(columns, stage.form.width) * stage.form.width
