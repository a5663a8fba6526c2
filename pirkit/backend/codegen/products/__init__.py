"""The table of product forms: for each, the routine that multiplies a block, and its words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.dtypes import DType
from pirkit.backend.codegen import transposition
from pirkit.backend.codegen.products import decoded, diagonal, factored, in_place, tiles, winograd
from pirkit.backend.codegen.products.calls import Block, Call, Routine
from pirkit.backend.loops.forms import Bytes, Decoded, Diagonal, Factored, Form, InPlace, Packed, Winograd
from pirkit.backend.native import Cpu


def call_for(
    form: Form,
    dtype: DType,
    block: Block,
    rights: Sequence[str],
    part: tuple[Any, Any],
    cpu: Cpu,
    skips_holes: bool = False,
) -> Call:
    """`rights` are the addresses of the form's operands, at column 0.

    The block's depth may be a `part` of the matrix's: that is where it starts, and how deep the whole is.
    """
    low, depth = part
    multiply = tiles.Multiply(dtype, form.group if isinstance(form, Bytes) else 1, skips_holes)
    tiled = Routine(tiles.source(multiply, form.width, cpu, isinstance(form, InPlace)))
    match form:
        case Packed() | Bytes():
            column_bytes = f"{block.tap_count} * {depth} * {multiply.right_bytes}"
            zero_points = f"{rights[1]} + {block.first_column} * 4" if rights[1:] else 0
            line, panel_bytes = form.width * multiply.right_bytes, f"{form.width} * {column_bytes}"
            panels = f"{rights[0]} + {block.first_column} * {column_bytes} + {low} * {line}"
            return Call(
                tiled, block.tiles(panels, line, panel_bytes, zero_points=zero_points, target=block.destination)
            )
        case InPlace():
            turn = Routine(transposition.SOURCE) if form.is_transposed else 0
            matrix = f"{rights[0]} + {low} * {1 if form.is_transposed else block.stride} * {form.dtype.itemsize}"
            mask = f"{rights[1]} + {0 if form.masks_columns else low}" if form.has_mask else 0
            own = in_place.Arguments(matrix, mask, tiled, turn)
            return Call(Routine(in_place.source(form, dtype, cpu)), [*block, *own])
        case Diagonal():
            return Call(Routine(diagonal.source(multiply, form)), [*block, *rights])
        case Factored():
            return Call(Routine(factored.source(dtype, form, cpu)), [*block, *rights])
        case Winograd():
            routine = Routine(winograd.source(form, cpu.vector_bytes // 4))
            return Call(routine, [*block, *winograd.Arguments(tiled, *rights)])
        case Decoded():
            return Call(Routine(decoded.source(form)), [*block, tiled, *rights])
