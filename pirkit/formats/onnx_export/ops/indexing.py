"""gather, scatter and nonzero."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import SymDim
from pir.ops import broadcast_to, concatenate, expand_dims
from pir.ops.movement import reshaped, transposed
from pirkit.formats.onnx_export.nodes import converts, node, target
from prim_rules.rewrites.indexing import Table
from prim_rules.rewrites.registry import result_type

_ONNX_COMBINES = {"set": None, "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}
_NEVER_COMBINED = dtypes.HALVES | {dtypes.BOOL}


@converts("gather")
def _gather(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor | None:
    return node("Gather", x, indices[0], axis=axes[0]) if len(axes) == 1 and batch == 0 else None


@converts("gather")
def _gather_elements(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor | None:
    if tuple(axes) != (batch,) or x.ndim != batch + 1:
        return None
    index = reshaped(indices[0], (*x.shape[:batch], dims.product(indices[0].shape[batch:])))
    picked = node("GatherElements", x, index, axis=batch, gives=x.type.with_shape(index.shape))
    return reshaped(picked, result_type().shape)


@converts("gather")
def _gather_nd(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor:
    table = Table(x, indices, axes, batch, wrap)
    coordinates = concatenate([expand_dims(index, -1) for index in indices], -1)
    rows, picked = transposed(x, table.order), x.type.with_shape(indices[0].shape + table.row_shape)
    return table.result(node("GatherND", rows, coordinates, batch_dims=batch or None, gives=picked))


def _scatter(op_type: str, x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any) -> Tensor | None:
    if combine != "set" and (x.dtype in _NEVER_COMBINED or (combine not in ("add", "mul") and target().opset < 18)):
        return None
    table = Table(x, indices, **layout)
    rows, new = table.rows(flat=True), table.updated_rows(updates)
    numbers, axis = reshaped(table.numbers(), [indices[0].size, 1]), None
    if op_type == "ScatterElements":
        op_type, numbers, axis = op_type if target().opset >= 11 else "Scatter", broadcast_to(numbers, new.shape), 0
    reduction = _ONNX_COMBINES[combine]
    return table.from_rows(node(op_type, rows, numbers, new, axis=axis, reduction=reduction, gives=rows.type))


# Runtimes split a ScatterND among threads although indices may repeat, so it comes second.
for _op_type in ("ScatterElements", "ScatterND"):
    converts("scatter")(functools.partial(_scatter, _op_type))


@converts("nonzero")
def _nonzero(x: Tensor, *, defines: tuple[SymDim, ...]) -> Tensor:
    return node("NonZero", x, defines=defines)
