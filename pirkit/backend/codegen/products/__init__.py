"""The table of product forms: for each, the routine that multiplies a block, and its words."""

from __future__ import annotations

from collections.abc import Sequence

from pir.dtypes import DType
from pirkit.backend.codegen import transposition
from pirkit.backend.codegen.products import decoded, diagonal, in_place, tiles
from pirkit.backend.codegen.products.calls import Block, Call, Routine
from pirkit.backend.loops.forms import Bytes, Decoded, Diagonal, Form, InPlace, Packed
from pirkit.backend.native import Cpu


def call_for(form: Form, dtype: DType, block: Block, rights: Sequence[str], cpu: Cpu) -> Call:
    """`rights` are the addresses of the form's operands, at column 0."""
    multiply = tiles.Multiply(dtype, form.group if isinstance(form, Bytes) else 1)
    tiled = Routine(tiles.source(multiply, form.width, cpu, isinstance(form, InPlace)))
    match form:
        case Packed() | Bytes():
            column_bytes = f"{block.tap_count} * {block.depth} * {multiply.right_bytes}"
            panels = f"{rights[0]} + {block.first_column} * {column_bytes}"
            zero_points = f"{rights[1]} + {block.first_column} * 4" if rights[1:] else 0
            line, panel_bytes = form.width * multiply.right_bytes, f"{form.width} * {column_bytes}"
            return Call(tiled, block.tiles(panels, line, panel_bytes, zero_points=zero_points))
        case InPlace():
            turn = Routine(transposition.SOURCE) if form.is_transposed else 0
            own = in_place.Arguments(rights[0], rights[1] if form.has_mask else 0, tiled, turn)
            return Call(Routine(in_place.source(form, dtype, cpu)), [*block, *own])
        case Diagonal():
            return Call(Routine(diagonal.source(dtype, form)), [*block, *rights])
        case Decoded():
            return Call(Routine(decoded.source(form)), [*block, tiled, *rights])
