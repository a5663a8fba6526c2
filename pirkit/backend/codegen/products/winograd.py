"""A conv whose window is 3 wide, by Winograd's F(4, 3) along that axis: six products give four places, not twelve.

Along one axis alone the rows stay the conv's own, so what follows it still fuses, and the error stays small. An element
that comes out inf or NaN is computed again directly, so those arise exactly where they would without it.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from pirkit.backend.codegen.products import tiles
from pirkit.backend.codegen.products.calls import WORDS, Block, call_lines
from pirkit.backend.codegen.writer import indented, routine_head
from pirkit.backend.loops.forms import Winograd

_INPUTS = (
    "fma(d2, const(float32, -1.25), fma(d4, const(float32, 0.25), d0))",
    "even + odd",
    "even - odd",
    "fma(d3 - d1, two, d4 - d2)",
    "fma(d1 - d3, two, d4 - d2)",
    "fma(d3, const(float32, -5.0), fma(d1, four, d5))",
)
_OUTPUTS = (
    "m0 + (m1 + m2) + (m3 + m4)",
    "fma(m3 - m4, two, m1 - m2)",
    "fma(m3 + m4, four, m1 + m2)",
    "fma(m3 - m4, const(float32, 8.0), m1 - m2) + m5",
)


class Arguments(NamedTuple):
    """The words after the Block's, whose `stride` is the number of places along the axis, and `depth` the channels."""

    tiled: Any
    plain: Any
    mixed: Any


@cache
def source(form: Winograd, lanes: int) -> str:
    width, most = form.width, Winograd.TILES
    products = WORDS.tiles("right", 4 * width, "panel_bytes", row_starts="starts", rows="count", columns=width)
    products = products._replace(taps="shift", tap_count=1, depth="deep", result="sums + part * sum_bytes")
    products = products._replace(row_stride=width, following="following")
    direct = WORDS.tiles("own + place * panel_bytes", 4 * width, "panel_bytes", columns=width, adds="place")
    direct = direct._replace(row_starts="starts", rows="high - low", result="sums", row_stride=width)
    return f"""{routine_head([*Block._fields, *Arguments._fields])}
    call = stack_words({len(tiles.Arguments._fields)})
    shift = stack_words(1)
    starts = stack_words({4 * most})
    firsts = stack_words({most + 1})
    two = const(float32, 2.0)
    four = const(float32, 4.0)
    deep = tap_count * depth
    tile_bytes = (6 * deep + {lanes}) * 4
    panel_bytes = deep * {4 * width}
    sum_bytes = {(most + 3) * 4 * width}
    sums = room
    inputs = room + 6 * sum_bytes
    row = 0
    while row < rows:
        count = 0
        while count < {most} and row < rows:
            place = (first_row + row) % stride
            set_word(firsts, count, row - place % 4)
{indented(_transform_inputs(lanes), 12)}
            row += min(4 - place % 4, stride - place)
            count += 1
        set_word(firsts, count, min(row, rows))
        for column in range(0, columns, {width}):
            own = plain + (first_column + column) // {width} * 3 * panel_bytes
            others = mixed + (first_column + column) // {width} * 4 * panel_bytes
            for tile in range(count):
                set_word(starts, tile, inputs + tile * tile_bytes)
            for part in range(6):
                right = own if part == 0 else own + 2 * panel_bytes if part == 5 else others + (part - 1) * panel_bytes
                following = own + (part - 2) * panel_bytes if part > 3 else others + part * panel_bytes
                set_word(shift, 0, part * deep)
{indented(call_lines("tiled", "call", products), 16)}
{indented(_transform_outputs(width), 12)}
            if reduce_max(cast(check != check, uint8)) > const(uint8, 0):
                low = max(word(firsts, 0), 0)
                high = word(firsts, count)
                for place in range(3):
                    for number in range(high - low):
                        set_word(starts, number, word(row_starts, low + number) + place * depth * 4)
{indented(call_lines("tiled", "call", direct), 20)}
                for number in range(low, high):
                    y = load(float32, {width}, result, number * row_stride + column)
                    z = load(float32, {width}, sums, (number - low) * {width})
                    store(result, number * row_stride + column, select(y - y == y - y, y, z))
"""


def _transform_inputs(lanes: int) -> list[str]:
    """Of one tile. The last vector of a tap overlaps the one before it."""
    return [
        "for tap in range(tap_count):",
        "    x = word(row_starts, row) + (word(taps, tap) - place % 4 * depth) * 4",
        "    at = inputs + count * tile_bytes + tap * depth * 4",
        f"    for start in range(0, depth, {lanes}):",
        f"        k = min(start, depth - {lanes})",
        *(f"        d{n} = load(float32, {lanes}, x, {n} * depth + k)" for n in range(6)),
        "        even = fma(d2, -four, d4)",
        "        odd = fma(d1, -four, d3)",
        *(f"        store(at, {n} * deep + k, {formula})" for n, formula in enumerate(_INPUTS)),
    ]


def _transform_outputs(width: int) -> list[str]:
    """A tile may start before the block, and ends where the next starts. `check` becomes NaN unless all is finite."""
    lines = [
        f"check = splat(const(float32, 0), {width})",
        "for tile in range(count):",
        *(f"    m{n} = load(float32, {width}, sums + {n} * sum_bytes, tile * {width})" for n in range(6)),
    ]
    for n, formula in enumerate(_OUTPUTS):
        lines += [
            f"    number = word(firsts, tile) + {n}",
            "    if number >= 0 and number < word(firsts, tile + 1):",
            f"        y = {formula}",
            "        check += y - y",
            "        store(result, number * row_stride + column, y)",
        ]
    return lines
