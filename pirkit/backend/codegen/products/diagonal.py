"""The routine for a conv whose groups fit in a vector: that of each of several rows stays in registers for all taps.

A permute hands each lane one channel of its own group, so no inf or NaN can reach another.
"""

from __future__ import annotations

import math
from functools import cache

from pir.dims import Dim
from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.codegen.products.calls import Block
from pirkit.backend.codegen.products.tiles import Multiply
from pirkit.backend.codegen.writer import indented, routine_head
from pirkit.backend.loops.forms import Diagonal
from pirkit.backend.native import Cpu


def tile_height(places: Dim, cpu: Cpu) -> int:
    """As many rows as half the registers hold, or fewer if those share a line of so many `places` more evenly."""
    most = cpu.vector_registers // 2
    return math.ceil(places / math.ceil(places / most)) if isinstance(places, int) else most


@cache
def source(multiply: Multiply, form: Diagonal) -> str:
    """Its words are a Block, whose `stride` is the channels of x, and the panels' address.

    A tile is a run of rows that are neighbours in the image, so each pixel is loaded once for all that it reaches.
    """
    name, size, lanes, rows = dtype_name(multiply.dtype), multiply.dtype.itemsize, form.width, range(form.height)
    uses = {(r, k): r * form.step + k for r in rows for k in range(form.length)}
    members, width = (form.group, lanes) if form.group else (1, 1)  # of the weights
    panel = f"(first_column + column) * tap_count * {form.group * form.length * size}"
    step = [f"w{k} = load({name}, {width}, weights, {k * width})" for k in range(form.length)]
    for pixel in sorted(set(uses.values())):
        address = f"{name}, {lanes}, pixels + min({pixel} * pitch, last)"
        step.append(f"x = lookup({address}, partners)" if form.group > 1 else f"x = load({address}, 0)")
        step += [f"c{r} = {multiply.function}(x, w{k}, c{r})" for (r, k), used in uses.items() if used == pixel]
    # The rows past the run's end go first, to its last place.
    stores = [f"store(result, (row + min({r}, run - 1)) * row_stride + column, c{r})" for r in reversed(rows)]
    return f"""{routine_head([*Block._fields, "panels"])}
    pitch = stride * {size}
    for column in range(0, columns, {lanes}):
        row = 0
        while row < rows:
            left = word(row_starts, row)
            run = 1
            while run < min({form.height}, rows - row):
                if word(row_starts, row + run) != left + run * {form.step} * pitch:
                    break
                run += 1
            left += (first_column + column) * {size}
            last = ((run - 1) * {form.step} + {form.length - 1}) * pitch
            weights = panels + {panel}
{indented([f"c{r} = splat(const({name}, 0), {lanes})" for r in rows], 12)}
            for tap in range(tap_count):
                pixels = left + word(taps, tap) * {size}
                for member in range({members}):
                    partners = cast(lane_ids({lanes}) & -{members} | member, int32)
{indented(step, 20)}
                    weights += {form.length * width * size}
{indented(stores, 12)}
            row += run
"""
