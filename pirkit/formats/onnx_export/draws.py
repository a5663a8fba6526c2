"""Random draws as ONNX's own ops, which take the runtime's numbers. Only for a user who names such an op."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pir import Operation, dtypes
from pir.errors import Location
from pirkit.formats.onnx_export.built_in import has_built_in_meaning
from pirkit.formats.onnx_export.graph import Term, as_term

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.translation import Translator

DRAWS = {"rand": "RandomUniform", "uniform": "RandomUniform", "randn": "RandomNormal"}


def runtime_draw(translator: Translator, op: Operation, location: Location) -> Term | None:
    """Not a form, since a form's node is shared with equal ones, and two draws must differ."""
    builder, op_type, result = translator.builder, DRAWS[op.name], translator.type_of(op.results[0])
    if result.dtype not in dtypes.FLOATS - {dtypes.BFLOAT16}:
        return None
    is_shaped = builder.target.names(op_type) and not result.symbols
    if not (is_shaped or builder.target.names(f"{op_type}Like")) or not has_built_in_meaning(op):
        return None
    builder.location, dtype = location, builder.target.stored(result.dtype)
    bounds = {"low": op.attributes["min"], "high": op.attributes["max"]} if op.name == "uniform" else {}
    if is_shaped:
        node = builder.new_node(op_type, [], [dtype], {"shape": result.shape, "dtype": dtype, **bounds})
    else:
        like = translator.exposed(builder.constant(np.zeros((), result.dtype))._replace(type=result))
        node = builder.new_node(f"{op_type}Like", [like.wire], [dtype], bounds)
    return as_term(node.outputs[0], result)
