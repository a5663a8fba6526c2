"""Overlapping memory with arithmetic in a kernel that passes over its rows several times.

Left alone, the first pass waits for the rows to arrive and the last for the lines that it writes, while the memory
idles in between. So a pass with a long formula asks for the next block's inputs, and for this block's outputs.
"""

from __future__ import annotations

from pir import Value
from pirkit.backend.codegen.vectors import LONG_FORMULA, slowest_primitive
from pirkit.backend.loops.index import Index
from pirkit.backend.loops.ir import BLOCK_SIZES, Kernel, Load, Stage, accesses_in, data_in


def lookahead(kernel: Kernel) -> dict[Stage, list[tuple[Value, Index]]]:
    """The elements that each iteration of a stage should prefetch."""
    if len(kernel.blocked) != 1 or not all(isinstance(stage, Stage) for stage in kernel.stages):
        return {}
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
