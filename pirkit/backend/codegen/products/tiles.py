"""The routine behind every matmul and conv: a tile of the result stays in registers while the depth runs by."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from pir.dims import Dim
from pir.dtypes import DType
from pirkit.backend.codegen.expressions import CACHE_LINE, dtype_name
from pirkit.backend.codegen.writer import indented, routine_head
from pirkit.backend.native import Cpu

ROW_MULTIPLE = 24
"""Every tile's height divides it."""
LOW_TILE = 4
SHALLOW = 96
"""Up to this depth, the panels stay in the cache, and the results' traffic counts."""

_CHUNK = 384  # of the depth: so much of a panel stays in the cache while the rows pass it
_UNROLL = 4
_FLAT_VECTORS = 8
_TO_THE_RIGHT = 512  # bytes


class Arguments(NamedTuple):
    """The routine's words. A row of the left matrix is `depth` elements from each tap, or from its start alone.

    Each `Multiply.group` elements count as one.
    """

    row_starts: Any
    rows: Any
    taps: Any
    tap_count: Any
    depth: Any
    result: Any
    row_stride: Any
    columns: Any
    panels: Any
    line: Any
    """The bytes from one row of a panel to the next."""
    panel_bytes: Any
    adds: Any = 0
    """Whether to add to what the result holds."""
    zero_points: Any = 0
    following: Any = 0
    """What to fetch from memory during the last chunk, if the caller knows what it needs next."""
    target: Any = 0
    """Where the result will go, if that is one run of memory."""


class Multiply(NamedTuple):
    """The innermost step: `function` adds to a total the products of `group` elements from either side."""

    dtype: DType
    group: int = 1
    skips_holes: bool = False

    @property
    def function(self) -> str:
        return "dot" if self.group > 1 else "fma_unless_hole" if self.skips_holes else "fma"

    @property
    def right_bytes(self) -> int:
        return self.dtype.itemsize if self.group == 1 else self.group

    def right(self, lanes: int, pointer: str, offset: int) -> str:
        name = dtype_name(self.dtype) if self.group == 1 else "int8"
        return f"load({name}, {lanes * self.group}, {pointer}, {offset * self.group})"


