"""The routine for a depthwise conv: a vector of channels from each of several rows stays in registers for all taps."""

from __future__ import annotations

from functools import cache

from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.codegen.products.calls import Block
from pirkit.backend.codegen.products.tiles import Multiply
from pirkit.backend.codegen.writer import routine_head
from pirkit.backend.loops.forms import Diagonal

_HEIGHT = 8


@cache
def source(multiply: Multiply, form: Diagonal) -> str:
    """Its words are a Block, whose `stride` is the channels of x, and the panels' address.

    A tile is a run of rows that are neighbours in the image, so each pixel is loaded once for all that it reaches.
    """
    name, size, lanes, rows = dtype_name(multiply.dtype), multiply.dtype.itemsize, form.width, range(_HEIGHT)
    uses = {(r, k): r * form.step + k for r in rows for k in range(form.length)}
    pixels = sorted(set(uses.values()))
    lines = [
        "row = 0",
        "while row < rows:",
        "    left = word(row_starts, row)",
        "    run = 1",
        f"    while run < min({_HEIGHT}, rows - row):",
        f"        if word(row_starts, row + run) != left + run * stride * {form.step * size}:",
        "            break",
        "        run += 1",
        *(f"    at{p} = min({p}, (run - 1) * {form.step} + {form.length - 1}) * stride" for p in pixels),
        f"    for column in range(0, columns, {lanes}):",
        f"        panel = panels + (first_column + column) * tap_count * {form.length * size}",
        *(f"        c{r} = splat(const({name}, 0), {lanes})" for r in rows),
        "        for tap in range(tap_count):",
        f"            line = left + (word(taps, tap) + first_column + column) * {size}",
        *(f"            w{k} = load({name}, {lanes}, panel, {k * lanes})" for k in range(form.length)),
        f"            panel += {form.length * lanes * size}",
    ]
    for pixel in pixels:
        lines.append(f"            x = load({name}, {lanes}, line, at{pixel})")
        lines += [
            f"            c{r} = {multiply.function}(x, w{k}, c{r})" for (r, k), used in uses.items() if used == pixel
        ]
    # The rows past the run's end go first, to its last place.
    lines += [f"        store(result, (row + min({r}, run - 1)) * row_stride + column, c{r})" for r in reversed(rows)]
    return "\n    ".join([routine_head([*Block._fields, "panels"]), *lines, "    row += run"]) + "\n"
