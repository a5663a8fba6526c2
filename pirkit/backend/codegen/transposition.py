"""The routine that turns a tile of 32-bit elements, eight by eight."""

from __future__ import annotations

from typing import Any, NamedTuple

from pirkit.backend.codegen.writer import routine_head

_LONG_LINE = 1024


class Arguments(NamedTuple):
    """result[row * row_stride + column] = source[column * column_stride + row]"""

    source: Any
    column_stride: Any
    rows: Any
    columns: Any
    result: Any
    row_stride: Any
    prefetches: Any = 0
    """Whether to fetch a later tile: the next along the source's lines if they are long, and else the next lines."""


# The last square overlaps the one before it, so that none crosses the tile's edge.
SOURCE = f"""{routine_head(Arguments._fields)}
    if min(rows, columns) < 8:
        for column in range(columns):
            for row in range(rows):
                store(result, row * row_stride + column, load(int32, 1, source, column * column_stride + row))
    else:
        ahead = rows if column_stride > {_LONG_LINE} else columns * column_stride
        for column in range(0, columns, 8):
            left = min(column, columns - 8)
            for row in range(0, rows, 8):
                top = min(row, rows - 8)
                square = source + (left * column_stride + top) * 4
                if prefetches:  # two squares share their eight cache lines
                    for line in range(4):
                        prefetch(square, (((row & 8) // 2 + line) * column_stride + ahead) * 4)
                copy_transposed(result + (top * row_stride + left) * 4, row_stride, square, column_stride)
"""
