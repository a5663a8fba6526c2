"""How a kernel's rows are cut into blocks, and its units into tasks, once the sizes are known.

Blocks decide what stays in the cache and what threads can share. No choice here changes a result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from pir import dims
from pir.dims import Dim
from pirkit.backend.codegen.products.in_place import FEW_ROWS
from pirkit.backend.codegen.products.tiles import LOW_TILE, ROW_MULTIPLE, SHALLOW
from pirkit.backend.loops.forms import Factored, InPlace
from pirkit.backend.loops.ir import Kernel, Product, Stage, Transposition, accesses_in, cost_of, is_scattered

VECTOR_MULTIPLE = 64  # every count of lanes divides it
_BLOCK_ELEMENTS = 4096
_MOST_ROWS = 256
_WIDEST_STRIP = 1024
_TRANSPOSE_TILE = 64
_SHARING_ROWS = 8
_MOST_LANES = 16
_PRODUCT_ROWS = 144
_PRODUCT_COLUMNS = 128
_SHALLOW_COLUMNS = 256
_SHALLOW_ELEMENTS = 6144
_WHOLE_ROW_ELEMENTS = 32768
# Work counts instructions for single elements, of which a core runs some 30,000 in a microsecond.
_TASK_WORK = 100_000
_MOST_TASK_WORK = 2_000_000
_ENOUGH_TASKS = 32  # for a thread: more would cost more to claim than they even out
_THREADED_WORK = 300_000
_TASKS_PER_THREAD = 6


class Blocking(NamedTuple):
    sizes: tuple[int, ...]
    units: int
    units_per_task: int
    work_per_unit: int


class Space(NamedTuple):
    """What there is to cut: the extents of the blocked axes, which occur `outer` times, and the longest row."""

    extents: list[int]
    width: int
    outer: int
    threads: int
    depth: int
    """Of the kernel's first product."""


Policy = Callable[[Space], tuple[int, ...]]


