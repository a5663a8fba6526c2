"""A product with a matrix that was not packed, such as a cache of keys.

Few rows read it where it lies. For more, each chunk of a panel is copied just before its use.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from pir.dtypes import DType
from pirkit.backend.codegen import transposition
from pirkit.backend.codegen.expressions import dtype_name
from pirkit.backend.codegen.products import dots, tiles
from pirkit.backend.codegen.products.calls import WORDS, Block, call_lines
from pirkit.backend.codegen.writer import indented, routine_head
from pirkit.backend.loops.forms import InPlace
from pirkit.backend.native import Cpu

FEW_ROWS = 12
_STREAMS = 32  # rows of a wide matrix that are read side by side: the hardware prefetches no more


class Arguments(NamedTuple):
    """The words after the Block's."""

    matrix: Any
    mask: Any
    tiled: Any
    turn: Any


@cache
def source(form: InPlace, dtype: DType, cpu: Cpu) -> str:
    width, line, few_rows = form.width, 4 * form.width, []
    if form.is_transposed:
        start = "first_column * stride + low"
        is_direct = "False"
        if form.masks_columns or not form.has_mask:
            body = [
                *_count_hidden(form),
                *dots.lines(dtype, form.dtype, cpu.vector_bytes // 4, form.has_mask),
                "return",
            ]
            few_rows = [f"if all_rows <= {FEW_ROWS}:", indented(body, 4)]
    else:
        start = "low * stride + first_column"
        is_direct = f"all_rows <= {FEW_ROWS} or 0 <= stride <= {2 * width}" if form.dtype == dtype else "False"
    chunk = {"depth": "count", "taps": "shift", "adds": "min(low, 1)"}
    direct = WORDS.tiles("corner", "stride * 4", line, columns="whole", **chunk)
    copied = WORDS.tiles("room", line, 0, columns="span", result="result + column * 4", **chunk)
    return f"""{routine_head([*Block._fields, *Arguments._fields])}
{indented(few_rows, 4)}
    call = stack_words({len(tiles.Arguments._fields)})
    shift = stack_words(1)
    is_direct = {is_direct}
    chunk = {_STREAMS} if is_direct and stride > {4 * width} else {InPlace.CHUNK}
    for low in range(0, max(1, depth), chunk):
        count = min(chunk, depth - low)
        set_word(shift, 0, low)
        corner = matrix + ({start}) * {form.dtype.itemsize}
{indented(_count_hidden(form), 8)}
        whole = columns // {width} * {width} if is_direct and hidden == 0 else 0
        if whole:
{indented(call_lines("tiled", "call", direct), 12)}
        for column in range(whole, columns, {width}):
            span = min({width}, columns - column)
            live = first_lanes(span, {width})
{indented(_copy(form, dtype), 12)}
{indented(call_lines("tiled", "call", copied), 12)}
"""


def _count_hidden(form: InPlace) -> list[str]:
    if not form.has_mask:
        return ["hidden = 0"]
    first, count = ("first_column", "columns") if form.masks_columns else ("low", "count")
    return [
        "hidden = 0",
        f"for k in range(0, {count}, 64):",
        f"    inside = first_lanes({count} - k, 64)",
        f"    hidden += integer(reduce_max(cast(inside & ~load(bool_, 64, mask, {first} + k, inside), uint8)))",
    ]


def _copy(form: InPlace, dtype: DType) -> list[str]:
    """The chunk of one panel into `room`, with 0 for what is hidden or past the last column."""
    width, kept, chunk = form.width, "live", InPlace.CHUNK
    if form.has_mask:
        place = f"{width}, mask, first_column + column, live" if form.masks_columns else "1, mask, low + k"
        kept = f"live & load(bool_, {place})"

    def widened(offset: str, mask: str) -> str:
        return f"cast(load({dtype_name(form.dtype)}, {width}, corner, {offset}, {mask}), {dtype_name(dtype)})"

    if not form.is_transposed:
        return ["for k in range(count):", f"    store(room, k * {width}, {widened('k * stride + column', kept)})"]
    lines, turned = (
        [],
        transposition.Arguments("corner + column * stride * 4", "stride", "count", "span", "room", width),
    )
    if form.dtype != dtype:  # only words can be turned, so they are widened first, into the room's second half
        turned = turned._replace(source=f"room + {4 * chunk * width}", column_stride=chunk)
        run = widened("(column + n) * stride + k", f"first_lanes(count - k, {width})")
        lines += ["for n in range(span):", f"    for k in range(0, count, {width}):"]
        lines += [f"        store({turned.source}, n * {chunk} + k, {run})"]
    return [
        *lines,
        *call_lines("turn", "call", turned),
        f"for k in range(count if hidden or span < {width} else 0):",
        f"    store(room, k * {width}, load(int32, {width}, room, k * {width}, {kept}))",
    ]
