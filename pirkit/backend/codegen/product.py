"""The routine behind every matmul and conv: a tile of the result stays in registers while the depth runs by.

The right matrix comes in *panels*, each a few vectors wide and stored row after row, so it is read in order.
"""

from __future__ import annotations

import textwrap
from functools import cache
from typing import Any, NamedTuple

from pir import dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pirkit.backend.codegen.expressions import CACHE_LINE, dtype_name
from pirkit.backend.native import Cpu

ADDRESS = dtypes.INT64
ROW_MULTIPLE = 24
"""Every tile's height divides it."""

_CHUNK = 384  # of the depth: so much of a panel stays in the cache while the rows pass it
_LOW_TILE = 4
_UNROLL = 4
_FLAT_VECTORS = 8


class Arguments(NamedTuple):
    """The routine's words. A row of the left matrix is `depth` elements from each tap, or from its start alone."""

    row_starts: Any
    rows: Any
    panels: Any
    columns: Any
    taps: Any
    tap_count: Any
    depth: Any
    result: Any
    row_stride: Any


def panel_width(dtype: DType, columns: Dim, cpu: Cpu) -> int:
    """The widest that the registers hold a tile of, unless a narrower one wastes clearly fewer columns."""
    narrow = 2 * cpu.vector_bytes // dtype.itemsize
    wasteful = isinstance(columns, int) and -columns % (2 * narrow) >= max(narrow, columns // 8)
    return narrow if cpu.vector_registers < 32 or wasteful else 2 * narrow


@cache
def routine_source(dtype: DType, width: int, cpu: Cpu) -> str:
    lanes = cpu.vector_bytes // dtype.itemsize
    vectors, line = width // lanes, width * dtype.itemsize
    tall = 8 if cpu.vector_registers >= 32 and vectors == 2 else 6
    abreast = _FLAT_VECTORS // vectors
    tall_tile, low_tile = (_Tile(dtype, lanes, vectors, height).source(24) for height in (tall, _LOW_TILE))
    words = "\n    ".join(f"{name} = word(args, {place})" for place, name in enumerate(Arguments._fields))
    return f"""def kernel(args, begin, end, scratch):
    {words}
    zero = splat(const({dtype_name(dtype)}, 0), {lanes})
    panel_bytes = tap_count * depth * {line}
    chunks = max(1, (depth + {_CHUNK - 1}) // {_CHUNK})
    chunk = max(1, (depth + chunks - 1) // chunks)
    tap_step = max(1, {_CHUNK} // max(1, depth))
    fetch_step = {CACHE_LINE - 1} // ((rows + {tall - 1}) // {tall}) + 1
    # One row uses each number once. Memory delivers more when several panels are read side by side.
    flat = (columns + {width - 1}) // {abreast * width} * {abreast * width} if rows == 1 else 0
    row = 0
    for column in range(0, flat, {abreast * width}):
        for first_tap in range(0, max(1, tap_count), tap_step):
            last_tap = min(first_tap + tap_step, tap_count)
            for low in range(0, max(1, depth), chunk):
                high = min(low + chunk, depth)
                panel = panels + column // {width} * panel_bytes + (first_tap * depth + low) * {line}
{_Tile(dtype, lanes, vectors, 1, abreast).source(16)}
    for first_tap in range(0, max(1, tap_count), tap_step):
        last_tap = min(first_tap + tap_step, tap_count)
        for low in range(0, max(1, depth), chunk):
            high = min(low + chunk, depth)
            top = (first_tap * depth + low) * {line}
            bottom = ((last_tap - 1) * depth + high) * {line}
            for column in range(flat, columns, {width}):
                panel = panels + column // {width} * panel_bytes + top
                # While the rows pass this part of a panel, the next is fetched from memory.
                ahead = panel + panel_bytes
                if column + {width} >= columns:
                    ahead = panels + bottom if bottom < panel_bytes else ahead - top
                row = 0
                while row < rows:
                    # Two low tiles cover their rows with less waste than a tall and a low one.
                    if rows - row > {_LOW_TILE} and rows - row != {2 * _LOW_TILE if tall < 8 else 0}:
{tall_tile}
                        row += {tall}
                    else:
{low_tile}
                        row += {_LOW_TILE}
"""


class _Tile(NamedTuple):
    """`height` rows by `panels` panels. Rows past the last repeat it, and the result has room for them."""

    dtype: DType
    lanes: int
    vectors: int
    height: int
    panels: int = 1

    def source(self, indent: int) -> str:
        size, lanes = self.dtype.itemsize, self.lanes
        cells = {
            f"c{r}_{v}": f"corner, {r} * row_stride + {v * lanes}"
            for r in range(self.height)
            for v in range(self.vectors * self.panels)
        }
        unroll = _UNROLL if self.height > 1 else 1
        lines = [
            *(f"{cell} = zero" for cell in cells),
            *(f"right{p} = panel + {p} * panel_bytes" for p in range(self.panels)),
            f"unrolled = high - (high - low) % {unroll}",
            "for tap in range(first_tap, last_tap):",
            f"    shift = word(taps, tap) * {size} if taps else 0",
            *(f"    left{r} = word(row_starts, min(row + {r}, rows - 1)) + shift" for r in range(self.height)),
            *self._loop("low", "unrolled", unroll),
            *(self._loop("unrolled", "high", 1) if unroll > 1 else ()),
            f"corner = result + (row * row_stride + column) * {size}",
            "if first_tap + low > 0:",
            *(f"    {cell} += load({dtype_name(self.dtype)}, {lanes}, {place})" for cell, place in cells.items()),
            *(f"store({place}, {cell})" for cell, place in cells.items()),
        ]
        return textwrap.indent("\n".join(lines), " " * indent)

    def _loop(self, start: str, stop: str, count: int) -> list[str]:
        advance = count * self.vectors * self.lanes * self.dtype.itemsize
        body = [line for k in range(count) for line in self._step(k)]
        if self.height > 1:
            body += ["prefetch(ahead, 0)", "ahead += fetch_step"] * (advance // CACHE_LINE)
        body += [f"right{p} += {advance}" for p in range(self.panels)]
        return [f"    for k in range({start}, {stop}, {count}):", *(f"        {line}" for line in body)]

    def _step(self, k: int) -> list[str]:
        name, lanes = dtype_name(self.dtype), self.lanes
        places = [(p, (k * self.vectors + v) * lanes) for p in range(self.panels) for v in range(self.vectors)]
        lines = [f"b{v} = load({name}, {lanes}, right{p}, {offset})" for v, (p, offset) in enumerate(places)]
        for r in range(self.height):
            lines.append(f"a = splat(load({name}, 1, left{r}, k + {k}), {lanes})")
            lines += [f"c{r}_{v} = fma(a, b{v}, c{r}_{v})" for v in range(len(places))]
        return lines