def panel_width(dtype: DType, columns: Dim, cpu: Cpu) -> int:
    """The widest that the registers hold a tile of, unless a narrower one wastes clearly fewer columns."""
    narrow = 2 * cpu.vector_bytes // dtype.itemsize
    if isinstance(columns, int) and columns <= narrow // 2:
        return narrow // 2
    wasteful = isinstance(columns, int) and -columns % (2 * narrow) >= max(narrow, columns // 8)
    return narrow if cpu.vector_registers < 32 or wasteful else 2 * narrow


@cache
def source(multiply: Multiply, width: int, cpu: Cpu, is_strided: bool = False) -> str:
    """If the matrix `is_strided`, what follows a panel lies to the right of each of its rows."""
    lanes = cpu.vector_bytes // multiply.dtype.itemsize
    vectors = width // lanes
    tall = _Tile(multiply, lanes, vectors, 8 if vectors * 16 <= cpu.vector_registers else 6, is_strided=is_strided)
    flat = _Tile(multiply, lanes, vectors, 1, panels=_FLAT_VECTORS // vectors)
    return f"""{routine_head(Arguments._fields)}
    zero = splat(const({dtype_name(multiply.dtype)}, 0), {lanes})
    chunks = max(1, (depth + {_CHUNK - 1}) // {_CHUNK})
    chunk = max(1, (depth + chunks - 1) // chunks)
    tap_step = max(1, {_CHUNK} // max(1, depth))
{_one_row(flat)}
{_many_rows(tall)}
{_less_zero_points(multiply.group, lanes) if multiply.group > 1 else ""}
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
                panel = panels + column // {tile.width} * panel_bytes + (first_tap * depth + low) * line
{tile.source(indent=16)}"""


def _many_rows(tall: _Tile) -> str:
    """While the rows pass a chunk of one panel, the next chunk, at `ahead`, is fetched from memory.

    A shallow product waits for its target instead, and so fetches that.
    """
    return f"""\
    fetch_step = {CACHE_LINE - 1} // ((rows + {tall.height - 1}) // {tall.height}) + 1
    ahead = target if depth * tap_count <= {SHALLOW} else 0
    fetches_target = ahead != 0
    if fetches_target:
        fetch_step = {tall.height * CACHE_LINE} // max({_UNROLL}, (depth & -{_UNROLL}) * tap_count) + 1
    for first_tap in range(0, max(1, tap_count), tap_step):
        last_tap = min(first_tap + tap_step, tap_count)
        for low in range(0, max(1, depth), chunk):
            high = min(low + chunk, depth)
            top = (first_tap * depth + low) * line
            bottom = ((last_tap - 1) * depth + high) * line
            for column in range(flat, columns, {tall.width}):
                panel = panels + column // {tall.width} * panel_bytes + top
                if not fetches_target:
                    ahead = panel + panel_bytes
                    if column + {tall.width} >= columns:
                        ahead = panels + bottom if bottom < panel_bytes else following if following else ahead - top
{indented([_down_the_rows(tall)], 16)}"""


def _down_the_rows(tall: _Tile) -> str:
    """Tall tiles, then low ones. Two low tiles cover their rows with less waste than a tall and a low one."""
    two_low_tiles = 2 * LOW_TILE if tall.height < 2 * LOW_TILE else 0
    return f"""\
row = 0
while row < rows:
    if rows - row > {LOW_TILE} and rows - row != {two_low_tiles}:
{tall.source(indent=8)}
        row += {tall.height}
    else:
{tall._replace(height=LOW_TILE).source(indent=8)}
        row += {LOW_TILE}"""


def _less_zero_points(group: int, lanes: int) -> str:
    """Each column loses its zero point times the sum of the row. Most weights have zero points of 0, and skip this."""
    return f"""\
    any_point = zero
    for column in range(0, columns if zero_points else 0, {lanes}):
        any_point = any_point | absolute(load(int32, {lanes}, zero_points, column))
    for row in range(rows if reduce_max(any_point) > const(int32, 0) else 0):
        sums = zero
        for tap in range(tap_count):
            left = word(row_starts, row) + (word(taps, tap) * {4 // group} if taps else 0)
            for k in range(0, depth, {lanes}):
                words = load(int32, {lanes}, left, k, first_lanes(depth - k, {lanes}))
                sums = dot(words, splat(const(int8, 1), {lanes * group}), sums)
        total = reduce_add(sums)
        for column in range(0, columns, {lanes}):
            at = row * row_stride + column
            store(result, at, load(int32, {lanes}, result, at) - total * load(int32, {lanes}, zero_points, column))"""


class _Tile(NamedTuple):
    """`height` rows by `panels` panels. Rows past the last repeat it, and the result has room for them."""

    multiply: Multiply
    lanes: int
    vectors: int
    height: int
    panels: int = 1
    is_strided: bool = False

    @property
    def width(self) -> int:
        """Of one panel, in elements."""
        return self.vectors * self.lanes

    def source(self, indent: int) -> str:
        dtype, lanes = self.multiply.dtype, self.lanes
        cells = {
            f"c{r}_{v}": f"corner, {r} * row_stride + {v * lanes}"
            for r in range(self.height)
            for v in range(self.vectors * self.panels)
        }
        unroll = _UNROLL if self.height > 1 and not self.multiply.skips_holes else 1
        lines = [
            *(f"{cell} = zero" for cell in cells),
            *(f"right{p} = panel + {p} * panel_bytes" for p in range(self.panels)),
            f"unrolled = high - (high - low) % {unroll}",
            "for tap in range(first_tap, last_tap):",
            f"    shift = word(taps, tap) * {dtype.itemsize // self.multiply.group} if taps else 0",
            *(f"    left{r} = word(row_starts, min(row + {r}, rows - 1)) + shift" for r in range(self.height)),
            *self._loop("low", "unrolled", unroll),
            *(self._loop("unrolled", "high", 1) if unroll > 1 else ()),
            f"corner = result + (row * row_stride + column) * {dtype.itemsize}",
            "if adds + first_tap + low > 0:",
            *(f"    {cell} += load({dtype_name(dtype)}, {lanes}, {place})" for cell, place in cells.items()),
            *(f"store({place}, {cell})" for cell, place in cells.items()),
        ]
        return indented(lines, indent)

    def _loop(self, start: str, stop: str, count: int) -> list[str]:
        body = [line for k in range(count) for line in self._step(k)]
        if self.height > 1 and not self.is_strided:
            lines_read = count * self.width * self.multiply.right_bytes // CACHE_LINE
            body += ["prefetch(ahead, 0)", "ahead += fetch_step"] * lines_read
        return [f"    for k in range({start}, {stop}, {count}):", *(f"        {line}" for line in body)]

    def _step(self, k: int) -> list[str]:
        multiply, lanes = self.multiply, self.lanes
        places = [(p, v * lanes) for p in range(self.panels) for v in range(self.vectors)]
        lines = [f"b{v} = {multiply.right(lanes, f'right{p}', offset)}" for v, (p, offset) in enumerate(places)]
        for r in range(self.height):
            lines.append(f"a = splat(load({dtype_name(multiply.dtype)}, 1, left{r}, k + {k}), {lanes})")
            lines += [f"c{r}_{v} = {multiply.function}(a, b{v}, c{r}_{v})" for v in range(len(places))]
        if self.is_strided:
            size = self.width * multiply.right_bytes
            lines += [f"prefetch(right0, {_TO_THE_RIGHT + offset})" for offset in range(0, size, CACHE_LINE)]
        return lines + [f"right{p} += line" for p in range(self.panels)]
