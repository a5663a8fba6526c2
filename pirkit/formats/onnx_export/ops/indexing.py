"""gather, scatter and nonzero."""

from __future__ import annotations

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


@converts("gather")
def _gather(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor | None:
    return node("Gather", x, indices[0], axis=axes[0]) if len(axes) == 1 and batch == 0 else None


@converts("gather")
def _gather_elements(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor | None:
    if tuple(axes) != (batch,) or x.ndim != batch + 1:
        return None
    index = reshaped(indices[0], (*x.shape[:batch], dims.product(indices[0].shape[batch:])))
    return reshaped(
        node("GatherElements", x, index, axis=batch, gives=x.type.with_shape(index.shape)), result_type().shape
    )


@converts("gather")
def _gather_nd(x: Tensor, *indices: Tensor, axes: Sequence[int], batch: int, wrap: bool) -> Tensor:
    table = Table(x, indices, axes, batch, wrap)
    coordinates = concatenate([expand_dims(index, -1) for index in indices], -1)
    picked = x.type.with_shape(indices[0].shape + table.row_shape)
    return table.result(
        node("GatherND", transposed(x, table.order), coordinates, batch_dims=batch or None, gives=picked)
    )


@converts("scatter")
def _scatter_elements(x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any) -> Tensor | None:
    """Preferred to ScatterND, which runtimes split among threads although indices may repeat."""
    if not _has_reduction(x, combine):
        return None
    table = Table(x, indices, **layout)
    rows, new = table.rows(flat=True), table.updated_rows(updates)
    numbers = broadcast_to(reshaped(table.numbers(), [indices[0].size, 1]), new.shape)
    op_type = "ScatterElements" if target().opset >= 11 else "Scatter"
    return table.from_rows(
        node(op_type, rows, numbers, new, axis=0, reduction=_ONNX_COMBINES[combine], gives=rows.type)
    )


@converts("scatter")
def _scatter_nd(x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any) -> Tensor | None:
    if not _has_reduction(x, combine):
        return None
    table = Table(x, indices, **layout)
    rows, numbers = table.rows(flat=True), reshaped(table.numbers(), [indices[0].size, 1])
    new = table.updated_rows(updates)
    return table.from_rows(node("ScatterND", rows, numbers, new, reduction=_ONNX_COMBINES[combine], gives=rows.type))


def _has_reduction(x: Tensor, combine: str) -> bool:
    if combine == "set":
        return True
    return x.dtype not in dtypes.HALVES | {dtypes.BOOL} and (combine in ("add", "mul") or target().opset >= 18)


@converts("nonzero")
def _nonzero(x: Tensor, *, defines: tuple[SymDim, ...]) -> Tensor:
    return node("NonZero", x, defines=defines)
