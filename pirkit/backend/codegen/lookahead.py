"""Keeping the memory busy with what counts: which elements to prefetch, and which results to write past the cache."""

from __future__ import annotations

from collections.abc import Container

from pir import Value, dims
from pir.dims import Dim
from pirkit.backend.codegen.vectors import LONG_FORMULA, slowest_primitive
from pirkit.backend.loops.index import Index
from pirkit.backend.loops.ir import (
    BLOCK_SIZES,
    Buffer,
    Kernel,
    Load,
    Product,
    Stage,
    Store,
    Transposition,
    accesses_in,
    data_in,
)

Wanted = dict[Stage, list[tuple[Value, Index]]]

_ROWS_AHEAD = 4
_LONG_COLUMN = 256
_OUTGROWS_CACHE = 12 << 20
_STAYS_IN_CACHE = 1 << 18
_FAR_AWAY = 4 << 20
_BYTES_AHEAD = 2048


def lookahead(kernel: Kernel, past_cache: Container[Buffer]) -> Wanted:
    """The elements that each iteration of a stage should prefetch. `past_cache` is what `streamed` gave."""
    stages = [stage for stage in kernel.stages if isinstance(stage, Stage)]
    if any(stage.inside for stage in stages):
        return {stage: _next_block(stage) for stage in stages if stage.inside and not stage.reduced}
    if isinstance(kernel.stages[0], Transposition):
        return {stage: _next_tile(stage) for stage in stages}
    if len(stages) < len(kernel.stages):
        return {}
    if len(kernel.blocked) != 1:
        return _further_on(kernel)
    return _further_on(kernel) | _down_columns(kernel, past_cache) | _along_rows(kernel)


def streamed(kernel: Kernel) -> dict[Buffer, Dim]:
    """Large results of a kernel that is bound by memory. Their lines need not be read before they are overwritten.

    Each comes with a size that is 1 in the runs in which it is large, and 0 in the others.
    """
    stages = [stage for stage in kernel.stages if isinstance(stage, Stage)]
    outgrown = {value: value.type.size * value.dtype.itemsize // _OUTGROWS_CACHE for value in kernel.writes}
    if all(times == 0 for times in outgrown.values()) or len(stages) < len(kernel.stages) or len(kernel.blocked) != 1:
        return {}
    deepest = max(len(stage.loops) for stage in stages)
    if any(slowest_primitive(stage) >= LONG_FORMULA for stage in stages if len(stage.loops) == deepest):
        return {}
    read = {access.buffer for stage in stages for access in accesses_in(stage.statements) if isinstance(access, Load)}
    return {value: dims.dim_min(times, 1) for value, times in outgrown.items() if times != 0 and value not in read}


def dense_result(kernel: Kernel) -> Store | None:
    """Of a product's epilogue: a store of 32-bit elements, row after row."""
    product, epilogue = kernel.stages[0], kernel.stages[-1]
    if not isinstance(product, Product) or not isinstance(epilogue, Stage) or product.columns not in kernel.blocked:
        return None
    dense = {product.rows: product.columns.extent, product.columns: 1}
    stores = (each for each in epilogue.statements if isinstance(each, Store) and each.buffer.dtype.itemsize == 4)
    return next((each for each in stores if isinstance(each.buffer, Value) and each.index.terms == dense), None)


def times_too_large(buffer: Buffer) -> Dim:
    """0 at the sizes at which it is likely to be in a near cache, where a prefetch only takes time."""
    return buffer.type.size * buffer.dtype.itemsize // _FAR_AWAY if isinstance(buffer, Value) else 0


def _next_tile(stage: Stage) -> list[tuple[Value, Index]]:
    return [
        (store.buffer, store.index + BLOCK_SIZES[1])
        for store in stage.statements
        if isinstance(store, Store) and isinstance(store.buffer, Value) and times_too_large(store.buffer) != 0
    ]


def _further_on(kernel: Kernel) -> Wanted:
    """The hardware does not fetch ahead of masked loads, such as those under a pad."""
    stage, *others = kernel.stages
    wanted: dict[Value, Index] = {}
    if others or not isinstance(stage, Stage) or not stage.loops or stage.loops != kernel.blocked:
        return {}
    for load in accesses_in(stage.statements):
        buffer, index = load.buffer, load.index
        is_run = index.stride(stage.loops[-1]) == 1 and index.stride(stage.loops[0]) != 0 and not data_in(index)
        if isinstance(load, Load) and isinstance(buffer, Value) and is_run and load.guard:
            is_small = isinstance(buffer.type.size, int) and buffer.type.size * buffer.dtype.itemsize < _STAYS_IN_CACHE
            wanted |= {} if is_small else {buffer: index + _BYTES_AHEAD // buffer.dtype.itemsize}
    return {stage: list(wanted.items())}


def _next_block(stage: Stage) -> list[tuple[Value, Index]]:
    """A block that is written column by column does not look like a stream to the hardware."""
    rows = stage.loops[-1]
    return [
        (store.buffer, store.index + store.index.stride(rows) * BLOCK_SIZES[0])
        for store in stage.statements
        if isinstance(store, Store) and isinstance(store.buffer, Value) and store.index.stride(stage.vectorised) == 1
    ]


def _down_columns(kernel: Kernel, past_cache: Container[Buffer]) -> Wanted:
    """A strip of columns is a short run of each row, too short for the hardware to learn."""
    wanted: Wanted = {}
    for stage in kernel.stages:
        if isinstance(stage, Stage) and len(stage.loops) > 1 and stage.loops[-1] is kernel.blocked[0]:
            down, across = stage.loops[-2:]
            is_long = not isinstance(down.extent, int) or down.extent >= _LONG_COLUMN
            ahead = {
                access.buffer: access.index + access.index.stride(down) * (_ROWS_AHEAD if is_long else _ROWS_AHEAD // 2)
                for access in accesses_in(stage.statements)
                if isinstance(access.buffer, Value) and not data_in(access.index)
                if access.buffer not in past_cache and (is_long or times_too_large(access.buffer) != 0)
                if access.index.stride(across) == 1 and down in access.index.terms
            }
            wanted[stage] = list(ahead.items())
    return wanted


def _along_rows(kernel: Kernel) -> Wanted:
    """Of several passes, the first waits for the rows to arrive and the last for the lines that it writes.

    So a pass with a long formula asks for the next block's inputs, and for this block's outputs.
    """
    (rows,) = kernel.blocked
    passes = [s for s in kernel.stages if isinstance(s, Stage) and len(s.loops) == 2 and s.loops[0] is rows]
    busiest = max(passes, key=slowest_primitive, default=None)
    if busiest is None or slowest_primitive(busiest) < LONG_FORMULA:
        return {}
    along = busiest.loops[1]
    wanted: dict[Value, Index | None] = {}
    for stage in passes:
        own = stage.loops[1]
        for access in accesses_in(stage.statements):
            buffer, index = access.buffer, access.index
            streams = index.stride(own) == 1 and rows in index.terms and not data_in(index)
            if isinstance(buffer, Value) and streams and own.extent == along.extent and buffer not in wanted:
                index = index - Index.of(own) + Index.of(along)
                is_ahead = isinstance(access, Load) or passes.index(stage) < passes.index(busiest)
                next_block = index + index.stride(rows) * BLOCK_SIZES[0]
                wanted[buffer] = None if stage is busiest else next_block if is_ahead else index
    return {busiest: [(buffer, index) for buffer, index in wanted.items() if index is not None]}
