"""Few rows times a matrix that lies column by column: dot products, with the vectors along the depth."""

from __future__ import annotations

from pir.dtypes import DType
from pirkit.backend.codegen.expressions import dtype_name

_ROWS = 3
_BYTES_AHEAD = 512  # along a long column; after short ones come the next


def lines(dtype: DType, stored: DType, lanes: int, has_mask: bool) -> list[str]:
    """For the routine of `in_place`. A tile's rows and columns past the last repeat it."""
    name, count, size = dtype_name(dtype), lanes // 2, stored.itemsize
    cells = [[f"c{r}_{c}" for c in range(count)] for r in range(_ROWS)]

    def step(mask: str) -> list[str]:
        body = [f"a{r} = load({name}, {lanes}, left{r}, k{mask})" for r in range(_ROWS)]
        for c in range(count):
            run = f"load({dtype_name(stored)}, {lanes}, right{c}, k{mask})"
            body += [f"prefetch(right{c}, {size} * k + ahead)", f"b = cast({run}, {name})"]
            body += [f"{row[c]} = fma(a{r}, b, {row[c]})" for r, row in enumerate(cells)]
        return [f"            {line}" for line in body]

    return [
        f"zero = splat(const({name}, 0), {lanes})",
        f"vectors = depth // {lanes} * {lanes}",
        f"tail = first_lanes(depth - vectors, {lanes})",
        f"ahead = {_BYTES_AHEAD} if depth * {size} > {4 * _BYTES_AHEAD} else {size * count} * stride",
        f"for column in range(0, columns, {count}):",
        *(
            f"    right{c} = matrix + (first_column + min(column + {c}, columns - 1)) * stride * {size}"
            for c in range(count)
        ),
        f"    for row in range(0, rows, {_ROWS}):",
        *(f"        left{r} = word(row_starts, min(row + {r}, rows - 1))" for r in range(_ROWS)),
        *(f"        {cell} = zero" for row in cells for cell in row),
        f"        for k in range(0, vectors, {lanes}):",
        *step(""),
        f"        for k in range(vectors, depth, {lanes}):",
        *step(", tail"),
        *(
            f"        store(result, (row + {r}) * row_stride + column, low_half(pair_sums({_sums(row)}, zero)))"
            for r, row in enumerate(cells)
        ),
        *(_hidden_columns(name, lanes) if has_mask else ()),
    ]


def _sums(cells: list[str]) -> str:
    """A vector in which each cell's lanes have become two."""
    half = len(cells) // 2
    return f"pair_sums({_sums(cells[:half])}, {_sums(cells[half:])})" if half else cells[0]


def _hidden_columns(name: str, lanes: int) -> list[str]:
    """They are columns of zeros, whose product with a row is 0 unless that has an inf or a NaN."""
    return [
        "for row in range(rows if hidden else 0):",
        "    total = zero",
        f"    for k in range(0, depth, {lanes}):",
        f"        total += zero * load({name}, {lanes}, word(row_starts, row), k, first_lanes(depth - k, {lanes}))",
        f"    for column in range(0, columns, {lanes}):",
        f"        seen = load(bool_, {lanes}, mask, first_column + column, first_lanes(columns - column, {lanes}))",
        f"        store(result, row * row_stride + column, splat(reduce_add(total), {lanes}), ~seen)",
    ]
