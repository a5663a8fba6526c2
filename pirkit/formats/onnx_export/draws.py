"""The runtime's random numbers: as the key of pirkit's generator, or as the draws if the user names such an op."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pir import Operation, dtypes
from pir.errors import Location
from pirkit.formats.onnx_export.built_in import has_built_in_meaning
from pirkit.formats.onnx_export.forms import FRESH_KEY
from pirkit.formats.onnx_export.graph import Term, as_term
from pirkit.formats.onnx_export.search import Call

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.translation import Translator

DRAWS = {"rand": "RandomUniform", "uniform": "RandomUniform", "randn": "RandomNormal"}

DRAW_A_KEY = np.array(0xD1B54A32D192ED03, np.uint64)
"""The default of the key, which stands for "not fed". It is a number that nobody would choose for one."""


def fed_or_fresh_key(translator: Translator, fed: Term) -> Term | None:
    """None if the target cannot draw. The nodes are shared with no others, since a model has one key."""
    key = translator.search.try_settling(Call(FRESH_KEY, {"unfed": int(DRAW_A_KEY)}, (fed.type,)), [fed])
    return key[0] if key else None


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
