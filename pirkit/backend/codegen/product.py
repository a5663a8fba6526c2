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
from pirkit.backend.codegen.writer import routine_head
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
    vectors = width // lanes
    tall = _Tile(dtype, lanes, vectors, 8 if cpu.vector_registers >= 32 and vectors == 2 else 6)
    flat = _Tile(dtype, lanes, vectors, 1, panels=_FLAT_VECTORS // vectors)
    return f"""{routine_head(Arguments._fields)}
    zero = splat(const({dtype_name(dtype)}, 0), {lanes})
    panel_bytes = tap_count * depth * {tall.line}
    chunks = max(1, (depth + {_CHUNK - 1}) // {_CHUNK})
    chunk = max(1, (depth + chunks - 1) // chunks)
    tap_step = max(1, {_CHUNK} // max(1, depth))
{_one_row(flat)}
{_many_rows(tall)}
"""


def _one_row(tile: _Tile) -> str:
    """One row uses each number once, and memory delivers more when several panels are read side by side.

    It takes the first `flat` columns, which are none if there are more rows.
    """
    span = tile.panels * tile.width
    return f"""\
    flat = (columns + {tile.width - 1}) // {span} * {span} if rows == 1 else 0
    row = 0
    for column in range(0, flat, {span}):
        for first_tap in range(0, max(1, tap_count), tap_step):
            last_tap = min(first_tap + tap_step, tap_count)
            for low in range(0, max(1, depth), chunk):
                high = min(low + chunk, depth)
                panel = panels + column // {tile.width} * panel_bytes + (first_tap * depth + low) * {tile.line}
{tile.source(indent=16)}"""


def _many_rows(tall: _Tile) -> str:
    """While the rows pass a chunk of one panel, the next chunk, at `ahead`, is fetched from memory."""
    return f"""\
    fetch_step = {CACHE_LINE - 1} // ((rows + {tall.height - 1}) // {tall.height}) + 1
    for first_tap in range(0, max(1, tap_count), tap_step):
        last_tap = min(first_tap + tap_step, tap_count)
        for low in range(0, max(1, depth), chunk):
            high = min(low + chunk, depth)
            top = (first_tap * depth + low) * {tall.line}
            bottom = ((last_tap - 1) * depth + high) * {tall.line}
            for column in range(flat, columns, {tall.width}):
                panel = panels + column // {tall.width} * panel_bytes + top
                ahead = panel + panel_bytes
                if column + {tall.width} >= columns:
                    ahead = panels + bottom if bottom < panel_bytes else ahead - top
{textwrap.indent(_down_the_rows(tall), " " * 16)}"""


def _down_the_rows(tall: _Tile) -> str:
    """Tall tiles, then low ones. Two low tiles cover their rows with less waste than a tall and a low one."""
    two_low_tiles = 2 * _LOW_TILE if tall.height < 2 * _LOW_TILE else 0
    return f"""\
row = 0
while row < rows:
    if rows - row > {_LOW_TILE} and rows - row != {two_low_tiles}:
{tall.source(indent=8)}
        row += {tall.height}
    else:
{tall._replace(height=_LOW_TILE).source(indent=8)}
        row += {_LOW_TILE}"""


class _Tile(NamedTuple):
    """`height` rows by `panels` panels. Rows past the last repeat it, and the result has room for them."""

    dtype: DType
    lanes: int
    vectors: int
    height: int
    panels: int = 1

    @property
    def width(self) -> int:
        """Of one panel, in elements."""
        return self.vectors * self.lanes

    @property
    def line(self) -> int:
        """The bytes in a row of one panel."""
        return self.width * self.dtype.itemsize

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
        advance = count * self.line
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
