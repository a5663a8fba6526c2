"""The routine for a matrix in factors. Each row takes a lane, so that moving its elements about costs only an index.

An *element* here is a vector: that element of as many rows. Two buffers of them take turns as a factor's input.
"""

from __future__ import annotations

from functools import cache

from pir.dtypes import DType
from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.codegen.products.calls import Block
from pirkit.backend.codegen.writer import routine_head
from pirkit.backend.loops.forms import Factor, Factored
from pirkit.backend.native import Cpu

_SPARE_REGISTERS = 3


@cache
def source(dtype: DType, form: Factored, cpu: Cpu) -> str:
    """Its words are a Block, then the addresses of the form's operands. Lanes past the last row repeat it."""
    name, lanes, matrices = dtype_name(dtype), form.width, [f"matrices{n}" for n in range(len(form.factors))]
    buffers = ["room", f"room + {form.longest * lanes * dtype.itemsize}"]
    body = [
        *(f"left{r} = word(row_starts, min(row + {r}, rows - 1))" for r in range(lanes)),
        f"for start in range(0, depth, {lanes}):",
        f"    first = min(start, depth - {lanes})",
        *(f"    v{r} = load({name}, {lanes}, left{r}, first)" for r in range(lanes)),
        *_transposition(lanes),
        *(f"    store(room, (first + {n}) * {lanes}, v{n})" for n in range(lanes)),
        "place = places",
    ]
    for number, factor in enumerate(form.factors):
        body += [f"source = {buffers[number % 2]}", f"target = {buffers[1 - number % 2]}"]
        body += [f"matrix = {matrices[number]}", *_product(factor, dtype, lanes, cpu.vector_registers)]
    body += [
        f"source = {buffers[len(form.factors) % 2]}",
        *(f"line{r} = result + min(row + {r}, rows - 1) * row_stride * {dtype.itemsize}" for r in range(lanes)),
        f"for column in range(0, columns, {lanes}):",
        *(f"    v{n} = {_element(dtype, lanes, f'first_column + column + {n}')}" for n in range(lanes)),
        *_transposition(lanes),
        *(f"    store(line{r}, column, v{r})" for r in range(lanes)),
    ]
    lines = [f"for row in range(0, rows, {lanes}):", *(f"    {line}" for line in body)]
    return "\n    ".join([routine_head([*Block._fields, "places", *matrices]), *lines]) + "\n"


def _product(factor: Factor, dtype: DType, lanes: int, registers: int) -> list[str]:
    """The columns of a result stay in registers. If they are too many, the last tile of them overlaps another."""
    name, (count, repeats, depth, columns) = dtype_name(dtype), factor
    tiles = -(-columns // (registers - _SPARE_REGISTERS))
    tile = range(-(-columns // tiles))
    return [
        f"for number in range({count}):",
        f"    for repeat in range({repeats}):",
        f"        for start in range(0, {columns}, {len(tile)}):",
        f"            first = min(start, {columns - len(tile)})",
        *(f"            c{c} = splat(const({name}, 0), {lanes})" for c in tile),
        f"            for k in range({depth}):",
        f"                x = {_element(dtype, lanes, 'k')}",
        f"                weights = matrix + (k * {columns} + first) * {dtype.itemsize}",
        *(f"                c{c} = fma(x, load({name}, 1, weights, {c}), c{c})" for c in tile),
        *(f"            store(target, (first + {c}) * {lanes}, c{c})" for c in tile),
        f"        place += {4 * depth}",
        f"        target += {columns * lanes * dtype.itemsize}",
        f"    matrix += {depth * columns * dtype.itemsize}",
    ]


def _element(dtype: DType, lanes: int, entry: str) -> str:
    return f"load({dtype_name(dtype)}, {lanes}, source, integer(load(int32, 1, place, {entry})))"


def _transposition(lanes: int) -> list[str]:
    """Of the square v0, v1, ..., in a loop's body: blocks of each size swap across the diagonal."""
    sizes = [1 << bit for bit in range(lanes.bit_length() - 1)]
    return [
        f"    {line}"
        for size in sizes
        for low, high in ((n, n + size) for n in range(lanes) if not n & size)
        for line in (
            f"even = alternate(v{low}, v{high}, {size}, 0)",
            f"v{high} = alternate(v{low}, v{high}, {size}, 1)",
            f"v{low} = even",
        )
    ]
