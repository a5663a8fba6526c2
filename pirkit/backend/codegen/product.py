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
from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.native import Cpu

ADDRESS = dtypes.INT64
ROW_MULTIPLE = 24
"""Every tile's height divides it."""

_CHUNK = 384  # of the depth: so much of a panel stays in the cache while the rows pass it
_LOW_TILE = 4
_UNROLL = 4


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
    tall = 8 if cpu.vector_registers >= 32 and width == 2 * lanes else 6
    tiles = [_tile(dtype, lanes, width // lanes, height) for height in (tall, _LOW_TILE)]
    words = "\n    ".join(f"{name} = word(args, {place})" for place, name in enumerate(Arguments._fields))
    line = width * dtype.itemsize
    return f"""def kernel(args, begin, end, scratch):
    {words}
    zero = splat(const({dtype_name(dtype)}, 0), {lanes})
    panel_bytes = tap_count * depth * {line}
    chunks = max(1, (depth + {_CHUNK - 1}) // {_CHUNK})
    chunk = max(1, (depth + chunks - 1) // chunks)
    tap_step = max(1, {_CHUNK} // max(1, depth))
    fetch_step = {line} * {tall} // max({tall}, rows - {tall}) + 1
    for first_tap in range(0, max(1, tap_count), tap_step):
        last_tap = min(first_tap + tap_step, tap_count)
        for low in range(0, max(1, depth), chunk):
            high = min(low + chunk, depth)
            for column in range(0, columns, {width}):
                panel = panels + column // {width} * panel_bytes + (first_tap * depth + low) * {line}
                # While the rows pass this part of a panel, the next is fetched from memory.
                ahead = panel + panel_bytes
                row = 0
                while row < rows:
                    if rows - row > {_LOW_TILE} and rows - row != {2 * _LOW_TILE if tall < 8 else 0}:
{textwrap.indent(tiles[0], " " * 24)}
                    else:
{textwrap.indent(tiles[1], " " * 24)}
"""


def _tile(dtype: DType, lanes: int, vectors: int, height: int) -> str:
    """Rows past the last repeat it, and the result has room for them."""
    name, size = dtype_name(dtype), dtype.itemsize
    cells = [(r, v) for r in range(height) for v in range(vectors)]

    def step(k: int) -> list[str]:
        lines = [f"b{v} = load({name}, {lanes}, right, {(k * vectors + v) * lanes})" for v in range(vectors)]
        for r in range(height):
            lines.append(f"a = splat(load({name}, 1, left{r}, k + {k}), {lanes})")
            lines += [f"c{r}_{v} = fma(a, b{v}, c{r}_{v})" for v in range(vectors)]
        return lines

    def loop(start: str, stop: str, count: int) -> list[str]:
        body = [line for k in range(count) for line in step(k)]
        body += [f"prefetch(ahead, {64 * line})" for line in range(count)][:1]
        body += [f"right += {count * vectors * lanes * size}", f"ahead += fetch_step * {count}"]
        return [f"    for k in range({start}, {stop}, {count}):", *(f"        {line}" for line in body)]

    def place(r: int, v: int) -> str:
        return f"corner, {r} * row_stride + {v * lanes}"

    return "\n".join(
        [
            *(f"c{r}_{v} = zero" for r, v in cells),
            "right = panel",
            f"unrolled = high - (high - low) % {_UNROLL}",
            "for tap in range(first_tap, last_tap):",
            f"    shift = word(taps, tap) * {size} if taps else 0",
            *(f"    left{r} = word(row_starts, min(row + {r}, rows - 1)) + shift" for r in range(height)),
            *loop("low", "unrolled", _UNROLL),
            *loop("unrolled", "high", 1),
            f"corner = result + (row * row_stride + column) * {size}",
            "if first_tap + low > 0:",
            *(f"    c{r}_{v} += load({name}, {lanes}, {place(r, v)})" for r, v in cells),
            *(f"store({place(r, v)}, c{r}_{v})" for r, v in cells),
            f"row += {height}",
        ]
    )