class Workload(NamedTuple):
    """What the choice of blocks depends on."""

    choose: Policy
    outer: Dim
    blocked: tuple[Dim, ...]
    widths: tuple[Dim, ...]
    work_per_row: Dim
    depth: Dim

    @staticmethod
    def of(kernel: Kernel) -> Workload:
        widths: list[Dim] = []
        work: Dim = 0
        for stage in kernel.stages:
            if isinstance(stage, Transposition):
                continue
            loops = [stage.columns] if isinstance(stage, Product) else stage.loops
            widths.append(dims.product(axis.extent for axis in loops if axis not in kernel.blocked))
            work += widths[-1] * (stage.depth * stage.tap_count if isinstance(stage, Product) else cost_of(stage))
        outer = dims.product(axis.extent for axis in kernel.outer)
        depth = next((stage.depth * stage.tap_count for stage in kernel.stages if isinstance(stage, Product)), 0)
        blocked = tuple(axis.extent for axis in kernel.blocked)
        return Workload(_policy(kernel), outer, blocked, tuple(widths), work, depth)

    def blocking(self, size_of: Callable[[Dim], int], threads: int) -> Blocking:
        outer, extents = size_of(self.outer), [size_of(extent) for extent in self.blocked]
        work = outer * math.prod(extents) * size_of(self.work_per_row)
        if outer <= 0 or min(extents, default=1) <= 0:
            return Blocking((1,) * len(extents), 0, 1, 0)
        is_small = work < _THREADED_WORK
        threads = 1 if is_small else threads
        width = max([1, *map(size_of, self.widths)])
        sizes = self.choose(Space(extents, width, outer, threads, size_of(self.depth))) if extents else ()
        units = outer * math.prod(map(_ceil_divide, extents, sizes))
        task_work = min(max(work // (_ENOUGH_TASKS * threads), _TASK_WORK), _MOST_TASK_WORK)
        return Blocking(sizes, units, units if is_small else max(1, task_work * units // work), work // units)


def _policy(kernel: Kernel) -> Policy:
    stages = [stage for stage in kernel.stages if isinstance(stage, Stage)]
    across = [stage for stage in stages if stage.loops and stage.vectorised in kernel.blocked]
    walks_across = any(len(stage.loops) > len(kernel.blocked) for stage in across)
    if any(isinstance(stage, Transposition) for stage in kernel.stages):
        return _transpose_tiles
    has_product = len(stages) < len(kernel.stages)
    if has_product and len(kernel.blocked) == 2:
        forms = {type(stage.form) for stage in kernel.stages if isinstance(stage, Product)}
        return _rows_in_lanes if Factored in forms else _wide_tiles if InPlace in forms else _product_tiles
    if kernel.spanned:
        return _spanned_rows
    if walks_across:
        return _strips
    if has_product:
        return _product_rows
    if len(across) < len(stages):
        return _rows
    if any(stage.inside for stage in stages):
        return _shared_columns
    scattered = (is_scattered(a.index, s.loops[-1]) for s in across for a in accesses_in(s.statements))
    return _transpose_tiles if len(kernel.blocked) == 2 and any(scattered) else _runs


def _runs(space: Space) -> tuple[int, ...]:
    """Elementwise work: long runs of memory."""
    run = min(_rounded_up(space.extents[-1], VECTOR_MULTIPLE), _BLOCK_ELEMENTS)
    return (run,) if len(space.extents) == 1 else (min(space.extents[0], _BLOCK_ELEMENTS // run), run)


def _transpose_tiles(space: Space) -> tuple[int, ...]:
    """Tiles, whose cache lines serve whichever way they are read."""
    width = max(_BLOCK_ELEMENTS // space.extents[0] // _TRANSPOSE_TILE, 1) * _TRANSPOSE_TILE  # few rows make up for it
    columns = min(space.extents[1], width)
    return min(space.extents[0], _rounded_up(_BLOCK_ELEMENTS // columns, _TRANSPOSE_TILE)), columns


def _shared_columns(space: Space) -> tuple[int, ...]:
    """Enough rows to repay what they share, and few enough that their lines stay in the cache."""
    columns = min(_rounded_up(space.extents[1], VECTOR_MULTIPLE), _BLOCK_ELEMENTS // _SHARING_ROWS)
    return min(space.extents[0], _BLOCK_ELEMENTS // columns), columns


def _rows(space: Space) -> tuple[int, ...]:
    """As many rows as stay in the first-level cache from one stage to the next."""
    (rows,) = space.extents
    return (max(1, min(_BLOCK_ELEMENTS // space.width, _MOST_ROWS, space.outer * rows // space.threads, rows)),)


def _strips(space: Space) -> tuple[int, ...]:
    """Columns that are walked down together: as wide as still leaves some for each thread."""
    shares = max(_ceil_divide(space.threads, space.outer), _ceil_divide(space.extents[0], _WIDEST_STRIP))
    return (_rounded_up(_ceil_divide(space.extents[0], shares), VECTOR_MULTIPLE),)


def _product_rows(space: Space) -> tuple[int, ...]:
    """Whole rows of a product, as many as stay in the second-level cache."""
    most = min(max(_WHOLE_ROW_ELEMENTS // space.width, ROW_MULTIPLE), _PRODUCT_ROWS)
    shares = max(_ceil_divide(space.extents[0], most), _ceil_divide(space.threads, space.outer))
    return (_rounded_up(_ceil_divide(space.extents[0], shares), ROW_MULTIPLE),)


def _spanned_rows(space: Space) -> tuple[int, ...]:
    """The span is that of all rows of a block, and sums start at its first column. So threads must have no say."""
    return (2 * ROW_MULTIPLE,)


def _product_tiles(space: Space) -> tuple[int, ...]:
    """Tall tiles, since each reads its panels anew; narrower and then lower ones if the threads need more."""
    rows, columns = space.extents
    height = _rounded_up(_ceil_divide(rows, _ceil_divide(rows, _PRODUCT_ROWS)), LOW_TILE)
    span = min(_rounded_up(columns, VECTOR_MULTIPLE), _PRODUCT_COLUMNS)
    if space.depth <= SHALLOW:  # so that the sums stay in the first-level cache
        span = _rounded_up(_ceil_divide(columns, _ceil_divide(columns, _SHALLOW_COLUMNS)), VECTOR_MULTIPLE)
        height = min(height, max(1, _SHALLOW_ELEMENTS // span // ROW_MULTIPLE) * ROW_MULTIPLE)

    def too_few(wanted: int) -> bool:
        units = space.outer * _ceil_divide(rows, height) * _ceil_divide(columns, span)
        return space.threads > 1 and units < wanted

    # One row reads several panels side by side.
    if too_few(space.threads * (1 if rows == 1 else _TASKS_PER_THREAD)):
        span = VECTOR_MULTIPLE
    while height > 2 * ROW_MULTIPLE and too_few(2 * space.threads):
        height = _rounded_up(_ceil_divide(rows, 2 * _ceil_divide(rows, height)), LOW_TILE)
    return height, span


def _wide_tiles(space: Space) -> tuple[int, ...]:
    """Few rows wait for the matrix to arrive, and long runs of it arrive fastest."""
    rows, columns = space.extents
    if rows > FEW_ROWS:
        return _product_tiles(space)
    return ROW_MULTIPLE, *_strips(space._replace(extents=[columns]))


def _rows_in_lanes(space: Space) -> tuple[int, ...]:
    """Whole rows, since factors give all columns at once, and as many as fill the widest vector."""
    return _MOST_LANES, _rounded_up(space.extents[1], VECTOR_MULTIPLE)


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def _rounded_up(size: int, multiple: int) -> int:
    return _ceil_divide(size, multiple) * multiple
